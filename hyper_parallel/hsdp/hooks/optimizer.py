"""Any torch optimizer tells the units when it steps, since some change weights without leaving a trace."""

from __future__ import annotations

import warnings
import weakref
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
        self._checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._handles = [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    @compat.disable_compiler
    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        finish_gathers(self._registry)
        if optimizer not in self._checked:
            self._refuse_unsharded(optimizer)
            self._checked.add(optimizer)
        if self._registry.half_differentiated:
            self._warn_of_split_backward(optimizer)

    def _warn_of_split_backward(self, optimizer: Optimizer) -> None:
        stepped, ids = _stepped(optimizer), self._registry.half_differentiated
        ids &= set(self._registry.units)
        for state in self._registry.alive(ids):
            own = [p.sharded for p in state._params if id(p.sharded) in stepped and p.sharded.requires_grad]
            if own:
                ids.remove(state._id)
            if own and all(param.grad is None for param in own):
                warnings.warn(
                    f"{state} has no gradients, since only autograd.grad went through it, which misses "
                    "the shards. In a zero-bubble pipeline, call fully_shard on the stage's own module too.",
                    stacklevel=2,
                )

    def _refuse_unsharded(self, optimizer: Optimizer) -> None:
        stepped = _stepped(optimizer)
        for state in self._registry.alive(self._registry.units):
            for param in state._params:
                if id(param.unsharded) in stepped and param.sharded.requires_grad:
                    raise RuntimeError(
                        f"This optimizer was made while {state} was unsharded, so it holds the whole copy of "
                        f"{param.name}, and would not train it. Call reshard() before you make an optimizer."
                    )

    @compat.disable_compiler
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        registry = self._registry
        registry.resident &= set(registry.units) if registry.resident else set()
        if states := registry.alive(registry.resident | registry.holding_grads.keys()):
            stepped = _stepped(optimizer)
            for state in states:
                if any(id(param.sharded) in stepped for param in state._params):
                    state._post_optimizer_step()


def _stepped(optimizer: Optimizer) -> set[int]:
    return {id(param) for group in optimizer.param_groups for param in group["params"]}
