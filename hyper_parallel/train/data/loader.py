"""This rank's micro-batches, which are read a step ahead and uploaded without a wait."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import TypeVar

import torch

from hyper_parallel.platform.transfers import upload
from hyper_parallel.train.data.corpus import Corpus, Source
from hyper_parallel.train.data.order import Progress
from hyper_parallel.train.data.sequences import Batch, Row, sample
from hyper_parallel.train.errors import BadData, TrainError
from hyper_parallel.train.ranks.job import Job

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class GlobalBatch:
    micro_batches: list[Batch]
    """This rank's micro-batches. All ranks get equally many, padded if need be."""
    sequences: int
    """How many sequences the model sees on all ranks. Unpacked rows count once for each document."""
    valid_tokens: int | None
    """How many targets count on all ranks. None if each rank has found the documents of its own rows only."""
    document_lengths: list[int]
    """The lengths of the documents that this rank knows of."""


class Loader:
    def __init__(
        self,
        corpus: Corpus,
        job: Job,
        batch_size: Callable[[Progress], int],
        micro_batch_size: int,
        unpacks: bool = False,
        trims: bool = False,
    ) -> None:
        """With `unpacks`, each document gets a sequence of its own. With `trims`, no sequence is padded."""
        self._corpus, self._job = corpus, job
        self._unpacks, self._trims = unpacks, trims
        self._batch_size, self._micro_batch_size = batch_size, micro_batch_size
        self._finds_documents = any(stream.isolates for stream in corpus.streams)
        self._reader = ThreadPoolExecutor(1, "loader")
        self._ahead: dict[Progress, Future[tuple[GlobalBatch, Progress]]] = {}

    def training(self, progress: Progress) -> tuple[GlobalBatch, Progress]:
        """Return the batch of the step after `progress`, and the progress after that step."""
        ready = self._ahead.get(progress)
        batch, after = self._together(ready.result if ready else partial(self._read_training, progress))
        self._ahead = {after: self._reader.submit(self._read_training, after)}
        return batch, after

    def validation(self, source: Source, most_sequences: int) -> GlobalBatch:
        return self._together(lambda: self._read(sample(source.sequences, most_sequences)))

    def upload(self, batch: Batch) -> Batch:
        """Move the batch's tensors to the device, in one copy."""
        tensors = {name: value for name, value in vars(batch).items() if isinstance(value, torch.Tensor)}
        packed = upload(
            torch.cat([tensor.flatten() for tensor in tensors.values()]), self._job.platform.device
        )
        parts = zip(
            tensors.items(), packed.split([tensor.numel() for tensor in tensors.values()]), strict=True
        )
        return replace(batch, **{name: part.view_as(tensor) for (name, tensor), part in parts})

    def _together(self, read: Callable[[], _Result]) -> _Result:
        """Call `read`, and raise any rank's error on all, since ranks check only the tokens they read."""
        if not self._corpus.streams:
            return read()
        try:
            return self._job.on_every_rank(read)
        except TrainError as error:
            raise BadData(str(error)) from error

    def _read_training(self, progress: Progress) -> tuple[GlobalBatch, Progress]:
        rows, after = self._corpus.next_batch(progress, self._batch_size(progress))
        return self._read(rows), after

    def _read(self, rows: Sequence[Row]) -> GlobalBatch:
        job, size = self._job, self._micro_batch_size
        # Finding a window's documents takes reads, which a rank spends on other ranks' rows only if it must.
        knows_all = self._unpacks or self._trims or not self._finds_documents
        is_known = [knows_all or at // size % job.data_size == job.data_rank for at in range(len(rows))]
        rows = [row.by_document() if known else row for row, known in zip(rows, is_known, strict=True)]
        spans = [span for row, known in zip(rows, is_known, strict=True) if known for span in row.spans]
        if self._unpacks:
            rows = [Row(row.store, (span,)) for row in rows for span in row.spans]
        return GlobalBatch(
            self._trimmed(rows) if self._trims else self._padded(rows),
            len(rows),
            sum(span.valid_tokens for span in spans) if knows_all else None,
            [span.length for span in spans],
        )

    def _padded(self, rows: Sequence[Row]) -> list[Batch]:
        size, job, seq_len = self._micro_batch_size, self._job, self._corpus.seq_len
        starts = (first + job.data_rank * size for first in range(0, len(rows), size * job.data_size))
        length = seq_len // job.context_size
        stretch = slice(job.context_rank * length, (job.context_rank + 1) * length)
        return [Batch.of(rows[at : at + size], size, seq_len, stretch) for at in starts]

    def _trimmed(self, rows: Sequence[Row]) -> list[Batch]:
        """Return this rank's micro-batches without padding, each made of rows of one length.

        They are dealt out by length, so that the ranks run similar lengths at the same time.
        """
        size, ranks = self._micro_batch_size, self._job.data_size
        groups: list[list[Row]] = []
        for _, alike in groupby(sorted(rows, key=lambda row: -row.tokens), lambda row: row.tokens):
            listed = list(alike)
            groups += [listed[at : at + size] for at in range(0, len(listed), size)]
        own = groups[self._job.data_rank :: ranks]
        batches = [Batch.of(group, len(group), group[0].tokens) for group in own]
        lacking = len(groups[::ranks]) - len(own)
        return batches + [Batch.of([], 1, groups[-1][0].tokens) for _ in range(lacking)]
