"""The real CUDA and Ascend backends, run over the simulator with CPU tensors and gloo."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import ClassVar

import torch

from hyper_parallel.platform import AcceleratorPlatform, Collectives
from hyper_parallel_ascend import AscendPlatform
from hyper_parallel_ascend.backend import HcclCollectives
from hyper_parallel_cpu import CpuPlatform
from hyper_parallel_cuda import CudaPlatform
from hyper_parallel_sim.attention import register_flash_attention
from hyper_parallel_sim.backend import SimCollectives
from hyper_parallel_sim.checking import checked
from hyper_parallel_sim.operators import Refusal
from hyper_parallel_sim.refusals import refuse_as_ascend, refuse_as_cuda
from hyper_parallel_sim.runtimes import CudaRuntime, TorchNpu


class _OverTheSimulator(AcceleratorPlatform):
    auto_priority: ClassVar[int | None] = None
    process_group_backend = "gloo"
    _refusal: Refusal
    _collectives_type: type[Collectives] = SimCollectives

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @cached_property
    def collectives(self) -> Collectives:
        return self._collectives_type(self.capabilities.wire_dtypes)

    def set_device(self, local_rank: int, local_world_size: int) -> None:
        super().set_device(local_rank, local_world_size)
        CpuPlatform().set_device(local_rank, local_world_size)

    @contextmanager
    def checking(self) -> Iterator[None]:
        with super().checking(), checked(self._refusal):
            yield


class SimCudaPlatform(_OverTheSimulator, CudaPlatform):
    name = "sim-cuda"

    def __init__(self) -> None:
        super().__init__(CudaRuntime())
        self._refusal = refuse_as_cuda
        self.kernels.use_fused_adamw = False  # The CPU's kernel would run.
        register_flash_attention()


class _SimHcclCollectives(SimCollectives, HcclCollectives):
    pass


class SimAscendPlatform(_OverTheSimulator, AscendPlatform):
    name = "sim-ascend"
    _collectives_type = _SimHcclCollectives

    def __init__(self) -> None:
        super().__init__(TorchNpu())
        self._refusal = refuse_as_ascend

    @contextmanager
    def checking(self) -> Iterator[None]:
        # There is no compiler for an NPU, so a call of a compiled function fails.
        with super().checking(), torch.compiler.set_stance("fail_on_recompile"):
            yield
