"""Slow work on files that all ranks do together, on threads, while their main threads go on training."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from typing import TypeVar

from hyper_parallel.train.ranks.job import Job

T = TypeVar("T")
Stages = Generator[None, None, T]
"""A task's code. It runs on the main thread, and yields wherever it waits for the threads."""
_SECONDS_BETWEEN_MEETINGS = 0.5


class Background:
    """Runs one task at a time. All ranks call the same methods in the same order.

    Only the main threads meet, and they do so often. So no rank times out, however long another's work takes.
    """

    def __init__(self, job: Job, place: str) -> None:
        self._job, self._place = job, place
        self._task: Stages[None] | None = None
        self._thread: threading.Thread | None = None
        self._waits = False

    @property
    def is_idle(self) -> bool:
        return self._task is None

    def start(self, task: Stages[None]) -> None:
        """Make `task` the current one. It begins with the next `advance` or `finish`."""
        self._task = task

    def advance(self) -> None:
        """Move the task on as far as all ranks are ready, without waiting. Raises if it has failed."""
        self._resume(waits=False)

    def finish(self) -> None:
        """Wait for the end of the task."""
        self._resume(waits=True)

    def join(self) -> None:
        """Wait for this rank's thread alone."""
        if self._thread is not None:
            self._thread.join()

    def on_every_rank(self, action: Callable[[], T]) -> Stages[T]:
        """Run `action` on a thread of each rank. A `TrainError` on any of them is raised on all."""
        future: Future[T] = Future()

        def work() -> None:
            try:
                future.set_result(action())
            except BaseException as error:
                future.set_exception(error)

        # A daemon, so that a transfer which hangs cannot keep a failed process alive.
        self._thread = threading.Thread(target=work, name=self._place, daemon=True)
        self._thread.start()
        while True:
            if not self._waits:
                yield
            if self._waits:
                wait([future], _SECONDS_BETWEEN_MEETINGS)
            if not self._job.agreement.meet(self._place, not future.done()):
                return self._job.on_every_rank(future.result)

    def on_main(self, action: Callable[[], T]) -> Stages[T]:
        """Run `action` on a thread of rank 0, and give all ranks its JSON result or its `TrainError`."""
        result = yield from self.on_every_rank(action if self._job.is_main else lambda: None)
        return self._job.on_main(lambda: result)

    def _resume(self, waits: bool) -> None:
        self._waits, task, self._task = waits, self._task, None
        if task is not None and next(task, "done") != "done":
            self._task = task
