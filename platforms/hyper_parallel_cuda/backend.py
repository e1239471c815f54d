"""NVIDIA GPUs, on NCCL."""

from __future__ import annotations

import glob
import importlib.util
import os
import warnings
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.platform import (
    AcceleratorPlatform,
    Capabilities,
    Collectives,
    Kernels,
    PlatformBroken,
    PlatformUnavailable,
    Stream,
)
from hyper_parallel.platform.capabilities import COMMON_WIRE_DTYPES
from hyper_parallel.platform.coalesced import CoalescingCollectives
from hyper_parallel.platform.gloo_on_devices import register_functional_all_gather
from hyper_parallel_cuda.kernels import CudaKernels

_SHARE_GPUS = "HYPER_PARALLEL_SHARE_GPUS"
_DEVICE_FILES = "/dev/nvidia[0-9]*"
# Nominal dense bf16 TFLOP/s. The first key that is part of the device's name applies.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100-": 312,
    "A100 ": 312,
}


class CudaPlatform(AcceleratorPlatform):
    name = "cuda"
    device_type = "cuda"
    process_group_backend = "cpu:gloo,cuda:nccl"

    def __init__(self, module: Any = None) -> None:
        super().__init__(module or _working_cuda())

    @cached_property
    def capabilities(self) -> Capabilities:
        gpu = self.module.get_device_properties(self.module.current_device())
        # With this setting of torch's, fp16 products would also be summed in fp16.
        has_fp16 = gpu.major >= 8 and not torch.backends.cuda.matmul.allow_fp16_accumulation
        return Capabilities(
            # Before Ampere, bf16 is emulated.
            matmul_dtype=torch.bfloat16 if gpu.major >= 8 else torch.float32,
            newton_schulz_dtype=torch.float16 if has_fp16 else None,
            wire_dtypes=COMMON_WIRE_DTYPES,
            foreach=True,
            foreach_tensor_scalar=True,
            fused_adamw=True,
            compile=gpu.major >= 7 and importlib.util.find_spec("triton") is not None,
            pinned_memory=True,
            alignment_bytes=256,
            peak_flops=next(
                (tflops * 1e12 for name, tflops in _PEAK_TFLOPS.items() if name in gpu.name), None
            ),
            pack_below_bytes=8 * 2**20,
        )

    @cached_property
    def collectives(self) -> Collectives:
        return CoalescingCollectives(self.capabilities.wire_dtypes)

    def new_comm_stream(self) -> Stream:
        return self.module.Stream(priority=-1)

    @cached_property
    def kernels(self) -> Kernels:
        return CudaKernels(self.module.get_device_properties(self.module.current_device()).major)

    def set_device(self, local_rank: int, local_world_size: int) -> None:
        # NCCL runs an asynchronous collective on a stream of its own, which it makes with the group.
        os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")
        count = self.module.device_count()
        if local_world_size > count and os.environ.get(_SHARE_GPUS) == "1":
            # NCCL refuses two ranks on one GPU. gloo takes CUDA tensors, by way of the host.
            self.process_group_backend = "cpu:gloo,cuda:gloo"
            register_functional_all_gather(self.device_type)
            local_rank, local_world_size = local_rank % count, count
        super().set_device(local_rank, local_world_size)

    def too_few_devices(self, count: int, ranks: int) -> str:
        return (
            f"{super().too_few_devices(count, ranks)} "
            f"For a trial, {_SHARE_GPUS}=1 lets them share, over gloo, which is slow."
        )

    def describe(self) -> dict[str, str]:
        found = super().describe()
        if torch.version.cuda:
            found["CUDA"] = torch.version.cuda
        if dist.is_nccl_available():
            found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        return found


def _working_cuda() -> Any:
    with warnings.catch_warnings(record=True) as complaints:
        # torch gives the driver's error as a warning.
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return torch.cuda
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        raise PlatformUnavailable(f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU. Unset it to use CUDA.")
    if not torch.backends.cuda.is_built():
        cause = f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    elif complaints:
        cause = f"{str(complaints[0].message).partition(' (Triggered')[0]}"
    else:
        cause = "torch finds no GPU. Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES."
    if glob.glob(_DEVICE_FILES):
        raise PlatformBroken(f"This host has an NVIDIA GPU, but CUDA cannot be used: {cause}")
    raise PlatformUnavailable(f"CUDA is not available: this host shows no NVIDIA GPU, and {cause}")
