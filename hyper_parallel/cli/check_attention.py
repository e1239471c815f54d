"""The device's attention kernel beside the portable one, as a run compares them at start-up."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from hyper_parallel.platform import AttentionKernel, Platform
from hyper_parallel.platform.attention.trial import fault
from hyper_parallel.platform.contract.expect import expect

_HEAD_SIZE = 64


def attention_checks(platform: Platform) -> dict[str, Callable[[], None]]:
    """The checks by name. There are none where the portable kernel would run anyway."""
    kernel, dtype = platform.kernels.attention, platform.capabilities.matmul_dtype
    query = torch.empty(_HEAD_SIZE, dtype=dtype, device=platform.device)
    if type(kernel) is AttentionKernel or kernel.obstacle(query):
        return {}
    return {f"attention: the {kernel.name} kernel matches the portable one": partial(_check, kernel, query)}


def _check(kernel: AttentionKernel, query: torch.Tensor) -> None:
    for has_window in (False, True):
        found = fault(kernel, query, has_window)
        expect(not found, f"{found}{', with a window' * has_window}. Runs will use the portable kernel")
