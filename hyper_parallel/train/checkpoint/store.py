"""The checkpoints of one run. A checkpoint gets its name by one rename, once all of it is on disk."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from hyper_parallel._torch_compat import local_tensor
from hyper_parallel.train.checkpoint.manifest import (
    Manifest,
    Progress,
    RunFacts,
    checkpoint_name,
    checksum,
    find_damage,
    list_checkpoints,
)
from hyper_parallel.train.checkpoint.tensors import TensorReader, save_tensors
from hyper_parallel.train.config_section import Count, Section, Size
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files import sync, writing
from hyper_parallel.train.job import Job

_FULL_DISK_FIX = "The earlier checkpoints are intact. Make room, and run the same command again."


class CheckpointConfig(Section):
    every: Count = 100
    """Steps between checkpoints. The end, SIGTERM and Ctrl-C always write one; 0 gives only those."""
    keep: Size = 3
    """How many of the newest checkpoints to keep."""


def newest_whole(
    folders: list[Path], damage_of: Callable[[Path], str | None], say: Callable[[str], None]
) -> Path | None:
    """The first of `folders` that is not damaged. None if there are no folders."""
    for folder in folders:
        if (damage := damage_of(folder)) is None:
            return folder
        say(f"The checkpoint {folder} is damaged: {damage}.")
    if folders:
        raise TrainError(
            f"Every checkpoint in {folders[0].parent} is damaged. Restore one, or start a new run."
        )
    return None


class Checkpoints:
    def __init__(self, root: Path, config: CheckpointConfig, facts: RunFacts, job: Job) -> None:
        self._root, self._config, self._facts, self._job = root, config, facts, job

    def newest(self, say: Callable[[str], None]) -> Path | None:
        names = self._job.on_main(lambda: [folder.name for folder in list_checkpoints(self._root)])
        return newest_whole([self._root / name for name in names], self._damage, say)

    def load(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        self._job.on_every_rank(partial(_load, folder, tensors))

    def set_aside_after(self, folder: Path | None) -> None:
        """On rank 0: rename the checkpoints that are newer than the one loaded, and so are damaged."""
        for newer in itertools.takewhile(lambda path: path != folder, list_checkpoints(self._root)):
            names = (newer.with_name(f"{newer.name}.damaged{n or ''}") for n in itertools.count())
            newer.rename(next(name for name in names if not name.exists()))

    def save(self, tensors: dict[str, Tensor], progress: Progress) -> Path:
        job, folder = self._job, self._root / checkpoint_name(progress.step)
        unfinished = self._root / ".unfinished"

        def prepare() -> None:
            with writing(folder, _FULL_DISK_FIX):
                shutil.rmtree(unfinished, ignore_errors=True)
                unfinished.mkdir(parents=True)

        def write() -> dict[str, str]:
            with writing(folder, _FULL_DISK_FIX):
                save_tensors(tensors, unfinished)
                mine = [*unfinished.glob(f"__{job.rank}_*"), *([unfinished / ".metadata"] * job.is_main)]
                return {file.name: checksum(file) for file in mine}

        def commit() -> None:
            with writing(folder, _FULL_DISK_FIX):
                Manifest(progress, self._facts, checksums).write(unfinished)
                sync(unfinished)
                unfinished.rename(folder)
                sync(self._root)
                for old in list_checkpoints(self._root)[self._config.keep :]:
                    shutil.rmtree(old.rename(unfinished))

        job.on_every_rank(partial(_check_finite, tensors, progress.step))
        try:
            job.on_main(prepare)
            written = job.agreement.gather("a save", job.on_every_rank(write)).values()
            checksums = {name: value for files in written for name, value in files.items()}
            job.on_main(commit)
        except TrainError:
            # All ranks wait for this, or the first to exit would have the launcher cut it short.
            job.on_main(partial(shutil.rmtree, unfinished, ignore_errors=True))
            raise
        return folder

    def _damage(self, folder: Path) -> str | None:
        found = self._job.on_every_rank(partial(find_damage, folder, self._job.rank, self._job.size))
        return next(filter(None, self._job.agreement.gather("a load", found).values()), None)


def _load(folder: Path, tensors: dict[str, Tensor]) -> None:
    reader = TensorReader(folder)
    for name in sorted(reader.shapes.keys() | tensors.keys()):
        saved = tuple(reader.shapes[name]) if name in reader.shapes else "absent"
        now = tuple(tensors[name].shape) if name in tensors else "absent"
        if saved != now:
            raise TrainError(
                f"{folder} is of another model or optimizer: {name} is {saved} there, and {now} here. "
                "Undo the change, or choose another output_dir."
            )
    reader.load(tensors)


def _check_finite(tensors: dict[str, Tensor], step: int) -> None:
    """The last update comes after the last loss, so a finite loss does not vouch for it."""
    for name, tensor in tensors.items():
        local = local_tensor(tensor)
        # A buffer may rightly hold -inf, as a mask does.
        trained = isinstance(tensor, torch.nn.Parameter) or name.startswith("optimizer.")
        if trained and not local.detach().isfinite().all():
            raise TrainError(
                f"{name} is not finite after step {step}, so it was not saved. Lower optimizer.lr."
            )
