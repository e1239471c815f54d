"""`shard_over_replicas`: what a rank stores, when a working copy is trusted, and where the waits fall."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from hyper_parallel import (
    DataParallelMeshDims,
    MixedPrecisionPolicy,
    clip_grad_norm_,
    fully_shard,
    get_platform,
    register_fsdp_forward_method,
)
from hyper_parallel.hsdp.module import fixed_weights
from hyper_parallel.optim import Dion2, Muon, NewtonSchulz, NorMuon, Pipeline
from tests.hsdp.reference import (
    Net,
    assert_same,
    assert_same_grads,
    assert_same_weights,
    backward_both,
    batch,
    count,
    mesh_of,
    pair,
    recorded_collectives,
    recorded_meetings,
    sgd,
    shard_blocks,
    train_both,
)
from tests.hsdp.test_launches import Isolated, timeline
from tests.legs import leg_platform
from tests.ranks import cached_mesh, run_ranks


def _on_two_levels(shape, make=Net, **options):
    model, reference = pair(make)
    return shard_blocks(model, mesh_of(shape), shard_over_replicas=True, **options), reference


def _stored(tensors):
    return sum(tensor.to_local().numel() for tensor in tensors if isinstance(tensor, DTensor))


def _with_adamw(fused):
    def adamw(model):
        optimizers.append(torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, fused=fused))
        return optimizers[-1]

    def clip(_):
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        assert_same(clip_grad_norm_(model.parameters(), 0.1), norm)
        grads.append(_stored(param.grad for param in model.parameters()))

    (model, reference), optimizers, grads = _on_two_levels((2, 2)), [], []
    train_both(model, reference, optimizer=adamw, before_step=clip)
    state = _stored(value for each in optimizers[0].state.values() for value in each.values())
    return _stored(model.parameters()), grads[-1], state


@pytest.mark.parametrize("fused", [False, True])
def test_weights_gradients_and_state_are_stored_once_in_the_job(fused):
    numel = sum(param.numel() for param in Net().parameters())
    assert list(map(sum, zip(*run_ranks(4, _with_adamw, fused), strict=True))) == [numel, numel, 2 * numel]


def _exceptions():
    model, reference = pair()
    for each in (model, reference):
        each.stem.requires_grad_(False)
        each.head.gain = nn.Parameter(torch.tensor(2.0, device=leg_platform().device))
    shard_blocks(model, mesh_of((2, 2)), shard_over_replicas=True, replicate_params=[model.head.bias])
    for each in (model, reference):
        each.stem.requires_grad_(True)
    train_both(model, reference, lambda model, x, _: model(x).square().mean())
    alone = shard_blocks(pair()[0], cached_mesh(1, 4), shard_over_replicas=True)
    assert {param.placements for param in alone.parameters()} == {(Replicate(), Shard(0))}
    return [name for name, param in model.named_parameters() if param.placements[0].is_replicate()]


def test_what_is_frozen_or_whole_stays_on_one_level():
    assert run_ranks(4, _exceptions)[0] == ["stem.weight", "stem.bias", "head.bias", "head.gain"]


class Uneven(nn.Module):
    """DTensor's strided placement is not exact for several of these lengths."""

    def __init__(self):
        super().__init__()
        shapes = [(7, 5), (9, 4), (7,), (9,), (1, 3), (2, 6, 5), (49155, 2), (24, 3), (13, 13)]
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        return sum((weight * x[0, at]).sin().sum() for at, weight in enumerate(self.weights))


def _through_a_checkpoint(shape, folder):
    def build(two_levels, mesh):
        model = fully_shard(pair(Uneven)[0], mesh=mesh, shard_over_replicas=two_levels)
        return model, sgd(model)

    def step(model, optimizer, key):
        backward_both(model, reference, key, lambda model, x, _: model(x))
        for each in (optimizer, whole_optimizer):
            each.step()
            each.zero_grad()
        assert_same_weights(model, reference)

    whole_optimizer = sgd(reference := pair(Uneven)[0])
    model, optimizer = build(True, cached_mesh(*shape))
    for param, whole in zip(model.parameters(), reference.parameters(), strict=True):
        expected = distribute_tensor(whole.detach(), param.device_mesh, param.placements, src_data_rank=None)
        assert torch.equal(param.to_local(), expected.to_local())
        if param.dim() > 1:
            # That is how torch's set_model_state_dict loads whole weights.
            scattered = distribute_tensor(whole.detach(), param.device_mesh, param.placements)
            assert torch.equal(param.to_local(), scattered.to_local())
    on_two_levels = [not param.placements[0].is_replicate() for param in model.parameters()]
    for key, (two_levels, sizes) in enumerate([(False, shape), (True, shape[::-1])]):
        step(model, optimizer, key)
        dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder / str(key))
        model, optimizer = build(two_levels, cached_mesh(*sizes))
        loaded = dict(enumerate(get_state_dict(model, optimizer)))
        dcp.load(loaded, checkpoint_id=folder / str(key))
        set_state_dict(model, optimizer, model_state_dict=loaded[0], optim_state_dict=loaded[1])
    step(model, optimizer, "last")
    return on_two_levels


@pytest.mark.parametrize("shape", [pytest.param((3, 2), marks=pytest.mark.slow), (4, 2)], ids=str)
def test_uneven_pieces_are_dtensors_own_and_survive_a_checkpoint(tmp_path, shape):
    on_two_levels = run_ranks(shape[0] * shape[1], _through_a_checkpoint, shape, tmp_path)[0]
    # Only a vector has no other dim to turn to.
    assert all(on_two_levels[:2] + on_two_levels[4:])


def _muon(shape):
    shapes = [(7, 12), (16, 8), (9, 9), (33, 16)]
    options = [{}, {"normuon": NorMuon()}, {"dion2": Dion2(fraction=0.5)}]
    options.append({"pipeline": Pipeline(transport="gather_broadcast")})
    for option in options:
        model, reference = pair(lambda: nn.Sequential(*(nn.Linear(n, m, bias=False) for m, n in shapes)))
        fully_shard(model, mesh=cached_mesh(*shape), shard_over_replicas=True)
        iteration = NewtonSchulz(batched=leg_platform().device.type == "cpu")
        optimizers = [Muon(m.parameters(), newton_schulz=iteration, **option) for m in (model, reference)]
        for _ in range(2):
            for ours, whole in zip(model.parameters(), reference.parameters(), strict=True):
                whole.grad = torch.randn(whole.shape).to(whole.device)
                ours.grad = distribute_tensor(
                    whole.grad, ours.device_mesh, ours.placements, src_data_rank=None
                )
            for optimizer in optimizers:
                optimizer.step()
        assert_same_weights(model, reference, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(4, 2), (2, 4), (8, 1)], ids=str)
def test_muon_keeps_the_bits_of_one_process(shape):
    run_ranks(8, _muon, shape)


class Generating(Net):
    def generate(self, x):
        return sum(self(x) for _ in range(3))


def _fills():
    """With one shard, every all-gather is a fill. Each use is compared with the reference."""

    def fills(method="__call__", backward=False):
        with recorded_collectives() as calls, torch.set_grad_enabled(backward):
            assert_same(getattr(model, method)(batch(rank=0)), getattr(reference, method)(batch(rank=0)))
            if backward:
                model(batch()).sum().backward()
        return count(calls, "all_gather") // (1 + backward) / 4

    def write(trace):
        with torch.no_grad():
            for param in (*model.parameters(), *reference.parameters()):
                (param if trace else param.data).mul_(0.9)

    model, reference = _on_two_levels((2, 1), Generating)
    register_fsdp_forward_method(model, "generate")
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0), {}
    found["forward and backward"] = fills(backward=True)
    write(trace=False)
    found["after a write through .data"] = fills()
    found["generate"] = fills("generate")
    with fixed_weights(model):
        found["validation"] = fills(), fills()

    model.set_requires_all_reduce(False)
    fills(backward=True)
    found["gradients held back"] = fills(backward=True), fills()
    write(trace=True)
    found["then a new version"] = fills(), fills()
    write(trace=False)
    for unit in (model, *model.blocks):
        unit.reshard()
    found["then reshard"] = fills(), fills()
    model.load_state_dict(model.state_dict())
    found["then a load"] = fills(), fills()
    if dist.get_rank() == 0:
        model.blocks[1].reshard()
    found["then one rank's reshard"] = fills(), fills()
    model.set_requires_all_reduce(True)
    fills(backward=True)

    model.set_reshard_after_forward(False)
    optimizer.step()
    optimizer.zero_grad()
    found["kept gathered"] = fills(), fills()
    optimizer.step()
    found["then a step"] = fills(), fills()
    return found


@pytest.mark.every_platform
def test_a_working_copy_is_filled_unless_no_write_is_expected():
    once = ["forward and backward", "after a write through .data", "generate"]
    first_only = ["validation", "then a new version", "then reshard", "then a load", "kept gathered"]
    expected = dict.fromkeys(once, 1) | dict.fromkeys([*first_only, "then a step"], (1, 0))
    expected |= {"gradients held back": (0, 0), "then one rank's reshard": (1 / 4, 0)}
    assert run_ranks(2, _fills) == [expected] * 2


def _changing_a_later_block_within_the_forward():
    def grow(weight, *_):
        weight.mul_(1.5)

    model, reference = _on_two_levels((2, 2))
    for each in (model, reference):
        each.stem.register_forward_hook(functools.partial(grow, each.blocks[2].up.weight))
    with torch.no_grad():
        for step in range(3):
            assert_same(model(batch(step)), reference(batch(step)))


def test_a_weight_that_changes_after_its_fill_is_filled_again():
    run_ranks(4, _changing_a_later_block_within_the_forward)


def _between_replicas(two_levels):
    """Return the meetings of a step of two micro-batches, and the bytes in its replicas' collectives."""
    policy, mesh = MixedPrecisionPolicy(torch.bfloat16, torch.float32), mesh_of((2, 1))
    model = pair(lambda: nn.Sequential(*(nn.Linear(10, 10) for _ in range(3))))[0]
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy, shard_over_replicas=two_levels)
    for _ in range(2):
        with recorded_meetings() as places, recorded_collectives() as calls:
            for is_last in (False, True):
                model.set_requires_all_reduce(is_last)
                model(batch()).sum().backward()
    return len(places), sorted(calls)


def test_a_step_has_the_same_meetings_and_half_an_all_reduce_each_way():
    (meetings, calls), (same_meetings, our_calls) = (
        run_ranks(2, _between_replicas, on)[0] for on in (False, True)
    )
    assert meetings == same_meetings == 8
    assert calls == [("all_reduce", 110)] * 3
    assert our_calls == [("all_gather", 110)] * 3 + [("reduce_scatter", 55)] * 3


def _step_on_the_simulator():
    with get_platform("sim").checking():
        model, _ = _on_two_levels((2, 2), lambda: Net(Isolated, 8))
        model(batch()).sum().backward()
        model.zero_grad()
        with timeline(model, {mesh_of((2, 2)).get_group("replicate"): "replica "}) as events:
            model(batch()).sum().backward()
    return events


def test_the_replicas_gather_hides_behind_the_forward_and_their_sum_behind_backward():
    events = run_ranks(4, _step_on_the_simulator)[0]

    def places(*what):
        return [at for at, event in enumerate(events) if event[:2] == what]

    # The root's comes first. The last block's is under way before the second block computes.
    fills = places("launch", "replica all_gather")
    assert len(fills) == 9 and fills[-1] < places("forward", 1)[0]
    # Only the shards' gather waits for a fill, on its own stream.
    assert len(places("side wait", "replica all_gather")) == 9 and not places("wait", "replica all_gather")
    sums, end = places("launch", "replica reduce_scatter"), places("backward", 0)[0]
    assert len(sums) == 9 and all(sums[at] < places("backward", 5 - at)[0] for at in range(6))
    assert all(at > end for at in places("wait", "replica reduce_scatter"))
    assert not places("launch", "replica all_reduce")


def _hooked():
    model, reference = _on_two_levels((2, 2))
    sizes = []
    model.blocks[1].set_all_reduce_hook(lambda flat: sizes.append(flat.mul_(2).numel()))
    backward_both(model, reference)
    for param in reference.blocks[1].parameters():
        param.grad *= 2
    assert_same_grads(model, reference)
    assert sizes[0] < sum(param.numel() for param in reference.blocks[1].parameters()) / 3


def test_the_all_reduce_hook_gets_this_ranks_pieces():
    run_ranks(4, _hooked)


def _refusals():
    with pytest.raises(ValueError, match="shard_over_replicas must be True or False, not 'no'"):
        fully_shard(pair()[0], mesh=mesh_of((2, 2)), shard_over_replicas="no")
    with pytest.raises((ValueError, RuntimeError), match="Ranks disagree"):
        fully_shard(pair()[0], mesh=mesh_of((2, 2)), shard_over_replicas=dist.get_rank() == 0)
    mesh = init_device_mesh(leg_platform().device.type, (2, 2), mesh_dim_names=("a", "b"))
    layer = nn.Linear(4, 4, bias=False)
    layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, [Replicate()] * 2))
    dims = DataParallelMeshDims(replicate=("a", "b"))
    with pytest.raises(NotImplementedError, match="shard_over_replicas takes one axis of replicas"):
        fully_shard(layer, mesh=mesh, dp_mesh_dims=dims, shard_over_replicas=True)


def test_refusals():
    run_ranks(4, _refusals)
