"""This rank's micro-batches: read a step ahead, and uploaded without a wait."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby

import torch

from hyper_parallel.platform.attention.documents import upload
from hyper_parallel.train.data.corpus import Corpus, Source
from hyper_parallel.train.data.sequences import Batch, Row
from hyper_parallel.train.ranks.job import Job


@dataclass(frozen=True)
class GlobalBatch:
    rows: Sequence[Row]
    """Of all ranks."""
    micro_batches: list[Batch]
    """This rank's. All ranks get equally many, padded if need be."""
    sequences: int
    """How many the model sees, on all ranks. That is more than the rows if those were unpacked."""

    @property
    def valid_tokens(self) -> int:
        return sum(row.valid_tokens for row in self.rows)

    @property
    def tokens(self) -> int:
        return sum(row.tokens for row in self.rows)


class Loader:
    def __init__(
        self,
        corpus: Corpus,
        job: Job,
        global_batch_size: int,
        micro_batch_size: int,
        end: int | None,
        unpacks: bool = False,
        trims: bool = False,
    ) -> None:
        """The run takes `end` sequences in all, if that is given.

        If it `unpacks`, each span gets a sequence of its own. If it `trims`, no sequence is padded.
        """
        self._corpus, self._job, self._end = corpus, job, end
        self._unpacks, self._trims = unpacks, trims
        self._global_batch_size, self._micro_batch_size = global_batch_size, micro_batch_size
        self._reader = ThreadPoolExecutor(1, "loader")
        self._ahead: dict[int, Future[GlobalBatch]] = {}

    def training(self, position: int) -> GlobalBatch:
        """The batch that follows the run's first `position` sequences."""
        ready, following = self._ahead.get(position), position + self._global_batch_size
        batch = ready.result() if ready else self._read_training(position)
        self._ahead = {following: self._reader.submit(self._read_training, following)}
        return batch

    def validation(self, source: Source, most_sequences: int) -> GlobalBatch:
        return self._read(source.sequences.sample(most_sequences))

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

    def _read_training(self, position: int) -> GlobalBatch:
        count = min(self._global_batch_size, self._end - position) if self._end else self._global_batch_size
        return self._read(self._corpus.rows_at(position, count))

    def _read(self, rows: Sequence[Row]) -> GlobalBatch:
        size, job, seq_len = self._micro_batch_size, self._job, self._corpus.seq_len
        seen = [Row(row.cache, (span,)) for row in rows for span in row.spans] if self._unpacks else rows
        if self._trims:
            return GlobalBatch(rows, self._trimmed(seen), len(seen))
        starts = (first + job.data_rank * size for first in range(0, len(seen), size * job.data_size))
        length = seq_len // job.context_size
        stretch = slice(job.context_rank * length, (job.context_rank + 1) * length)
        batches = [Batch.of(seen[at : at + size], size, seq_len, stretch) for at in starts]
        return GlobalBatch(rows, batches, len(seen))

    def _trimmed(self, rows: Sequence[Row]) -> list[Batch]:
        """Only rows of one length share a micro-batch. Ranks get those of like lengths at the same time."""
        size, ranks = self._micro_batch_size, self._job.data_size
        groups: list[list[Row]] = []
        for _, alike in groupby(sorted(rows, key=lambda row: -row.tokens), lambda row: row.tokens):
            listed = list(alike)
            groups += [listed[at : at + size] for at in range(0, len(listed), size)]
        own = groups[self._job.data_rank :: ranks]
        batches = [Batch.of(group, len(group), group[0].tokens) for group in own]
        lacking = -(-len(groups) // ranks) - len(own)
        return batches + [Batch.of([], 1, groups[-1][0].tokens) for _ in range(lacking)]
