"""A save, from the snapshot to the rename that gives the checkpoint its name once all of it is on disk."""

from __future__ import annotations

import shutil
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from hyper_parallel.train.checkpoint.manifest import (
    Manifest,
    Probe,
    RunFacts,
    checkpoint_name,
)
from hyper_parallel.train.checkpoint.retention import LocalRetention
from hyper_parallel.train.checkpoint.writer import NotFinite, ShardWriter, Written
from hyper_parallel.train.data.order import Progress
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files.writing import sync, writing
from hyper_parallel.train.ranks.job import Job

T = TypeVar("T")
_FULL_DISK_FIX = "The earlier checkpoints are intact. Make room, and run the same command again."


class Saver:
    """One save at a time. A thread does the work on the disk; ranks meet only within these methods."""

    def __init__(self, root: Path, keep: int, facts: RunFacts, job: Job, keep_every: int = 0) -> None:
        self._root, self._facts, self._job = root, facts, job
        self._retention = LocalRetention(root, keep, keep_every)
        self._unfinished = root / ".unfinished"
        self._thread, self._cancelled = ThreadPoolExecutor(1, "checkpoint"), threading.Event()
        self._writer: ShardWriter | None = None
        self._under_way: Generator[None, None, None] | None = None
        self._waits = False

    def save(
        self,
        tensors: dict[str, Tensor],
        progress: Progress,
        background: bool = False,
        probe: Probe | None = None,
    ) -> None:
        """In the `background` it returns once it has copied the tensors, and `advance` does the rest."""
        self.finish()
        if self._writer is None or self._writer.names != list(tensors):
            self._writer = ShardWriter(tensors, self._job.rank)
        self._under_way = self._stages(self._writer, tensors, progress, background, probe)
        self._resume(waits=not background)

    def advance(self) -> None:
        """Between steps: move the save on as far as all ranks are ready. Raises if it has failed."""
        self._resume(waits=False)

    def finish(self) -> None:
        self._resume(waits=True)

    def close(self) -> None:
        """Give up a save that is under way, as a kill would. It needs no other rank."""
        self._cancelled.set()
        self._thread.shutdown()

    def _resume(self, waits: bool) -> None:
        self._waits, stages, self._under_way = waits, self._under_way, None
        if stages is not None and next(stages, "done") != "done":
            self._under_way = stages

    def _stages(
        self,
        writer: ShardWriter,
        tensors: dict[str, Tensor],
        progress: Progress,
        background: bool,
        probe: Probe | None,
    ) -> Generator[None, None, None]:
        job, folder = self._job, self._root / checkpoint_name(progress.step)
        shards = writer.snapshot(tensors, job.platform) if background else writer.shards(tensors)

        def prepare() -> None:
            with writing(folder, _FULL_DISK_FIX):
                shutil.rmtree(self._unfinished, ignore_errors=True)
                self._unfinished.mkdir(parents=True)

        def write() -> Written:
            try:
                with writing(folder, _FULL_DISK_FIX):
                    return writer.write(shards, self._unfinished, self._cancelled)
            except NotFinite as error:
                raise TrainError(
                    f"{error} is not finite after step {progress.step}, so it was not saved. "
                    "Lower optimizer.lr."
                ) from None

        def commit(written: list[Written]) -> None:
            with writing(folder, _FULL_DISK_FIX):
                checksums = writer.join_metadata(self._unfinished, written)
                Manifest(progress, self._facts, checksums, probe).write(self._unfinished)
                sync(self._unfinished)
                self._unfinished.rename(folder)
                sync(self._root)
                self._retention.prune(before_step=progress.step)

        try:
            job.on_every_rank(prepare if job.is_main else _nothing)
            own = yield from self._on_every_rank(write, background)
            written = [Written(**each) for each in job.agreement.gather("a save", asdict(own)).values()]
            yield from self._on_every_rank(partial(commit, written) if job.is_main else _nothing, background)
        except TrainError:
            # All ranks wait for this, or the first to exit would have the launcher cut it short.
            job.on_main(partial(shutil.rmtree, self._unfinished, ignore_errors=True))
            raise

    def _on_every_rank(self, action: Callable[[], T], background: bool) -> Generator[None, None, T]:
        if not background:
            return self._job.on_every_rank(action)
        future = self._thread.submit(action)
        while not self._waits:
            yield
            if not self._job.agreement.meet("a save", not future.done()):
                break
        return self._job.on_every_rank(future.result)


def _nothing() -> None:
    pass
