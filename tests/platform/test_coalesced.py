"""gloo's own coalesced all-gather corrupts the heap now and then, so no platform may reach it."""

import contextlib
import itertools

import torch
import torch.distributed as dist

from hyper_parallel import get_platform
from hyper_parallel.platform.coalesced import CoalescingCollectives
from tests.ranks import run_ranks


def _unreachable(*args):
    raise AssertionError("gloo's coalesced all-gather was called.")


def _gather(collectives):
    sizes = (3, 0, 5)
    outputs = [torch.zeros(2 * size) for size in sizes]
    inputs = [torch.arange(size) + 10.0 * size + 100 * dist.get_rank() for size in sizes]
    collectives.all_gather_coalesced(outputs, inputs, dist.group.WORLD).wait()
    assert [output.tolist() for output in outputs] == [
        [30, 31, 32, 130, 131, 132],
        [],
        [50, 51, 52, 53, 54, 150, 151, 152, 153, 154],
    ]


def _gather_everywhere():
    with torch.library._scoped_library("c10d", "IMPL") as library:
        library.impl("allgather_into_tensor_coalesced_", _unreachable, "CPU", allow_override=True)
        _gather(CoalescingCollectives(frozenset({torch.float32})))
        for name, is_checked in itertools.product(("cpu", "sim", "sim-cuda", "sim-ascend"), (False, True)):
            platform = get_platform(name)
            with platform.checking() if is_checked else contextlib.nullcontext():
                _gather(platform.collectives)


def test_no_platform_calls_the_coalesced_all_gather_of_gloo():
    run_ranks(2, _gather_everywhere, fresh=True)
