"""The kernels that torch-npu adds to torch's."""

from __future__ import annotations

from typing import Any

from hyper_parallel.platform import Kernels
from hyper_parallel_ascend.attention import AscendAttention


class AscendKernels(Kernels):
    def __init__(self, torch_npu: Any) -> None:
        self.attention = AscendAttention(torch_npu)
