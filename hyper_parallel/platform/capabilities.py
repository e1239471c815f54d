"""What differs between devices. The core asks for one of these, never for a backend's name."""

from __future__ import annotations

from dataclasses import dataclass

import torch

COMMON_WIRE_DTYPES = frozenset(
    {torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64, torch.uint8}
)
"""The dtypes that NCCL, HCCL and gloo all move. The default is smaller, since another library may not."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a device can do. The defaults are safe, so a backend sets only those where it does better."""

    matmul_dtype: torch.dtype = torch.float32
    """The faster of bf16 and fp32 for matrix products."""
    newton_schulz_dtype: torch.dtype | None = None
    """The default dtype of Muon's products. None means `matmul_dtype`."""
    wire_dtypes: frozenset[torch.dtype] = frozenset({torch.float32, torch.uint8})
    """The dtypes that all-gather, all-to-all and broadcast move natively. Others are sent as bytes."""
    foreach: bool = False
    """Whether foreach operations on lists of tensors and Python scalars are faster than a loop."""
    foreach_tensor_scalar: bool = False
    """Whether foreach multiplication and division also take a 0-dim tensor."""
    fused_adamw: bool = False
    """Whether torch's fused AdamW is one kernel here, and not a loop."""
    compile: bool = False
    """Whether `torch.compile` generates code for this device."""
    pinned_memory: bool = False
    """Whether host memory can be pinned for asynchronous copies."""
    alignment_bytes: int = 64
    """Slices of a shared buffer should start at a multiple of this many bytes."""
    peak_flops: float | None = None
    """The device's dense FLOP/s in `matmul_dtype`, where that is known."""
    pack_below_bytes: int = 2**20
    """A parameter under this size shares a collective with others, at the price of a copy."""
