"""A run's `output_dir`: the paths of its files, and the lock that keeps a second run out."""

from __future__ import annotations

import json
import os
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from hyper_parallel.train.checkpoint.manifest import list_checkpoints
from hyper_parallel.train.checkpoint.remote import CLAIM, Claim
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files.writing import sync, write_atomically, writing
from hyper_parallel.train.versions import FORMAT_VERSION, Rules

# The ranks of a launcher that was just killed need a moment to follow it.
_SECONDS_FOR_LOCK = 2.0


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def marker(self) -> Path:
        return self.path / "run.json"

    @property
    def config(self) -> Path:
        return self.path / "resolved_config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model_files(self) -> Path:
        """The folder with the model's config and tokenizer, which an export puts beside the weights."""
        return self.path / "model_files"

    @property
    def loss_curve(self) -> Path:
        return self.path / "loss.svg"

    @property
    def claim(self) -> Path:
        """The path of the local `remote.json`, whose id ties this folder to its `checkpoint.remote`."""
        return self.path / CLAIM

    @property
    def changing_files(self) -> list[Path]:
        """The small files that go to `checkpoint.remote` anew with each checkpoint."""
        return [self.config, self.metrics, self.path / "wandb" / "id"]

    def remote_id(self) -> str | None:
        """Return the id under which the run is known to its `checkpoint.remote`, if it has had one."""
        return Claim.parse(self.claim.read_bytes(), str(self.claim)).run if self.claim.exists() else None

    def check_shared(self) -> None:
        """Raise if this rank does not see the folder that rank 0 has claimed."""
        if not self.marker.exists():
            raise TrainError(
                f"{self.path} is not the folder that rank 0 sees. Put output_dir on a shared disk."
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create and lock the folder. The system releases the lock when the process ends, however it ends."""
        lock, holder = FileLock(self.path / ".lock", _SECONDS_FOR_LOCK), self.path / ".holder.lock"
        with writing(self.path, "Choose another output_dir."):
            self._refuse_strangers()
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                who = f" ({holder.read_text()})" if holder.exists() else ""
                raise TrainError(
                    f"Another run is using {self.path}{who}. Stop it, or choose another output_dir."
                ) from None
        try:
            with writing(self.path):
                holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
                if not self.marker.exists():
                    self.mark(FORMAT_VERSION)
            yield
        finally:
            holder.unlink(missing_ok=True)
            lock.release()

    def check_free(self) -> None:
        """Raise if another run holds the folder. Call it before taking device memory that it may need."""
        if self.marker.exists():
            with self.claimed():
                pass

    def mark(self, version: int) -> None:
        write_atomically(self.marker, json.dumps({"hyper_parallel_run": version}) + "\n")

    def rules_begun_with(self) -> Rules:
        """Return the behaviour of the format version that the run began in, or the newest for a new run."""
        has_begun = self.marker.exists() and list_checkpoints(self.checkpoints)
        rules = Rules(self.check_version()) if has_begun else Rules()
        if rules.fixes_the_date:
            return rules
        begun = self.model_files if self.model_files.exists() else self.marker
        return Rules(rules.version, datetime.fromtimestamp(begun.stat().st_mtime))

    def check_version(self) -> int:
        try:
            version = int(json.loads(self.marker.read_bytes())["hyper_parallel_run"])
        except (OSError, ValueError, KeyError, TypeError):
            raise TrainError(
                f"{self.path} is not the output_dir of a run: it has no valid run.json."
            ) from None
        if version > FORMAT_VERSION:
            raise TrainError(f"A newer release wrote {self.path}. Upgrade hyper-parallel.")
        return version

    def write_model_files(self, describe: Callable[[Path], None]) -> None:
        partial = self.path / ".model_files.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        describe(partial)
        for file in partial.rglob("*"):
            sync(file)
        shutil.rmtree(self.model_files, ignore_errors=True)
        partial.rename(self.model_files)

    def _refuse_strangers(self) -> None:
        if self.marker.exists():
            self.check_version()
            return
        for path in (self.config, self.metrics, self.checkpoints, self.model_files, self.loss_curve):
            if path.exists():
                raise TrainError(
                    f"{path} is not from a run of hyper-parallel. Move it, or choose another output_dir."
                )


def run_and_checkpoints(path: Path) -> tuple[RunFolder, list[Path]]:
    """Return the run at `path` and its checkpoints, newest first. If `path` is a checkpoint, only that."""
    is_checkpoint = path.resolve().parent.name == "checkpoints" and path.name.startswith("step-")
    run = RunFolder(path.resolve().parents[1] if is_checkpoint else path)
    run.check_version()
    return run, [path] if is_checkpoint else list_checkpoints(run.checkpoints)
