"""The clauses that ranks check together.

Each finishes its collectives before it compares, so that a wrong result on one rank strands no other.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch.distributed import ProcessGroup

from hyper_parallel.platform.collectives import Reduction
from hyper_parallel.platform.contract.device import fill_late
from hyper_parallel.platform.contract.expect import expect, expect_equal
from hyper_parallel.platform.interface import Platform

_REDUCED = (torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64)
_MOVED = (*_REDUCED, torch.uint8, torch.int16, torch.bool)


def _data(rank: int, size: int, dtype: torch.dtype) -> torch.Tensor:
    """Return values that differ by rank and position, and are exact in every dtype."""
    values = (torch.arange(size, device="cpu") * 7 + rank * 3 + 1) % 101
    return (values % 3 == 0) if dtype is torch.bool else values.to(dtype)


def _addends(rank: int, size: int, dtype: torch.dtype) -> torch.Tensor:
    """Return one rank's terms of a sum.

    From rank 8 on most are zero, so that every partial sum is exact in bf16.
    """
    position = torch.arange(size, device="cpu")
    return ((position + rank * 3) % 7 + 1).mul(rank < 8 or position % 4096 == rank % 4096).to(dtype)


def _sum(size: int, dtype: torch.dtype, group: ProcessGroup) -> torch.Tensor:
    total = torch.zeros(size, dtype=dtype, device="cpu")
    for rank in range(group.size()):
        total += _addends(rank, size, dtype)
    return total


def _all_gather(dtype: torch.dtype, platform: Platform, group: ProcessGroup) -> None:
    size = 5
    mine = _data(group.rank(), size, dtype).to(platform.device)
    apart, in_place = mine.new_zeros(size * group.size()), mine.new_zeros(size * group.size())
    own_slice = in_place[size * group.rank() :][:size].copy_(mine)
    platform.collectives.all_gather(apart, mine, group).wait()
    platform.collectives.all_gather(in_place, own_slice, group).wait()
    expected = torch.cat([_data(rank, size, dtype) for rank in range(group.size())])
    expect_equal(apart, expected, "the output")
    expect_equal(in_place, expected, "the output, gathered in place")


def _reduce_scatter(dtype: torch.dtype, platform: Platform, group: ProcessGroup) -> None:
    size = 5
    mine = _addends(group.rank(), size * group.size(), dtype)
    input = mine.to(platform.device, copy=True)
    output = input.new_ones(size)
    platform.collectives.reduce_scatter(output, input, group).wait()
    expect_equal(output, _sum(mine.numel(), dtype, group)[size * group.rank() :][:size], "the output")
    expect_equal(input, mine, "the input afterwards")


def _all_gather_coalesced(dtypes: tuple[torch.dtype, ...], platform: Platform, group: ProcessGroup) -> None:
    pairs = list(zip((5, 1, 12), dtypes, strict=True))
    inputs = [_data(group.rank(), size, dtype).to(platform.device) for size, dtype in pairs]
    outputs = [input.new_zeros(input.numel() * group.size()) for input in inputs]
    inputs[0] = outputs[0].chunk(group.size())[group.rank()].copy_(inputs[0])
    platform.collectives.all_gather_coalesced(outputs, inputs, group).wait()
    for output, pair in zip(outputs, pairs, strict=True):
        expect_equal(output, torch.cat([_data(rank, *pair) for rank in range(group.size())]), "an output")


def _reduce_scatter_coalesced(dtype: torch.dtype, platform: Platform, group: ProcessGroup) -> None:
    mine = [_addends(group.rank(), size * group.size(), dtype) for size in (5, 1, 12)]
    inputs = [addends.to(platform.device, copy=True) for addends in mine]
    outputs = inputs[0].new_ones(18).split([5, 1, 12])
    platform.collectives.reduce_scatter_coalesced(outputs, inputs, group).wait()
    for output, input, addends in zip(outputs, inputs, mine, strict=True):
        expect_equal(output, _sum(input.numel(), dtype, group).chunk(group.size())[group.rank()], "an output")
        expect_equal(input, addends, "an input afterwards")


def _all_reduce(op: Reduction, dtype: torch.dtype, platform: Platform, group: ProcessGroup) -> None:
    tensor = _addends(group.rank(), 9, dtype).to(platform.device)
    platform.collectives.all_reduce(tensor, group, op).wait()
    largest = torch.stack([_addends(rank, 9, dtype) for rank in range(group.size())]).amax(0)
    expect_equal(tensor, _sum(9, dtype, group) if op == "sum" else largest, f"the {op}")


def _all_to_all(
    count: Callable[[int, int], int], dtype: torch.dtype, platform: Platform, group: ProcessGroup
) -> None:
    me, ranks = group.rank(), range(group.size())
    sent = [_data(me * 5 + to, count(me, to), dtype) for to in ranks]
    due = [_data(source * 5 + me, count(source, me), dtype) for source in ranks]
    input = torch.cat(sent).to(platform.device)
    output = input.new_zeros(sum(map(len, due)))
    platform.collectives.all_to_all(output, input, list(map(len, due)), list(map(len, sent)), group).wait()
    expect_equal(output, torch.cat(due), "the output")


def _broadcast(dtype: torch.dtype, platform: Platform, group: ProcessGroup) -> None:
    tensor, source = _data(group.rank(), 5, dtype).to(platform.device), group.size() - 1
    platform.collectives.broadcast(tensor, source, group).wait()
    expect_equal(tensor, _data(source, 5, dtype), "the output")


def _between_streams(platform: Platform, group: ProcessGroup) -> None:
    """Check that a collective starts after its stream's work, and that `wait` holds back another stream."""
    tensor, producer = torch.zeros(256, device=platform.device), platform.new_stream()
    producer.wait_stream(platform.current_stream())
    with platform.stream(producer):
        fill_late(tensor, 1)
        handle = platform.collectives.all_reduce(tensor, group)
    handle.wait()
    expect_equal(tensor.clone(), group.size(), "the sum")


def _several_in_flight(platform: Platform, group: ProcessGroup) -> None:
    size, collectives = group.size(), platform.collectives
    inputs = [torch.full((size,), value, device=platform.device) for value in (1.0, 2.0, 3.0)]
    outputs = [torch.zeros(length, device=platform.device) for length in (1, 1, size * size)]
    handles = [
        collectives.reduce_scatter(outputs[0], inputs[0], group),
        collectives.reduce_scatter(outputs[1], inputs[1], group),
        collectives.all_gather(outputs[2], inputs[2], group),
    ]
    for handle in reversed(handles):
        handle.wait()
    for output, expected in zip(outputs, (size, 2 * size, 3), strict=True):
        expect_equal(output, expected, "an output, waited for out of order")


def _wait_once(platform: Platform, group: ProcessGroup) -> None:
    handle = platform.collectives.all_reduce(torch.ones(1, device=platform.device), group)
    handle.wait()
    try:
        handle.wait()
    except RuntimeError:
        return
    expect(False, "a second wait() is not refused")


def _uneven(source: int, to: int) -> int:
    return (2 * source + to + 1) % 4


def _per_dtype(
    name: str, clause: Callable[..., None], dtypes: tuple[torch.dtype, ...]
) -> dict[str, Callable[[Platform, ProcessGroup], None]]:
    return {f"{name} {str(dtype).removeprefix('torch.')}": partial(clause, dtype) for dtype in dtypes}


CLAUSES: dict[str, Callable[[Platform, ProcessGroup], None]] = {
    **_per_dtype("all_gather:", _all_gather, _MOVED),
    **_per_dtype("reduce_scatter:", _reduce_scatter, _REDUCED),
    "all_gather: coalesced": partial(_all_gather_coalesced, (torch.bfloat16,) * 3),
    "all_gather: coalesced, of mixed dtypes": partial(
        _all_gather_coalesced, (torch.bfloat16, torch.bool, torch.float32)
    ),
    **_per_dtype("reduce_scatter: coalesced", _reduce_scatter_coalesced, _REDUCED[:2]),
    **_per_dtype("all_reduce: sum of", partial(_all_reduce, "sum"), _REDUCED),
    **_per_dtype("all_reduce: max of", partial(_all_reduce, "max"), _REDUCED),
    **_per_dtype("all_to_all: uneven", partial(_all_to_all, _uneven), _MOVED),
    "all_to_all: one rank sends": partial(_all_to_all, lambda source, to: 3 * (source == 0), torch.float32),
    "all_to_all: one rank receives": partial(_all_to_all, lambda source, to: 3 * (to == 0), torch.float32),
    "all_to_all: all empty": partial(_all_to_all, lambda source, to: 0, torch.float32),
    **_per_dtype("broadcast:", _broadcast, _MOVED),
    "handles: between streams": _between_streams,
    "handles: several in flight": _several_in_flight,
    "handles: wait once": _wait_once,
}
