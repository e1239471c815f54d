"""A `Job` knows this rank's place in the mesh, and spreads an error from one rank to all."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.distributed.agreement import Agreement, Meeting, RankFailed
from hyper_parallel.distributed.mesh import group_timeout, make_mesh
from hyper_parallel.platform import Platform
from hyper_parallel.platform.transfers import empty_on_host
from hyper_parallel.train.errors import ConfigError, TrainError

_Result = TypeVar("_Result")


class Job:
    """The ranks of a (replicate, shard, tensor) mesh. All call its methods in the same order."""

    def __init__(self, platform: Platform, mesh: DeviceMesh, expert: int = 1, context: int = 1) -> None:
        """Set up `expert`-way and `context`-way parallelism, each over neighbouring ranks of `shard`."""
        self.platform, self.mesh = platform, mesh
        self.rank, self.size = dist.get_rank(), mesh.size()
        replicate, shard, self.tensor_rank = mesh.get_coordinate() or (0, 0, 0)
        self.hsdp_rank, self.hsdp_size = replicate * mesh.size(1) + shard, mesh.size(0) * mesh.size(1)
        self.data_rank, self.context_rank = divmod(self.hsdp_rank, context)
        self.data_size, self.context_size = self.hsdp_size // context, context
        self.expert_mesh = self.context_mesh = None
        if expert > 1:
            axes = {"replicate": mesh.size(0), "expert_shard": mesh.size(1) // expert, "expert": expert}
            self.expert_mesh = self._regrouped(axes)
        if context > 1:
            self.context_mesh = self._regrouped({"data": self.data_size, "context": context})["context"]
        self.agreement = Agreement(mesh.get_all_groups(), "train")

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def on_every_rank(self, action: Callable[[], _Result]) -> _Result:
        """Run `action` on every rank. A `TrainError` on any of them is raised on all."""
        with self._all_or_none():
            return action()

    def on_main(self, action: Callable[[], Any]) -> Any:
        """Run `action` on rank 0, and give all ranks its JSON result or its `TrainError`."""
        with self._all_or_none() as meeting:
            meeting.facts = [action()] if self.is_main else []
        return meeting.facts[0]

    def sum_over_data(self, value: torch.Tensor) -> torch.Tensor:
        """Sum an fp32 tensor over the ranks that see different tokens, and return a new tensor."""
        total = value.detach().clone()
        for axis in ("shard", "replicate"):
            if (group := self.mesh.get_group(axis)).size() > 1:
                self.platform.collectives.all_reduce(total.view(-1), group).wait()
        return total

    def broadcast(self, flat: torch.Tensor, rank: int) -> None:
        """Send `flat` from `rank` to all ranks, one mesh axis at a time, which needs no new group."""
        source, here = ((self.mesh.mesh == at).nonzero()[0].tolist() for at in (rank, self.rank))
        for axis, group in enumerate(self.mesh.get_all_groups()):
            if group.size() > 1 and flat.numel() and here[axis + 1 :] == source[axis + 1 :]:
                self.platform.collectives.broadcast(flat, source[axis], group).wait()

    def read_later(self, values: torch.Tensor) -> Callable[[], list[float]]:
        """Start to copy `values` to the host. The returned function waits for this copy, not later work."""
        on_host = empty_on_host(values, self.platform).copy_(values, non_blocking=True)
        arrived = self.platform.current_stream().record_event()

        def read() -> list[float]:
            arrived.synchronize()
            return on_host.tolist()

        return read

    def _all_or_none(self) -> AbstractContextManager[Meeting]:
        # Any other error is a bug, and may have left the other ranks in a collective.
        return self.agreement.all_or_none(
            "the trainer", combine=lambda a, b: a or b, catching=TrainError, all_raise=_as_train_error
        )

    def _regrouped(self, axes: dict[str, int]) -> DeviceMesh:
        timeout = group_timeout(self.mesh.get_group("shard"))
        return make_mesh(self.platform.process_group_backend, self.mesh.device_type, axes, timeout)


def _as_train_error(first: RankFailed) -> TrainError:
    kind = ConfigError if first.kind == ConfigError.__name__ else TrainError
    return kind(f"on rank {first.rank}: " * bool(first.rank) + first.message)
