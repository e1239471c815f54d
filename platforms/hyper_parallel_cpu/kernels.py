"""Sizes that keep a CPU core's work in its cache."""

from __future__ import annotations

import torch

from hyper_parallel.platform import Kernels
from hyper_parallel_cpu.attention import CpuAttention


class CpuKernels(Kernels):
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
        """A BLAS divides a sum among the threads that its batch leaves idle, so those get no batches."""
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
        """The BLAS writes each block in its place, one matrix at a time."""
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
