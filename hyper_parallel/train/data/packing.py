"""Cached tokens to sequences: cut into spans, some held out, the rest packed, and all listed in an index."""

from __future__ import annotations

import json
import struct
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from hyper_parallel.train.data.cache import Document, TokenCache
from hyper_parallel.train.data.cache_folder import build_once, reading_cache
from hyper_parallel.train.data.sequences import Row, Span

_SPANS_PER_READ = 1024
_SPANS_PACKED_TOGETHER = 4096
_SPAN, _ROW = struct.Struct("<3q"), struct.Struct("<2q")
_PARTS = ("training", "validation")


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
    """Counts the documents with a mask that were truncated, or dropped since no token was left to learn."""

    cut: int = 0
    left_out: int = 0


@dataclass(frozen=True)
class PackedSequences:
    """The packed sequences of a token cache, read from two index files.

    `.spans` lists the token ranges, and `.rows` has each sequence's first range and its number of ranges.
    """

    store: TokenCache
    index: Path
    count: int
    files: int

    def __len__(self) -> int:
        return self.count

    def rows(self, numbers: Iterable[int]) -> list[Row]:
        rows, paths = [], [self.index.with_suffix(suffix) for suffix in (".rows", ".spans")]
        with reading_cache(self.index), open(paths[0], "rb", 0) as firsts, open(paths[1], "rb", 0) as spans:
            for number in numbers:
                firsts.seek(number * _ROW.size)
                first, count = _ROW.unpack(firsts.read(_ROW.size))
                spans.seek(first * _SPAN.size)
                rows.append(
                    Row(self.store, tuple(Span(*_SPAN.unpack(spans.read(_SPAN.size))) for _ in range(count)))
                )
        return rows


def index_sequences(cache: TokenCache, packing: Packing) -> tuple[list[PackedSequences], Losses]:
    """Return the sequences for training and those held out, and what was cut or dropped on the way."""
    folder = cache.folder / ("index-" + "-".join(map(str, astuple(packing))).replace(".", "_"))

    def build(partial: Path) -> None:
        losses = Losses()
        by_file = Counter(file for file, _ in _cut_spans(cache, packing, losses))
        kept = kept_for_training(by_file, packing.held_out_fraction)

        def spans(for_training: bool) -> Iterator[Span]:
            seen = Counter[int]()
            for file, span in _cut_spans(cache, packing, Losses()):
                seen[file] += 1
                if (seen[file] <= kept[file]) == for_training:
                    yield span

        counts = [_write(partial / name, pack(spans(name == "training"), packing)) for name in _PARTS]
        (partial / "index.json").write_text(json.dumps([counts, len(by_file), astuple(losses)]))

    build_once(folder, build)
    counts, files, losses = json.loads((folder / "index.json").read_bytes())
    parts = [PackedSequences(cache, folder / name, n, files) for name, n in zip(_PARTS, counts, strict=True)]
    return parts, Losses(*losses)


def _cut_spans(cache: TokenCache, packing: Packing, losses: Losses) -> Iterator[tuple[int, Span]]:
    """Cut a cache into spans that fit a sequence, and yield each after the number of its file.

    Spans with no token in the loss are left out.
    """
    for is_whole, documents in groupby(cache.documents(), lambda document: document.is_whole):
        if is_whole:
            yield from _whole_spans(cache, documents, packing.seq_len, losses)
        elif packing.joins_texts:
            yield from _stream_spans(cache, documents, packing.seq_len)
        else:
            for document in documents:
                yield from _stream_spans(cache, [document], packing.seq_len)


def kept_for_training(spans_by_file: Counter[int], fraction: float) -> dict[int, int]:
    """Return how many spans of each file are trained on. The rest, at the file's end, is held out."""
    total, seen, kept = spans_by_file.total(), 0, {}
    for file, count in spans_by_file.items():
        held_out = int((seen + count) * fraction) - int(seen * fraction)
        is_large = fraction and count > 1 and 20 * count >= total
        kept[file], seen = count - max(held_out, 1 if is_large else 0), seen + count
    if fraction and total > 1 and sum(kept.values()) == total:
        kept[file] -= 1
    return kept


def pack(spans: Iterable[Span], packing: Packing) -> Iterator[list[Span]]:
    """Pack spans into sequences by best-fit decreasing, a limited number at a time to bound the memory."""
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
    """Join `documents`, cut them into spans of `seq_len` targets, and yield each after its file's number.

    Every token but the first is a target exactly once. A span belongs to the file in which it ends.
    """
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


def _write(index: Path, sequences: Iterable[list[Span]]) -> int:
    count = first = 0
    with open(index.with_suffix(".rows"), "wb") as rows, open(index.with_suffix(".spans"), "wb") as spans:
        for sequence in sequences:
            rows.write(_ROW.pack(first, len(sequence)))
            spans.writelines(_SPAN.pack(*span) for span in sequence)
            count, first = count + 1, first + len(sequence)
    return count
