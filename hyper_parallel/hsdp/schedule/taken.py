"""The units that a rank has asked for in a pass, and has not resharded since."""

from __future__ import annotations

from hyper_parallel.hsdp.schedule.steps import Launcher


class Taken:
    """What other passes, ranks or prefetches leave here does not count. So a model's steps never vary."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._times_freed: dict[int, int] = {}

    def __contains__(self, unit: int) -> bool:
        return self._times_freed.get(unit) == self._launcher.times_freed(unit) and self._launcher.holds(unit)

    def add(self, unit: int) -> None:
        self._times_freed[unit] = self._launcher.times_freed(unit)

    def pass_by(self, unit: int, keep: bool = False) -> None:
        """Another rank needed `unit`."""
        if unit not in self:
            self._launcher.pass_by(unit, keep)
