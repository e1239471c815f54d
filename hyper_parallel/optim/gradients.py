"""What the optimizers do to gradients before a step: `skip_nonfinite`, `clip_value` and `clip_norm`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import inf

import torch

from hyper_parallel.optim.clipping import Groups, clamp_, clip_factor, local_norms, logical_norms
from hyper_parallel.optim.hyperparameters import Hyperparameters
from hyper_parallel.optim.params import Param, Ranks


def all_finite(params: Iterable[Param], pass_elements: Callable[[torch.device], int]) -> bool:
    """Whether all of this rank's gradient shards are finite. The host waits once for each device."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for param in params:
        by_device.setdefault(param.device, []).append(param.without_padding(param.local_grad))
    return all(
        local_norms(grads, inf, device, pass_elements(device)).isfinite().all()
        for device, grads in by_device.items()
    )


def clip_each(
    params: Iterable[Param], hypers: Sequence[Hyperparameters], pass_elements: Callable[[torch.device], int]
) -> None:
    """Clip each gradient in place: first by value, and then by the norm of the whole tensor."""
    alike: dict[tuple[Ranks, Groups, int, torch.device], list[torch.Tensor]] = {}
    for param in sorted(params, key=lambda param: param.ranks.members):
        key = param.ranks, param.split_groups, param.group, param.work_device
        alike.setdefault(key, []).append(param.without_padding(param.local_grad))
    for (ranks, split, group, device), grads in alike.items():
        hyper = hypers[group]
        if hyper.clip_value:
            clamp_(grads, hyper.clip_value)
        if hyper.clip_norm:
            copy = tuple(other for other in ranks.groups if other not in split)
            norms = logical_norms(local_norms(grads, 2.0, device, pass_elements(device)), 2.0, split, copy)
            factors = clip_factor(norms, hyper.clip_norm).to(grads[0].device)
            for grad, factor in zip(grads, factors, strict=True):
                grad.mul_(factor)
