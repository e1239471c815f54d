"""What the models of a job share: the ids of their units, and the process groups over which ranks meet."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.distributed.agreement import Agreement, digest
from hyper_parallel.distributed.host import HostChannel
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.distributed.mesh import meeting_order
from hyper_parallel.hsdp.comm.context import CommContext
from hyper_parallel.hsdp.comm.reduce import Reducer
from hyper_parallel.platform import Platform

Unit = TypeVar("Unit")
_TOPIC = "hsdp"


class Scope:
    """A set of ranks that launch collectives in one order, with their `Agreement` and `Reducer`.

    It has the process groups of one mesh, or of all the meshes of a model.
    """

    def __init__(
        self,
        ranks: tuple[frozenset[int], ...],
        groups: Sequence[dist.ProcessGroup],
        parts: Sequence[Scope],
        context: CommContext,
    ) -> None:
        self.ranks, self.groups, self.context = ranks, groups, context
        self.parts = parts
        """The scopes of the meshes that this one joins. It is empty for the scope of a single mesh."""
        self.name = digest([sorted(each) for each in ranks])[:8]
        self.agreement = Agreement(groups, _TOPIC)
        self.reducer = Reducer(context, self.agreement)
        self._covers: dict[str, bool] = {}

    def covers(self, other: Scope) -> bool:
        """Whether this scope includes every rank of `other`, and is on the same platform."""
        if other.name not in self._covers:
            self._covers[other.name] = all(any(map(theirs.issubset, self.ranks)) for theirs in other.ranks)
        return self._covers[other.name] and other.context is self.context


class Registry(Generic[Unit]):
    """Holds a job's units on one platform. It keeps none alive, except while a gather is in flight."""

    def __init__(self, platform: Platform) -> None:
        self.context = CommContext(platform)
        self.units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        """The units by their ids, which are the same on all ranks of a unit."""
        self.scope_names: dict[int, str] = {}
        """The name of each unit's scope, by unit id. An entry stays after its unit has been deleted."""
        self.gathering: dict[int, Unit] = {}

    def alive(self) -> list[Unit]:
        return [unit for ref in self.units.valuerefs() if (unit := ref()) is not None]

    def scope_of(self, mesh: DeviceMesh) -> Scope:
        groups = mesh.get_all_groups()
        return self._scope((ranks_of(mesh),), [group for group in groups if group.size() > 1] or groups, ())

    def scope_over(self, scopes: Iterable[Scope]) -> Scope:
        """Return the scope that covers all of `scopes`.

        Among meshes on the same ranks, the first one is used.
        """
        widest: list[Scope] = []
        of_meshes = dict.fromkeys(part for scope in scopes for part in scope.parts or [scope])
        for scope in sorted(of_meshes, key=lambda scope: meeting_order(list(scope.ranks[0]))):
            if not any(wider.covers(scope) for wider in widest):
                widest.append(scope)
        if len(widest) == 1:
            return widest[0]
        groups = [group for each in widest for group in each.groups]
        return self._scope(tuple(each.ranks[0] for each in widest), groups, widest)

    def _scope(
        self, ranks: tuple[frozenset[int], ...], groups: Sequence[dist.ProcessGroup], parts: Sequence[Scope]
    ) -> Scope:
        key = (self, ranks, *groups)
        scope = owned_by(groups[0], key, lambda: Scope(ranks, groups, parts, self.context))
        # The groups' timeout may have changed.
        scope.agreement.channel = HostChannel(groups, _TOPIC)
        return scope


def ranks_of(mesh: DeviceMesh) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())
