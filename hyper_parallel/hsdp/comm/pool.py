"""Staging buffers that all units share, and the views of them, which are made once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class Staging:
    """Some bytes on the device, and the views of them that earlier users made."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.bytes = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.storage, self.nbytes = self.bytes.untyped_storage(), nbytes
        self._views: dict[Hashable, Any] = {}

    def flat(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return self.views((numel, dtype), lambda: self.bytes[: numel * dtype.itemsize].view(dtype))

    def views(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._views:
            self._views[key] = make()
        return self._views[key]


@dataclass
class Flat:
    """A flat tensor, borrowed from a pool or newly allocated."""

    tensor: torch.Tensor
    loan: tuple[Pool, Staging] | None = None

    def release(self) -> None:
        """May be called again."""
        loan, self.loan = self.loan, None
        if loan:
            loan[0].give_back(loan[1])


class Pool:
    """Buffers are taken and given back on the caller's stream, once it has waited for their last use.

    An idle one has no memory, which would add to the peak. The device's allocator caches that.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._idle: dict[int, list[Staging]] = defaultdict(list)

    def take(self, nbytes: int) -> Staging:
        if not self._idle[nbytes]:
            return Staging(nbytes, self._device)
        staging = self._idle[nbytes].pop()
        staging.storage.resize_(nbytes)
        return staging

    def give_back(self, staging: Staging) -> None:
        staging.storage.resize_(0)
        self._idle[staging.nbytes].append(staging)

    def flat(self, numel: int, dtype: torch.dtype, borrowed: bool = True) -> Flat:
        if not borrowed:
            return Flat(torch.empty(numel, dtype=dtype, device=self._device))
        staging = self.take(numel * dtype.itemsize)
        return Flat(staging.flat(numel, dtype), (self, staging))
