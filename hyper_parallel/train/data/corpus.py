"""All of a run's data: the sequences of each source, for training and for validation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from hyper_parallel.train.data.cache import TokenCache, open_cache
from hyper_parallel.train.data.config import DataConfig, Origin
from hyper_parallel.train.data.order import Cursor, Progress, Turns, cursors_by_weight, shuffle_key, shuffled
from hyper_parallel.train.data.packing import Losses, Packing, index_sequences
from hyper_parallel.train.data.sequences import Row, Sequences, TokenStore
from hyper_parallel.train.data.sources import Sources, find_sources, holds_ids, without_validation
from hyper_parallel.train.data.token_files import open_token_file
from hyper_parallel.train.data.tokenizer import Tokenizer
from hyper_parallel.train.data.windows import TokenStream, check_documents_are_marked
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.settings.by_step import value_after
from hyper_parallel.train.versions import Rules


@dataclass(frozen=True)
class Source:
    name: str
    weight: float | Mapping[int, float]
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
        """The number of sequences in one pass over all sources."""
        return sum(len(source.sequences) for source in self.training)

    @property
    def stores(self) -> list[TokenStore]:
        return [source.sequences.store for source in (*self.training, *self.validation)]

    @property
    def streams(self) -> list[TokenStream]:
        """The sources, for training or validation, that are token files read in place, without a cache."""
        return [store for store in self.stores if isinstance(store, TokenStream)]

    @property
    def fingerprint(self) -> str:
        """A string that identifies the training sequences and the mix's weights at the first step."""
        marks = [f"{s.sequences.store.facts.fingerprint}:{len(s.sequences)}" for s in self.training]
        return ",".join(marks + [f"{weight:g}" for weight in self.weights_after(0)] * (len(marks) > 1))

    @property
    def file_stamps(self) -> dict[str, list[int]]:
        """The inode and modification time of each training file that the fingerprint only samples."""
        trained = [source.sequences.store for source in self.training]
        files = [file for each in self.streams if each.is_sampled and each in trained for file in each.files]
        return {str(path): [s.st_ino, s.st_mtime_ns] for file in files for path, s in file.stats.items()}

    def weights_after(self, steps: int) -> list[float]:
        return [value_after(source.weight, steps) for source in self.training]

    def mean_loss(self, by_source: Mapping[str, float], step: int) -> float:
        """Average the validation losses with the weights that `step` was trained with."""
        weights = [value_after(source.weight, max(0, step - 1)) for source in self.validation]
        weights = weights if any(weights) else [1.0] * len(weights)
        pairs = zip(weights, self.validation, strict=True)
        return sum(weight * by_source[source.name] for weight, source in pairs) / sum(weights)

    def cursors(self, progress: Progress) -> tuple[Cursor, ...]:
        """Return where the run stands in each source, under the sources' present names."""
        if progress.cursors:
            named = [replace(c, name=s.name) for c, s in zip(progress.cursors, self.training, strict=False)]
            return (*named, *progress.cursors[len(named) :])
        starts = []
        for source in self.training:
            store, count = source.sequences.store, len(source.sequences)
            is_in_place = isinstance(store, TokenStream)
            starts.append(Cursor(source.name, store.facts.fingerprint, self.seq_len, count, is_in_place))
        return cursors_by_weight(starts, self.weights_after(0), self.shuffle_seed, progress.sequences)

    def next_batch(self, progress: Progress, count: int) -> tuple[list[Row], Progress]:
        """Return the `count` sequences of the step after `progress`, and the progress after that step."""
        turns, cursors, rows = Turns(self.weights_after(progress.step)), list(self.cursors(progress)), []
        positions = range(progress.sequences, progress.sequences + count)
        for source, run in groupby(map(turns.source_at, positions)):
            numbers = []
            for _ in run:
                number, cursors[source] = self._take(source, cursors[source])
                numbers.append(number)
            rows += self.training[source].sequences.rows(numbers)
        tokens = progress.tokens + sum(row.tokens for row in rows)
        return rows, Progress(progress.step + 1, positions.stop, tokens, tuple(cursors))

    def _take(self, source: int, cursor: Cursor) -> tuple[int, Cursor]:
        """Return the number of a source's next sequence, and the cursor after it."""
        (epoch, at), key = divmod(cursor.taken, cursor.sequences), cursor.shuffle_key
        number = at if key is None else shuffled(at, cursor.sequences, key)
        if at + 1 == cursor.sequences:
            key = shuffle_key(self.shuffle_seed, source, epoch + 1)
        return number, replace(cursor, taken=cursor.taken + 1, shuffle_key=key)


def open_corpus(
    config: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    seed: int,
    say: Callable[[str], None],
    rules: Rules = Rules(),
    can_isolate: bool = True,
) -> Corpus:
    """Open every data source, and cut it into training and validation sequences.

    Unless the model `can_isolate` packed documents, those that must be kept apart are padded, not packed.
    """
    notes: list[str] = []
    origins, for_validation = config.origins(), config.validation_origin()
    found = {origin: find_sources(origin, rules) for origin in filter(None, (*origins, for_validation))}
    if for_validation and rules.keeps_splits_apart:
        for origin in set(origins) - {for_validation}:
            found[origin] = without_validation(origin, found[origin], found[for_validation])
    stores = {
        origin: _open_store(origin, sources, config, tokenizer, vocab_size, rules, say, notes)
        for origin, sources in found.items()
    }
    has_whole_documents = any(store.facts.whole_documents for store in stores.values())
    wants_isolation = config.isolate_documents is True or (
        config.isolate_documents == "auto" and has_whole_documents
    )
    packing = Packing(
        config.seq_len,
        joins_texts=config.packing and config.isolate_documents is not True,
        shares_sequences=config.packing and rules.packs_whole_rows and (can_isolate or not wants_isolation),
        held_out_fraction=0.0 if for_validation else config.validation_fraction,
    )
    cut = [_cut(origin, stores[origin], packing, notes) for origin in origins]
    validation = [held_out for _, held_out in cut if len(held_out.sequences)]
    if for_validation:
        validation = [_cut(for_validation, stores[for_validation], packing, notes)[0]]
    # A window keeps its documents together in any case. The loader unpacks it for a model that needs that.
    has_shared_windows = any(isinstance(store, TokenStream) and store.isolates for store in stores.values())
    return Corpus(
        [training for training, _ in cut],
        validation,
        config.seq_len,
        shuffle_seed=seed if config.shuffle else None,
        isolates=(wants_isolation and packing.shares_sequences) or has_shared_windows,
        pads=not packing.shares_sequences and (has_whole_documents or not packing.joins_texts),
        notes=notes,
    )


def _open_store(
    origin: Origin,
    sources: Sources,
    config: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    rules: Rules,
    say: Callable[[str], None],
    notes: list[str],
) -> TokenCache | TokenStream:
    """Open a source's tokens: in place if all its files hold ids and packing is on, or else as a cache."""
    isolates = config.isolate_documents is True
    config = config.model_copy(update={"token_dtype": origin.token_dtype or config.token_dtype})
    paths = [path for path in sources.files if holds_ids(path)]
    files = [open_token_file(path, config, tokenizer, vocab_size, rules) for path in paths]
    if isolates and rules.reads_tokens_in_place:
        check_documents_are_marked(files)
    store: TokenCache | TokenStream
    if rules.reads_tokens_in_place and config.packing and files and len(files) == len(sources.files):
        store = TokenStream(files, isolates)
    else:
        store = open_cache(sources.files, files, config, tokenizer, vocab_size, rules, say)
    notes += [*sources.notes, *store.facts.notes]
    return store


def _cut(
    origin: Origin, store: TokenCache | TokenStream, packing: Packing, notes: list[str]
) -> tuple[Source, Source]:
    """Return a source's training sequences, and its held-out ones."""
    parts: Sequence[Sequences]
    if isinstance(store, TokenStream):
        parts, losses = store.windows(packing.seq_len, packing.held_out_fraction), Losses()
    else:
        parts, losses = index_sequences(store, packing)
    if losses.cut:
        notes.append(
            f"Warning: {losses.cut:,} row(s) of {origin.name} are longer than data.seq_len="
            f"{packing.seq_len}, and are cut at their ends."
        )
    if losses.left_out:
        notes.append(f"{losses.left_out:,} row(s) of {origin.name} are left with no token to learn.")
    if not len(parts[0]):
        fix = " Raise data.seq_len." if losses.cut else ""
        raise TrainError(f"{origin.key}: {origin.name} is empty, or has no token to predict.{fix}")
    return Source(origin.name, origin.weight, parts[0]), Source(origin.name, origin.weight, parts[1])
