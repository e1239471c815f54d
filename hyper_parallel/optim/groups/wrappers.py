"""Strips the wrappers from a model's modules and weights, since they must not change a parameter's group."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import nn

from hyper_parallel._torch_compat import own_modules, with_members
from hyper_parallel.optim.groups.heads import PROJECTION
from hyper_parallel.optim.groups.unusual import GATE_AND_UP
from hyper_parallel.optim.groups.uses import FUSED_GATE_UP, FUSED_QKV, HEADS, WRAPPERS, is_a

# torch's and peft's wrappers keep the wrapped module under one of these names.
_HELD = (*sorted(WRAPPERS), "base_layer", "token_adapter", "original_module")
_HELD_BY_CLASS = {"PeftModel": "base_model", "PeftMixedModel": "base_model", "BaseTuner": "model"}
# The hooks of weight_norm, spectral_norm and prune keep a weight under its name with one of these.
_SUFFIXES = ("_v", "_orig")


@dataclass
class Unwrapped:
    """A copy of a model's module tree without wrappers, such as those of `torch.compile` and peft.

    It shares the parameters, and leaves the model as it is.
    """

    model: nn.Module = field(init=False)
    originals: dict[int, torch.Tensor] = field(default_factory=dict)
    """Maps the id of each trainable copy that peft has made of a parameter to the original."""
    adapted: dict[int, torch.Tensor] = field(default_factory=dict)
    """Maps the id of each parameter of an adapter to the weight that it adapts."""

    @classmethod
    def of(cls, model: nn.Module) -> Unwrapped:
        unwrapped = cls()
        unwrapped.model = unwrapped._bare(model)
        return unwrapped

    def _bare(self, module: nn.Module) -> nn.Module:
        children = {name: child for name, child in own_modules(module).items() if child is not None}
        if (name := _held_by(module, children)) is not None:
            inner = self._bare(children[name])
            self._note_additions(module, children, name, inner)
            return inner
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        params = {_plain_name(module, name): param for name, param in own.items()}
        for name, parts in children.pop("parametrizations", nn.Module()).named_children():
            if originals := list(parts.parameters(recurse=False)):
                params[name] = max(originals, key=lambda part: part.numel())
        bare = {name: self._bare(child) for name, child in children.items()}
        if params.keys() == own.keys() and bare == children:
            return module
        return with_members(module, bare, params)

    def _note_additions(
        self, wrapper: nn.Module, children: dict[str, nn.Module], name: str, inner: nn.Module
    ) -> None:
        held = dict(children[name].named_parameters())
        for copy in children.get("modules_to_save", nn.Module()).children():
            self.originals |= {id(p): held[at] for at, p in copy.named_parameters() if at in held}
        if name == "base_layer" and (weight := dict(inner.named_parameters()).get("weight")) is not None:
            known = set(map(id, held.values()))
            self.adapted |= {id(param): weight for param in wrapper.parameters() if id(param) not in known}


def _held_by(module: nn.Module, children: dict[str, nn.Module]) -> str | None:
    """Return the name of the child that `module` wraps, or None if it is no wrapper."""
    names = (*_HELD, *(name for kind, name in _HELD_BY_CLASS.items() if is_a(module, kind)))
    if held := next((name for name in names if name in children), None):
        return held
    # Any other wrapper has no parameters but those of one module.
    filled = [name for name, child in children.items() if _has_parameters(child)]
    if len(filled) != 1 or _has_parameters(module, recurse=False) or _tells_a_role(filled[0].lower()):
        return None
    name, child = filled[0], children[filled[0]]
    own = [own for own, _ in child.named_parameters(recurse=False)]
    if name == "module" or "weight" in own:
        return name
    # Names that decide a role are kept: a block's number tells its `output` from the model's head, and a
    # module's name may mark a bare table.
    is_list = isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    return None if is_list or name.isdigit() or own else name


def _has_parameters(module: nn.Module, recurse: bool = True) -> bool:
    return next(module.parameters(recurse), None) is not None


def _tells_a_role(name: str) -> bool:
    is_fused = name in FUSED_QKV | FUSED_GATE_UP | GATE_AND_UP.keys()
    return is_fused or name.endswith("bias") or any(each.fullmatch(name) for each in (HEADS, PROJECTION))


def _plain_name(module: nn.Module, name: str) -> str:
    stem = name.rpartition("_")[0]
    return stem if name.endswith(_SUFFIXES) and isinstance(vars(module).get(stem), torch.Tensor) else name
