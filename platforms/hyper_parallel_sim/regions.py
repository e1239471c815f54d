"""Which bytes of a storage a tensor covers."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Region(NamedTuple):
    """The part of a storage that a non-empty tensor covers. Offset and strides count elements."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @staticmethod
    def of(tensor: torch.Tensor) -> Region:
        return Region(int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.element_size())

    @staticmethod
    def whole(storage: torch.UntypedStorage) -> Region:
        return Region(0, (storage.nbytes(),), (1,), 1)

    @property
    def start(self) -> int:
        return self.offset * self.itemsize

    @property
    def end(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * self.itemsize

    def overlaps(self, other: Region) -> bool:
        if self.end <= other.start or other.end <= self.start:
            return False
        # Imported late: finding the platforms has to work with torch alone.
        import numpy as np
        from numpy.lib.stride_tricks import as_strided

        # numpy solves the overlap of two strided views exactly, from addresses that it never reads.
        memory = as_strided(np.zeros(1, np.uint8), (max(self.end, other.end),), (1,))
        mine, theirs = (
            as_strided(memory[r.start :], (*r.shape, r.itemsize), (*(s * r.itemsize for s in r.strides), 1))
            for r in (self, other)
        )
        return np.shares_memory(mine, theirs)
