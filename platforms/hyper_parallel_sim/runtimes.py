"""Stand-ins for `torch.cuda` and `torch_npu`. Each has only names that the real one has."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch

from hyper_parallel_cpu import CpuPlatform
from hyper_parallel_sim import attention, grouped, streams


class Runtime:
    """The functions that `torch.cuda` and `torch.npu` share, for a host with `device_count` devices."""

    def __init__(self, device_count: int = 16) -> None:
        self._device_count, self._index, self._initialized = device_count, 0, False

    def init(self) -> None:
        self._initialized = True

    def is_initialized(self) -> bool:
        return self._initialized

    def device_count(self) -> int:
        return self._device_count

    def current_device(self) -> int:
        self.init()
        return self._index

    def set_device(self, device: int) -> None:
        if not 0 <= device < self._device_count:
            raise RuntimeError(f"invalid device ordinal {device}")
        self._index = device

    def Stream(self, device: int | None = None, priority: int = 0) -> streams.SimStream:
        return streams.SimStream()

    def Event(self, enable_timing: bool = False, blocking: bool = False) -> streams.SimEvent:
        return streams.SimEvent()

    def current_stream(self) -> streams.SimStream:
        return streams.current_stream()

    def stream(self, stream: Any) -> AbstractContextManager[None]:
        return streams.switched_to(stream)

    def synchronize(self) -> None:
        streams.synchronize()

    def max_memory_allocated(self) -> int:
        return CpuPlatform().peak_memory_bytes()

    def get_rng_state(self) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, new_state: torch.Tensor) -> None:
        torch.set_rng_state(new_state)


class CudaRuntime(Runtime):
    def get_device_properties(self, device: int) -> SimpleNamespace:
        return SimpleNamespace(name="simulated GPU", total_memory=80 * 2**30, major=9)


class NpuRuntime(Runtime):
    utils = SimpleNamespace(get_cann_version=lambda: "simulated")

    def get_device_properties(self, device_name: int) -> SimpleNamespace:
        return SimpleNamespace(name="simulated NPU", total_memory=64 * 2**30)

    def is_bf16_supported(self) -> bool:
        return True


class TorchNpu:
    __version__ = "simulated"
    npu_grouped_matmul = staticmethod(grouped.npu_grouped_matmul)
    npu_grouped_matmul_add_ = staticmethod(grouped.npu_grouped_matmul_add_)
    npu_fusion_attention = staticmethod(attention.npu_fusion_attention)
    npu_fusion_attention_grad = staticmethod(attention.npu_fusion_attention_grad)
    profiler = SimpleNamespace(
        ProfilerActivity=SimpleNamespace(CPU=torch.profiler.ProfilerActivity.CPU, NPU=None),
        profile=lambda activities: torch.profiler.profile(activities=[kind for kind in activities if kind]),
    )

    def __init__(self) -> None:
        self.npu = NpuRuntime()
