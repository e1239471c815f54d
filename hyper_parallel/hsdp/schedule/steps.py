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


class Meeting(Protocol):
    """`Agreement.meet`."""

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

    def gather(self, unit: int) -> None: ...

    def reduce(self, unit: int, bucket: int | None, also: int = 0) -> None:
        """One bucket, or else the rest. `also` has a bit for each parameter to include even if frozen."""

    def begin_unit(self) -> None:
        """Some unit begins. Reductions move on by one stage for each."""

    def drain(self) -> None:
        """Finish the reductions that were started."""

    def compare(self, unit: int) -> None:
        """Raise on every rank unless all would launch the same collectives for `unit`."""

    def agree_on_pieces(self, pieces: list[int]) -> None:
        """All ranks have these of their `pieces`."""

    # These are each rank's own business.

    def wait(self, unit: int) -> None:
        """Order the caller's stream after the unit's gather."""

    def pass_by(self, unit: int, keep: bool) -> None:
        """Another rank needed this unit. Reshard it as if it had run here, unless it is in use."""

    def holds(self, unit: int) -> bool:
        """Whether its weights are gathered, or being gathered, and good for this pass."""

    def times_freed(self, unit: int) -> int:
        """How often its weights were freed, or would have been but for a prefetch."""

    def held(self) -> list[int]:
        """All units that `holds`."""

    def pieces(self) -> list[int]:
        """Stands for the units that could be regathered from neighbours."""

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
