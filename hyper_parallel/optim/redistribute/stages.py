"""What is computed on a bucket, and when the function is called. Streams are not known here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from hyper_parallel.optim.redistribute.buffers import Actions, BoundBucket
from hyper_parallel.optim.redistribute.function import MatrixFunction


class Stages:
    def __init__(self, function: MatrixFunction, buckets: Iterable[BoundBucket]) -> None:
        self.function = function
        self._unprepared = Counter(task.param for bucket in buckets for task in bucket.plan.tasks)
        self._unfinished = self._unprepared.copy()

    def prepare(self, bucket: BoundBucket) -> None:
        for parts in bucket.inputs:
            self.function.prepare(parts)
        for param in _done(self._unprepared, bucket):
            self.function.prepared(param)
        if bucket.vectors:
            # Only owners fill in theirs, so that a sum over ranks gives everyone all of them.
            bucket.all_vectors.zero_()

    def finish(self, bucket: BoundBucket) -> None:
        run(bucket.expand)
        for parts in bucket.results:
            self.function.finish(parts)
        for task, vectors in bucket.vectors:
            self.function.take_vectors(task, vectors)
        for param in _done(self._unfinished, bucket):
            self.function.finished(param)


def run(actions: Actions) -> None:
    for action in actions:
        action()


def _done(remaining: Counter[int], bucket: BoundBucket) -> Sequence[int]:
    """The parameters whose last tasks are in `bucket`."""
    remaining.subtract(bucket.tasks_by_param)
    return [param for param in bucket.tasks_by_param if not remaining[param]]
