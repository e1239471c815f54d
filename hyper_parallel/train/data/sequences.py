"""Cutting the cached tokens into sequences, and stacking those into batches."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from hyper_parallel.train.data.cache import TokenCache, exclusively, partial_of, reading_cache
from hyper_parallel.train.files import sync

IGNORED = -100
"""The target of a position that does not count in the loss."""

_ENTRY = struct.Struct("<3q")
_SEQUENCES_PER_READ = 1024


@dataclass(frozen=True)
class Span:
    """A sequence in the cache. Its inputs are all but the last token, its targets all but the first."""

    start: int
    end: int
    valid_tokens: int


@dataclass(frozen=True)
class Batch:
    inputs: torch.Tensor
    targets: torch.Tensor


@dataclass(frozen=True)
class Sequences:
    """A range of the sequences that an index file lists."""

    cache: TokenCache
    index: Path
    seq_len: int
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def part(self, start: int, end: int) -> Sequences:
        return replace(self, numbers=self.numbers[start:end])

    def spans(self, positions: Sequence[int]) -> list[Span]:
        spans = []
        with reading_cache(self.index), open(self.index, "rb", buffering=0) as file:
            for position in positions:
                file.seek(self.numbers[position] * _ENTRY.size)
                spans.append(Span(*_ENTRY.unpack(file.read(_ENTRY.size))))
        return spans

    def batch(self, spans: Sequence[Span], rows: int) -> Batch:
        """`spans`, padded to `rows` full sequences. Padding comes last, so causal attention hides it."""
        inputs = np.zeros((rows, self.seq_len), np.int64)
        targets = np.full((rows, self.seq_len), IGNORED, np.int64)
        for row, span in enumerate(spans):
            tokens, learnt = self.cache.read(span.start, span.end)
            inputs[row, : len(tokens) - 1] = tokens[:-1]
            targets[row, : len(tokens) - 1] = np.where(learnt[1:], tokens[1:], IGNORED)
        return Batch(torch.from_numpy(inputs), torch.from_numpy(targets))


def cut_sequences(cache: TokenCache, seq_len: int, packing: bool) -> Sequences:
    """Every token that counts is the target of one sequence; sequences with no such token are left out."""
    index = cache.folder / f"sequences-{seq_len}-{'packed' if packing else 'single'}"
    with exclusively(cache.folder):
        if not _is_whole(index):
            partial = partial_of(index)
            with open(partial, "wb") as file:
                start = 0
                for end in [cache.facts.tokens] if packing else cache.document_ends():
                    file.writelines(_entries(cache, start, end, seq_len))
                    start = end
            sync(partial)
            # Another host may have been faster, and be reading its file.
            if not _is_whole(index):
                partial.replace(index)
            partial.unlink(missing_ok=True)
    return Sequences(cache, index, seq_len, range(index.stat().st_size // _ENTRY.size))


def _is_whole(index: Path) -> bool:
    return index.exists() and index.stat().st_size > 0 and index.stat().st_size % _ENTRY.size == 0


def _entries(cache: TokenCache, start: int, end: int, seq_len: int) -> Iterator[bytes]:
    for block in range(start, end - 1, seq_len * _SEQUENCES_PER_READ):
        targets = cache.learnt(block + 1, min(block + 1 + seq_len * _SEQUENCES_PER_READ, end))
        for offset in range(0, len(targets), seq_len):
            if valid := np.count_nonzero(targets[offset : offset + seq_len]):
                yield _ENTRY.pack(block + offset, min(block + offset + seq_len + 1, end), valid)
