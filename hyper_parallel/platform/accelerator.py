"""A base for any device whose torch module has CUDA's names for streams, events and memory."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch

from hyper_parallel.platform.interface import Event, Platform, PlatformUnavailable, Stream


class AcceleratorPlatform(Platform):
    """A base class for a platform with one device per rank, whose torch module has `torch.cuda`'s names.

    A subclass passes that module to the constructor, and states its capabilities.
    """

    device_type: ClassVar[str]
    auto_priority: ClassVar[int | None] = 10

    def __init__(self, module: Any) -> None:
        self.module = module

    @property
    def device(self) -> torch.device:
        # Asking an idle runtime would start it, and take memory on the first device.
        index = self.module.current_device() if self.module.is_initialized() else 0
        return torch.device(self.device_type, index)

    def set_device(self, local_rank: int, local_world_size: int) -> None:
        count = self.module.device_count()
        if count < max(local_world_size, local_rank + 1):
            raise PlatformUnavailable(self.too_few_devices(count, max(local_world_size, local_rank + 1)))
        self.module.set_device(local_rank)
        # set_device need not start the runtime, and a mesh would then choose the device again.
        self.module.init()

    def too_few_devices(self, count: int, ranks: int) -> str:
        """Return the error message for a host that has fewer devices than ranks."""
        fix = "Start fewer."
        if "SLURM_PROCID" in os.environ:
            fix = "Start fewer, or ask SLURM for devices by the node and not by the task."
        return f"{ranks} processes need a {self.name} device each, but this host shows {count}. {fix}"

    def new_stream(self) -> Stream:
        return self.module.Stream()

    def current_stream(self) -> Stream:
        return self.module.current_stream()

    def stream(self, stream: Stream) -> AbstractContextManager[Any]:
        return self.module.stream(stream)

    def new_event(self) -> Event:
        return self.module.Event()

    def synchronize(self) -> None:
        self.module.synchronize()

    def peak_memory_bytes(self) -> int:
        return self.module.max_memory_allocated()

    def get_rng_state(self) -> torch.Tensor:
        return self.module.get_rng_state()

    def set_rng_state(self, state: torch.Tensor) -> None:
        self.module.set_rng_state(state)

    def describe(self) -> dict[str, str]:
        properties = self.module.get_device_properties(self.module.current_device())
        return {"device": f"{properties.name} ({properties.total_memory / 2**30:.0f} GiB)"}
