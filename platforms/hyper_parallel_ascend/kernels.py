"""The kernels that torch-npu adds to torch's."""

from __future__ import annotations

from typing import Any

from hyper_parallel_ascend.attention import AscendAttention
from hyper_parallel_ascend.grouped import AscendGroupedKernels


class AscendKernels(AscendGroupedKernels):
    def __init__(self, torch_npu: Any) -> None:
        super().__init__(torch_npu)
        self.attention = AscendAttention(torch_npu)
