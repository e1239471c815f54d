"""Grouped matrix products, in which each expert multiplies its own rows, on the platform's kernels."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hyper_parallel._torch_compat import constant_when_compiled
from hyper_parallel.platform import Kernels
from hyper_parallel.platform.lookup import platform_for

_PORTABLE = Kernels()
# The trial includes empty groups, also first and last, and groups that end in the middle of a tile.
_TRIAL_ENDS = (0, 1, 38, 38, 171, 176, 176)
TRIAL_SHAPE = (len(_TRIAL_ENDS), 128, 256)
"""The (groups, inner, outer) of the weights with which a backend's kernels are tried."""


@dataclass
class Groups:
    """Says which rows belong to which expert. Those of expert e stop at `ends[e]`."""

    ends: Tensor
    ends_on_host: Tensor | None = None

    def product(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Multiply each row by its expert's matrix. `weights` has the shape (experts, inner, outer)."""
        ends = self.ends
        if not _has_kernel(rows.device, rows.dtype, *weights.shape):
            # The portable loop needs the sizes. One read serves all products of the layer, in backward too.
            if self.ends_on_host is None:
                self.ends_on_host = read_counts(ends)
            ends = self.ends_on_host
        return _product(rows, weights, ends)

    def experts_of(self, rows: Tensor) -> Tensor:
        """Return the index of each row's expert."""
        return torch.searchsorted(self.ends, torch.arange(rows.size(0), device=rows.device), right=True)


@torch.library.custom_op("hyper_parallel::read_counts", mutates_args=())
def read_counts(counts: Tensor) -> Tensor:
    """Copy `counts` to the host, which waits for the device."""
    return counts.to("cpu", copy=True)


@torch.library.custom_op("hyper_parallel::grouped_product", mutates_args=())
def _product(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    if not (weights.is_contiguous() or weights.mT.is_contiguous()):
        weights = weights.contiguous()
    return _kernels_for(rows, *weights.shape).grouped_product(rows.contiguous(), weights, ends)


@torch.library.custom_op("hyper_parallel::grouped_outer_product", mutates_args=())
def _outer_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    kernels = _kernels_for(left, len(ends), left.size(1), right.size(1))
    return kernels.grouped_outer_product(left.contiguous(), right.contiguous(), ends)


def _keep_operands(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    first, second, ends = inputs
    # Each is needed only for the other's gradient, so frozen experts keep no rows.
    wants_first, wants_second = ctx.needs_input_grad[:2]
    ctx.save_for_backward(first if wants_second else None, second if wants_first else None, ends)
    ctx.is_transposed = second.stride(-1) != 1


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights, ends = ctx.saved_tensors
    of_rows = None if weights is None else _product(grad, weights.mT, ends)
    if rows is None:
        return of_rows, None, None
    # The gradient gets the parameter's own layout, which spares a copy of it.
    of_weights = (
        _outer_product(grad, rows, ends).mT if ctx.is_transposed else _outer_product(rows, grad, ends)
    )
    return of_rows, of_weights, None


def _outer_product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, ends = ctx.saved_tensors
    of_left = None if right is None else _product(right, grad.mT, ends)
    return of_left, None if left is None else _product(left, grad, ends), None


read_counts.register_fake(lambda counts: torch.empty_like(counts, device="cpu"))
_product.register_fake(lambda rows, weights, ends: rows.new_empty(rows.size(0), weights.size(2)))
_product.register_autograd(_product_backward, setup_context=_keep_operands)
_outer_product.register_fake(lambda left, right, ends: left.new_empty(len(ends), left.size(1), right.size(1)))
_outer_product.register_autograd(_outer_product_backward, setup_context=_keep_operands)


@constant_when_compiled
def _has_kernel(device: torch.device, dtype: torch.dtype, groups: int, inner: int, outer: int) -> bool:
    kernels = platform_for(device).kernels
    # Backward multiplies by the transposes.
    return all(
        kernels.has_grouped_kernel(dtype, groups, *sizes) for sizes in ((inner, outer), (outer, inner))
    )


def _kernels_for(rows: Tensor, groups: int, inner: int, outer: int) -> Kernels:
    """Choose the platform's kernels if they take these shapes and prove correct, or else portable ones.

    Call this only inside a custom operator, which hides that test from the compiler and from
    recomputation.
    """
    if len(rows) and _has_kernel(rows.device, rows.dtype, groups, inner, outer):
        kernels = platform_for(rows.device).kernels
        if _passes_trial(kernels, rows.device, rows.dtype):
            return kernels
    return _PORTABLE


@cache
def _passes_trial(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> bool:
    if fault := fault_of(kernels, device, dtype):
        warnings.warn(f"{fault}. The experts run on the portable one, which is slower.", stacklevel=1)
    return not fault


def fault_of(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare a backend's grouped products with the portable ones. Describe the fault, or return None."""
    subject = f"The grouped product of {type(kernels).__name__} in {dtype}"
    try:
        is_equal = _equals_portable(kernels, device, dtype)
    except Exception as error:
        return f"{subject} raises {error!r}"
    return None if is_equal else f"{subject} gives other results than the portable one"


def _equals_portable(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> bool:
    """Compare the products of forward and backward, on integers so small that no dtype rounds them."""
    generator, ends = torch.Generator().manual_seed(0), torch.tensor(_TRIAL_ENDS, device="cpu")
    rows, grad, weights = (
        torch.randint(-1, 2, shape, generator=generator, device="cpu").float()
        for shape in ((_TRIAL_ENDS[-1], TRIAL_SHAPE[1]), (_TRIAL_ENDS[-1], TRIAL_SHAPE[2]), TRIAL_SHAPE)
    )
    for portable, kernel, first, second, is_transposed in (
        (_PORTABLE.grouped_product, kernels.grouped_product, rows, weights, False),
        (_PORTABLE.grouped_product, kernels.grouped_product, grad, weights, True),
        (_PORTABLE.grouped_outer_product, kernels.grouped_outer_product, rows, grad, False),
    ):
        expected = portable(first, second.mT if is_transposed else second, ends).to(dtype)
        first, second, on_device = first.to(device, dtype), second.to(device, dtype), ends.to(device)
        # A caching allocator gives this memory to the result, so that a part left unwritten shows.
        first.new_full(expected.shape, torch.nan)
        found = kernel(first, second.mT if is_transposed else second, on_device)
        if found.dtype != dtype or not found.is_contiguous() or not torch.equal(found.cpu(), expected):
            return False
    return True
