"""The `moe` section, and what a training step does to balance the experts' loads."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from hyper_parallel.parallel import RouterBalance
from hyper_parallel.parallel.expert import find_experts
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.models.source import ModelSource
from hyper_parallel.train.settings.section import NonNegative, Section


class MoeConfig(Section):
    balance_loss: NonNegative | None = None
    """The weight of the load-balancing loss. By default the model's own coefficient times its top-k."""
    bias_rate: NonNegative = 0.0
    """After a step, each routing bias moves this much against its expert's excess load."""


class Balancing:
    def __init__(self, routers: RouterBalance, weight: float, bias_rate: float) -> None:
        self.routers, self.weight, self._bias_rate = routers, weight, bias_rate

    def finish_step(self, loads: Tensor) -> Tensor:
        """Update the routing biases from `loads`, the tokens that each expert got in the global batch.

        Return the ratio of the largest load to the mean load, in the worst layer.
        """
        loads = loads.view(self.routers.layers, -1)
        if self._bias_rate:
            self.routers.move_biases(loads, self._bias_rate)
        return (loads.amax(1) / loads.mean(1)).amax()


def build_balancing(
    config: MoeConfig, source: ModelSource, model: nn.Module, context_group: Any
) -> Balancing | None:
    """Set up the experts' load balancing, or return None if there is nothing to balance.

    A run folder of format version 1 gets it only if its config asks for it.
    """
    is_asked = config.balance_loss or config.bias_rate
    weight = config.balance_loss
    if weight is None:
        weight = source.router_coefficient * source.experts_per_token * source.rules.balances_experts
    if not (is_asked or weight or (source.rules.balances_experts and find_experts(model))):
        return None
    try:
        routers = RouterBalance(model, context_group)
    except ValueError as error:
        if not (is_asked or weight):
            return None
        raise ConfigError(
            f"moe: {error} To train without it, set moe.balance_loss=0 and moe.bias_rate=0."
        ) from error
    if config.bias_rate and not routers.has_biases:
        raise ConfigError(f"moe.bias_rate: the routers of {source.name} have no bias. Use moe.balance_loss.")
    return Balancing(routers, weight, config.bias_rate)
