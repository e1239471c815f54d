"""Finding, casting and replacing the tensors in whatever a forward takes or returns."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from hyper_parallel import _torch_compat as compat

_LEAVES = (type(None), int, float, str, bytes, type, FunctionType, ModuleType, nn.Module)
_OBJECT_DEPTH = 4

Change = Callable[[torch.Tensor], torch.Tensor]


def map_tensors(change: Change, value: Any, in_objects: bool = False) -> Any:
    """Apply `change` to the tensors in `value`. A container is copied only if something in it changed.

    `in_objects` also looks at the attributes of any other object, and changes those in place.
    """
    if isinstance(value, torch.Tensor):
        return change(value)
    return _Walk(change).visit(value, _OBJECT_DEPTH if in_objects else 0)


def cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.dtype != dtype and tensor.is_floating_point() else tensor


class CastInputs:
    """Casts the inputs of one forward. It copies containers, so the caller's tensors keep their dtype."""

    def __init__(self, dtype: torch.dtype | None, device: torch.device | None) -> None:
        self._dtype, self._device = dtype, device
        self._originals: dict[int, tuple[Any, Any]] = {}
        """Each copy and its original, by the id of the copy."""
        self._containers: list[tuple[Any, Any, dict[Any, Any]]] = []
        self._watched: list[torch.Tensor] = []

    def cast(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if not any(map(self._may_change, (*args, *kwargs.values()))):
            return args, kwargs
        walk = _Walk(self._change)
        args = tuple(walk.visit(item, 0) for item in args)
        kwargs = {key: walk.visit(item, 0) for key, item in kwargs.items()}
        for original, twin in walk.replaced():
            self._originals[id(twin)] = (twin, original)
            if isinstance(twin, torch.Tensor):
                # The first argument is the activation. Its caller is done with it, so a change in place loses
                # nothing.
                if not (args and twin is args[0]) and not twin.is_inference():
                    self._watched.append(twin)
            elif not isinstance(twin, tuple):
                self._containers.append((original, twin, _contents(twin)))
        return args, kwargs

    def write_back(self, output: Any, unit: str) -> Any:
        """Repeat on the caller's containers what the forward did to their copies, and return `output`.

        Where `output` holds a changed copy, the caller's container takes its place.
        """
        if any(map(compat.version, self._watched)):
            warnings.warn(
                f"{unit} changed an input in place, but that was a cast copy, so its caller sees no change. "
                "Return the value, or pass it in the unit's dtype, or set cast_forward_inputs=False.",
                stacklevel=2,
            )
        changed = {
            id(twin): original
            for original, twin, before in self._containers
            if self._redo(original, twin, before)
        }
        return _Walk(lambda tensor: tensor, changed).visit(output, 0) if changed else output

    def _may_change(self, item: Any) -> bool:
        """Whether casting may change `item`.

        This quickly rules out plain values, and tensors in the right dtype.
        """
        if type(item) is torch.Tensor:
            return self._device is not None or (item.dtype != self._dtype and item.is_floating_point())
        return any(map(self._may_change, item)) if type(item) is tuple else not isinstance(item, _LEAVES)

    def _change(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(self._device) if self._device else tensor
        return cast(self._dtype, tensor) if self._dtype else tensor

    def _redo(self, original: Any, twin: Any, before: dict[Any, Any]) -> bool:
        after = _contents(twin)
        removed = before.keys() - after.keys()
        new = {
            key: self._uncast(item)
            for key, item in after.items()
            if key not in before or before[key] is not item
        }
        if isinstance(original, list):
            if removed or new.keys() & before.keys():
                original[:] = map(self._uncast, twin)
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


class _Walk:
    """Applies a function to each tensor in a nested value, and copies the containers in which one changed."""

    def __init__(self, change: Change, substitutes: dict[int, Any] | None = None) -> None:
        """Prepare to apply `change`. `substitutes` maps an item's `id` to the value that replaces it."""
        self._change = change
        # Each entry keeps its item alive, so that the id is not reused. A tensor that is passed twice stays
        # one tensor.
        self._seen: dict[int, tuple[Any, Any]] = {key: (new, new) for key, new in (substitutes or {}).items()}

    def replaced(self) -> list[tuple[Any, Any]]:
        """List each item that was changed or copied, with what took its place."""
        return [(old, new) for old, new in self._seen.values() if new is not old]

    def visit(self, item: Any, depth: int) -> Any:
        if isinstance(item, _LEAVES):
            return item
        if id(item) not in self._seen:
            self._seen[id(item)] = (item, item)
            self._seen[id(item)] = (item, self._replace(item, depth))
        return self._seen[id(item)][1]

    def _replace(self, item: Any, depth: int) -> Any:
        if isinstance(item, torch.Tensor):
            return self._change(item)
        if isinstance(item, PackedSequence):
            # Its other tensors must stay on the host.
            return item._replace(data=self._change(item.data))
        if isinstance(item, dict):
            changed = self._changes(item, depth)
            item = copy.copy(item) if changed else item
            for key, new in changed.items():
                item[key] = new
        elif isinstance(item, list | tuple | set):
            parts = dict(enumerate(item))
            if changed := self._changes(parts, depth):
                values = list((parts | changed).values())
                item = type(item)(*values) if hasattr(item, "_fields") else type(item)(values)
        elif (is_record := dataclasses.is_dataclass(item)) or depth:
            changed = self._changes(_attributes(item), depth if is_record else depth - 1)
            item = copy.copy(item) if changed and is_record else item
            for key, new in changed.items():
                object.__setattr__(item, key, new)
        return item

    def _changes(self, parts: dict[Any, Any], depth: int) -> dict[Any, Any]:
        return {key: new for key, old in parts.items() if (new := self.visit(old, depth)) is not old}


def _attributes(item: Any) -> dict[str, Any]:
    slots = [vars(base).get("__slots__", ()) for base in type(item).__mro__]
    names = [name for names in slots for name in ([names] if isinstance(names, str) else names)]
    found = {name: getattr(item, name) for name in names if not name.startswith("__") and hasattr(item, name)}
    return found | dict(getattr(item, "__dict__", {}))


def _contents(container: Any) -> dict[Any, Any]:
    """List a container's items by key, index or attribute. A set's members go by id."""
    if isinstance(container, dict):
        return dict(container)
    if isinstance(container, set):
        return {id(member): member for member in container}
    return dict(enumerate(container)) if isinstance(container, list) else _attributes(container)
