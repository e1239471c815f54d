"""CUDA's kernels: FlashAttention, torch's `grouped_mm`, and symmetric products on cuBLAS or Triton."""

from __future__ import annotations

import importlib.util
import os
from copy import copy

import torch
import torch.nn.functional as F

from hyper_parallel.platform import Kernels, OptionalProducts, PlatformUnavailable
from hyper_parallel_cuda.attention import CudaAttention

_TRITON = "HYPER_PARALLEL_CUDA_TRITON"
TILE = 128
# With fewer tiles along a side, symmetry saves too little, and cuBLAS has better tiles for the size.
_MIN_TILES = 4
# These are the limits of `grouped_mm`.
_ALIGNMENT_BYTES = 16
_MOST_GROUPS = 1023
# On other GPUs torch loops over the groups, and reads their sizes from the device for each product.
_MAJORS_WITH_A_KERNEL = (9, 10)


class CudaKernels(Kernels):
    """CUDA's kernels.

    The Triton one needs HYPER_PARALLEL_CUDA_TRITON=1, since it has not been timed on a GPU.
    """

    use_fused_adamw = True
    attention = CudaAttention()

    def __init__(self, major: int = 0) -> None:
        """`major` is the first number of the GPU's compute capability."""
        self._major = major
        setting = os.environ.get(_TRITON) or "0"
        if setting not in ("0", "1"):
            raise PlatformUnavailable(f"{_TRITON} must be 0 or 1, not {setting!r}.")
        self._triton = setting == "1"
        if self._triton and _lack_of_triton():
            raise PlatformUnavailable(f"{_TRITON}=1 needs Triton. Install it, or unset the variable.")
        with_it, without_it = copy(self), copy(self)
        with_it._triton, without_it._triton = True, False
        self.optional_products = OptionalProducts(
            name="Triton",
            variable=_TRITON,
            is_on=self._triton,
            obstacle=_lack_of_triton,
            with_it=with_it,
            without_it=without_it,
        )

    def __repr__(self) -> str:
        return f"{super().__repr__()}, Triton: {self._triton}"

    def symmetric_blocks(self, size: int, dtype: torch.dtype) -> int:
        return -(-size // TILE) if self._uses_triton(size) else super().symmetric_blocks(size, dtype)

    def symmetric_product(
        self,
        out: torch.Tensor,
        left: torch.Tensor,
        right: torch.Tensor,
        addend: torch.Tensor | None = None,
        beta: float = 0.0,
        alpha: float = 1.0,
    ) -> None:
        if not self._uses_triton(out.size(-1)):
            return super().symmetric_product(out, left, right, addend, beta, alpha)
        from hyper_parallel_cuda.kernels_triton import symmetric_product

        symmetric_product(out, left, right, addend, beta, alpha, TILE)

    def has_grouped_kernel(self, dtype: torch.dtype, groups: int, inner: int, outer: int) -> bool:
        fits = groups <= _MOST_GROUPS and not any(
            n * dtype.itemsize % _ALIGNMENT_BYTES for n in (inner, outer)
        )
        return fits and dtype == torch.bfloat16 and self._major in _MAJORS_WITH_A_KERNEL

    def grouped_product(self, rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return F.grouped_mm(_aligned(rows), _aligned(weights), offs=ends.int())

    def grouped_outer_product(
        self, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor
    ) -> torch.Tensor:
        return F.grouped_mm(_aligned(left).T, _aligned(right), offs=ends.int())

    def _uses_triton(self, size: int) -> bool:
        return self._triton and size >= _MIN_TILES * TILE


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT_BYTES else tensor


def _lack_of_triton() -> str | None:
    return None if importlib.util.find_spec("triton") else "Triton is not installed"
