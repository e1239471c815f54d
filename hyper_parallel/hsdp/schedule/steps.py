"""The steps that a schedule is made of, and what it asks of those who carry them out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from enum import IntEnum
from typing import Any, NamedTuple, Protocol


class Kind(IntEnum):
    GATHER = 0
    """A unit begins, and its weights must be gathered for it."""
    ENTER = 1
    """A unit begins that has its weights already, or needs none."""
    PREFETCH = 2
    """A gather that was asked for at this very point."""
    BUCKET = 3
    """One bucket of gradients is full, while its unit's backward goes on."""
    REDUCE = 4
    """A unit's backward is over: its other buckets go, and then its sum over the replicas."""


class Step(NamedTuple):
    kind: int
    unit: int
    bucket: int = 0
    looks_ahead: bool = False
    """The next unit is prefetched when this one begins."""
    refills: bool = False
    """A prefetch fills the working copy again, since the parameters have changed within the pass."""


class Meeting(Protocol):
    """A meeting of all ranks on the host, as `Agreement.meet` holds it."""

    def __call__(
        self,
        place: str,
        facts: Any = None,
        combine: Callable[[Any, Any], Any] = ...,
        *,
        error: BaseException | None = None,
        doing: str = "",
    ) -> Any: ...


class Launcher(Protocol):
    """One rank's units. For a unit that this rank lacks, as on another mesh, nothing happens."""

    # These involve other ranks, so all ranks call them in one order.

    def gather(self, unit: int, refill: bool = False) -> None:
        """Gather the unit. Its working copy is filled first, with `refill` even if this pass may use it."""

    def fill_ahead(self, unit: int) -> None:
        """Fill the unit's working copy now for a later gather, if that takes no memory."""

    def reduce(self, unit: int, bucket: int | None, also: int = 0) -> None:
        """Reduce one bucket, or else the rest. `also` has bits for parameters to include even if frozen."""

    def begin_unit(self) -> None:
        """Some unit begins. Reductions move on by one stage for each."""

    def drain(self) -> None:
        """Finish the reductions that were started."""

    def compare(self, unit: int) -> None:
        """Raise on every rank unless all would launch the same collectives for `unit`."""

    def agree_on_unfilled(self, units: list[int]) -> None:
        """Fill the working copies of `units`, which are all ranks' `unfilled()`, before they are gathered."""

    def agree_on_pieces(self, pieces: list[int]) -> None:
        """Keep only these of this rank's `pieces()`, which all ranks have."""

    # These are each rank's own business.

    def wait(self, unit: int) -> None:
        """Order the caller's stream after the unit's gather."""

    def pass_by(self, unit: int, keep: bool) -> None:
        """Another rank needed this unit. Reshard it as if it had run here, unless it is in use."""

    def holds(self, unit: int) -> bool:
        """Whether the unit's weights are gathered, or being gathered, and good for this pass."""

    def times_freed(self, unit: int) -> int:
        """How often the unit's weights were freed, or would have been but for a prefetch."""

    def held(self) -> list[int]:
        """The units for which `holds` is true."""

    def unfilled(self) -> list[int]:
        """The units with a working copy that this pass may not use as it is."""

    def needs_refill(self, unit: int) -> bool:
        """Whether the unit's parameters have changed since its working copy was found good for this pass."""

    def pieces(self) -> list[int]:
        """A number for each unit that this rank could regather from its neighbours."""

    def unreduced(self) -> dict[int, int]:
        """For each unit with gradients that could be reduced now, their parameters' bits."""

    def has_unreduced(self, unit: int) -> bool: ...

    def layout(self, unit: int) -> Hashable:
        """The settings under which a recorded schedule is worth replaying."""

    def signatures(self, units: Collection[int]) -> dict[str, str]:
        """For each mesh, a digest of what its ranks must agree on to launch the same for `units`."""

    def allows_replay(self, unit: int) -> bool: ...

    def outcome(self) -> dict[str, int]:
        """Bits for the closing meeting to OR together."""

    def describe(self, step: Step | None) -> str: ...


class Taken:
    """The units that a rank has asked for in a pass, and has not resharded since.

    Weights that other passes, ranks or prefetches leave behind do not count, so a model's steps never vary.
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._times_freed: dict[int, int] = {}

    def __contains__(self, unit: int) -> bool:
        return self._times_freed.get(unit) == self._launcher.times_freed(unit) and self._launcher.holds(unit)

    def add(self, unit: int) -> None:
        self._times_freed[unit] = self._launcher.times_freed(unit)

    def pass_by(self, unit: int, keep: bool = False) -> None:
        """Reshard `unit`, which another rank needed, unless this rank has taken it."""
        if unit not in self:
            self._launcher.pass_by(unit, keep)
