"""The index of a cache's sequences, and stacking sequences into batches."""

from __future__ import annotations

import json
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import torch

from hyper_parallel.train.data.cache import TokenCache
from hyper_parallel.train.data.cache_folder import build_once, reading_cache
from hyper_parallel.train.data.packing import Losses, Packing, Span, cut_spans, kept_for_training, pack

IGNORED = -100
"""The target of a position that does not count in the loss."""

_PADDING_PIECE = 128
_SPAN, _ROW = struct.Struct("<3q"), struct.Struct("<2q")
_PARTS = ("training", "validation")


@dataclass(frozen=True)
class Row:
    """One sequence: spans that lie side by side."""

    cache: TokenCache
    spans: tuple[Span, ...]

    @property
    def valid_tokens(self) -> int:
        return sum(span.valid_tokens for span in self.spans)

    @property
    def tokens(self) -> int:
        return sum(span.length for span in self.spans)


@dataclass(frozen=True)
class Batch:
    """`inputs` and `positions` are (sequences, length). The others are of this rank's stretch of that."""

    inputs: torch.Tensor
    positions: torch.Tensor
    """They start at 0 in each span."""
    targets: torch.Tensor
    is_real: torch.Tensor
    """0 for padding."""
    kept: torch.Tensor
    """The places in the flattened `targets` that count."""
    bounds: tuple[int, ...] = ()
    """Where each span starts in the flattened `inputs`, and then their size. Padding is cut into pieces."""

    @staticmethod
    def of(rows: Sequence[Row], count: int, seq_len: int, stretch: slice = slice(None)) -> Batch:
        """`rows`, padded to `count` full sequences. Padding comes last, so causal attention hides it."""
        inputs, targets = np.zeros((count, seq_len), np.int64), np.full((count, seq_len), IGNORED, np.int64)
        positions = np.tile(np.arange(seq_len), (count, 1))
        starts = []
        for number, row in enumerate(rows):
            first = 0
            for span in row.spans:
                tokens, learnt = row.cache.read(span.start, span.end)
                inputs[number, first : first + span.length] = tokens[:-1]
                targets[number, first : first + span.length] = np.where(learnt[1:], tokens[1:], IGNORED)
                positions[number, first:] = np.arange(seq_len - first)
                starts.append(number * seq_len + first)
                first += span.length
        lengths = np.array([row.tokens for row in rows] + [0] * (count - len(rows)))
        for number, length in enumerate(lengths.tolist()):
            # Attention's time follows each piece's square, so short pieces cost next to nothing.
            starts += range(number * seq_len + length, (number + 1) * seq_len, _PADDING_PIECE)
        targets, is_real = targets[:, stretch], (np.arange(seq_len) < lengths[:, None])[:, stretch]
        arrays = inputs, positions, targets, is_real, np.flatnonzero(targets != IGNORED)
        tensors = (torch.from_numpy(np.ascontiguousarray(array, np.int64)) for array in arrays)
        return Batch(*tensors, (*sorted(starts), inputs.size))  # type: ignore[call-arg, arg-type]


@dataclass(frozen=True)
class Sequences:
    """`index.spans` lists spans, and `index.rows` each sequence's first span and their count."""

    cache: TokenCache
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
                    Row(self.cache, tuple(Span(*_SPAN.unpack(spans.read(_SPAN.size))) for _ in range(count)))
                )
        return rows

    def sample(self, most: int) -> list[Row]:
        """The first, or if they are from several files, some from all over."""
        count = min(most, self.count)
        stride = self.count / count if count and self.files > 1 else 1
        return self.rows(int(number * stride) for number in range(count))


def index_sequences(cache: TokenCache, packing: Packing) -> tuple[Sequences, Sequences, Losses]:
    """Those for training, and those held out."""
    folder = cache.folder / ("index-" + "-".join(map(str, astuple(packing))).replace(".", "_"))

    def build(partial: Path) -> None:
        losses = Losses()
        by_file = Counter(file for file, _ in cut_spans(cache, packing, losses))
        kept = kept_for_training(by_file, packing.held_out_fraction)

        def spans(for_training: bool) -> Iterator[Span]:
            seen = Counter[int]()
            for file, span in cut_spans(cache, packing, Losses()):
                seen[file] += 1
                if (seen[file] <= kept[file]) == for_training:
                    yield span

        counts = [_write(partial / name, pack(spans(name == "training"), packing)) for name in _PARTS]
        (partial / "index.json").write_text(json.dumps([counts, len(by_file), astuple(losses)]))

    build_once(folder, build)
    counts, files, losses = json.loads((folder / "index.json").read_bytes())
    training, held_out = (
        Sequences(cache, folder / name, n, files) for name, n in zip(_PARTS, counts, strict=True)
    )
    return training, held_out, Losses(*losses)


def _write(index: Path, sequences: Iterable[list[Span]]) -> int:
    count = first = 0
    with open(index.with_suffix(".rows"), "wb") as rows, open(index.with_suffix(".spans"), "wb") as spans:
        for sequence in sequences:
            rows.write(_ROW.pack(first, len(sequence)))
            spans.writelines(_SPAN.pack(*span) for span in sequence)
            count, first = count + 1, first + len(sequence)
    return count
