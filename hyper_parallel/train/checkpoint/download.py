"""Bringing a run's folder up to date with `checkpoint.remote`, before the run resumes."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hyper_parallel.train.checkpoint.background import Background, Stages
from hyper_parallel.train.checkpoint.changes import other_experiment, refused_changes
from hyper_parallel.train.checkpoint.manifest import (
    MANIFEST,
    check_file,
    find_damage,
    list_checkpoints,
    share_of,
    step_of,
)
from hyper_parallel.train.checkpoint.remote import CLAIM, Claim, Remote
from hyper_parallel.train.checkpoint.run_folder import RunFolder
from hyper_parallel.train.checkpoint.store import set_aside
from hyper_parallel.train.checkpoint.tensors import Damaged
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files.writing import sync, write_atomically, writing
from hyper_parallel.train.ranks.job import Job


class Downloader:
    """Reads the store and never writes it. Each rank downloads a share of a checkpoint to the shared disk."""

    def __init__(self, remote: Remote, folder: RunFolder, job: Job, say: Callable[[str], None]) -> None:
        self._remote, self._folder, self._job, self._say = remote, folder, job, say
        self._background = Background(job, "a download")
        self._unfinished = folder.checkpoints / ".unfinished"

    def catch_up(self, config: dict[str, Any], defaults: dict[str, Any]) -> None:
        """Download the store's newest intact checkpoint, if it is newer than the local ones.

        Raise if the URL belongs to another run.
        """
        self._background.start(self._stages(config, defaults))
        self._background.finish()

    def _stages(self, config: dict[str, Any], defaults: dict[str, Any]) -> Stages[None]:
        threads, job, url = self._background, self._job, self._remote.url
        try:
            stored = yield from threads.on_main(partial(self._stored_checkpoints, config, defaults))
            local = job.on_main(
                lambda: [folder.name for folder in list_checkpoints(self._folder.checkpoints)]
            )
            for name in stored:
                while local and step_of(local[0]) >= step_of(name):
                    if (yield from self._is_whole_on_disk(local.pop(0))):
                        return
                self._say(f"Downloading {url}/checkpoints/{name}.")
                checksums, damage = yield from threads.on_main(partial(self._prepare, name))
                own = yield from threads.on_every_rank(partial(self._download_share, name, checksums))
                if not (damage := job.agreement.meet("a download", damage or own)):
                    yield from threads.on_main(partial(self._commit, name))
                    return
                self._say(f"The checkpoint {url}/checkpoints/{name} is damaged: {damage}.")
        except TrainError as error:
            raise TrainError(f"checkpoint.remote: {error}") from None
        if stored and not job.on_main(lambda: bool(list_checkpoints(self._folder.checkpoints))):
            raise TrainError(f"Every checkpoint in {url} is damaged. Restore one, or start a new run.")

    def _is_whole_on_disk(self, name: str) -> Stages[bool]:
        folder, job = self._folder.checkpoints / name, self._job
        own = yield from self._background.on_every_rank(partial(find_damage, folder, job.rank, job.size))
        if damage := job.agreement.meet("a download", own or ""):
            self._say(f"The checkpoint {folder} is damaged: {damage}.")
        return not damage

    def _stored_checkpoints(self, config: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
        """Return the store's checkpoints, newest first. It raises if they belong to another run."""
        remote, local = self._remote, list_checkpoints(self._folder.checkpoints)
        if remote.is_folder(self._folder.path):
            raise TrainError(
                f"{remote.url} is output_dir itself. Choose another output_dir, or unset the URL."
            )
        if (claim := remote.claim()) is None:
            if names := remote.names():
                raise TrainError(
                    f"{remote.url} holds {min(names)}, which no run put there. Set another URL as "
                    "checkpoint.remote, such as an empty folder."
                )
            return []
        whole = list(filter(remote.has_manifest, remote.checkpoints()))
        if local and claim.run != self._folder.remote_id():
            raise TrainError(f"{remote.url} holds another run than {self._folder.path}. Set another URL.")
        if refused := list(refused_changes(claim.config, config, defaults).values()) * bool(whole):
            raise TrainError(
                f"{remote.url} holds another run: {'; '.join(refused)}. Undo the change, or set another URL."
            )
        # The runs of a sweep differ in a setting and in their folders, and may share a URL by mistake.
        before = claim.config["output_dir"]
        if before != config["output_dir"] and (changes := other_experiment(claim.config, config, defaults)):
            raise TrainError(
                f"{remote.url} holds the run of {before}, and {'; '.join(changes)}. Set another URL for a "
                "new run. To go on with that one, give its output_dir, or first resume it without the change."
            )
        return whole

    def _prepare(self, name: str) -> tuple[dict[str, str], str]:
        """Download the manifest into an empty folder. Return its checksums, and what is wrong with it."""
        with writing(self._unfinished):
            shutil.rmtree(self._unfinished, ignore_errors=True)
            self._unfinished.mkdir(parents=True)
            try:
                manifest = self._remote.manifest(name)
            except Damaged as damage:
                return {}, str(damage)
            self._remote.download(f"checkpoints/{name}/{MANIFEST}", self._unfinished / MANIFEST)
            sync(self._unfinished / MANIFEST)
        return manifest.checksums, ""

    def _download_share(self, name: str, checksums: dict[str, str]) -> str:
        """Download and verify this rank's files. Return what is wrong with them, or an empty string."""
        self._folder.check_shared()
        for file in share_of(checksums, self._job.rank, self._job.size):
            if Path(file).name != file:
                return f"{file} is not a file of its own"
            with writing(self._unfinished), suppress(FileNotFoundError):
                self._remote.download(f"checkpoints/{name}/{file}", self._unfinished / file)
                sync(self._unfinished / file)
            try:
                check_file(self._unfinished, file, checksums[file])
            except Damaged as damage:
                return str(damage)
        return ""

    def _commit(self, name: str) -> None:
        """Download the run's small files, and then give the checkpoint its name, which makes it count."""
        remote, folder = self._remote, self._folder
        try:
            claim, marker = Claim.parse(remote.read(CLAIM), f"{remote.url}/{CLAIM}"), remote.read("run.json")
        except FileNotFoundError:
            raise TrainError(f"{remote.url} has lost its run.json or {CLAIM}. Restore it.") from None
        with writing(folder.path):
            write_atomically(folder.marker, marker.decode(errors="replace"))
            folder.check_version()
            write_atomically(folder.claim, claim.to_json())
            if not (list_checkpoints(folder.checkpoints) and folder.model_files.exists()):
                folder.write_model_files(self._download_model_files)
                os.utime(folder.model_files, (claim.began, claim.began))
            for file in folder.changing_files:
                with suppress(FileNotFoundError):
                    content = remote.read(file.relative_to(folder.path).as_posix())
                    file.parent.mkdir(exist_ok=True)
                    write_atomically(file, content.decode(errors="replace"))
            sync(self._unfinished)
            if (folder.checkpoints / name).exists():
                set_aside(folder.checkpoints / name)
            self._unfinished.rename(folder.checkpoints / name)
            sync(folder.checkpoints)

    def _download_model_files(self, target: Path) -> None:
        for path in self._remote.files_in("model_files"):
            self._remote.download(f"model_files/{path}", target / path)
