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
    """Every field has a safe default, so a backend states only where its device does better."""

    matmul_dtype: torch.dtype = torch.float32
    """The faster of bf16 and fp32 for matrix products."""
    newton_schulz_dtype: torch.dtype | None = None
    """The default of Muon's products, where that is not `matmul_dtype`."""
    wire_dtypes: frozenset[torch.dtype] = frozenset({torch.float32, torch.uint8})
    """Dtypes that all-gather, all-to-all and broadcast move natively. Others travel as bytes."""
    foreach: bool = False
    """Foreach operations on tensor lists and Python scalars are faster than a loop."""
    foreach_tensor_scalar: bool = False
    """Foreach multiplication and division also take a 0-dim tensor."""
    fused_adamw: bool = False
    """torch's fused AdamW is one real kernel."""
    compile: bool = False
    """`torch.compile` generates code for this device."""
    pinned_memory: bool = False
    """Host memory can be pinned for asynchronous copies."""
    alignment_bytes: int = 64
    """Slices of a shared buffer should start at a multiple of this."""
    peak_flops: float | None = None
    """Dense FLOP/s in `matmul_dtype`, where known."""
    pack_below_bytes: int = 2**20
    """A parameter under this size shares a collective with others, at the price of a copy."""
