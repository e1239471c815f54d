"""Strided copies between flat buffers, merged so that a thousand regular pieces cost one kernel."""

from __future__ import annotations

from dataclasses import dataclass

from hyper_parallel.layout.blocks import Shape


@dataclass(frozen=True, slots=True)
class StridedCopy:
    """A copy between two flat buffers. Each side has an offset and strides, as in `Tensor.as_strided`."""

    size: Shape
    source_offset: int
    source_strides: Shape
    target_offset: int
    target_strides: Shape

    @classmethod
    def run(cls, length: int, source_offset: int, target_offset: int) -> StridedCopy:
        """Describe a copy of `length` contiguous elements."""
        return cls((length,), source_offset, (1,), target_offset, (1,))

    def reversed(self) -> StridedCopy:
        return StridedCopy(
            self.size, self.target_offset, self.target_strides, self.source_offset, self.source_strides
        )


def merge_copies(copies: list[StridedCopy]) -> list[StridedCopy]:
    """Return fewer copies that do the same. Evenly spaced ones of one shape merge, with an extra dim."""
    copies = [copy for copy in copies if 0 not in copy.size]
    while len(merged := _merge_once(copies)) < len(copies):
        copies = merged
    return [_simplified(copy) for copy in copies]


def _merge_once(copies: list[StridedCopy]) -> list[StridedCopy]:
    merged, index = [], 0
    while index < len(copies):
        first, count = copies[index], 1
        step = _step(first, copies[index + 1]) if index + 1 < len(copies) else None
        if step is None:
            merged.append(first)
        else:
            while (
                index + count < len(copies) and _step(*copies[index + count - 1 : index + count + 1]) == step
            ):
                count += 1
            merged.append(
                StridedCopy(
                    (count, *first.size),
                    first.source_offset,
                    (step[0], *first.source_strides),
                    first.target_offset,
                    (step[1], *first.target_strides),
                )
            )
        index += count
    return merged


def _step(a: StridedCopy, b: StridedCopy) -> tuple[int, int] | None:
    step = b.source_offset - a.source_offset, b.target_offset - a.target_offset
    alike = (a.size, a.source_strides, a.target_strides) == (b.size, b.source_strides, b.target_strides)
    return step if alike and min(step) > 0 else None


def _simplified(copy: StridedCopy) -> StridedCopy:
    """Drop the dims of size 1, and join the dims that are contiguous on both sides."""
    dims: list[tuple[int, int, int]] = []
    given = zip(copy.size, copy.source_strides, copy.target_strides, strict=True)
    for n, source, target in sorted((dim for dim in given if dim[0] > 1), key=lambda dim: -dim[1]):
        if dims and dims[-1][1:] == (n * source, n * target):
            n *= dims.pop()[0]
        dims.append((n, source, target))
    size, source_strides, target_strides = zip(*dims or [(1, 1, 1)], strict=True)
    return StridedCopy(size, copy.source_offset, source_strides, copy.target_offset, target_strides)
