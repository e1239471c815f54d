"""What other libraries read of a unit, and do to it, as if it were FSDP2's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook

from hyper_parallel import _torch_compat as compat
from hyper_parallel.distributed.lifetime import owned_by
from hyper_parallel.hsdp.comm.reduce import AllReduceHook
from hyper_parallel.hsdp.hooks import Unit
from hyper_parallel.hsdp.init import UNIT_ATTRIBUTE, own_modules
from hyper_parallel.hsdp.param_group import HELD, HELD_AS_ROOT, KEPT, ParamGroup
from hyper_parallel.hsdp.registry import Registry
from hyper_parallel.hsdp.runtime import Model

# These functions assume that a state dict has whole tensors. They would fail obscurely, or save one rank's
# shards.
_SAVERS = {
    ("accelerate", "save_model"): "On every rank, call accelerator.save(dict(hyper_parallel.whole_weights("
    "model, to_rank=0)), file, safe_serialization=True)",
    ("diffusers", "save_pretrained"): "On every rank, take dict(hyper_parallel.whole_weights(model, "
    "to_rank=0)). On the first, load that into a plain model, and save that one",
    ("sentence_transformers", "save"): "On every rank, call the save_model of its sharded_trainer, or load "
    "dict(hyper_parallel.whole_weights(model)) into a plain model and save that one",
}


def show_to_other_libraries(unit: Unit) -> None:
    """Register `unit` where torch's pipelines, torchtitan and transformers look for a unit of FSDP2."""
    modules = unit.group.modules

    def set_hook(hook: Callable[[Tensor], None] | None) -> None:
        unit.group.settings.all_reduce_hook = None if hook is None else AllReduceHook(hook, None)

    compat.register_as_fsdp(modules, unit.model.finish_backward, set_hook)
    registry = unit.group.registry
    owned_by(None, (_UnwrappingHook, registry), lambda: _UnwrappingHook(registry))
    owned_by(None, _SharedOverflow, _SharedOverflow)
    for module in modules:
        module.register_state_dict_pre_hook(_refuse_savers)
        vars(module).setdefault("_is_accelerate_prepared", _NotPrepared())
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
    """Collect gradients and restore unsharded weights between a pipeline's backwards.

    A pipeline calls `set_requires_gradient_sync` before each backward and once more after the last, and that
    calls this. It unshards a stage by hand. Its zero-bubble schedules then call `autograd.grad` on
    `parameters()`, and add to the unsharded parameters' `.grad` themselves.
    """
    for unit in (root, *root.inner) if root.group.state >= HELD else ():
        # Once we hold the gradients, they accumulate in the reduce dtype.
        unit.group.collect_grads()
        if root.group.state is HELD_AS_ROOT and root.group.stays_held and unit.group.state < HELD:
            # A loss may have resharded the head, as torchtitan's chunked one does.
            unit.state.unshard()


class _NeedsOtherRanks:
    """A flag that is true unless each of `models` could evaluate right now without other ranks."""

    def __init__(self, models: list[Model]) -> None:
        self._models = [model for model in models if max(map(len, model.scope.ranks)) > 1]

    def __bool__(self) -> bool:
        units = (unit for each in self._models for unit in (each.root, *each.evaluated_units()))
        return not all(unit.can_run_alone() for unit in units)


class _SharedOverflow:
    """Makes `GradScaler` learn of an overflow on any rank of the gradients' meshes.

    torch asks only the ranks that shard the first gradient, which are none if that is a scalar's. Ranks would
    then skip different steps.
    """

    def __init__(self) -> None:
        self._torchs = compat.replace_unscale_handler(self._unscale)

    def close(self) -> None:
        compat.replace_unscale_handler(self._torchs)

    @staticmethod
    def _unscale(operator: compat.Operator, args: tuple[Any, ...], _: object) -> None:
        grads, found_inf, inverse_scale = args
        operator([compat.local_tensor(grad) for grad in grads], found_inf, inverse_scale)
        meshes = dict.fromkeys(grad.device_mesh for grad in grads if isinstance(grad, DTensor))
        # The widest mesh comes last, to spread what the narrower ones have found.
        for mesh in sorted(meshes, key=lambda mesh: mesh.size()):
            flag = found_inf.to(mesh.device_type)
            for group in mesh.get_all_groups() if mesh.get_coordinate() is not None else ():
                dist.all_reduce(flag, dist.ReduceOp.MAX, group)
            found_inf.copy_(flag)


class _UnwrappingHook:
    """Notices when a layer takes the place of its own wrapper, as in peft's `merge_and_unload`.

    peft has then just written to `layer.weight.data`, which leaves no other trace. If that was a whole copy,
    the next reshard would drop the merge.
    """

    def __init__(self, registry: Registry[ParamGroup]) -> None:
        self._registry = registry
        self._handle = register_module_module_registration_hook(self._before_replacing)

    def close(self) -> None:
        self._handle.remove()

    def _before_replacing(self, parent: nn.Module, name: str, layer: nn.Module | None) -> None:
        wrapper = compat.own_modules(parent).get(name)
        if wrapper is None or layer is None or wrapper is layer or layer not in wrapper.modules():
            return
        holders = set(layer.modules())
        for group in self._registry.alive():
            if group.state >= KEPT and not group.running:
                _keep_merge(group, holders)


def _keep_merge(group: ParamGroup, holders: set[nn.Module]) -> None:
    """Copy what peft merged into the unsharded parameters of `holders` back to their shards."""
    indices = [at for at, param in enumerate(group.params) if any(each in holders for each, _ in param.slots)]
    for index in indices:
        if not group.is_exact_copy(index):
            raise RuntimeError(
                f"{group.params[index].name} was unwrapped, as by peft's merge_and_unload, while {group} "
                "kept a cast or outdated copy of it, so the shards lack what was merged. The model is now "
                "partly merged. Load it again, and call reshard() on each unit before you merge."
            )
    if indices:
        group.write_back(indices)
        if group.state is KEPT:
            # peft goes on to register whatever `layer.weight` gives, which must be the shard.
            group.reshard()


def _refuse_savers(module: nn.Module, *_: Any) -> None:
    """Raise if the state dict is for a saver that cannot take shards. Only the call stack tells."""
    frame = inspect.currentframe() if UNIT_ATTRIBUTE in vars(module) else None
    while frame:
        package, function = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name
        if recipe := _SAVERS.get((package, function)):
            raise RuntimeError(
                f"The {function} of {package} needs whole weights, but this model is sharded. {recipe}."
            )
        frame = frame.f_back


class _NotPrepared:
    """A false `_is_accelerate_prepared` that raises if accelerate reads it just before adding DDP."""

    def __bool__(self) -> bool:
        caller = cast(Any, inspect.currentframe()).f_back
        if caller.f_code.co_name != "prepare_model":
            return False
        given = caller.f_locals
        if given.get("evaluation_mode") is False and _adds_ddp(given["self"]):
            raise ValueError(
                "accelerate would wrap this sharded model in DDP, but its units reduce their own gradients. "
                "Call accelerator.prepare_model(model, evaluation_mode=True) first, which still lets it "
                "train. Under transformers' Trainer, use hyper_parallel.integrations.sharded_trainer."
            )
        return False


def _adds_ddp(accelerator: Any) -> bool:
    axes = accelerator.parallelism_config
    return accelerator.distributed_type.startswith("MULTI_") and not (axes and axes.tp_enabled)
