"""What other libraries read of a unit, and do to it, as if it were FSDP2's."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.reduce import AllReduceHook
from hyper_parallel.hsdp.hooks import Unit
from hyper_parallel.hsdp.init import UNIT_ATTRIBUTE, own_modules
from hyper_parallel.hsdp.param_group import HELD, HELD_AS_ROOT
from hyper_parallel.hsdp.runtime import Model


def show_to_other_libraries(unit: Unit) -> None:
    """Register `unit` where torch's pipelines, torchtitan and transformers look for a unit of FSDP2."""
    modules = unit.group.modules

    def set_hook(hook: Callable[[Tensor], None] | None) -> None:
        unit.group.settings.all_reduce_hook = None if hook is None else AllReduceHook(hook, None)

    compat.register_as_fsdp(modules, unit.model.finish_backward, set_hook)
    # A wrapper such as peft's calls `generate` on a module that is no unit, but has units within it.
    for _, module in own_modules(modules):
        within = [
            vars(each)[UNIT_ATTRIBUTE].model for each in module.modules() if UNIT_ATTRIBUTE in vars(each)
        ]
        if within:
            compat.mark_as_fsdp_managed(
                module, _NeedsOtherRanks([unit.model] if module in modules else within)
            )


def between_backwards(root: Unit) -> None:
    """Serve a pipeline, which sets the gradient sync before each backward and once more after the last.

    It unshards a stage by hand. Its zero-bubble schedules then call `autograd.grad` on `parameters()`, and
    add to the whole weights' `.grad` themselves.
    """
    for unit in (root, *root.inner) if root.group.state >= HELD else ():
        # Held by us, the sum is in the reduce dtype.
        unit.group.collect_grads()
        if root.group.state is HELD_AS_ROOT and root.group.stays_held and unit.group.state < HELD:
            # A loss may have resharded the head, as torchtitan's chunked one does.
            unit.state.unshard()


class _NeedsOtherRanks:
    """A flag that is true unless each of `models` could evaluate right now without other ranks."""

    def __init__(self, models: list[Model]) -> None:
        self._models = [model for model in models if max(map(len, model.scope.ranks)) > 1]

    def __bool__(self) -> bool:
        units = (
            unit for each in self._models for unit in (each.root, *(each.evaluated_units() or each.inner))
        )
        return not all(unit.can_run_alone() for unit in units)
