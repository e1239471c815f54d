"""CUDA's grouped products, by torch's `grouped_mm`."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from hyper_parallel.platform import Kernels

_ALIGNMENT_BYTES = 16
_MOST_GROUPS = 1023
# On other GPUs torch loops over the groups, and reads their sizes from the device for each product.
_MAJORS_WITH_A_KERNEL = (9, 10)


class CudaGroupedKernels(Kernels):
    def __init__(self, major: int) -> None:
        """`major` is the first number of the GPU's compute capability."""
        self._major = major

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


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT_BYTES else tensor
