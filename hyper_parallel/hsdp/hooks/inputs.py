"""Casting and moving a forward's inputs, without losing what it puts into the containers that hold them."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.hooks.nested import Walk, contents


def cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.dtype != dtype and tensor.is_floating_point() else tensor


class CastInputs:
    """The forward gets copies of the containers, since the caller's must keep their tensors' precision."""

    def __init__(self, dtype: torch.dtype | None, device: torch.device | None) -> None:
        self._dtype, self._device = dtype, device
        self._originals: dict[int, tuple[Any, Any]] = {}
        """By the id of each copy, that copy and its original."""
        self._containers: list[tuple[Any, Any, dict[Any, Any]]] = []
        self._watched: list[torch.Tensor] = []

    def cast(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        walk = Walk(self._change)
        args = tuple(walk.visit(item, 0) for item in args)
        kwargs = {key: walk.visit(item, 0) for key, item in kwargs.items()}
        for original, copy in walk.replaced():
            self._originals[id(copy)] = (copy, original)
            if isinstance(copy, torch.Tensor):
                # The first is the activation, which its caller is done with.
                if not (args and copy is args[0]) and not copy.is_inference():
                    self._watched.append(copy)
            elif not isinstance(copy, tuple):
                self._containers.append((original, copy, contents(copy)))
        return args, kwargs

    def write_back(self, output: Any, unit: str) -> Any:
        """Do to the caller's containers what the forward did to the copies. It may have returned them too."""
        if any(map(compat.version, self._watched)):
            warnings.warn(
                f"{unit} changed an input in place, but that was a cast copy, so its caller sees no change. "
                "Return the value, or pass it in the unit's dtype, or set cast_forward_inputs=False.",
                stacklevel=2,
            )
        changed = {
            id(copy): original
            for original, copy, before in self._containers
            if self._redo(original, copy, before)
        }
        return Walk(lambda tensor: tensor, changed).visit(output, 0) if changed else output

    def _change(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(self._device) if self._device else tensor
        return cast(self._dtype, tensor) if self._dtype else tensor

    def _redo(self, original: Any, copy: Any, before: dict[Any, Any]) -> bool:
        after = contents(copy)
        removed = before.keys() - after.keys()
        new = {
            key: self._uncast(item)
            for key, item in after.items()
            if key not in before or before[key] is not item
        }
        if isinstance(original, list):
            if removed or new.keys() & before.keys():
                original[:] = map(self._uncast, copy)
            else:
                original.extend(new.values())
        elif isinstance(original, set):
            original.difference_update([self._uncast(before[key]) for key in removed])
            original.update(new.values())
        elif isinstance(original, dict):
            for key in removed:
                original.pop(key, None)
            for key, item in new.items():
                original[key] = item
        else:
            for key in removed:
                object.__delattr__(original, key)
            for key, item in new.items():
                object.__setattr__(original, key, item)
        return bool(removed or new)

    def _uncast(self, item: Any) -> Any:
        return self._originals[id(item)][1] if id(item) in self._originals else item
