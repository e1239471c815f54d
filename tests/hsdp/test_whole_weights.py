"""`whole_weights` gives the unsharded model's `state_dict()`, and `load_whole_weights` takes it."""

import itertools
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from hyper_parallel import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    load_whole_weights,
    whole_weights,
)
from hyper_parallel._torch_compat import StridedShard
from hyper_parallel.hsdp.comm import joining
from hyper_parallel.hsdp.whole import whole_tensors
from hyper_parallel.layout import own_part
from tests.hsdp.reference import (
    Net,
    assert_same,
    assert_same_weights,
    batch,
    count,
    mesh_of,
    pair,
    recorded_collectives,
    shard_blocks,
    train_both,
)
from tests.hsdp.test_extensions import Wider, wrapped
from tests.legs import leg_platform
from tests.ranks import cached_mesh, run_ranks


def _awkward():
    model = Net()
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.stem.requires_grad_(False)
    model.head.gain = nn.Parameter(torch.tensor(2.0))
    model.head.ids = nn.Parameter(torch.arange(5), requires_grad=False)
    return model


def _assert_gives(model, reference, **options):
    found, expected = list(whole_weights(model, **options)), reference.state_dict()
    if options.get("to_rank", dist.get_rank()) != dist.get_rank():
        expected = {}
    assert [name for name, _ in found] == list(expected)
    for name, tensor in found:
        wanted = expected[name]
        wanted = wanted.to(options.get("dtype", wanted.dtype)) if wanted.is_floating_point() else wanted
        assert type(tensor) is torch.Tensor and not tensor.requires_grad and tensor.is_contiguous(), name
        torch.testing.assert_close(tensor, wanted, rtol=0, atol=0)
        # It is the caller's, so this reaches neither the model nor another name.
        tensor.zero_()


def _there_and_back(model, reference):
    _assert_gives(model, reference)
    _assert_gives(model, reference, dtype=torch.bfloat16, to_rank=dist.get_world_size() - 1)
    for givers in (range(dist.get_world_size()), [1]):
        with torch.no_grad():
            for tensor in (*reference.parameters(), *reference.buffers()):
                tensor.add_(1)
        load_whole_weights(model, iter(reference.state_dict().items()) if dist.get_rank() in givers else ())
        assert_same_weights(model, reference, rtol=0, atol=0)
        _assert_gives(model, reference, to_rank=0)
    load_whole_weights(model, ((name, 2 * whole) for name, whole in whole_weights(model)))
    reference.load_state_dict({name: 2 * tensor for name, tensor in reference.state_dict().items()})
    assert_same_weights(model, reference, rtol=0, atol=0)


_OPTIONS = {
    "shards": ((4,), {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}),
    "replicas": ((2, 2), {"shard_placement_fn": lambda param: Shard(-1)}),
    "one shard": ((4, 1), {}),
    "two levels": ((2, 2), {"shard_over_replicas": True, "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}),
    "offloaded": ((2, 2), {"shard_over_replicas": True, "offload_policy": CPUOffloadPolicy()}),
}


def _on_a_mesh(variant):
    (shape, options), (model, reference) = _OPTIONS[variant], pair(_awkward)
    for each in (model, reference):
        each.blocks[1].register_buffer("count", torch.tensor([3, 4], device=leg_platform().device))
        each.head.empty = nn.Parameter(each.head.bias.new_empty(0, 3))
    shard_blocks(model, mesh_of(shape), **options)(batch())
    _there_and_back(model, reference)


@pytest.mark.parametrize(
    "variant", [*list(_OPTIONS)[:-1], pytest.param("offloaded", marks=pytest.mark.every_platform)]
)
def test_tied_frozen_and_odd_weights_go_there_and_back(variant):
    run_ranks(4, _on_a_mesh, variant)


def _with_tensor_parallelism(sizes):
    def make():
        model = Net(depth=2)
        for block in model.blocks:
            block.down, block.up = nn.Linear(10, 14), nn.Linear(14, 10)
        return model

    mesh, (model, reference) = cached_mesh(*sizes), pair(make)
    for block in model.blocks:
        parallelize_module(block, mesh["tensor"], {"down": ColwiseParallel(), "up": RowwiseParallel()})
    _there_and_back(shard_blocks(model, mesh["replicate", "shard"], shard_over_replicas=True), reference)


@pytest.mark.parametrize("sizes", [(1, 2, 2), (2, 2, 2)], ids=str)
def test_tensor_parallelism_is_undone_too(sizes):
    run_ranks(4 * sizes[0], _with_tensor_parallelism, sizes)


def _other_tensors():
    model, reference = pair(lambda: Net(Wider))
    _there_and_back(shard_blocks(wrapped(model), mesh_of((2,))), reference)
    whole = torch.arange(30.0, device=leg_platform().device).view(10, 3)
    fused = distribute_tensor(whole, mesh_of((2,)), [StridedShard(0, split_factor=2)], src_data_rank=None)
    assert torch.equal(own_part(fused, whole), fused.to_local())
    assert torch.equal(dict(whole_tensors(model, [{"fused": fused}]))["fused"], whole)


def test_extensions_and_fused_projections():
    run_ranks(2, _other_tensors)


def _loading_under_kept_weights(two_levels):
    model, reference = pair()
    shard_blocks(model, mesh_of((2, 2)), reshard_after_forward=False, shard_over_replicas=two_levels)
    source = shard_blocks(Net().to(leg_platform().device), mesh_of((4,)))
    with torch.no_grad():
        model(batch())
        load_whole_weights(model, whole_weights(source))
        reference.load_state_dict({name: value.full_tensor() for name, value in source.state_dict().items()})
        assert_same(model(batch()), reference(batch()))
    train_both(model, reference, steps=1)


@pytest.mark.parametrize("two_levels", [False, True])
def test_one_model_streams_into_another_whose_next_forward_sees_it(two_levels):
    run_ranks(4, _loading_under_kept_weights, two_levels)


def _most_units_at_once():
    model, buffers, most = shard_blocks(pair(lambda: Net(depth=8))[0], mesh_of((2,))), [], 0

    class Watched(joining._Join):
        def __init__(self, *args):
            nonlocal most
            super().__init__(*args)
            buffers.append(weakref.ref(self.rows.untyped_storage()))
            most = max(most, sum(buffer() is not None for buffer in buffers))

    with mock.patch.object(joining, "_Join", Watched), recorded_collectives() as calls:
        launched = [count(calls, "all_gather") for _ in map(len, whole_weights(model))]
    return most, launched


def test_a_unit_is_one_launch_and_the_next_is_on_its_way():
    most, launched = run_ranks(2, _most_units_at_once)[0]
    # The stem has 2 tensors, each block 4, and the head 2.
    assert launched == [2] * 2 + [at for at in range(3, 11) for _ in range(4)] + [10] * 2
    assert most == 8


def _leaving_early():
    model, reference = pair()
    shard_blocks(model, mesh_of((2, 2)), shard_over_replicas=True)
    rank, expected = dist.get_rank(), reference.state_dict()
    for lengths in ([0, 3, 7, 99], [2, 2, 2, 2], [0, 0, 0, 0]):
        found = dict(itertools.islice(whole_weights(model), lengths[rank]))
        torch.testing.assert_close(found, dict(itertools.islice(expected.items(), lengths[rank])))
    try:
        for _ in whole_weights(model, to_rank=2):
            raise OSError("The disk is full.")
    except OSError:
        assert rank == 2
    failure = MemoryError("no room") if rank == 1 else None
    with pytest.raises((MemoryError, RuntimeError), match="no room"):
        for at, _ in enumerate(whole_weights(model)):
            if at == 0 and failure:
                mock.patch.object(joining, "build_rs_plan", side_effect=failure).start()
    mock.patch.stopall()
    train_both(model, reference, steps=1)


@pytest.mark.every_platform
def test_leaving_early_or_failing_on_one_rank_hangs_nobody():
    run_ranks(4, _leaving_early, timeout=90)


def _refusals():
    model, reference = pair(_awkward)
    with pytest.raises(ValueError, match="has no unit"):
        whole_weights(model)
    shard_blocks(model, mesh_of((2,)))
    for options, words in [
        ({"dtype": torch.int8}, "a floating dtype"),
        ({"to_rank": 2}, "a rank that holds a part"),
        ({"to_rank": dist.get_rank()}, "Ranks disagree"),
    ]:
        with pytest.raises(ValueError, match=words):
            whole_weights(model, **options)
    hook = model.stem.register_forward_hook(lambda *_: whole_weights(model))
    with hook, pytest.raises(RuntimeError, match="is in a forward or backward"):
        model(batch())

    zeros = {name: torch.zeros_like(tensor) for name, tensor in reference.state_dict().items()}
    for given, words in [
        (zeros | {"extra": torch.ones(1)}, "no tensor named extra"),
        (
            zeros | ({"head.bias": torch.ones(4)} if dist.get_rank() else {}),
            r"head.bias has the shape \(4,\)",
        ),
        (model.state_dict(), "For shards, use load_state_dict"),
        (list(zeros.items())[1:], "was not given stem.weight"),
        (list(zeros.items())[:: 1 if dist.get_rank() else -1], "Give them one order"),
    ]:
        with pytest.raises(ValueError, match=words):
            load_whole_weights(model, given)
    assert_same_weights(model, reference, rtol=0, atol=0)
    with pytest.raises(ValueError, match="was not given stem.weight"):
        load_whole_weights(model, iter(()))
    load_whole_weights(model, {"head.bias": zeros["head.bias"]}, strict=False)
    assert not model.head.bias.full_tensor().any() and model.head.weight.full_tensor().any()
    del zeros["blocks.2.up.weight"]
    load_whole_weights(model, zeros)
    assert not any(tensor.any() for _, tensor in whole_weights(model))


def test_what_does_not_fit_is_refused_on_every_rank_before_a_weight_changes():
    run_ranks(2, _refusals)
