"""How long a run is, and how much it will take of each source, when its batch and its mix change."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from hyper_parallel.train.config.schema import TrainConfig
from hyper_parallel.train.data.corpus import Corpus
from hyper_parallel.train.data.order import Progress, Turns
from hyper_parallel.train.settings.by_step import phases, value_after


@dataclass(frozen=True)
class RunLength:
    train: TrainConfig
    corpus: Corpus

    def batch_size(self, progress: Progress) -> int:
        """Return the size of the batch after `progress`. The last batch of `train.epochs` may be short."""
        size = value_after(self.train.global_batch_size, progress.step)
        return min(size, self._sequences_left(progress.sequences)) if self.train.epochs else size

    def last_step(self, progress: Progress) -> int:
        return self.train.steps or max(
            (steps.stop for steps, _ in self._ahead(progress)), default=progress.step
        )

    def taken_at_end(self, progress: Progress) -> list[int]:
        """Return how many sequences each source will have given when the run ends, in earlier stages too."""
        taken = [cursor.taken for cursor in self.corpus.cursors(progress)[: len(self.corpus.training)]]
        for steps, positions in self._ahead(progress):
            turns = Turns(self.corpus.weights_after(steps.start))
            before, after = turns.counts_before(positions.start), turns.counts_before(positions.stop)
            taken = [so_far + last - first for so_far, first, last in zip(taken, before, after, strict=True)]
        return taken

    def _sequences_left(self, done: int) -> int:
        return max(0, max(1, round((self.train.epochs or 0) * len(self.corpus))) - done)

    def _ahead(self, progress: Progress) -> Iterator[tuple[range, range]]:
        """Yield the step and sequence ranges of each remaining phase with a constant batch size and mix."""
        changes = {*phases(self.train.global_batch_size)}
        changes.update(*(phases(source.weight) for source in self.corpus.training))
        position = progress.sequences
        # No step has less than one sequence.
        end = self.train.steps or progress.step + self._sequences_left(position)
        bounds = sorted(at for at in {progress.step, end, *changes} if progress.step <= at <= end)
        for first, after in pairwise(bounds):
            size = value_after(self.train.global_batch_size, first)
            count = (after - first) * size
            if count := min(count, self._sequences_left(position)) if self.train.epochs else count:
                yield range(first, first + math.ceil(count / size)), range(position, position + count)
            position += count
