"""CUDA's symmetric products: block rows on cuBLAS, or on request one Triton kernel."""

from __future__ import annotations

import importlib.util
import os
from copy import copy

import torch

from hyper_parallel.platform import OptionalProducts, PlatformUnavailable
from hyper_parallel_cuda.attention import CudaAttention
from hyper_parallel_cuda.grouped import CudaGroupedKernels

_TRITON = "HYPER_PARALLEL_CUDA_TRITON"
TILE = 128
# With fewer tiles along a side, too few are saved, and cuBLAS has better tiles for the size.
_MIN_TILES = 4


class CudaKernels(CudaGroupedKernels):
    """The Triton kernel is off unless HYPER_PARALLEL_CUDA_TRITON=1: it has yet to be measured on a GPU."""

    use_fused_adamw = True
    attention = CudaAttention()

    def __init__(self, major: int = 0) -> None:
        super().__init__(major)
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

    def _uses_triton(self, size: int) -> bool:
        return self._triton and size >= _MIN_TILES * TILE


def _lack_of_triton() -> str | None:
    return None if importlib.util.find_spec("triton") else "Triton is not installed"
