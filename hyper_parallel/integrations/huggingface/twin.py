"""An unsharded twin of a sharded module, for libraries that merge into it or save it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.init import UNIT_ATTRIBUTE


def plain_class(module: nn.Module) -> Any:
    """Return the class that `module` had before `fully_shard`."""
    return next(each for each in type(module).__mro__ if not issubclass(each, fsdp.FSDPModule))


def plain_twin(module: nn.Module, wholes: Mapping[int, torch.Tensor]) -> Any:
    """Copy a tree of modules without its sharding. `wholes` maps each parameter's id to its whole tensor."""
    twin = object.__new__(kind := plain_class(module))
    for name, value in vars(module).items():
        # A method that was set on the module, such as accelerate's forward, would run the sharded one.
        is_method = callable(value) and hasattr(kind, name)
        if not (is_method or name == UNIT_ATTRIBUTE or name in compat.own_parameters(module)):
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        compat.own_parameters(twin)[name] = nn.Parameter(wholes[id(param)], param.requires_grad)
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        setattr(twin, name, buffer.cpu())
    for name, child in compat.own_modules(module).items():
        compat.own_modules(twin)[name] = None if child is None else plain_twin(child, wholes)
    return twin
