"""Copying each checkpoint to `checkpoint.remote` while the run trains on."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from hyper_parallel.train.checkpoint.background import Background, Stages
from hyper_parallel.train.checkpoint.manifest import (
    MANIFEST,
    Manifest,
    check_file,
    list_checkpoints,
    newest_first,
    share_of,
    step_of,
)
from hyper_parallel.train.checkpoint.remote import CLAIM, Claim, Remote, StoreFailed
from hyper_parallel.train.checkpoint.retention import LocalRetention, Retention
from hyper_parallel.train.checkpoint.run_folder import RunFolder
from hyper_parallel.train.checkpoint.store import CheckpointConfig
from hyper_parallel.train.checkpoint.tensors import Damaged
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files.writing import write_atomically, writing
from hyper_parallel.train.ranks.job import Job

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
"""Seconds before a failed upload is tried again. The pause doubles with each failure."""
_SECONDS_OF_PATIENCE = 600.0
"""How long a run that has ended goes on trying while its uploads fail."""
_FAILED, _DAMAGED = "failed", "damaged"


class Uploader:
    """Uploads checkpoints to the object store, and then deletes the expired ones there and on the disk.

    Each rank uploads a share of a checkpoint's files. Rank 0 then uploads the manifest, and prunes.
    """

    def __init__(
        self,
        remote: Remote,
        folder: RunFolder,
        config: CheckpointConfig,
        job: Job,
        say: Callable[[str], None],
    ) -> None:
        self._remote, self._folder, self._job, self._say = remote, folder, job, say
        self._local = LocalRetention(folder.checkpoints, config.keep, config.keep_every)
        self._stored = Retention(config.keep, config.keep_every, remote.manifest)
        self._background, self._closed = Background(job, "an upload"), threading.Event()
        self._writer = secrets.token_hex(8)
        self._whole: set[str] = set()
        """The checkpoints that have reached the store, even if pruned since. Only rank 0 knows them."""
        self._damaged: set[str] = set()
        self._current: str | None = None
        """The checkpoint whose upload has begun. Another attempt skips the files that are in `_sent`."""
        self._sent: set[str] = set()
        self._has_run_ended = False

    def claim(self, config: dict[str, Any], step: int) -> None:
        """Register this job as the URL's only writer, and start uploading. The run resumes from `step`."""

        def write_claim() -> None:
            folder, remote = self._folder, self._remote
            began = folder.model_files.stat().st_mtime if folder.model_files.exists() else time.time()
            claim = Claim(folder.remote_id() or secrets.token_hex(8), self._writer, config, began)
            with writing(folder.claim):
                write_atomically(folder.claim, claim.to_json())
            remote.write(CLAIM, claim.to_json().encode())
            # A later checkpoint is damaged, or the run would have resumed from it. It will be replaced.
            earlier = (name for name in remote.checkpoints() if step_of(name) <= step)
            self._whole = set(filter(remote.has_manifest, earlier))

        self._background.start(self._background.on_main(write_claim))
        self._background.finish()
        self.wake()

    def wake(self) -> None:
        """Look for checkpoints to upload, as after a save."""
        if self._background.is_idle:
            self._background.start(self._upload_all())

    def advance(self) -> None:
        """Move the uploads on between two steps, without waiting."""
        self._background.advance()

    def finish(self) -> None:
        """Wait until all is uploaded, at the end of the run. Raises if the uploads keep failing."""
        self._has_run_ended = True
        self._background.finish()
        newest = self._job.on_main(
            lambda: [each.name for each in list_checkpoints(self._folder.checkpoints)[:1]]
        )
        if self._damaged.intersection(newest):
            raise TrainError(
                f"The last checkpoint, {newest[0]}, is damaged on the disk and is not in {self._remote.url}. "
                "Run the same command again, which resumes from the one before."
            )

    def close(self) -> None:
        """Give up the uploads, as a kill would. It needs no other rank."""
        self._closed.set()

    def _upload_all(self) -> Stages[None]:
        pause, failing_since = 0.0, None
        while name := self._job.on_main(self._next_checkpoint):
            kind, cause = yield from self._upload(name, pause)
            if not kind:
                self._say(f"Uploaded {name} to {self._remote.url}.")
            elif kind == _DAMAGED:
                self._damaged.add(name)
                self._say(f"Warning: {name} is not uploaded, since it is damaged: {cause}.")
            if kind != _FAILED:
                pause, failing_since = 0.0, None
                continue
            pause = min(2 * pause or _FIRST_PAUSE, _LONGEST_PAUSE)
            if self._has_run_ended:
                failing_since = failing_since or time.monotonic()
                is_too_long = time.monotonic() + pause - failing_since > _SECONDS_OF_PATIENCE
                if self._job.agreement.meet("an upload", is_too_long):
                    raise TrainError(
                        f"{name} is saved in {self._folder.path}, but could not be uploaded. {cause} "
                        "Run the same command again to upload it."
                    )
            self._say(f"Warning: {name} stays on disk, and its upload is tried again in {pause:g} s. {cause}")

    def _next_checkpoint(self) -> str | None:
        """Return the next checkpoint to upload: a milestone, or else the newest. Expired ones are skipped."""
        names = [folder.name for folder in list_checkpoints(self._folder.checkpoints)]
        newest_stored = max(map(step_of, self._whole), default=0)
        expired = self._local.expired(newest_first({*names, *self._whole}))
        skipped = self._whole | self._damaged | {name for name in expired if step_of(name) < newest_stored}
        waiting = [name for name in names if name not in skipped]
        return max(waiting, key=self._local.is_milestone, default=None)

    def _upload(self, name: str, pause: float) -> Stages[tuple[str, str]]:
        """Upload one checkpoint after `pause` seconds. Returns the kind of failure and its cause, if any."""
        is_new = name != self._current
        if problem := (yield from self._try(partial(self._prepare, name, pause, is_new), on_main=True)):
            return problem
        if is_new:
            self._current, self._sent = name, set()
        problem = yield from self._try(partial(self._upload_share, name))
        return problem or (yield from self._try(partial(self._commit, name), on_main=True)) or ("", "")

    def _try(self, action: Callable[[], None], on_main: bool = False) -> Stages[tuple[str, str] | None]:
        def attempt() -> list[str]:
            try:
                if self._job.is_main or not on_main:
                    action()
            except (StoreFailed, OSError) as error:
                return [_FAILED, str(error)]
            except Damaged as damage:
                return [_DAMAGED, str(damage)]
            return []

        own = yield from self._background.on_every_rank(attempt)
        problem = self._job.agreement.meet("an upload", own)
        return (problem[0], problem[1]) if problem else None

    def _prepare(self, name: str, pause: float, is_new: bool) -> None:
        self._closed.wait(pause)
        self._check_claim()
        if is_new and name in self._remote.checkpoints():
            self._remote.remove_checkpoint(name)

    def _upload_share(self, name: str) -> None:
        folder = self._folder.checkpoints / name
        checksums = Manifest.read(folder).checksums
        for file in share_of(checksums, self._job.rank, self._job.size):
            if file not in self._sent and not self._closed.is_set():
                check_file(folder, file, checksums[file])
                self._remote.upload(folder / file, f"checkpoints/{name}/{file}")
                self._sent.add(file)

    def _commit(self, name: str) -> None:
        remote, folder = self._remote, self._folder
        self._check_claim()
        if not self._whole:
            remote.remove_folder("model_files")
            for file in filter(Path.is_file, (folder.marker, *folder.model_files.rglob("*"))):
                remote.upload(file, file.relative_to(folder.path).as_posix())
        for file in filter(Path.is_file, folder.changing_files):
            remote.write(file.relative_to(folder.path).as_posix(), file.read_bytes())
        self._check_claim()
        remote.upload(folder.checkpoints / name / MANIFEST, f"checkpoints/{name}/{MANIFEST}")
        self._whole.add(name)
        self._prune()

    def _prune(self) -> None:
        """Delete what has expired, here and in the store, and what killed uploads have left there."""
        newest = max(map(step_of, self._whole))
        stored = [name for name in self._remote.checkpoints() if step_of(name) <= newest]
        whole = {name for name in stored if name in self._whole or self._remote.has_manifest(name)}
        expired = self._stored.expired(newest_first(whole))
        for name in stored:
            if name not in whole or name in expired:
                self._remote.remove_checkpoint(name)
        self._local.prune(before_step=newest)

    def _check_claim(self) -> None:
        if self._closed.is_set():
            raise TrainError("The run has ended.")
        claim = self._remote.claim()
        if claim is None or claim.writer != self._writer:
            raise TrainError(
                f"Another job has taken over {self._remote.url}, or it was emptied, so this one stops. Its "
                f"checkpoints are in {self._folder.path}. Give each run a checkpoint.remote of its own."
            )
