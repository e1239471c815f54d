"""The user's functions that run inside a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hyper_parallel.optim.params import Param


@dataclass(frozen=True, kw_only=True)
class MuonHooks:
    """Your callbacks for the stages of Muon's step. Each gets the parameter's name, then plain tensors."""

    momentum: Callable[[str, torch.Tensor, torch.Tensor, dict[str, Any]], torch.Tensor] | None = None
    """Called as (name, gradient, momentum_buffer, group) on this rank's shards, and returns what to
    orthogonalise. It replaces the momentum rule, so it must update the buffer itself."""
    before_orthogonalize: Callable[[str, torch.Tensor], torch.Tensor | None] | None = None
    """Called as (name, matrix) with one whole (out, in) matrix, on the rank that owns it. It returns the new
    matrix, or None after changing it in place."""
    after_orthogonalize: Callable[[str, torch.Tensor], torch.Tensor | None] | None = None
    """Called as `before_orthogonalize` is, with the orthogonalised matrix."""
    after_update: Callable[[str, torch.Tensor], object] | None = None
    """Called as (name, weight) with this rank's updated shard, which it may change in place."""


class HookCalls:
    """Calls the user's hooks during one step, and keeps the first error to raise when the step ends.

    The step must go on after an error, since other ranks are waiting for this one's collectives.
    """

    def __init__(self, hooks: MuonHooks) -> None:
        self.hooks = hooks
        self.error: Exception | None = None
        self.failure: str | None = None
        """The message about `error` that the other ranks raise."""
        self._directions: dict[Param, torch.Tensor | None] = {}

    def direction(
        self, param: Param, grad: torch.Tensor, momentum: torch.Tensor, group: dict[str, Any]
    ) -> torch.Tensor | None:
        """Return the momentum hook's result, or None if there is no hook or it failed.

        The result is cached, so the hook runs once for each parameter in a step.
        """

        def run(hook: Callable[..., torch.Tensor]) -> None:
            wide = grad.to(momentum.dtype)
            self._directions[param] = _checked(
                hook(param.name, wide, momentum, group), wide, f"A hook on {param.name!r}"
            )

        if self.hooks.momentum and param not in self._directions:
            self._directions[param] = None
            self.guarded(run, self.hooks.momentum)
        return self._directions.get(param)

    def forget(self, param: Param) -> None:
        self._directions.pop(param, None)

    def on_matrices(
        self, hook: Callable[..., torch.Tensor | None], params: Sequence[Param], matrices: torch.Tensor
    ) -> None:
        def run(param: Param, matrix: torch.Tensor) -> None:
            if (result := hook(param.name, matrix)) is not None and result is not matrix:
                matrix.copy_(_checked(result, matrix, f"A hook on {param.name!r}").clone())

        for param, matrix in zip(params, matrices, strict=True):
            self.guarded(run, param, matrix)

    def by_rule(self, rule: Callable[[torch.Tensor], object], param: Param, matrices: torch.Tensor) -> None:
        """Replace `matrices` with what a user's rule makes of them, or with zeros if it fails."""
        try:
            # A fresh copy has the same strides and alignment on every layout.
            given = torch.empty(matrices.shape, dtype=torch.float32, device=matrices.device).copy_(matrices)
            matrices.copy_(_checked(rule(given), matrices, "orthogonalize"))
        except Exception as error:
            matrices.zero_()
            if self.error is None:
                self.failure = (
                    f"Muon's rule failed on {param.name!r} with {error!r}. "
                    "The step was completed with an update of zero wherever it failed."
                )
                self.error = RuntimeError(self.failure)
                self.error.__cause__ = error

    def guarded(self, hook: Callable[..., object], *args: object) -> None:
        try:
            hook(*args)
        except Exception as error:
            if self.error is None:
                self.error = error
                self.failure = f"A Muon hook failed with {error!r}. The step was completed without it."


def _checked(result: object, like: torch.Tensor, who: str) -> torch.Tensor:
    if not isinstance(result, torch.Tensor) or result.shape != like.shape:
        got = f"shape {tuple(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
        raise ValueError(f"{who} must return a tensor of shape {tuple(like.shape)}, not {got}.")
    if result.is_complex():
        raise ValueError(f"{who} must return real numbers, not {result.dtype}.")
    return result
