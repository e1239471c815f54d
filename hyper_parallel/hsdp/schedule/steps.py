"""The steps that a schedule is made of, and the `Launcher` interface that carries them out.

A pass is one forward or backward. Its schedule is the recorded order of its gathers and reductions.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from enum import IntEnum
from typing import Any, NamedTuple, Protocol


class Kind(IntEnum):
    """The kinds of step in a schedule."""

    GATHER = 0
    """A unit begins, and its weights must be gathered for it."""
    ENTER = 1
    """A unit begins that has its weights already, or needs none."""
    PREFETCH = 2
    """A unit is gathered at this very point, as a prefetch list or `unshard()` asks."""
    BUCKET = 3
    """One bucket of gradients is full, while its unit's backward goes on."""
    REDUCE = 4
    """A unit's backward is over.

    Its remaining buckets are reduce-scattered, and then summed over the replicas.
    """


class Step(NamedTuple):
    """One entry of a schedule: a `Kind` of step for the unit with the id `unit`."""

    kind: int
    unit: int
    bucket: int = 0
    looks_ahead: bool = False
    """Whether the next unit is prefetched when this one begins."""
    refills: bool = False
    """Whether this prefetch gathers the shards from the replicas again, since they changed in the pass."""


class Meeting(Protocol):
    """The signature of `Agreement.meet`: a barrier on the host that also merges the ranks' JSON facts."""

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
    """Carries out steps on one rank's units. A unit that this rank lacks, as on another mesh, is ignored."""

    # These involve other ranks, so all ranks call them in one order.

    def gather(self, unit: int, refill: bool = False) -> None:
        """Start the unit's all-gather.

        Under `shard_over_replicas`, first gather its shards from the replicas if they are stale or `refill`
        is set.
        """

    def fill_ahead(self, unit: int) -> None:
        """Gather the unit's stale shards from the replicas ahead of need, unless they are offloaded."""

    def reduce(self, unit: int, bucket: int | None, also: int = 0) -> None:
        """Start reducing `bucket`, or with None all that is left.

        `also` is a bit mask of parameters to include even if they are now frozen.
        """

    def begin_unit(self) -> None:
        """Note that a unit begins. Reductions in flight advance by one stage for each unit."""

    def drain(self) -> None:
        """Finish the reductions that were started."""

    def compare(self, unit: int) -> None:
        """Raise on every rank unless all would launch the same collectives for `unit`."""

    def agree_on_unfilled(self, units: list[int]) -> None:
        """Mark `units` to gather their shards from the replicas again, since some rank's are stale."""

    def agree_on_pieces(self, pieces: list[int]) -> None:
        """Gather from neighbouring ranks only the units in `pieces`, the entries that all ranks listed."""

    # These involve no other rank.

    def wait(self, unit: int) -> None:
        """Make the caller's stream wait for the unit's gather."""

    def pass_by(self, unit: int, keep: bool) -> None:
        """Reshard a unit that only other ranks needed, as if it had run here, unless it is in use."""

    def holds(self, unit: int) -> bool:
        """Whether the unit's weights are gathered, or being gathered, and not stale."""

    def times_freed(self, unit: int) -> int:
        """Count how often the unit's weights were freed, or would have been but for a prefetch."""

    def held(self) -> list[int]:
        """List the units whose weights are gathered, or being gathered, and not stale."""

    def unfilled(self) -> list[int]:
        """List the units whose shards must be gathered from the replicas before this pass uses them."""

    def needs_refill(self, unit: int) -> bool:
        """Whether the unit's parameters changed in this pass, after their gather from the replicas."""

    def pieces(self) -> list[int]:
        """List the units that an integer `reshard_after_forward` left spread over neighbouring ranks.

        Each entry encodes the unit's id and that number of ranks.
        """

    def unreduced(self) -> dict[int, int]:
        """Map each unit whose gradients could be reduced now to the mask of those parameters."""

    def has_unreduced(self, unit: int) -> bool:
        """Whether the unit has gradients that could be reduced now."""

    def layout(self, unit: int) -> Hashable:
        """Return the unit's settings that shape its steps.

        A schedule is replayed only while they stay the same.
        """

    def signatures(self, units: Collection[int]) -> dict[str, str]:
        """Return for each mesh a digest of the settings of `units` that its ranks must agree on."""

    def allows_replay(self, unit: int) -> bool:
        """Whether `set_schedule_replay` is on for the unit."""

    def outcome(self) -> dict[str, int]:
        """Return for each mesh a bit mask of the parameters that got a gradient on this rank."""

    def describe(self, step: Step | None) -> str:
        """Name `step` for an error message. None stands for the end of the pass."""


class Taken:
    """The set of units that this rank has asked for in a pass, and has not resharded since.

    Weights that are gathered only thanks to another pass, rank or prefetch do not count. So the steps that a
    model asks for do not depend on them.
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._times_freed: dict[int, int] = {}

    def __contains__(self, unit: int) -> bool:
        return self._times_freed.get(unit) == self._launcher.times_freed(unit) and self._launcher.holds(unit)

    def add(self, unit: int) -> None:
        self._times_freed[unit] = self._launcher.times_freed(unit)

    def pass_by(self, unit: int, keep: bool = False) -> None:
        """Reshard `unit`, which another rank needed, unless this rank has asked for it too."""
        if unit not in self:
            self._launcher.pass_by(unit, keep)
