"""Compares a backend's attention kernel with the portable one before it is first used."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from hyper_parallel.platform.attention_kernel import AttentionKernel
from hyper_parallel.platform.attention_tiles import AttentionPattern
from hyper_parallel.platform.lookup import platform_for

PORTABLE = AttentionKernel()
_HEADS, _KEY_HEADS, _WINDOW = 4, 2, 19
# The largest relative error of a token, by the dtype's bytes. One key too many or too few gives over 0.2.
_TOLERANCES = {2: 5e-2, 4: 1e-2, 8: 1e-2}


@dataclass(frozen=True)
class Choice:
    kernel: AttentionKernel
    reason: str | None = None
    """Why the device's own kernel is not used."""

    def __str__(self) -> str:
        return f"{self.kernel.name} kernel" + f", since {self.reason}" * bool(self.reason)


_choices: dict[tuple[AttentionKernel, torch.dtype, int, bool], Choice] = {}


def choose_kernel(query: Tensor, has_window: bool) -> Choice:
    """Choose the device's attention kernel if it works for this dtype and head size, or the portable one.

    The first call for each case compares the two kernels' results on random inputs.
    """
    kernel = platform_for(query.device).kernels.attention
    case = kernel, query.dtype, query.size(-1), has_window
    if case not in _choices:
        reason = kernel.obstacle(query)
        if (
            not reason
            and type(kernel) is not AttentionKernel
            and (reason := fault(kernel, query, has_window))
        ):
            warnings.warn(f"Attention uses the slower portable kernel, since {reason}.", stacklevel=1)
        _choices[case] = Choice(PORTABLE, reason) if reason else Choice(kernel)
    return _choices[case]


@torch.inference_mode(False)
def fault(kernel: AttentionKernel, like: Tensor, has_window: bool) -> str | None:
    """Compare `kernel` with the portable one, and return how it fails, or None if they agree.

    The random inputs have the device, dtype and head size of `like`.
    """
    bounds, size = tuple(accumulate(kernel.trial_lengths, initial=0)), like.size(-1)
    on_device = torch.tensor(bounds, dtype=torch.int32, device=like.device)
    # The scale is not the default one, so that a kernel that ignores it fails.
    pattern = AttentionPattern(bounds, on_device, _WINDOW * has_window, 1.3 * size**-0.5)
    generator = torch.Generator().manual_seed(0)
    tensors = [
        torch.randn(bounds[-1], heads, size, generator=generator, dtype=torch.float32, device="cpu").to(like)
        for heads in (_HEADS, _HEADS, _KEY_HEADS, _KEY_HEADS)
    ]
    with torch.autocast(like.device.type, enabled=False):
        expected = _both_ways(PORTABLE, [tensor.float() for tensor in tensors], pattern)
        try:
            found = _both_ways(kernel, tensors, pattern)
            errors = [_largest_error(*pair) for pair in zip(found, expected, strict=True)]
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0].rstrip(".")
            return f"the {kernel.name} kernel raised {type(error).__name__}: {first_line}"
    for what, error_size in zip(
        ("output", "query gradient", "key gradient", "value gradient"), errors, strict=True
    ):
        if not error_size <= _TOLERANCES[like.element_size()]:
            return f"the {kernel.name} kernel's {what} differs from the portable one's by {error_size:.2g}"
    return None


def _both_ways(kernel: AttentionKernel, tensors: list[Tensor], pattern: AttentionPattern) -> list[Tensor]:
    grad, query, key, value = tensors
    out, statistics = kernel.forward(query, key, value, pattern)
    flat = statistics.reshape(len(query) * _HEADS * kernel.statistics)
    return [out, *kernel.backward(grad, (query, key, value), out.contiguous(), flat, pattern)]


def _largest_error(found: Tensor, expected: Tensor) -> float:
    norms = expected.norm(dim=(1, 2))
    return float(((found.float() - expected).norm(dim=(1, 2)) / (norms + norms.mean())).max())
