"""Staging buffers that are used again and again, so that the steady state allocates none."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

T = TypeVar("T")

# A larger buffer that a step needs only once would sit idle just when the activations peak.
_ALWAYS_KEEP_BYTES = 64 * 2**20


class Staging:
    """Some bytes on the device, and the views of them that earlier users made."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.bytes = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.nbytes = nbytes
        self.large_uses = 0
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
    """Buffers are taken and given back on the caller's stream, once it has waited for their last use."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._idle: list[Staging] = []

    def take(self, nbytes: int) -> Staging:
        self._idle.sort(key=lambda staging: staging.nbytes)
        staging = next((staging for staging in self._idle if staging.nbytes >= nbytes), None)
        if staging is not None:
            self._idle.remove(staging)
        else:
            # Replace a buffer that is too small, so that there are never more than are in use at once.
            del self._idle[-1:]
            staging = Staging(nbytes, self._device)
        staging.large_uses += 2 * nbytes > staging.nbytes
        return staging

    def flat(self, numel: int, dtype: torch.dtype, borrowed: bool = True) -> Flat:
        if not borrowed:
            return Flat(torch.empty(numel, dtype=dtype, device=self._device))
        staging = self.take(numel * dtype.itemsize)
        return Flat(staging.flat(numel, dtype), (self, staging))

    def give_back(self, staging: Staging) -> None:
        self._idle.append(staging)

    def clear(self) -> None:
        self._idle.clear()

    def trim(self) -> None:
        """At the end of a step: free the large buffers that it hardly used."""
        self._idle = [s for s in self._idle if s.nbytes <= _ALWAYS_KEEP_BYTES or s.large_uses > 1]
        for staging in self._idle:
            staging.large_uses = 0
