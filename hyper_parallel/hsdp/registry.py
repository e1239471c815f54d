"""All units of a job on one platform, and the sets of ranks that meet for them. The process group owns it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.distributed.agreement import Agreement, digest
from hyper_parallel.distributed.host import HostChannel
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.distributed.mesh import meeting_order
from hyper_parallel.hsdp.comm.context import CommContext
from hyper_parallel.hsdp.comm.reducer import Reducer
from hyper_parallel.hsdp.placement import ranks_of
from hyper_parallel.platform import Platform

Unit = TypeVar("Unit")
_TOPIC = "hsdp"


class OpenPass(Protocol):
    def prefetch(self, unit: int) -> None: ...


class Scope:
    """Ranks that meet: those of one mesh, or of all the meshes on which a root's units lie."""

    def __init__(self, ranks: tuple[frozenset[int], ...], context: CommContext) -> None:
        self.ranks = ranks
        self.name = digest([sorted(each) for each in ranks])[:8]
        self.groups: Sequence[dist.ProcessGroup] = ()
        self.agreement = Agreement((), _TOPIC)
        self.reducer = Reducer(context, self.agreement)
        self.open_pass: OpenPass | None = None
        self.backward: Any = None
        """The hooks' record of the one that is under way."""
        self._covers: dict[str, bool] = {}

    def meet_over(self, groups: Sequence[dist.ProcessGroup]) -> None:
        """From now on, and with their timeout."""
        self.groups = groups
        self.agreement.channel = HostChannel(groups, _TOPIC)

    def covers(self, other: Scope) -> bool:
        if other.name not in self._covers:
            self._covers[other.name] = all(any(map(theirs.issubset, self.ranks)) for theirs in other.ranks)
        return self._covers[other.name]


class Registry(Generic[Unit]):
    def __init__(self, platform: Platform) -> None:
        self.context = CommContext(platform)
        self.units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        """By id, which is the same on all ranks of a unit."""
        self.next_id = 0
        self.resident: set[int] = set()
        """The units that have more than their shards."""
        self.gathering: dict[int, Unit] = {}
        self.holding_grads: dict[int, Unit] = {}
        """The units with gradients that have not reached the sharded parameters."""
        self.half_differentiated: set[int] = set()
        """The units that an `autograd.grad` has gone through, keeping the graph, since they were stepped."""
        self.forwards: list[Any] = []
        """The hooks' records of those that are under way, each within the one before."""
        self.scopes: dict[tuple[frozenset[int], ...], Scope] = {}

    @staticmethod
    def of(platform: Platform) -> Registry[Any]:
        return owned_by(None, (Registry, platform), lambda: Registry(platform))

    def scope_of(self, mesh: DeviceMesh) -> Scope:
        scope = self._scope((ranks_of(mesh),))
        scope.meet_over(mesh.get_all_groups())
        return scope

    def scope_over(self, scopes: Iterable[Scope]) -> Scope:
        """The scope that covers all these."""
        of_meshes = {self.scopes[(ranks,)] for scope in scopes for ranks in scope.ranks}
        distinct = sorted(of_meshes, key=lambda scope: meeting_order(list(scope.ranks[0])))
        widest = [a for a in distinct if not any(b is not a and b.covers(a) for b in distinct)]
        scope = self._scope(tuple(each.ranks[0] for each in widest))
        if len(widest) > 1:
            scope.meet_over([group for each in widest for group in each.groups])
        return scope

    def scope_with(self, own: Scope, meshes: Iterable[DeviceMesh]) -> Scope:
        """`own`, widened by those of `meshes` that reach beyond it."""
        wider = [self.scope_of(mesh) for mesh in meshes if not ranks_of(mesh) <= own.ranks[0]]
        return self.scope_over([own, *wider])

    def alive(self, ids: Iterable[int]) -> list[Unit]:
        return [unit for key in list(ids) if (unit := self.units.get(key)) is not None]

    def _scope(self, ranks: tuple[frozenset[int], ...]) -> Scope:
        if ranks not in self.scopes:
            self.scopes[ranks] = Scope(ranks, self.context)
        return self.scopes[ranks]
