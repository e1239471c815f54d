"""A CPU's products, from torch's operators or from our own kernel, in sizes that stay in its cache."""

from __future__ import annotations

import os
from functools import cached_property

import torch

from hyper_parallel.platform import Kernels, OptionalProducts, PlatformUnavailable
from hyper_parallel_cpu.attention import CpuAttention
from hyper_parallel_cpu.products import KernelUnavailable, Operands, Products, best_instructions, takes

_VARIABLE = "HYPER_PARALLEL_CPU_KERNEL"


class CpuKernels(Kernels):
    """The CPU's kernels that need no compiler.

    Symmetric products are built from blocks by torch's operators.
    """

    batch_bytes = 2**20
    min_bucket_bytes = 2 * 2**20
    pass_elements = 2**18
    attention = CpuAttention()

    def has_full_precision(self, dtype: torch.dtype) -> bool:
        precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        return dtype == torch.float32 and precision in ("none", "ieee")

    def symmetric_blocks(self, size: int, dtype: torch.dtype) -> int:
        if dtype != torch.float32:
            return min(8, max(1, size // 256))
        if size < 256:
            # The calls and the mirroring would cost what the blocks save.
            return 1
        # With AVX-512, MKL multiplies thin blocks of long rows at half speed.
        return min(12, size // (96 if size < 1024 else 192))

    def product(
        self,
        out: torch.Tensor,
        left: torch.Tensor,
        right: torch.Tensor,
        addend: torch.Tensor | None = None,
        beta: float = 0.0,
        alpha: float = 1.0,
    ) -> None:
        """Compute `Kernels.product`, one matrix at a time if there are several threads.

        A BLAS splits each sum among the threads that its batch leaves idle, so the bits would depend on the
        batch size.
        """
        if torch.compiler.is_compiling() or torch.get_num_threads() == 1:
            return super().product(out, left, right, addend, beta, alpha)
        batches = out, left, right, out if addend is None else addend
        for result, rows, columns, added in zip(*(batch.split(1) for batch in batches), strict=True):
            super().product(result, rows, columns, added, beta, alpha)

    def symmetric_product(
        self,
        out: torch.Tensor,
        left: torch.Tensor,
        right: torch.Tensor,
        addend: torch.Tensor | None = None,
        beta: float = 0.0,
        alpha: float = 1.0,
    ) -> None:
        """Have the BLAS write each upper block straight into `out`, one matrix at a time, and mirror it."""
        size, height = out.size(-1), self._block_height(out)
        if height == size or out.dtype != torch.float32 or torch.compiler.is_compiling():
            return super().symmetric_product(out, left, right, addend, beta, alpha)
        for result, rows, columns, added in zip(
            out, left, right, out if addend is None else addend, strict=True
        ):
            for start in range(0, size, height):
                stop = start + height
                block = result[start:stop, start:]
                part = added[start:stop, start:] if beta else block
                torch.addmm(part, rows[start:stop], columns[:, start:], beta=beta, alpha=alpha, out=block)
                result[stop:, start:stop] = block[:, height:].T


class CompiledKernels(CpuKernels):
    """Multiplies with the kernel in `products.c`, or as `CpuKernels` does where that cannot be compiled."""

    def __init__(self) -> None:
        # torch multiplies bf16 on AMX's tiles, which no vector instruction can match.
        self._dtypes = (torch.float32,) + (torch.bfloat16,) * (not torch.cpu._is_amx_tile_supported())

    def __repr__(self) -> str:
        return f"{super().__repr__()}, compiled for {self._dtypes}"

    def obstacle(self) -> str | None:
        return self._products if isinstance(self._products, str) else None

    def symmetric_cost(self, size: int, dtype: torch.dtype) -> float:
        return (size + 16) / (2 * size) if self._serves(dtype) else super().symmetric_cost(size, dtype)

    def product(
        self,
        out: torch.Tensor,
        left: torch.Tensor,
        right: torch.Tensor,
        addend: torch.Tensor | None = None,
        beta: float = 0.0,
        alpha: float = 1.0,
    ) -> None:
        if not self._multiplied((out, left, right, out if addend is None else addend), beta, alpha, False):
            super().product(out, left, right, addend, beta, alpha)

    def symmetric_product(
        self,
        out: torch.Tensor,
        left: torch.Tensor,
        right: torch.Tensor,
        addend: torch.Tensor | None = None,
        beta: float = 0.0,
        alpha: float = 1.0,
    ) -> None:
        if not self._multiplied((out, left, right, out if addend is None else addend), beta, alpha, True):
            super().symmetric_product(out, left, right, addend, beta, alpha)

    @cached_property
    def _products(self) -> Products | str:
        """The compiled C kernel, or the reason why it cannot be built or loaded."""
        try:
            return Products(best_instructions())
        except KernelUnavailable as error:
            return str(error)

    def _serves(self, dtype: torch.dtype) -> bool:
        return dtype in self._dtypes and not self.obstacle()

    def _multiplied(self, batches: Operands, beta: float, alpha: float, is_symmetric: bool) -> bool:
        if (
            torch.compiler.is_compiling()
            or not self._serves(batches[0].dtype)
            or not takes(batches, is_symmetric)
        ):
            return False
        self.multiply(batches, beta, alpha, is_symmetric)
        return True

    def multiply(self, batches: Operands, beta: float, alpha: float, is_symmetric: bool) -> None:
        assert isinstance(self._products, Products)
        self._products.multiply(batches, beta, alpha, is_symmetric)


def chosen_kernels(kind: type[CompiledKernels] = CompiledKernels) -> CpuKernels:
    """Return the compiled kernels, unless HYPER_PARALLEL_CPU_KERNEL=0."""
    setting = os.environ.get(_VARIABLE) or "1"
    if setting not in ("0", "1"):
        raise PlatformUnavailable(f"{_VARIABLE} must be 0 or 1, not {setting!r}.")
    compiled, blocks = kind(), CpuKernels()
    kernels = compiled if setting == "1" else blocks
    kernels.optional_products = OptionalProducts(
        name="compiled",
        variable=_VARIABLE,
        is_on=kernels is compiled,
        obstacle=compiled.obstacle,
        with_it=compiled,
        without_it=blocks,
    )
    return kernels
