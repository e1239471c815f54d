"""AdamW on shards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from math import sqrt
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT

from hyper_parallel._torch_compat import (
    foreach_add_,
    foreach_addcdiv_,
    foreach_addcmul_,
    foreach_div_,
    foreach_lerp_,
    foreach_mul_,
    foreach_sqrt,
    fused_adamw_,
    local_tensor,
)
from hyper_parallel.optim.base import Options, ShardedOptimizer
from hyper_parallel.optim.elementwise import converted, cut, runs, updating
from hyper_parallel.optim.hyperparameters import AdamWHyperparameters, Hyperparameters
from hyper_parallel.optim.params import Param
from hyper_parallel.optim.redistribute import Pipeline
from hyper_parallel.optim.state import ADAMW_KEYS, MASTER
from hyper_parallel.platform.lookup import platform_for


class AdamW(ShardedOptimizer):
    """`torch.optim.AdamW` for any sharding, with fp32 state and the same bits as in one process.

    Its keyword-only arguments mean the same as `Muon`'s of those names.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        master_weights: bool = False,
        skip_nonfinite: bool = False,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, clip_value=clip_value, clip_norm=clip_norm
        )
        super().__init__(params, defaults, Options(master_weights, skip_nonfinite, Pipeline()), process_group)

    def _hyperparameters(self, group: dict[str, Any]) -> Hyperparameters:
        return AdamWHyperparameters.of(group)

    def _moment_keys(self, group: dict[str, Any]) -> tuple[str, ...]:
        return ADAMW_KEYS

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            hypers, active = self._begin_step()
            step_adamw(active.values(), hypers, self.state, self._pass_elements)
        return loss


class _Part(NamedTuple):
    weight: torch.Tensor
    grad: torch.Tensor
    mean: torch.Tensor
    square: torch.Tensor
    master: torch.Tensor | None = None


def step_adamw(
    params: Iterable[Param],
    hypers: list[Hyperparameters],
    states: Mapping[torch.Tensor, dict[str, Any]],
    pass_elements: Callable[[torch.device], int],
) -> None:
    """Step those of `params` whose group is an AdamW group."""
    alike: dict[tuple[int, torch.device, torch.dtype], list[Param]] = {}
    for param in params:
        alike.setdefault((param.group, param.device, param.dtype), []).append(param)
    for (group, device, _), members in alike.items():
        if not isinstance(hyper := hypers[group], AdamWHyperparameters):
            continue
        limit = pass_elements(device)
        by_step: dict[float, list[_Part]] = defaultdict(list)
        counts = [states[param.tensor]["step"] for param in members]
        foreach_add_(counts, 1)
        for param, count in zip(members, torch.stack(counts).tolist(), strict=True):
            state = states[param.tensor]
            tensors = (
                param.tensor,
                param.tensor.grad,
                state["exp_avg"],
                state["exp_avg_sq"],
                state.get(MASTER),
            )
            cuts = [cut(param.without_padding(local_tensor(t)), limit) for t in tensors if t is not None]
            by_step[count] += [_Part(*views) for views in zip(*cuts, strict=True)]
        # Each step count gets its own calls, since Ascend runs a foreach kernel with a list of scalars as a
        # loop.
        for step, parts in by_step.items():
            for run in runs([part.weight.numel() for part in parts], limit):
                _update(parts[run], hyper, step, platform_for(device).kernels.use_fused_adamw)


def _update(parts: list[_Part], hyper: AdamWHyperparameters, step: float, fused: bool) -> None:
    means, squares = [part.mean for part in parts], [part.square for part in parts]
    grads = converted([part.grad for part in parts], like=means)
    with updating([part.weight for part in parts], [part.master for part in parts]) as weights:
        if fused and all(tensor.is_contiguous() for tensor in (*weights, *means, *squares)):
            steps = [torch.full((), step, dtype=torch.float32, device=means[0].device)] * len(parts)
            grads = [grad.contiguous() for grad in grads]
            rates = {key: vars(hyper)[key] for key in ("lr", "beta1", "beta2", "weight_decay", "eps")}
            fused_adamw_(weights, grads, means, squares, [], steps, **rates, amsgrad=False, maximize=False)
            return
        foreach_lerp_(means, grads, 1 - hyper.beta1)
        foreach_mul_(squares, hyper.beta2)
        foreach_addcmul_(squares, grads, grads, 1 - hyper.beta2)
        if hyper.weight_decay:
            foreach_mul_(weights, 1 - hyper.lr * hyper.weight_decay)
        divisors = foreach_sqrt(squares)
        foreach_div_(divisors, sqrt(1 - hyper.beta2**step))
        foreach_add_(divisors, hyper.eps)
        foreach_addcdiv_(weights, means, divisors, -hyper.lr / (1 - hyper.beta1**step))
