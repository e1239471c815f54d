"""The checkpoints of one run: finding the newest that is whole, and loading it."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator
from torch import Tensor

from hyper_parallel.train.checkpoint.manifest import find_damage, list_checkpoints
from hyper_parallel.train.checkpoint.remote import checked_url
from hyper_parallel.train.checkpoint.retention import is_due
from hyper_parallel.train.checkpoint.tensors import TensorReader
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.ranks.job import Job
from hyper_parallel.train.settings.section import Count, FilePath, Section, Size


class CheckpointConfig(Section):
    every: Count = 100
    """Steps between checkpoints. The end and a signal to stop always write one; 0 gives only those."""
    keep: Size = 3
    """How many of the newest checkpoints to keep."""
    keep_every: Count = 0
    """Also write a checkpoint at each multiple of this step, and never delete it. 0 keeps no milestones."""
    remote: Annotated[str, AfterValidator(checked_url)] | None = None
    """A URL, such as `s3://bucket/run`, to which checkpoints are copied, and from which the run resumes."""
    background: bool = True
    """Train on while a checkpoint is written. It keeps a copy of what this rank writes in host memory."""
    init_from: FilePath | None = None
    """A run, or one of its checkpoints, from whose weights and optimizer state this one starts, at step 0."""

    def saves_after(self, step: int) -> bool:
        return is_due(step, self.every) or is_due(step, self.keep_every)


def is_whole(folder: Path, damage_of: Callable[[Path], str | None], say: Callable[[str], None]) -> bool:
    """Whether the checkpoint is undamaged. If it is damaged, this says how."""
    if damage := damage_of(folder):
        say(f"The checkpoint {folder} is damaged: {damage}.")
    return not damage


def newest_whole(
    folders: list[Path], damage_of: Callable[[Path], str | None], say: Callable[[str], None]
) -> Path | None:
    """Return the first of `folders` that is not damaged, or None if there are none. Raises if all are."""
    for folder in folders:
        if is_whole(folder, damage_of, say):
            return folder
    if folders:
        raise TrainError(
            f"Every checkpoint in {folders[0].parent} is damaged. Restore one, or start a new run."
        )
    return None


def set_aside(folder: Path) -> None:
    """Rename a damaged checkpoint to `*.damaged`, so that it no longer counts and is never deleted."""
    names = (folder.with_name(f"{folder.name}.damaged{n or ''}") for n in itertools.count())
    folder.rename(next(name for name in names if not name.exists()))


class Checkpoints:
    """A run's `checkpoints/` folder, which all ranks check and load together."""

    def __init__(self, root: Path, job: Job) -> None:
        self._root, self._job = root, job

    def newest(self, say: Callable[[str], None], among: list[Path] | None = None) -> Path | None:
        names = self._job.on_main(lambda: [folder.name for folder in among or list_checkpoints(self._root)])
        return newest_whole([self._root / name for name in names], self._damage, say)

    def load(self, folder: Path, tensors: dict[str, Tensor], prefix: str = "") -> None:
        """Fill `tensors`, which must be exactly the checkpoint's tensors whose names start with `prefix`."""
        self._job.on_every_rank(partial(_load, folder, tensors, prefix))

    def set_aside_after(self, folder: Path | None) -> None:
        """Rename the damaged checkpoints that are newer than the loaded `folder`. Only rank 0 calls it."""
        for newer in itertools.takewhile(lambda path: path != folder, list_checkpoints(self._root)):
            set_aside(newer)

    def _damage(self, folder: Path) -> str | None:
        found = self._job.on_every_rank(partial(find_damage, folder, self._job.rank, self._job.size))
        return next(filter(None, self._job.agreement.gather("a load", found).values()), None)


def _load(folder: Path, tensors: dict[str, Tensor], prefix: str) -> None:
    reader = TensorReader(folder)
    for name in sorted({name for name in reader.shapes if name.startswith(prefix)} | tensors.keys()):
        saved = tuple(reader.shapes[name]) if name in reader.shapes else "absent"
        now = tuple(tensors[name].shape) if name in tensors else "absent"
        if saved != now:
            raise TrainError(
                f"{folder} is of another model or optimizer: {name} is {saved} there, and {now} here. "
                "Undo the change, or choose another output_dir."
            )
    reader.load(tensors)
