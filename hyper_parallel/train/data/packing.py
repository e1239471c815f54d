"""Cutting the cached tokens into spans, holding some out, and packing the spans into sequences."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from hyper_parallel.train.data.cache import Document, TokenCache

_SPANS_PER_READ = 1024
_SPANS_PACKED_TOGETHER = 4096


class Span(NamedTuple):
    """Tokens in the cache. Its inputs are all but the last, and its targets all but the first."""

    start: int
    end: int
    valid_tokens: int

    @property
    def length(self) -> int:
        return self.end - self.start - 1


@dataclass(frozen=True)
class Packing:
    seq_len: int
    joins_texts: bool
    """Texts are cut as one stream, whatever their borders."""
    shares_sequences: bool
    """Short spans lie side by side. If not, each is padded."""
    held_out_fraction: float


@dataclass
class Losses:
    """Of the documents that are packed whole."""

    cut: int = 0
    left_out: int = 0


def cut_spans(cache: TokenCache, packing: Packing, losses: Losses) -> Iterator[tuple[int, Span]]:
    """Each with its file's number. Spans with no token that counts are left out."""
    for is_whole, documents in groupby(cache.documents(), lambda document: document.is_whole):
        if is_whole:
            yield from _whole_spans(cache, documents, packing.seq_len, losses)
        elif packing.joins_texts:
            yield from _stream_spans(cache, documents, packing.seq_len)
        else:
            for document in documents:
                yield from _stream_spans(cache, [document], packing.seq_len)


def kept_for_training(spans_by_file: Counter[int], fraction: float) -> dict[int, int]:
    """How many spans of each file. The rest, at its end, is held out."""
    total, seen, kept = spans_by_file.total(), 0, {}
    for file, count in spans_by_file.items():
        held_out = int((seen + count) * fraction) - int(seen * fraction)
        is_large = fraction and count > 1 and 20 * count >= total
        kept[file], seen = count - max(held_out, 1 if is_large else 0), seen + count
    if fraction and total > 1 and sum(kept.values()) == total:
        kept[file] -= 1
    return kept


def pack(spans: Iterable[Span], packing: Packing) -> Iterator[list[Span]]:
    """Best fit, from the longest down, within each stretch of spans: memory does not grow with the data."""
    spans = iter(spans)
    while stretch := list(islice(spans, _SPANS_PACKED_TOGETHER)):
        sequences: list[list[Span]] = []
        rooms: list[tuple[int, int]] = []
        for span in sorted(stretch, key=lambda span: -span.length):
            if (best := bisect_left(rooms, (span.length, 0))) < len(rooms):
                room, number = rooms.pop(best)
            else:
                room, number = packing.seq_len, len(sequences)
                sequences.append([])
            sequences[number].append(span)
            if packing.shares_sequences and room > span.length:
                insort(rooms, (room - span.length, number))
        yield from sorted(map(sorted, sequences))


def _whole_spans(
    cache: TokenCache, documents: Iterable[Document], seq_len: int, losses: Losses
) -> Iterator[tuple[int, Span]]:
    for start, whole_end, file, _ in documents:
        end = min(whole_end, start + seq_len + 1)
        valid = int(np.count_nonzero(cache.learnt(start + 1, end))) if end > start + 1 else 0
        losses.cut, losses.left_out = losses.cut + (end < whole_end), losses.left_out + (not valid)
        if valid:
            yield file, Span(start, end, valid)


def _stream_spans(
    cache: TokenCache, documents: Iterable[Document], seq_len: int
) -> Iterator[tuple[int, Span]]:
    """Every token but the first is the target of one span, which belongs to the file that it ends in."""
    start = end = -1
    for file, of_file in groupby(documents, lambda document: document.file):
        for document in of_file:
            start, end = document.start if start < 0 else start, document.end
        full = start + max(0, end - 1 - start) // seq_len * seq_len
        yield from ((file, span) for span in _equal_spans(cache, start, full + 1, seq_len))
        start = full
    yield from ((file, span) for span in _equal_spans(cache, start, end, seq_len))


def _equal_spans(cache: TokenCache, start: int, end: int, seq_len: int) -> Iterator[Span]:
    for block in range(start, end - 1, seq_len * _SPANS_PER_READ):
        targets = cache.learnt(block + 1, min(block + 1 + seq_len * _SPANS_PER_READ, end))
        for offset in range(0, len(targets), seq_len):
            if valid := int(np.count_nonzero(targets[offset : offset + seq_len])):
                yield Span(block + offset, min(block + offset + seq_len + 1, end), valid)
