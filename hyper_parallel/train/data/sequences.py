"""What every source gives, whether it is cached or read in place: spans of tokens, rows, and batches."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch

IGNORED = -100
"""The target of a position that does not count in the loss."""

_PADDING_PIECE = 128


class Span(NamedTuple):
    """A range of a source's tokens. Its inputs are all but the last, and its targets all but the first."""

    start: int
    end: int
    valid_tokens: int

    @property
    def length(self) -> int:
        return self.end - self.start - 1


@dataclass
class TokenFacts:
    """The size, fingerprint and other statistics of a source's tokens."""

    tokens: int = 0
    fingerprint: str = ""
    """A hash of the content. It is the same wherever the files lie and however they were saved."""
    whole_documents: int = 0
    """How many documents have a mask, and so are packed whole."""
    chats: int = 0
    largest_token: int = 0
    """No id of the source is larger than this."""
    notes: list[str] = field(default_factory=list)
    """What the run tells the user about this data at each start."""

    def note_empty_files(self, names: Sequence[str]) -> None:
        if names:
            self.notes.append(
                f"{len(names)} file(s) are empty: {', '.join(names[:3])}{', …' * (len(names) > 3)}."
            )


class TokenStore(Protocol):
    """The tokens of one source, numbered from 0."""

    @property
    def facts(self) -> TokenFacts: ...

    def read(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids in a range, and whether each counts in the loss."""

    def documents_in(self, span: Span) -> list[Span]:
        """Cut a span into the parts that must not attend to each other."""


@dataclass(frozen=True)
class Row:
    """One sequence, made of spans that lie side by side."""

    store: TokenStore
    spans: tuple[Span, ...]

    def by_document(self) -> Row:
        """Return this row with its token ranges cut between documents that must not attend to each other.

        Finding where the documents start may read the token files.
        """
        return Row(self.store, tuple(part for span in self.spans for part in self.store.documents_in(span)))

    @property
    def valid_tokens(self) -> int:
        return sum(span.valid_tokens for span in self.spans)

    @property
    def tokens(self) -> int:
        return sum(span.length for span in self.spans)


@dataclass(frozen=True)
class Batch:
    """A micro-batch. `inputs` and `positions` are whole sequences, of shape (sequences, length).

    Under context parallelism, the other tensors cover only this rank's part of each sequence.
    """

    inputs: torch.Tensor
    positions: torch.Tensor
    """The positions start at 0 in each span."""
    targets: torch.Tensor
    is_real: torch.Tensor
    """The mask is 1 for a token and 0 for padding."""
    kept: torch.Tensor
    """The places in the flattened `targets` that count."""
    bounds: tuple[int, ...] = ()
    """Where each span starts in the flattened `inputs`, and then their size. Padding is cut into pieces."""

    @staticmethod
    def of(rows: Sequence[Row], count: int, seq_len: int, stretch: slice = slice(None)) -> Batch:
        """Pad `rows` to `count` full sequences. Padding comes last, so causal attention hides it."""
        inputs, targets = np.zeros((count, seq_len), np.int64), np.full((count, seq_len), IGNORED, np.int64)
        positions = np.tile(np.arange(seq_len), (count, 1))
        starts = []
        for number, row in enumerate(rows):
            first = 0
            for span in row.spans:
                tokens, learnt = row.store.read(span.start, span.end)
                counts = learnt[1:] & bool(span.valid_tokens)
                inputs[number, first : first + span.length] = tokens[:-1]
                targets[number, first : first + span.length] = np.where(counts, tokens[1:], IGNORED)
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


class Sequences(Protocol):
    """The training or the held-out sequences of one source, by number."""

    @property
    def store(self) -> TokenStore: ...

    @property
    def files(self) -> int: ...

    def __len__(self) -> int: ...

    def rows(self, numbers: Iterable[int]) -> list[Row]: ...


def sample(sequences: Sequences, most: int) -> list[Row]:
    """Return up to `most` sequences: the first ones, or evenly spaced ones if there are several files."""
    count = min(most, len(sequences))
    stride = len(sequences) / count if count and sequences.files > 1 else 1
    return sequences.rows(int(number * stride) for number in range(count))
