"""The CPU platform. Operations finish before they return, so streams and events have nothing to order."""

from __future__ import annotations

import ctypes
import os
import platform
import resource
import sys
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, ClassVar

import torch

from hyper_parallel.platform import Capabilities, Collectives, Event, Kernels, Platform, Stream
from hyper_parallel.platform.capabilities import COMMON_WIRE_DTYPES
from hyper_parallel_cpu.collectives import GlooCollectives
from hyper_parallel_cpu.kernels import chosen_kernels
from hyper_parallel_cpu.streams import CpuEvent, CpuStream, CurrentStream


class CpuPlatform(Platform):
    name = "cpu"
    process_group_backend = "gloo"
    auto_priority: ClassVar[int | None] = 0

    def __init__(self) -> None:
        self._current = CurrentStream()

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @cached_property
    def capabilities(self) -> Capabilities:
        # Without bf16 instructions a bf16 product is several times slower than an fp32 one.
        fast_bf16 = torch.cpu._is_avx512_bf16_supported()
        return Capabilities(
            matmul_dtype=torch.bfloat16 if fast_bf16 else torch.float32,
            wire_dtypes=COMMON_WIRE_DTYPES,
            foreach=True,
            foreach_tensor_scalar=True,
            fused_adamw=True,
            compile=True,
        )

    @cached_property
    def collectives(self) -> Collectives:
        return GlooCollectives(self.capabilities.wire_dtypes)

    @cached_property
    def kernels(self) -> Kernels:
        return chosen_kernels()

    def set_device(self, local_rank: int, local_world_size: int) -> None:
        if "OMP_NUM_THREADS" not in os.environ:
            cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
            torch.set_num_threads(max(1, cores // local_world_size))
        _keep_freed_memory()

    def new_stream(self) -> Stream:
        return CpuStream()

    def current_stream(self) -> Stream:
        return self._current.stream

    def stream(self, stream: Stream) -> AbstractContextManager[Any]:
        return self._current.switched_to(stream)

    def new_event(self) -> Event:
        return CpuEvent()

    def synchronize(self) -> None:
        pass

    def peak_memory_bytes(self) -> int:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024

    def describe(self) -> dict[str, str]:
        return {"device": f"CPU ({torch.backends.cpu.get_cpu_capability()})"}


def _keep_freed_memory() -> None:
    """Tell glibc to keep freed memory. Otherwise each large new buffer faults its pages in again."""
    is_set = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & os.environ.keys()
    if platform.libc_ver()[0] == "glibc" and not is_set:
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)
