"""The kernels that a backend may replace with its own, and the sizes that suit it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from hyper_parallel.platform.attention_kernel import AttentionKernel


@dataclass(frozen=True, kw_only=True)
class OptionalProducts:
    """A backend's own kernel for Muon's matmuls, which an environment variable turns on (1) or off (0)."""

    name: str
    variable: str
    is_on: bool
    obstacle: Callable[[], str | None]
    """Returns why this rank cannot use the kernel, or None if it can. The call may compile the kernel."""
    with_it: Kernels
    """The backend's kernels with this one turned on. `without_it` has it turned off."""
    without_it: Kernels


class Kernels:
    """Portable kernels, built from torch's operators, with sizes that suit an accelerator.

    A backend may override them. It must choose a kernel by shape and dtype alone, never by timing or batch
    size, so that results are reproducible.
    """

    batch_bytes: int = 64 * 2**20
    """Equally shaped matrices are multiplied in batches of up to this many bytes."""
    min_bucket_bytes: int = 16 * 2**20
    """Muon does not make buckets smaller than this for the sake of overlap."""
    pass_elements: int = 2**24
    """Elementwise work goes over this many elements at a time."""
    use_fused_adamw: bool = False
    """Whether AdamW uses torch's fused kernel. Set it only if that treats every element alike: a CPU's rounds
    the last few of a tensor differently, so its bits would depend on the sharding."""
    attention: AttentionKernel = AttentionKernel()
    """The kernel for causal attention within documents."""
    optional_products: OptionalProducts | None = None
    """The backend's optional kernel for Muon, which `hyper-parallel check` times. If one rank cannot use it,
    no rank does."""

    def __repr__(self) -> str:
        """Describe what decides Muon's plans. Ranks compare this text, since their plans must be equal."""
        sizes = self.batch_bytes, self.min_bucket_bytes, self.pass_elements
        return f"{type(self).__name__}{sizes}, full fp32: {self.has_full_precision(torch.float32)}"

    def has_full_precision(self, dtype: torch.dtype) -> bool:
        """Whether products in `dtype` are sure to keep fp32's 24 bits. With TF32 they do not."""
        return False

    def symmetric_blocks(self, size: int, dtype: torch.dtype) -> int:
        """Return how many blocks of rows `symmetric_product` cuts its result into. 1 means a plain matmul."""
        return min(4, max(1, size // 2048))

    def symmetric_cost(self, size: int, dtype: torch.dtype) -> float:
        """Return the work of `symmetric_product`, as a share of a plain product's."""
        blocks = self.symmetric_blocks(size, dtype)
        return (blocks + 1) / (2 * blocks)

    def product(
        self,
        out: torch.Tensor,
        left: torch.Tensor,
        right: torch.Tensor,
        addend: torch.Tensor | None = None,
        beta: float = 0.0,
        alpha: float = 1.0,
    ) -> None:
        """Compute `out = beta * addend + alpha * left @ right`, rounded once.

        All are batches of matrices whose sizes are multiples of 16. `out` overlaps none of the others.
        """
        if out.is_cpu and out.dtype == torch.bfloat16 and out.numel() * left.size(2) == 16**3:
            # On a CPU, torch gives a lone 16x16x16 product to a kernel that rounds differently from the
            # batched one. This cannot move to the CPU backend: sim-cuda, sim-ascend and plug-ins that
            # compute in host memory use this class too.
            added = out if addend is None else addend
            pair = torch.baddbmm(
                added, left.expand(2, -1, -1), right.expand(2, -1, -1), beta=beta, alpha=alpha
            )
            out.copy_(pair[:1])
        elif not beta and alpha == 1:
            torch.bmm(left, right, out=out)
        else:
            torch.baddbmm(out if addend is None else addend, left, right, beta=beta, alpha=alpha, out=out)

    def symmetric_product(
        self,
        out: torch.Tensor,
        left: torch.Tensor,
        right: torch.Tensor,
        addend: torch.Tensor | None = None,
        beta: float = 0.0,
        alpha: float = 1.0,
    ) -> None:
        """Compute a `product` that is known to be symmetric: multiply the upper blocks, and mirror them."""
        size, height = out.size(-1), self._block_height(out)
        if height == size:
            self.product(out, left, right, addend, beta, alpha)
            return
        for start in range(0, size, height):
            rows, stop = slice(start, start + height), start + height
            block = out.new_empty(out.size(0), min(height, size - start), size - start)
            part = None if addend is None else addend[:, rows, start:]
            self.product(block, left[:, rows], right[:, :, start:], part, beta, alpha)
            out[:, rows, start:] = block
            if stop < size:
                out[:, stop:, rows] = block[:, :, height:].mT

    def argsort(self, keys: torch.Tensor) -> torch.Tensor:
        """Return the stable argsort of flat int64 `keys`. They are expert indices, and so below 2**24."""
        return keys.argsort(stable=True)

    def has_grouped_kernel(self, dtype: torch.dtype, groups: int, inner: int, outer: int) -> bool:
        """Whether the backend has its own grouped matmuls for expert weights of this dtype and shape.

        Only then are its `grouped_product` and `grouped_outer_product` used, and only after their results
        have matched the portable ones'. Their argument `ends` is then on the device.
        """
        return False

    def grouped_product(self, rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        """Multiply each group of `rows` by its matrix of `weights`, which is (groups, inner, outer).

        Group g stops at row `ends[g]`, an int64, and may be empty. `rows` is contiguous, and so is `weights`
        or its transpose.
        """
        out, stops = rows.new_empty(len(rows), weights.size(2)), ends.tolist()[:-1]
        for part, matrix, result in zip(
            rows.tensor_split(stops), weights, out.tensor_split(stops), strict=True
        ):
            if len(part):
                torch.mm(part, matrix, out=result)
        return out

    def grouped_outer_product(
        self, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor
    ) -> torch.Tensor:
        """Stack `left[group].T @ right[group]` for each group of rows. An empty group gives zeros."""
        out, stops = left.new_empty(len(ends), left.size(1), right.size(1)), ends.tolist()[:-1]
        for first, second, result in zip(
            left.tensor_split(stops), right.tensor_split(stops), out, strict=True
        ):
            if len(first):
                torch.mm(first.T, second, out=result)
            else:
                result.zero_()
        return out

    def _block_height(self, out: torch.Tensor) -> int:
        return -(-out.size(-1) // (16 * self.symmetric_blocks(out.size(-1), out.dtype))) * 16
