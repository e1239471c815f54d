"""Which checkpoints a run keeps: the newest few, and its milestones."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path

from hyper_parallel.train.checkpoint.manifest import Manifest, list_checkpoints, step_of
from hyper_parallel.train.checkpoint.tensors import Damaged


class Retention:
    """The rule of `checkpoint.keep` and `checkpoint.keep_every`, for the checkpoints in one place."""

    def __init__(self, keep: int, keep_every: int, manifest_of: Callable[[str], Manifest]) -> None:
        self._keep, self._keep_every, self._manifest_of = keep, keep_every, manifest_of
        self._saved_with: dict[str, int] = {}

    def is_milestone(self, name: str) -> bool:
        """Whether a checkpoint is kept for good, by today's `keep_every` or by the one it was saved with."""
        step = step_of(name)
        return is_due(step, self._keep_every) or is_due(step, self._keep_every_of(name))

    def expired(self, newest_first: list[str]) -> list[str]:
        """Return the names of the checkpoints that are to be deleted."""
        return [name for name in newest_first[self._keep :] if not self.is_milestone(name)]

    def _keep_every_of(self, name: str) -> int:
        if name not in self._saved_with:
            try:
                settings = self._manifest_of(name).run.config.get("checkpoint", {})
            except Damaged as damage:
                # A disk that fails for a moment must not cost a milestone, so this one counts as one for now.
                cause = damage.__cause__
                return int(isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError))
            self._saved_with[name] = settings.get("keep_every", 0)
        return self._saved_with[name]


class LocalRetention(Retention):
    """Applies `checkpoint.keep` and `checkpoint.keep_every` to a run's `checkpoints/` folder."""

    def __init__(self, root: Path, keep: int, keep_every: int) -> None:
        super().__init__(keep, keep_every, lambda name: Manifest.read(root / name))
        self._root = root

    def prune(self, before_step: int) -> None:
        """Delete the expired checkpoints that are older than `before_step`."""
        # A kill must not leave half a checkpoint under its name.
        doomed = self._root / ".deleted"
        shutil.rmtree(doomed, ignore_errors=True)
        for name in self.expired([folder.name for folder in list_checkpoints(self._root)]):
            if step_of(name) < before_step:
                shutil.rmtree((self._root / name).rename(doomed))


def is_due(step: int, every: int) -> bool:
    """Whether `step` is a multiple of `every`, where 0 means never."""
    return every > 0 and step % every == 0
