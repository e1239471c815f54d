"""Ascend's kernels: fused attention, grouped products, and the sort of expert numbers."""

from __future__ import annotations

from typing import Any

import torch

from hyper_parallel.platform import Kernels
from hyper_parallel_ascend.attention import AscendAttention

_MOST_GROUPS = 1024
_WIDTH_LIMIT = 65536


class AscendKernels(Kernels):
    def __init__(self, torch_npu: Any) -> None:
        self._torch_npu = torch_npu
        self.attention = AscendAttention(torch_npu)

    def argsort(self, keys: torch.Tensor) -> torch.Tensor:
        # Integers would be sorted on the AI CPU, which is very slow.
        return keys.float().sort(stable=True).indices

    def has_grouped_kernel(self, dtype: torch.dtype, groups: int, inner: int, outer: int) -> bool:
        # The kernel for the weights' gradient takes no fp32.
        is_half = dtype in (torch.bfloat16, torch.float16)
        return is_half and groups <= _MOST_GROUPS and max(inner, outer) < _WIDTH_LIMIT

    def grouped_product(self, rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        # These settings mean one result, groups of rows, and a list of cumulative sizes.
        return self._torch_npu.npu_grouped_matmul(
            [rows], [weights], group_list=ends, split_item=2, group_type=0, group_list_type=0
        )[0]

    def grouped_outer_product(
        self, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor
    ) -> torch.Tensor:
        # `npu_grouped_matmul` is not documented for groups along the summed axis. This one adds into fp32.
        total = left.new_zeros(len(ends), left.size(1), right.size(1), dtype=torch.float32)
        self._torch_npu.npu_grouped_matmul_add_(total, left, right, ends)
        return total.to(left.dtype)
