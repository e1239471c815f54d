"""Helpers for elementwise work on shards. It is done in fp32 and rounded once, so sharding changes no bit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from hyper_parallel._torch_compat import foreach_copy_
from hyper_parallel.layout import Block
from hyper_parallel.platform import Kernels
from hyper_parallel.platform.lookup import platform_for

PASS_BYTES_PER_ELEMENT = 16
"""The most bytes that one round of foreach kernels allocates for each element."""


def pass_elements(budget_bytes: int, kernels: Kernels) -> int:
    """Return the most elements to give one foreach call, so that its temporaries fit the memory budget."""
    return min(kernels.pass_elements, max(2**14, budget_bytes // 8 // PASS_BYTES_PER_ELEMENT))


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def cut(tensor: torch.Tensor, limit: int) -> list[torch.Tensor]:
    """Split `tensor` into views of at most `limit` elements."""
    if tensor.numel() <= limit:
        return [tensor]
    origin = (0,) * tensor.dim()
    return [block.of(tensor) for block in Block(origin, tuple(tensor.shape), origin).cut(limit)]


def runs(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    """Yield slices of `sizes` that each add up to at most `limit`. A larger item gets a slice of its own."""
    start, total = 0, 0
    for index, size in enumerate(sizes):
        if total + size > limit and index > start:
            yield slice(start, index)
            start, total = index, 0
        total += size
    yield slice(start, len(sizes))


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    is_on_one_device = all(t.device == s.device for t, s in zip(targets, sources, strict=True))
    if is_on_one_device and not _is_pinned(targets[0], sources[0]):
        foreach_copy_(list(targets), list(sources))
    else:
        # Between devices, torch-npu's foreach copy ignores dtypes and strides.
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def select_lines(source: torch.Tensor, dim: int, index: torch.Tensor, out: torch.Tensor) -> None:
    """Gather rows or columns into `out`, as `torch.gather` does, but with an `index` that broadcasts."""
    if dim < out.dim() - 1 and index.numel() == index.size(dim) == out.size(dim) and out.is_contiguous():
        torch.index_select(source, dim, index.flatten(), out=out)
    else:
        torch.gather(source, dim, index.expand_as(out), out=out)


def _is_pinned(*tensors: torch.Tensor) -> bool:
    """Whether any of the tensors is in pinned host memory."""
    may_be = tensors[0].is_cpu and platform_for("cpu").capabilities.pinned_memory
    return may_be and any(tensor.is_pinned() for tensor in tensors)


def converted(tensors: Sequence[torch.Tensor], like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return each tensor in the dtype and on the device of its counterpart in `like`, copying if needed."""
    results, sources, targets = list(tensors), [], []
    for index, (tensor, partner) in enumerate(zip(tensors, like, strict=True)):
        if tensor.dtype != partner.dtype or tensor.device != partner.device:
            results[index] = torch.empty_like(partner)
            sources.append(tensor)
            targets.append(results[index])
    if targets:
        copy_all(targets, sources)
    return results


@contextmanager
def updating(
    weights: Sequence[torch.Tensor], masters: Sequence[torch.Tensor | None]
) -> Iterator[list[torch.Tensor]]:
    """Yield fp32 or wider versions of `weights` to update in place, and round them back on exit.

    An fp32 or fp64 weight is yielded as it is. For a narrower one, this yields its master weight or a copy.
    """
    working, narrow, wide, fresh = list(weights), [], [], []
    for index, (weight, master) in enumerate(zip(weights, masters, strict=True)):
        if weight.element_size() >= 4:
            continue
        if master is None:
            working[index] = torch.empty_like(weight, dtype=torch.float32)
            fresh.append(index)
        else:
            # A weight that differs from its rounded master was loaded or edited since, and replaces it.
            working[index] = torch.where(master.to(weight.dtype) == weight, master, weight, out=master)
        narrow.append(weight)
        wide.append(working[index])
    if fresh:
        foreach_copy_([working[index] for index in fresh], [weights[index] for index in fresh])
    yield working
    if narrow:
        foreach_copy_(narrow, wide)
