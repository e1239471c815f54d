"""A parameter group's hyperparameters, read and checked anew at each step, since schedulers change them."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from typing import Any


@dataclass(frozen=True)
class Hyperparameters:
    lr: float
    weight_decay: float
    clip_value: float | None
    clip_norm: float | None


@dataclass(frozen=True)
class AdamWHyperparameters(Hyperparameters):
    beta1: float
    beta2: float
    eps: float

    @classmethod
    def of(cls, group: dict[str, Any]) -> AdamWHyperparameters:
        for option in ("amsgrad", "maximize"):
            if group.get(option):
                raise ValueError(f"This AdamW has no {option} option. Use torch.optim.AdamW for it.")
        if group.get("sinkhorn"):
            raise ValueError("AdamW cannot step a Sinkhorn group. Give the groups to Muon.")
        if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
            raise ValueError(f"betas must be two numbers, not {group['betas']!r}.")
        beta1, beta2 = (number("Each of betas", beta, below=1) for beta in group["betas"])
        if "max_momentum" in group and "momentum" in group:
            # A scheduler such as OneCycleLR has added that key, and cycles `momentum` in every group.
            beta1 = number("momentum", group["momentum"], below=1)
        return cls(*common(group), beta1, beta2, number("eps", group["eps"]))


def common(group: dict[str, Any]) -> tuple[float, float, float | None, float | None]:
    """Validate and return a group's lr, weight_decay, clip_value and clip_norm."""
    value, norm = (
        None if group[key] is None else number(key, group[key]) for key in ("clip_value", "clip_norm")
    )
    if 0 in (value, norm):
        raise ValueError("A clip_value or clip_norm of 0 would erase the gradients. None turns clipping off.")
    return number("lr", group["lr"]), number("weight_decay", group["weight_decay"]), value, norm


def number(name: str, value: Any, below: float = inf) -> float:
    try:
        result = -1.0 if isinstance(value, str) else float(value)
    except (TypeError, ValueError, RuntimeError):
        result = -1.0
    if not 0 <= result < below:
        limit = "" if below == inf else f" and below {below}"
        raise ValueError(f"{name} must be one finite number of 0 or more{limit}, not {value!r}.")
    return result
