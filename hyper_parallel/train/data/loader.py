"""This rank's micro-batches: read a step ahead, and uploaded without a wait."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from hyper_parallel.train.data.corpus import Corpus
from hyper_parallel.train.data.sequences import Batch, Sequences, Span
from hyper_parallel.train.job import Job


@dataclass(frozen=True)
class GlobalBatch:
    spans: Sequence[Span]
    """Of all ranks."""
    micro_batches: list[Batch]
    """This rank's. All ranks get equally many, padded if need be."""

    @property
    def valid_tokens(self) -> int:
        return sum(span.valid_tokens for span in self.spans)

    @property
    def tokens(self) -> int:
        return sum(span.end - span.start - 1 for span in self.spans)


class Loader:
    def __init__(self, corpus: Corpus, job: Job, global_batch_size: int, micro_batch_size: int) -> None:
        self._corpus, self._job = corpus, job
        self._global_batch_size, self._micro_batch_size = global_batch_size, micro_batch_size
        self._reader = ThreadPoolExecutor(1, "loader")
        self._ahead: dict[int, Future[GlobalBatch]] = {}

    def training(self, position: int) -> GlobalBatch:
        """The batch that follows the run's first `position` sequences."""
        ready, following = self._ahead.get(position), position + self._global_batch_size
        batch = ready.result() if ready else self._read_training(position)
        self._ahead = {following: self._reader.submit(self._read_training, following)}
        return batch

    def validation(self, most_sequences: int) -> GlobalBatch:
        held_out = self._corpus.validation
        return self._read(held_out, held_out.spans(range(min(len(held_out), most_sequences))))

    def upload(self, batch: Batch) -> Batch:
        """From pageable memory, the copy would first wait for all that is queued on the device."""
        platform, tensors = self._job.platform, vars(batch)
        packed = torch.stack(list(tensors.values()))
        packed = packed.pin_memory() if platform.capabilities.pinned_memory else packed
        return Batch(*packed.to(platform.device, non_blocking=True))

    def _read_training(self, position: int) -> GlobalBatch:
        return self._read(self._corpus.training, self._corpus.spans_at(position, self._global_batch_size))

    def _read(self, sequences: Sequences, spans: Sequence[Span]) -> GlobalBatch:
        size, job = self._micro_batch_size, self._job
        starts = (first + job.data_rank * size for first in range(0, len(spans), size * job.data_size))
        return GlobalBatch(spans, [sequences.batch(spans[start : start + size], size) for start in starts])
