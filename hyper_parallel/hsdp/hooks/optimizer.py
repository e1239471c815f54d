"""Any torch optimizer tells the units when it steps, since some change weights without leaving a trace."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.hsdp.registry import Registry
from hyper_parallel.hsdp.state import HSDPState, finish_gathers


def watch_optimizers(registry: Registry[HSDPState]) -> None:
    """Until the process group is destroyed."""
    owned_by(None, (_OptimizerHooks, registry), lambda: _OptimizerHooks(registry))


class _OptimizerHooks:
    def __init__(self, registry: Registry[HSDPState]) -> None:
        self._registry = registry
        self._handles = [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    @compat.disable_compiler
    def _before_step(self, *_: Any) -> None:
        finish_gathers(self._registry)

    @compat.disable_compiler
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        registry = self._registry
        registry.resident &= set(registry.units) if registry.resident else set()
        if states := registry.alive(registry.resident | registry.holding_grads.keys()):
            stepped = {id(param) for group in optimizer.param_groups for param in group["params"]}
            for state in states:
                if any(id(param.sharded) in stepped for param in state._params):
                    state._post_optimizer_step()
