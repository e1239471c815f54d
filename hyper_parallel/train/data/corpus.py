"""The training and validation sequences of each source, and the order in which a run meets them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import groupby

from hyper_parallel.train.data.cache import TokenCache, open_cache
from hyper_parallel.train.data.config import DataConfig, Origin
from hyper_parallel.train.data.packing import Packing
from hyper_parallel.train.data.sequences import Row, Sequences, index_sequences
from hyper_parallel.train.data.sources import find_sources
from hyper_parallel.train.data.tokenizer import Tokenizer
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.versions import Rules


@dataclass(frozen=True)
class Source:
    name: str
    weight: float
    sequences: Sequences


@dataclass(frozen=True)
class Corpus:
    training: list[Source]
    validation: list[Source]
    seq_len: int
    shuffle_seed: int | None
    isolates: bool
    """Sequences hold several documents, which must not attend to each other."""
    pads: bool
    """Each sequence holds one document, and the rest of it is padding."""
    notes: list[str]

    def __len__(self) -> int:
        """The sequences of one pass."""
        return sum(len(source.sequences) for source in self.training)

    @property
    def caches(self) -> list[TokenCache]:
        return [source.sequences.cache for source in (*self.training, *self.validation)]

    @property
    def fingerprint(self) -> str:
        """Of the training sequences."""
        marks = [f"{s.sequences.cache.facts.fingerprint}:{len(s.sequences)}" for s in self.training]
        return ",".join(marks + [f"{source.weight:g}" for source in self.training] * (len(marks) > 1))

    def rows_at(self, position: int, count: int) -> list[Row]:
        """The `count` sequences that follow the first `position` of the run, pass after pass."""
        weights, rows = [Fraction(str(source.weight)) for source in self.training], []
        places = (interleaved(at, weights) for at in range(position, position + count))
        for number, run in groupby(places, lambda place: place[0]):
            sequences = self.training[number].sequences
            rows += sequences.rows(self._nth(taken, len(sequences), number) for _, taken in run)
        return rows

    def _nth(self, taken: int, size: int, source: int) -> int:
        epoch, at = divmod(taken, size)
        key = f"{self.shuffle_seed}/{epoch}" + f"/{source}" * bool(source)
        return at if self.shuffle_seed is None else shuffled(at, size, key)


def open_corpus(
    config: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    seed: int,
    say: Callable[[str], None],
    rules: Rules = Rules(),
    can_isolate: bool = True,
) -> Corpus:
    """For a model that cannot isolate the documents of a sequence, those that need it are padded."""
    notes: list[str] = []
    origins, for_validation = config.origins(), config.validation_origin()
    caches = {}
    for origin in filter(None, (*origins, for_validation)):
        sources = find_sources(origin, rules)
        caches[origin] = open_cache(sources, config, tokenizer, vocab_size, rules, say)
        notes += [*sources.notes, *caches[origin].facts.notes]
    has_whole_documents = any(cache.facts.whole_documents for cache in caches.values())
    wants_isolation = config.isolate_documents is True or (
        config.isolate_documents == "auto" and has_whole_documents
    )
    packing = Packing(
        config.seq_len,
        joins_texts=config.packing and config.isolate_documents is not True,
        shares_sequences=config.packing and rules.packs_whole_rows and (can_isolate or not wants_isolation),
        held_out_fraction=0.0 if for_validation else config.validation_fraction,
    )

    def index(origin: Origin) -> tuple[Source, Source]:
        training, held_out, losses = index_sequences(caches[origin], packing)
        if losses.cut:
            notes.append(
                f"Warning: {losses.cut:,} row(s) of {origin.name} are longer than data.seq_len="
                f"{config.seq_len}, and are cut at their ends."
            )
        if losses.left_out:
            notes.append(f"{losses.left_out:,} row(s) of {origin.name} are left with no token to learn.")
        if not len(training):
            fix = " Raise data.seq_len." if losses.cut else ""
            raise TrainError(f"{origin.key}: {origin.name} is empty, or has no token to predict.{fix}")
        source = Source(origin.name, origin.weight, training)
        return source, replace(source, sequences=held_out)

    training, held_out = zip(*map(index, origins), strict=True)
    validation = [index(for_validation)[0]] if for_validation else [s for s in held_out if len(s.sequences)]
    isolates = wants_isolation and packing.shares_sequences
    pads = not packing.shares_sequences and (has_whole_documents or not packing.joins_texts)
    shuffle_seed = seed if config.shuffle else None
    return Corpus(list(training), validation, config.seq_len, shuffle_seed, isolates, pads, notes)


def interleaved(position: int, weights: Sequence[Fraction]) -> tuple[int, int]:
    """Whose turn `position` is, and how many turns that source has had. It needs no state, so it resumes.

    The first source takes its share of the positions, evenly spaced, and the others divide the rest likewise.
    """
    for number, weight in enumerate(weights):
        share = weight / sum(weights[number:])
        taken = int(position * share + Fraction(1, 2))
        if int((position + 1) * share + Fraction(1, 2)) > taken:
            break
        position -= taken
    return number, taken


def shuffled(index: int, size: int, key: str) -> int:
    """Where `index` lands in the permutation of range(size) that `key` picks, without a table of it.

    A Feistel network permutes the next power of four; results out of range go through it again.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for step in range(4):
            noise = hashlib.blake2b(f"{key}/{step}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        index = left << half | right
        if index < size:
            return index
