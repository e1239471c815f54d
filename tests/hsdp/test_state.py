"""HSDPState and buckets, without the hooks that normally drive them."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from hyper_parallel import MixedPrecisionPolicy, fully_shard
from hyper_parallel.hsdp import HSDPState, build_rs_plan
from hyper_parallel.hsdp.comm.plan import ParamSpec, plan_gathers, plan_grads
from hyper_parallel.platform import Capabilities
from tests.hsdp.reference import (
    MESHES,
    Net,
    assert_same_grads,
    assert_same_weights,
    backward_both,
    batch,
    count,
    mesh_of,
    pair,
    recorded_collectives,
)
from tests.ranks import run_ranks


def _twice(action):
    action()
    action()


def _transitions(shape):
    model, reference = pair()
    state = HSDPState(model, mesh=mesh_of(shape))

    def expect(unsharded):
        assert state.is_unsharded == unsharded
        assert all(isinstance(param, DTensor) != unsharded for param in model.parameters())
        assert_same_weights(model, reference)

    _twice(state.shard)
    _twice(state.wait_for_unsharded)
    expect(False)
    for start in (state.unshard, state.prefetch, lambda: state.unshard(async_op=True)):
        with recorded_collectives() as calls:
            _twice(start)
            assert state.is_unsharded == (start == state.unshard)
            _twice(state.wait_for_unsharded)
            _twice(start)
        expect(True)
        assert count(calls, "all_gather") == 1
        _twice(state.shard)
        expect(False)
    state.prefetch()
    state.shard()
    expect(False)

    for micro_batch, sync in enumerate([False, True, True]):
        _twice(lambda sync=sync: state.set_requires_grad_sync(sync))
        state.unshard()
        backward_both(model, reference, micro_batch)
        for param in model.parameters():
            _twice(lambda param=param: state.set_grad_ready(param))
        state.shard()
        with recorded_collectives() as calls:
            _twice(state.reduce_grads)
        assert count(calls, "reduce_scatter") == sync
    assert_same_grads(model, reference)

    state.unshard()
    model(batch()).sum().backward()
    state.set_grad_ready(model.head.weight)
    state.shard()
    _twice(state.zero_grads)
    state.reduce_grads()
    assert all(param.grad is None for param in model.parameters())
    with pytest.raises(ValueError, match="does not belong"):
        state.set_grad_ready(reference.head.weight)


@pytest.mark.every_platform
@pytest.mark.parametrize("shape", MESHES, ids=str)
def test_every_transition_twice_over(shape):
    run_ranks(4, _transitions, shape)


def _unsharding_while_a_peer_is_away(signal):
    model, reference = pair()
    fully_shard(model, mesh=mesh_of((2, 2)))
    # Rank 1 does not start before rank 0 has returned, so a blocking unshard would never end.
    deadline = time.monotonic() + 30
    while dist.get_rank() == 1 and not signal.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    handle = model.unshard(async_op=True)
    if dist.get_rank() == 0:
        signal.touch()
    _twice(handle.wait)
    assert not isinstance(model.head.weight, DTensor)
    assert_same_weights(model, reference)


def test_an_asynchronous_unshard_waits_for_nobody(tmp_path):
    run_ranks(4, _unsharding_while_a_peer_is_away, tmp_path / "returned")


def _specs(*sizes):
    return tuple(ParamSpec.under(MixedPrecisionPolicy(), build_rs_plan([n], 2), torch.float32) for n in sizes)


@pytest.mark.parametrize(
    ("bucket_bytes", "expected"),
    [
        (None, [(5, 4, 3, 2, 1, 0)]),
        (0, [(5,), (4,), (3,), (2,), (1,), (0,)]),
        (120, [(5, 4, 3), (2,), (1, 0)]),
        (119, [(5, 4), (3,), (2,), (1, 0)]),
    ],
)
def test_buckets_fill_by_a_running_total_of_bytes(bucket_bytes, expected):
    (plan,) = plan_grads(_specs(10, 10, 100, 10, 9, 10), 0b111111, bucket_bytes, Capabilities())
    assert [bucket.members for bucket in plan.buckets] == expected
    assert [bucket.start for bucket in plan.buckets] + [75] == [0] + [bucket.end for bucket in plan.buckets]


def test_large_parameters_are_gathered_in_place_and_small_ones_packed():
    plans = plan_gathers(_specs(10, 1000, 7, 2000), Capabilities(pack_below_bytes=4000))
    assert [(plan.members, plan.packed_row) for plan in plans] == [((0, 2), 9), ((1, 3), 0)]
    assert all(offset % 16 == 0 for plan in plans for offset in plan.offsets)


def test_large_even_gradients_are_sent_from_where_they_lie():
    (plan,) = plan_grads(_specs(10, 1000, 1001, 2000), 0b1111, None, Capabilities(pack_below_bytes=4000))
    assert [scatter.members for scatter in plan.buckets[0].scatters] == [(3,), (1,), (2, 0)]


def _buckets_leave_as_they_fill():
    model, reference = pair(lambda: nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(6))))
    fully_shard(model, mesh=mesh_of((2, 2)), bucket_bytes=800)
    with recorded_collectives() as calls:

        def note(module, args, output):
            output.register_hook(lambda grad: calls.append(("layer", 0)))

        for layer in model:
            layer.register_forward_hook(note)
        backward_both(model, reference)
    names = [name for name, _ in calls if name not in ("all_gather", "broadcast")]
    assert names == ["layer", "layer", "reduce_scatter"] * 3 + ["all_reduce"]
    assert_same_grads(model, reference)
    assert len({param.grad.to_local().untyped_storage().data_ptr() for param in model.parameters()}) == 1


def test_buckets_leave_as_they_fill_and_share_one_all_reduce():
    run_ranks(4, _buckets_leave_as_they_fill)


def _large_parameters(width, bucket_bytes):
    def make():
        return Net(lambda: nn.Sequential(nn.Linear(10, width), nn.Tanh(), nn.Linear(width, 10)), depth=2)

    model, reference = pair(make)
    fully_shard(model, mesh=mesh_of((4,)), bucket_bytes=bucket_bytes)
    model.unshard()
    assert_same_weights(model, reference, rtol=0, atol=0)
    backward_both(model, reference)
    assert_same_grads(model, reference)


@pytest.mark.every_platform
@pytest.mark.parametrize(("width", "bucket_bytes"), [(30001, 2**20), (30000, None)])
def test_large_parameters(width, bucket_bytes):
    run_ranks(4, _large_parameters, width, bucket_bytes)
