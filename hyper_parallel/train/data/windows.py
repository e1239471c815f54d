"""Training on token files where they lie: they are one stream, whose windows are found by arithmetic."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from hyper_parallel.train.data.packing import kept_for_training
from hyper_parallel.train.data.sequences import Row, Span, TokenFacts
from hyper_parallel.train.data.token_files import TokenFile
from hyper_parallel.train.errors import TrainError

_READ_WHOLE, _BLOCK = 2**23, 2**16
"""Start-up reads all of a source with at most so many tokens, in blocks."""
_SAMPLES, _SAMPLE_TOKENS = 256, 1024
"""Of a larger source it reads about so many samples, and at least both ends of each file."""
_SEARCHED_FOR_MARKS = 2**26


class TokenStream:
    """The token files of one source, joined in order."""

    def __init__(self, files: Sequence[TokenFile], isolates: bool) -> None:
        self.files, self.isolates = [file for file in files if len(file)], isolates
        self.starts = [0, *accumulate(map(len, self.files))]
        self.is_sampled = self.starts[-1] > _READ_WHOLE
        """Whether the fingerprint comes from samples, which a small change may escape."""
        digest, largest = hashlib.sha256(str(self.starts).encode()), 0
        for file in self.files:
            for start, end in self._ranges_to_check(file):
                ids = file.read(start, end)
                largest = max(largest, file.vocab_size - 1 if self.is_sampled else int(ids.max()))
                digest.update(ids.astype("<u4").tobytes())
                if file.lists_documents:
                    digest.update(file.document_starts(start, end).astype("<i8").tobytes())
        self.facts = TokenFacts(self.starts[-1], digest.hexdigest(), largest_token=largest)
        self.facts.note_empty_files([str(file.path) for file in files if not len(file)])

    def read(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        parts = [file.read(first, last) for file, first, last, _ in self._parts(start, end)]
        return np.concatenate(parts), np.ones(end - start, bool)

    def documents_in(self, span: Span) -> list[Span]:
        if not self.isolates:
            return [span]
        cuts = {span.start, span.end}
        for file, first, last, origin in self._parts(span.start, span.end):
            cuts.update((origin + file.document_starts(first, last)).tolist())
        parts = [
            Span(start, end, end - start - 1) for start, end in pairwise(sorted(cuts)) if end > start + 1
        ]
        # A document of one token has no target, but no row may be empty.
        return parts or [Span(span.start, span.start + 2, 0)]

    def windows(self, seq_len: int, held_out_fraction: float) -> tuple[Windows, Windows]:
        """Return the sequences to train on, and those held out from the end of each file."""
        # A window belongs to the file in which it ends, and only the stream's last may be short.
        bounds = [max(0, start - 1) // seq_len for start in self.starts]
        bounds[-1] = len(range(0, self.starts[-1] - 1, seq_len))
        ranges = [range(first, after) for first, after in pairwise(bounds) if after > first]
        kept = kept_for_training(Counter(dict(enumerate(map(len, ranges)))), held_out_fraction)
        return (
            Windows(self, seq_len, [each[: kept[at]] for at, each in enumerate(ranges)]),
            Windows(self, seq_len, [each[kept[at] :] for at, each in enumerate(ranges)]),
        )

    def _parts(self, start: int, end: int) -> Iterator[tuple[TokenFile, int, int, int]]:
        """Yield each file that holds part of a range, that part's range in it, and where the file starts."""
        for number in range(bisect_right(self.starts, start) - 1, bisect_right(self.starts, end - 1)):
            file, origin = self.files[number], self.starts[number]
            yield file, max(0, start - origin), min(len(file), end - origin), origin

    def _ranges_to_check(self, file: TokenFile) -> list[tuple[int, int]]:
        if not self.is_sampled:
            return [(start, min(start + _BLOCK, len(file))) for start in range(0, len(file), _BLOCK)]
        gaps, room = max(1, _SAMPLES * len(file) // self.starts[-1]), max(0, len(file) - _SAMPLE_TOKENS)
        starts = (number * room // gaps for number in range(gaps + 1))
        return [(start, min(start + _SAMPLE_TOKENS, len(file))) for start in starts]


@dataclass
class Windows:
    """Sequences of a stream. Window n has the `seq_len` + 1 tokens from token n × `seq_len` on."""

    store: TokenStream
    seq_len: int
    ranges: list[range]
    """The numbers of the windows, by file."""

    def __post_init__(self) -> None:
        self._firsts = [0, *accumulate(map(len, self.ranges))]

    def __len__(self) -> int:
        return self._firsts[-1]

    @property
    def files(self) -> int:
        return len(self.ranges)

    def rows(self, numbers: Iterable[int]) -> list[Row]:
        rows = []
        for number in numbers:
            at = bisect_right(self._firsts, number) - 1
            start = self.ranges[at][number - self._firsts[at]] * self.seq_len
            end = min(start + self.seq_len + 1, self.store.facts.tokens)
            rows.append(Row(self.store, (Span(start, end, end - start - 1),)))
        return rows


def check_documents_are_marked(files: Sequence[TokenFile]) -> None:
    """Refuse to isolate the documents of files in which nothing says where they end."""
    plain, searched = [file for file in files if len(file) and not file.lists_documents], 0
    if not plain:
        return
    marks = plain[0].end_of_text + plain[0].start_of_text
    blocks = ((file, start) for file in plain for start in range(0, len(file), _BLOCK))
    for file, start in blocks if marks else ():
        ids = file.read(start, min(start + _BLOCK, len(file)))
        if np.isin(ids, marks).any():
            return
        if (searched := searched + len(ids)) >= _SEARCHED_FOR_MARKS:
            break
    lack = (
        f"the tokenizer's end-of-text token is not among the first {searched:,} tokens"
        if marks
        else "the tokenizer has no end-of-text token"
    )
    raise TrainError(
        f"data.isolate_documents is true, but nothing marks the documents of {plain[0].path}: it has no "
        f".idx, and {lack}. Set model.tokenizer to the one that made it, or data.isolate_documents=false."
    )
