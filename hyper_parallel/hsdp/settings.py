"""What `fully_shard` and the module's setters choose for a unit."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from hyper_parallel.hsdp.comm.all_reduce import AllReduceHook
from hyper_parallel.hsdp.comm.custom import CustomComm
from hyper_parallel.hsdp.comm.reducer import ReduceSettings
from hyper_parallel.platform import Event

Unit = TypeVar("Unit")


@dataclass
class Settings(Generic[Unit]):
    reduce: ReduceSettings = ReduceSettings()
    reshard_after_forward: int | None = None
    reshard_after_backward: bool = True
    unshard_in_backward: bool = True
    forward_prefetch: list[Unit] = field(default_factory=list)
    backward_prefetch: list[Unit] = field(default_factory=list)
    schedule_replay: bool = True
    all_gather: CustomComm | None = None
    all_reduce_hook: AllReduceHook | None = None
    post_optim_event: Event | None = None
    is_pipelined: bool = False
    """A pipeline runs it, and changes no weight while a micro-batch awaits its backward."""

    def change_reduce(self, **changes: Any) -> None:
        self.reduce = replace(self.reduce, **changes)
