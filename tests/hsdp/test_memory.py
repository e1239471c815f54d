"""What is gathered when, which collectives run, and what memory stays."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hyper_parallel import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from hyper_parallel.hsdp.comm import context
from tests.hsdp.reference import (
    Block,
    Net,
    assert_same_grads,
    backward_both,
    batch,
    count,
    is_gathered,
    mesh_of,
    pair,
    recorded_collectives,
    sgd,
    shard_blocks,
    train_both,
)
from tests.ranks import run_ranks


def _checkpointed(reentrant):
    class Checkpointed(Net):
        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
            return self.head(x)

    return Checkpointed(depth=5)


def _gathered_units(reentrant):
    model = shard_blocks(pair(lambda: _checkpointed(reentrant))[0], mesh_of((2,)))
    seen = []

    def note(*_):
        seen.append((is_gathered(model), [at for at, block in enumerate(model.blocks) if is_gathered(block)]))

    for block in model.blocks:
        block.down.register_forward_pre_hook(lambda *_: note() if forward else None)
        block.up.register_full_backward_hook(note)
    for _ in range(2):
        seen.clear()
        with recorded_collectives() as calls:
            forward = True
            loss = model(batch()).sum()
            forward = False
            note()
            loss.backward()
            note()
    return seen, count(calls, "all_gather"), count(calls, "reduce_scatter")


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_only_the_current_the_enclosing_and_the_next_unit_are_gathered(reentrant):
    seen, gathers, scatters = run_ranks(2, _gathered_units, reentrant)[0]
    forward, backward = [[0, 1], [1, 2], [2, 3], [3, 4], [4]], [[3, 4], [2, 3], [1, 2], [0, 1], [0]]
    assert seen == [(True, blocks) for blocks in [*forward, [], *backward]] + [(False, [])]
    assert (gathers, scatters) == (11, 6)


def _collectives_of_a_step(shape, setter, options):
    model, reference = pair()
    train_both(shard_blocks(model, mesh_of(shape), **options), reference, steps=1)
    with recorded_collectives() as calls:
        for last in (False, False, True):
            if setter:
                getattr(model, setter)(last)
            backward_both(model, reference, last)
    assert_same_grads(model, reference)
    return [count(calls, name) for name in ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")]


@pytest.mark.parametrize(
    ("shape", "setter", "options", "expected"),
    [
        ((2, 2), None, {}, [21, 12, 12, 0]),
        ((2, 2), "set_requires_all_reduce", {}, [21, 12, 4, 0]),
        ((2, 2), "set_requires_gradient_sync", {}, [21, 4, 4, 0]),
        ((2, 2), "set_reshard_after_backward", {"reshard_after_forward": False}, [4, 12, 12, 0]),
        ((4,), None, {"reshard_after_forward": True}, [24, 12, 0, 0]),
        ((4,), None, {"reshard_after_forward": 2}, [12, 12, 0, 12]),
        ((4, 1), "set_requires_all_reduce", {}, [0, 0, 4, 0]),
    ],
    ids=str,
)
def test_collectives_of_three_micro_batches(shape, setter, options, expected):
    assert run_ranks(4, _collectives_of_a_step, shape, setter, options)[0] == expected


def _weights_in_their_shards(options):
    model, reference = pair()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    reference.blocks[1].up.weight = reference.blocks[0].up.weight
    shard_blocks(model, mesh_of((2, 1)), **options)
    address, found = model.blocks[1].up.weight.to_local().data_ptr(), set()
    model.blocks[1].up.register_forward_pre_hook(
        lambda layer, _: found.add(layer.weight.data_ptr() == address)
    )
    if "mp_policy" in options:
        model(batch()).sum().backward()
    else:
        train_both(model, reference)
    return found


@pytest.mark.every_platform
@pytest.mark.parametrize(
    ("options", "is_in_place"),
    [
        ({}, True),
        ({"reshard_after_forward": True, "bucket_bytes": 0}, True),
        ({"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}, False),
        ({"offload_policy": CPUOffloadPolicy()}, False),
    ],
    ids=["plain", "in buckets", "cast", "offloaded"],
)
def test_with_one_shard_the_forward_reads_the_shard_itself(options, is_in_place):
    assert run_ranks(2, _weights_in_their_shards, options) == [{is_in_place}] * 2


def _changes_of_a_weight_in_its_shard():
    model, reference = pair()
    shard_blocks(model, mesh_of((2, 1)))
    train_both(model, reference, steps=1)

    old = weakref.ref(model.blocks[0].up.weight.to_local().untyped_storage())
    for each in (model, reference):
        each.load_state_dict({name: 2 * value for name, value in each.state_dict().items()}, assign=True)
    train_both(model, reference, steps=2)
    gc.collect()
    assert old() is None

    loss = model(batch()).sum()
    with torch.no_grad():
        model.blocks[1].up.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation: blocks.1.up.weight"):
        loss.backward()

    model.unshard()
    torch.nn.init.zeros_(model.head.weight)
    with pytest.warns(UserWarning, match="head.weight was changed in place"):
        model.reshard()

    table, plain = pair(lambda: torch.nn.Linear(3, 3))
    table.forward = lambda: table.weight
    fully_shard(table, mesh=mesh_of((2, 1)), reshard_after_forward=True)
    torch.testing.assert_close(table(), plain.weight)


def test_changes_of_a_weight_that_lies_in_its_shard_are_followed_or_reported():
    run_ranks(2, _changes_of_a_weight_in_its_shard)


def _live_bytes():
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    return len(tensors), sum({id(s): s.nbytes() for s in [t.untyped_storage() for t in tensors]}.values())


def _long_run():
    policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)
    model = shard_blocks(pair(lambda: Net(Block, 2))[0], mesh_of((2,)), mp_policy=policy)
    optimizer = sgd(model)

    def run(steps):
        for step in range(steps):
            model(batch(step)).square().mean().backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()

    run(6)
    before = _live_bytes()
    gc.disable()
    try:
        with mock.patch.object(context, "Staging", lambda *_: pytest.fail("a new staging buffer")):
            run(200)
        # Nothing may be left for the collector either: until it ran, that would be memory in use.
        assert gc.collect() == 0
    finally:
        gc.enable()
    assert _live_bytes() == before


def test_memory_is_flat_and_no_staging_is_allocated_over_200_steps():
    run_ranks(2, _long_run, fresh=True)


def test_an_idle_staging_buffer_keeps_its_views_but_no_memory():
    buffers = context.Pool(torch.device("cpu"))
    first = buffers.flat(256, torch.float32)
    first.release()
    assert not first.tensor.untyped_storage().nbytes()
    second, third = buffers.flat(256, torch.float32), buffers.flat(256, torch.float32)
    assert second.tensor is first.tensor and third.tensor is not first.tensor
    assert second.tensor.untyped_storage().nbytes() == 1024


def _dropped_model():
    model, reference = pair()
    train_both(shard_blocks(model, mesh_of((2,))), reference, steps=1)
    model(batch())
    alive = [weakref.ref(module) for module in model.modules()]
    del model
    gc.collect()
    assert not any(module() for module in alive)


def test_a_dropped_model_is_freed():
    run_ranks(2, _dropped_model)
