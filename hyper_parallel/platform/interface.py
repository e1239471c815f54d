"""`Platform`, the class that a backend subclasses, and the protocols of its streams and events."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, ClassVar, Protocol

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.distributed.mesh import DefaultTimeout, checked_timeout, make_mesh, mesh_axes
from hyper_parallel.distributed.slurm import adopt_slurm_task
from hyper_parallel.platform.capabilities import Capabilities
from hyper_parallel.platform.collectives import Collectives
from hyper_parallel.platform.kernels import Kernels

_TIMEOUT = DefaultTimeout(600.0)


class PlatformUnavailable(RuntimeError):
    """The platform that was asked for cannot run here. The message says what is missing."""


class PlatformBroken(PlatformUnavailable):
    """The hardware is present but unusable. `get_platform()` raises this rather than choose the CPU."""


class Event(Protocol):
    """A point in a stream's work."""

    def record(self, stream: Any = None) -> None: ...
    def wait(self, stream: Any = None) -> None: ...
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class Stream(Protocol):
    """A queue of device work. Work on two streams is unordered until one waits for the other."""

    def wait_event(self, event: Any) -> None: ...
    def wait_stream(self, stream: Any) -> None: ...
    def record_event(self, event: Any = None) -> Event: ...
    def synchronize(self) -> None: ...


@dataclass
class PlatformsInUse:
    """The platforms that this process has chosen, which lookups prefer to the default."""

    checking: Platform | None = None
    """The platform whose `checking()` context is open."""
    made_mesh: Platform | None = None
    """The last platform on which `init_mesh` was called."""


IN_USE = PlatformsInUse()


class Platform(ABC):
    """The interface to one kind of device: its streams, events, collectives and kernels.

    The constructor raises `PlatformUnavailable` if the platform cannot run here.
    """

    name: ClassVar[str]
    process_group_backend: str
    """The backend that `init_mesh` passes to `torch.distributed.init_process_group`."""
    auto_priority: ClassVar[int | None] = None
    """`get_platform()` takes the available platform with the highest priority. With None, this one is used
    only when it is named."""

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """This process's device."""

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @abstractmethod
    def set_device(self, local_rank: int, local_world_size: int) -> None:
        """Bind this process to its device, or on a CPU to its share of the host's cores."""

    @abstractmethod
    def new_stream(self) -> Stream: ...

    @abstractmethod
    def current_stream(self) -> Stream: ...

    @abstractmethod
    def stream(self, stream: Stream) -> AbstractContextManager[Any]:
        """Return a context in which `stream` is the current stream."""

    @abstractmethod
    def new_event(self) -> Event: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Block the host until every stream is done."""

    @abstractmethod
    def peak_memory_bytes(self) -> int:
        """Return the most device memory that this process has held."""

    def new_comm_stream(self) -> Stream:
        """Return a new stream for communication. It has high priority where the device supports that."""
        return self.new_stream()

    @cached_property
    def collectives(self) -> Collectives:
        return Collectives(self.capabilities.wire_dtypes)

    @cached_property
    def kernels(self) -> Kernels:
        return Kernels()

    def dtype_size(self, dtype: torch.dtype) -> int:
        """Return the bytes that an element of `dtype` takes on this device."""
        return dtype.itemsize

    def describe(self) -> dict[str, str]:
        """Return the device's name and the libraries' versions, for logs and bug reports."""
        return {"device": str(self.device)}

    def get_rng_state(self) -> torch.Tensor:
        """Return the state of the device's random number generator, as bytes on the host."""
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor) -> None:
        torch.set_rng_state(state)

    def profiler(self) -> Any:
        """Return a context that profiles host and device, and afterwards has `export_chrome_trace(path)`."""
        activities = list(torch.profiler.supported_activities())
        # Older torch warns unless events are kept, which takes time.
        return torch.profiler.profile(activities=activities, acc_events=torch.__version__ < "2.13")

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Make this the default platform within the context. A simulated one also checks for stream races."""
        before, IN_USE.checking = IN_USE.checking, self
        try:
            yield
        finally:
            IN_USE.checking = before

    def init_mesh(
        self,
        replicate: int | None = None,
        shard: int | None = None,
        tensor: int | None = None,
        *,
        timeout: float | timedelta = _TIMEOUT,
    ) -> DeviceMesh:
        """Set the device, initialise `torch.distributed` and return a (replicate, shard) mesh.

        Giving `tensor` adds a third axis. `shard`, or else `replicate`, takes the ranks that are left.
        Without torchrun or srun the job is this process. A rank gives up on others after `timeout` seconds.
        Without that argument, a timeout that the default process group already has stays.
        """
        timeout = checked_timeout(timeout)
        if not dist.is_initialized():
            adopt_slurm_task()
        axes = mesh_axes(replicate, shard, tensor)
        # Under mp.spawn nothing sets the variable, and the program has chosen its device itself.
        local_rank = int(os.environ.get("LOCAL_RANK") or self.device.index or 0)
        self.set_device(local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        mesh = make_mesh(self.process_group_backend, self.device.type, axes, timeout)
        IN_USE.made_mesh = self
        return mesh
