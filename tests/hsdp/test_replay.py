"""Recorded schedules on real ranks: few meetings, ranks that leave them, and ranks that raise."""

import os
import random
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel import fully_shard
from hyper_parallel.hsdp import launcher
from hyper_parallel.platform import Handle
from tests.hsdp.reference import (
    MESHES,
    Block,
    Fails,
    Net,
    assert_same_grads,
    backward_both,
    batch,
    count,
    is_gathered,
    mesh_of,
    pair,
    recorded_collectives,
    recorded_meetings,
    sgd,
    shard_blocks,
    train_both,
)
from tests.legs import leg_platform
from tests.ranks import run_ranks


class Routed(Net):
    def forward(self, x, route=None):
        x = self.stem(x)
        for index in range(len(self.blocks)) if route is None else route:
            x = self.blocks[index](x)
        return self.head(x)


def _routed_loss(route_of):
    return lambda model, x, rank: model(x, route_of(rank)).square().mean()


def _meetings_of_micro_batches(depth, options):
    model, reference = pair(lambda: Net(depth=depth))
    mesh = mesh_of((2, 2))
    fully_shard(model.blocks[0].down, mesh=mesh_of((4,)))
    shard_blocks(model, mesh, **options)
    found = []
    for step in range(3):
        for at in range(3):
            model.set_requires_gradient_sync(at > 0)
            model.set_requires_all_reduce(at == 2)
            with recorded_meetings() as places:
                backward_both(model, reference, (step, at))
            found.append(len(places))
        assert_same_grads(model, reference)
        with torch.no_grad(), recorded_meetings() as places:
            model(batch("eval"))
    return found[1:], len(places)


@pytest.mark.parametrize(
    ("depth", "options"),
    [(2, {}), (12, {}), (3, {"bucket_bytes": 0}), (3, {"reshard_after_forward": True})],
    ids=str,
)
def test_a_micro_batch_has_four_meetings_at_any_depth(depth, options):
    assert run_ranks(4, _meetings_of_micro_batches, depth, options) == [([4] * 8, 2)] * 4


def _one_meeting_for_several_meshes(root_is_on_a_row):
    mesh, (model, _) = mesh_of((2, 2)), pair()
    fully_shard(model.blocks[0], mesh=mesh["shard"])
    fully_shard(model.blocks[1], mesh=mesh["replicate"])
    fully_shard(model, mesh=mesh["shard"] if root_is_on_a_row else mesh)
    model.blocks[0].set_modules_to_forward_prefetch([model.blocks[1]])
    for _ in range(2):
        with recorded_meetings() as places:
            model(batch()).sum().backward()
    return len(places)


@pytest.mark.parametrize("root_is_on_a_row", [False, True])
def test_a_root_meets_once_for_all_its_meshes(root_is_on_a_row):
    assert run_ranks(4, _one_meeting_for_several_meshes, root_is_on_a_row) == [4] * 4


def _rows_with_their_own_experts():
    """Each row of the mesh has another number of units, and one row uses only some parameters."""
    mesh, row = mesh_of((2, 2)), dist.get_rank() // 2
    model, reference = pair(lambda: Routed(depth=2 + row))
    model.head = nn.Identity()
    reference.head = nn.Identity()
    for each in (model, reference):
        each.blocks[0].up.forward = (lambda x: x[:, :1]) if row else each.blocks[0].up.forward
    for block in model.blocks:
        fully_shard(block, mesh=mesh["shard"])
    fully_shard(model, mesh=mesh, ignored_params=list(model.stem.parameters()))
    for step in range(3):
        with recorded_meetings() as places:
            model(batch(step)).square().mean().backward()
        for rank in (2 * row, 2 * row + 1):
            (reference(batch(step, rank=rank)).square().mean() / 2).backward()
        assert_same_grads(model.blocks, reference.blocks)
    return len(places)


def test_the_units_of_parallel_meshes_need_not_be_alike():
    assert run_ranks(4, _rows_with_their_own_experts) == [4] * 4


ROUTES = {
    "a tower on one rank": lambda rank, step: range(5) if rank == 2 else range(2, 5),
    "another order": lambda rank, step: range(5)[:: -1 if rank % 2 else 1],
    "more often": lambda rank, step: [0, *[1, 2] * rank, 4],
    "no block on one rank": lambda rank, step: range(5 * bool(rank)),
    "layer drop": lambda rank, step: [
        at for at in range(5) if random.Random(f"{rank} {step} {at}").random() < 0.6
    ],
}


def _leave_the_schedule(name, shape, first_step, options):
    model, reference = pair(lambda: Routed(depth=5))
    shard_blocks(model, mesh_of(shape), **options)
    now, meetings = [0], []
    loss = _routed_loss(lambda rank: ROUTES[name](rank, now[0]) if now[0] >= first_step else range(2, 5))

    def next_step(step):
        now[0] = step + 1
        meetings.append(len(places))
        places.clear()
        assert not any(map(is_gathered, model.blocks))

    with recorded_meetings() as places:
        train_both(model, reference, loss, steps=first_step + 4, before_step=next_step)
    return meetings[-1]


@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.parametrize(
    ("shape", "first_step", "options"),
    [((4,), 0, {}), ((2, 2), 4, {}), ((4,), 2, {"reshard_after_forward": 2, "bucket_bytes": 0})],
    ids=str,
)
def test_ranks_run_different_units(name, shape, first_step, options):
    assert run_ranks(4, _leave_the_schedule, name, shape, first_step, options) == [4] * 4


@pytest.mark.every_platform
@pytest.mark.parametrize("name", ["another order", "layer drop"])
def test_ranks_run_different_units_on_every_platform(name):
    run_ranks(4, _leave_the_schedule, name, (2, 2), 1, {})


def _evaluate_alone_with_different_units():
    model, reference = pair(lambda: Routed(depth=4))
    shard_blocks(model, mesh_of((2,)), reshard_after_forward=False)
    with torch.no_grad():
        model(batch(), [0])
        with recorded_meetings() as places:
            for route in [[3, 1], [2]][: 1 + dist.get_rank()]:
                torch.testing.assert_close(model(batch(), route), reference(batch(), route))
    assert not places


def test_on_kept_weights_a_rank_evaluates_alone_whatever_units_it_runs():
    run_ranks(2, _evaluate_alone_with_different_units)


def _first_evaluation_after_a_step():
    model, reference = pair(Routed)
    for net in (model, reference):
        net.requires_grad_(False).blocks[0].requires_grad_()
    shard_blocks(model, mesh_of((2,)), reshard_after_forward=False).set_reshard_after_backward(False)
    train_both(model, reference, steps=1, optimizer=lambda net: sgd(net.blocks[0]))
    route = [dist.get_rank()]
    with torch.no_grad():
        torch.testing.assert_close(model(batch(), route), reference(batch(), route))


def test_no_rank_evaluates_alone_while_another_may_need_a_unit_that_was_stepped():
    run_ranks(2, _first_evaluation_after_a_step)


def _late_rank(signal, in_backward):
    """Waits that do not block the host, as an accelerator's, and a rank that waits for the other's host."""
    model = shard_blocks(pair(lambda: Net(depth=6))[0], mesh_of((2,)))
    model(batch()).sum().backward()

    def stall(*_):
        deadline = time.monotonic() + 20
        while not signal.exists():
            assert time.monotonic() < deadline, "the other rank's host waits for this one"
            time.sleep(0.01)

    if dist.get_rank() == 1:
        layer, action = model.blocks[4 if in_backward else 1].up, stall
    else:
        layer, action = model.blocks[0].down if in_backward else model.head, lambda *_: signal.touch()
    (layer.register_full_backward_hook if in_backward else layer.register_forward_hook)(action)
    collectives = leg_platform().collectives
    at_once = {name: lambda *_: Handle(int) for name in dir(collectives) if name.startswith("start_")}
    with mock.patch.multiple(collectives, **at_once):
        model(batch()).sum().backward()


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_late_rank_does_not_keep_the_others_from_queuing_their_pass(tmp_path, in_backward):
    run_ranks(2, _late_rank, tmp_path / "queued", in_backward)


def _one_rank_raises(shape, where, steps_before):
    model, reference = pair()
    mesh, is_odd = mesh_of(shape), dist.get_rank() == 1
    shard_blocks(model, mesh)
    train_both(model, reference, steps=steps_before)
    if is_odd and where == "before the first unit":
        model.extra = nn.Linear(1, 1)
    fault = {"forward": lambda out: 1 / 0, "backward": Fails.apply}.get(where, lambda out: out)
    hook = model.blocks[1].down.register_forward_hook(lambda _, args, out: fault(out) if is_odd else out)
    with pytest.raises((ZeroDivisionError, RuntimeError), match=None if is_odd else "Rank 1 failed"):
        model(batch("bad")).sum().backward()
    if leg_platform().device.type != "cpu":
        # Autograd's own thread may still be winding the backward down, and this waits for it.
        model.reshard()
    # The user's own collectives must pair with each other, and not with one of ours.
    for group in mesh.get_all_groups():
        ones = torch.ones(3, device=leg_platform().device)
        dist.all_reduce(ones, group=group)
        assert ones.tolist() == [group.size()] * 3
    assert all(param.grad is None for param in model.parameters())
    assert not any(map(is_gathered, model.blocks))
    hook.remove()
    model.extra = None
    train_both(model, reference, steps=2)


@pytest.mark.every_platform
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("where", ["before the first unit", "forward", "backward"])
def test_when_one_rank_raises_all_do_and_training_goes_on(where, steps_before):
    run_ranks(4, _one_rank_raises, (2, 2), where, steps_before)


class Synced(Block):
    """Has a collective of its own in forward and in backward, on the group that the shards use."""

    group = None

    def forward(self, x):
        x = super().forward(x) if self.uses_weights else x + 0
        if self.group is not None:
            self._sync(x)
            x.register_hook(self._sync)
        return x

    def _sync(self, like):
        ones = torch.ones(5, device=like.device)
        dist.all_reduce(ones, group=self.group)
        assert ones.tolist() == [self.group.size()] * 5


def _with_collectives_of_its_own(shape):
    mesh, (model, reference) = mesh_of(shape), pair(lambda: Net(Synced))
    shard_blocks(model, mesh)
    now = [0]

    def loss(each, x, rank):
        for at, block in enumerate(each.blocks):
            block.group = mesh.get_group(at % mesh.ndim) if each is model else None
            block.uses_weights = random.Random(f"{rank} {now} {at}").random() < 0.5
        return each(x).square().mean()

    train_both(model, reference, loss, steps=5, before_step=lambda step: now.append(step))


@pytest.mark.every_platform
@pytest.mark.parametrize("shape", MESHES, ids=str)
def test_a_models_own_collectives_keep_their_order_while_ranks_use_different_parameters(shape):
    run_ranks(4, _with_collectives_of_its_own, shape)


def _synced_model(timeout, own_timeout=8):
    mesh = leg_platform().init_mesh(timeout=timeout)
    model = shard_blocks(pair(lambda: Routed(Synced, 4))[0], mesh)
    for block in model.blocks:
        block.uses_weights = True
    model.blocks[2].group = dist.new_group(timeout=timedelta(seconds=own_timeout))
    model(batch(), [0, 2, 3]).sum().backward()
    return model


def _crash_while_the_other_waits_elsewhere(events):
    def note(event):
        with events.open("a") as file:
            print(event, file=file)

    model, is_odd = _synced_model(100, own_timeout=100), dist.get_rank() == 1
    if is_odd:
        model.blocks[0].up.register_forward_hook(lambda *_: 1 / 0)
    with mock.patch.object(launcher, "PATIENCE_AFTER_FAILURE", timedelta(seconds=1)):
        with pytest.raises(ZeroDivisionError if is_odd else RuntimeError):
            model(batch(), [0, 2, 3])
        note("raised" if is_odd else "stuck")
    if is_odd:
        # Its exit, as in a crash, is all that ends the other rank's wait in the model's collective.
        os._exit(1)


def test_a_rank_that_raises_does_not_wait_long_for_those_stuck_in_the_models_own_collective(tmp_path):
    events = tmp_path / "events"
    run_ranks(2, _crash_while_the_other_waits_elsewhere, events, fresh=True, may_die=[1], timeout=60)
    assert events.read_text().split() == ["raised", "stuck"]


def _off_the_schedule_with_own_collectives(replays):
    model = _synced_model(timeout=3)
    model.set_schedule_replay(replays)
    route = [0, 1, 2, 3] if dist.get_rank() else [0, 2, 3]
    try:
        with recorded_collectives() as calls:
            model(batch(), route).sum().backward()
    except RuntimeError as error:
        return str(error)
    return count(calls, "all_gather")


def test_the_one_limit_of_replay_names_its_cure_and_the_cure_works():
    assert (
        "set_schedule_replay(False)"
        in run_ranks(2, _off_the_schedule_with_own_collectives, True, fresh=True)[1]
    )
    assert run_ranks(2, _off_the_schedule_with_own_collectives, False, fresh=True) == [9, 9]


def _backward_inside_forward():
    class Training(Net):
        def forward(self, x, scale=1):
            (super().forward(x).square().mean() * scale).backward()
            assert self.blocks[0].up.weight.grad is not None
            return super().forward(x * 2)

    model, reference = pair(Training)
    shard_blocks(model, mesh_of((2,)))
    train_both(model, reference, lambda each, x, _: each(x, 1 if each is model else 0.5).square().mean())

    class Failing(Net):
        def forward(self, x):
            super().forward(x).sum().backward()
            return x[4 * dist.get_rank()]

    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        shard_blocks(pair(Failing)[0], mesh_of((2,)))(batch())


def test_a_backward_within_a_forward_leaves_its_gradients_there_and_then():
    run_ranks(2, _backward_inside_forward)


def _backwards_from_different_roots():
    model, reference = pair(lambda: nn.ModuleList([Net(), Net()]))
    for each in model:
        shard_blocks(each, mesh_of((2,)))
    train_both(model, reference, lambda both, x, rank: [each(x) for each in both][rank].square().mean())


def test_ranks_may_start_backward_from_different_roots():
    run_ranks(2, _backwards_from_different_roots)


def _unshard_by_hand_within_forward():
    model, reference = pair()
    shard_blocks(model, mesh_of((2,)))
    handles = []
    model.stem.register_forward_hook(lambda *_: handles.append(model.blocks[2].unshard(async_op=True)))
    model.blocks[1].up.register_forward_hook(lambda *_: handles.pop().wait())
    train_both(model, reference, steps=1)
    with recorded_meetings() as places, recorded_collectives() as calls:
        train_both(model, reference, steps=1)
    assert (len(places), count(calls, "all_gather")) == (4, 7)


def test_unsharding_by_hand_within_a_pass_is_replayed_too():
    run_ranks(2, _unshard_by_hand_within_forward)


def _shards_change_after_their_prefetch():
    model, reference = pair()
    shard_blocks(model, mesh_of((2,)))

    def change(*_):
        model.blocks[1].up.bias.add_(1)

    model.blocks[0].up.register_forward_hook(change)
    with torch.no_grad():
        for _ in range(3):
            reference.blocks[1].up.bias.add_(1)
            with recorded_meetings() as places:
                torch.testing.assert_close(model(batch()), reference(batch()))
    assert len(places) == 2


def test_a_unit_whose_shards_change_after_its_prefetch_is_gathered_again():
    run_ranks(2, _shards_change_after_their_prefetch)
