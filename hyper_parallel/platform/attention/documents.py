"""The bounds of the documents in a batch. The host keeps a copy, so attention never reads the device."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from hyper_parallel.platform.transfers import upload


class Documents:
    """The bounds of the documents in a batch whose sequences are laid end to end, like `cu_seqlens`.

    `on_host` and `on_device` are padded with the last bound to a length of tokens + 1, so that new bounds
    cause no recompilation. This is not a dataclass, since HSDP would move its fields to the device.
    """

    def __init__(self, bounds: Sequence[int], device: torch.device) -> None:
        """`bounds` rises from 0 to the number of tokens, and includes the start of every sequence."""
        self.on_host = torch.full((bounds[-1] + 1,), bounds[-1], dtype=torch.int32, device="cpu")
        self.on_host[: len(bounds)] = torch.tensor(bounds, dtype=torch.int32, device="cpu")
        self.on_device = upload(self.on_host, device)

    @staticmethod
    def of_rows(count: int, length: int, device: torch.device) -> Documents:
        """Return the documents of a batch in which each sequence is one document."""
        return Documents(range(0, count * length + 1, length), device)

    @staticmethod
    def of_positions(positions: Tensor, device: torch.device) -> Documents:
        """Return documents that start wherever `positions`, of shape (sequences, length), does not rise.

        If `positions` is on the device, the host waits for it.
        """
        on_host = positions.cpu()
        starts = on_host.diff(dim=1, prepend=on_host[:, :1]) <= 0
        return Documents([*starts.flatten().nonzero().flatten().tolist(), starts.numel()], device)

    def starts_in_rows(self, length: int) -> Tensor:
        """Return where each token's document starts in its sequence, as a (sequences, `length`) tensor."""
        bounds = self.on_device
        places = torch.arange(len(bounds) - 1, dtype=bounds.dtype, device=bounds.device)
        starts = bounds.index_select(0, torch.searchsorted(bounds, places, right=True) - 1)
        return starts.long().view(-1, length) % length

    def in_chunks(self, size: int) -> Documents:
        """Cut each document every `size` tokens."""
        bounds = read_bounds(self.on_host)
        starts = [at for start, end in pairwise(bounds) for at in range(start, end, size)]
        return Documents([*starts, bounds[-1]], self.on_device.device)


def read_bounds(on_host: Tensor) -> tuple[int, ...]:
    """Return the bounds in `Documents.on_host`, without the repeats of the last."""
    return tuple(on_host[: int(torch.searchsorted(on_host, len(on_host) - 1)) + 1].tolist())
