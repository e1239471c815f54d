"""Saving a checkpoint: it is written to a hidden folder, and renamed once all of it is on disk."""

from __future__ import annotations

import shutil
import threading
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from hyper_parallel.train.checkpoint.background import Background, Stages
from hyper_parallel.train.checkpoint.manifest import (
    Manifest,
    Probe,
    RunFacts,
    checkpoint_name,
)
from hyper_parallel.train.checkpoint.retention import LocalRetention
from hyper_parallel.train.checkpoint.upload import Uploader
from hyper_parallel.train.checkpoint.writer import NotFinite, ShardWriter, Written
from hyper_parallel.train.data.order import Progress
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files.writing import sync, writing
from hyper_parallel.train.ranks.job import Job

T = TypeVar("T")
_FULL_DISK_FIX = "The earlier checkpoints are intact. Make room, and run the same command again."


class Saver:
    """Writes checkpoints, one at a time. Its thread does the I/O, and only its methods run collectives."""

    def __init__(
        self,
        root: Path,
        keep: int,
        facts: RunFacts,
        job: Job,
        keep_every: int = 0,
        uploader: Uploader | None = None,
    ) -> None:
        """With an `uploader`, that deletes the old checkpoints, since it knows which are in the store."""
        self._root, self._facts, self._job, self._uploader = root, facts, job, uploader
        self._retention = LocalRetention(root, keep, keep_every)
        self._unfinished = root / ".unfinished"
        self._background, self._cancelled = Background(job, "a save"), threading.Event()
        self._writer: ShardWriter | None = None

    def save(
        self,
        tensors: dict[str, Tensor],
        progress: Progress,
        background: bool = False,
        probe: Probe | None = None,
    ) -> None:
        """Save `tensors`. In the `background`, this only copies them, and `advance` does the rest."""
        self.finish()
        if self._writer is None or self._writer.names != list(tensors):
            self._writer = ShardWriter(tensors, self._job.rank)
        self._background.start(self._stages(self._writer, tensors, progress, background, probe))
        if background:
            self._background.advance()
        else:
            self._background.finish()

    def advance(self) -> None:
        """Move the save and the uploads on between two steps, without waiting. Raises on a failure."""
        self._background.advance()
        if self._uploader:
            self._uploader.advance()

    def finish(self) -> None:
        """Wait until the save that is under way is on the disk."""
        self._background.finish()

    def finish_uploads(self) -> None:
        """Wait until all checkpoints are on the disk and in the store, at the end of the run."""
        self.finish()
        if self._uploader:
            self._uploader.finish()

    def close(self) -> None:
        """Give up the save and the uploads that are under way, as a kill would. It needs no other rank."""
        self._cancelled.set()
        if self._uploader:
            self._uploader.close()
        self._background.join()

    def _stages(
        self,
        writer: ShardWriter,
        tensors: dict[str, Tensor],
        progress: Progress,
        background: bool,
        probe: Probe | None,
    ) -> Stages[None]:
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
                if self._uploader is None:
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
        if self._uploader:
            self._uploader.wake()

    def _on_every_rank(self, action: Callable[[], T], background: bool) -> Stages[T]:
        if not background:
            return self._job.on_every_rank(action)
        return (yield from self._background.on_every_rank(action))


def _nothing() -> None:
    pass
