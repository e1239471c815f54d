"""Ascend NPUs, on torch-npu and HCCL."""

from __future__ import annotations

import glob
import importlib
import importlib.metadata
import importlib.util
import os
from functools import cached_property
from typing import Any

import torch

from hyper_parallel.platform import (
    AcceleratorPlatform,
    Capabilities,
    Collectives,
    Kernels,
    PlatformBroken,
    PlatformUnavailable,
)
from hyper_parallel.platform.capabilities import COMMON_WIRE_DTYPES
from hyper_parallel.platform.coalesced import CoalescingCollectives
from hyper_parallel_ascend.kernels import AscendKernels

_DEVICE_FILES = "/dev/davinci[0-9]*"
_CANN_LIBRARIES = ("libhccl", "libascendcl", "libacl_", "libge_runner", "libgraph")


class HcclCollectives(CoalescingCollectives):
    # torch-npu takes many buffers in one call, and then launches a collective for each.
    coalesces = False


class AscendPlatform(AcceleratorPlatform):
    name = "ascend"
    device_type = "npu"
    process_group_backend = "cpu:gloo,npu:hccl"

    def __init__(self, torch_npu: Any = None) -> None:
        self._torch_npu = torch_npu or _working_torch_npu()
        super().__init__(self._torch_npu.npu)

    @cached_property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            matmul_dtype=torch.bfloat16 if self.module.is_bf16_supported() else torch.float32,
            wire_dtypes=COMMON_WIRE_DTYPES,
            # Foreach kernels take no tensor as the scalar, and fused AdamW is a loop.
            foreach=True,
            pinned_memory=True,
            alignment_bytes=512,
            pack_below_bytes=8 * 2**20,
        )

    @cached_property
    def collectives(self) -> Collectives:
        return HcclCollectives(self.capabilities.wire_dtypes)

    @cached_property
    def kernels(self) -> Kernels:
        return AscendKernels(self._torch_npu)

    def profiler(self) -> Any:
        profiler = self._torch_npu.profiler
        return profiler.profile(activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU])

    def describe(self) -> dict[str, str]:
        cann = self.module.utils.get_cann_version() or "unknown"
        return {**super().describe(), "torch-npu": self._torch_npu.__version__, "CANN": cann}


def _working_torch_npu() -> Any:
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    has_npu = bool(glob.glob(_DEVICE_FILES)) and visible not in ("", "-1")
    failure = PlatformBroken if has_npu else PlatformUnavailable
    release = _release(torch.__version__)
    install = f"pip install 'torch-npu=={release}.*'"
    if importlib.util.find_spec("torch_npu") is None:
        raise failure(f"Ascend NPUs need torch-npu, which is not installed. Install CANN, then: {install}")
    if (version := _installed_version()) and _release(version) != release:
        raise failure(f"torch-npu {version} does not match torch {torch.__version__}. Run: {install}")
    try:
        torch_npu = importlib.import_module("torch_npu")
        available = torch_npu.npu.is_available()
    except Exception as error:
        raise failure(_explain(error)) from error
    if not available:
        raise failure(
            "torch-npu finds no NPU. Check the driver with npu-smi info, and ASCEND_RT_VISIBLE_DEVICES."
        )
    return torch_npu


def _installed_version() -> str | None:
    try:
        return importlib.metadata.version("torch_npu")
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _explain(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    if any(library in cause for library in _CANN_LIBRARIES):
        return (
            f"torch-npu cannot find the CANN toolkit ({cause}).\n"
            "Install CANN, then run: source /usr/local/Ascend/ascend-toolkit/set_env.sh"
        )
    if "Two accelerators" in cause:
        return f"torch-npu does not load beside torch {torch.__version__}. Install torch's CPU build."
    return f"torch-npu does not load ({cause}).\nCheck that the versions of CANN, torch-npu and torch match."
