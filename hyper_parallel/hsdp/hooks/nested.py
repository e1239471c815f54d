"""Finding and replacing the tensors in whatever a forward takes or returns."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

_LEAVES = (type(None), int, float, str, bytes, type, FunctionType, ModuleType, nn.Module)
_OBJECT_DEPTH = 4

Change = Callable[[torch.Tensor], torch.Tensor]


def map_tensors(change: Change, value: Any, in_objects: bool = False) -> Any:
    """`value` with `change` applied to its tensors. A container is copied only if something in it changed.

    `in_objects` also looks at the attributes of any other object, and changes those in place.
    """
    if isinstance(value, torch.Tensor):
        return change(value)
    return Walk(change).visit(value, _OBJECT_DEPTH if in_objects else 0)


def contents(container: Any) -> dict[Any, Any]:
    """By key, index or attribute. A set's members go by id."""
    if isinstance(container, dict):
        return dict(container)
    if isinstance(container, set):
        return {id(member): member for member in container}
    return dict(enumerate(container)) if isinstance(container, list) else _attributes(container)


class Walk:
    def __init__(self, change: Change, substitutes: dict[int, Any] | None = None) -> None:
        """`substitutes` take the place of the items with those ids."""
        self._change = change
        # By id, with the item itself to keep that id taken. A tensor passed twice stays one tensor.
        self._seen: dict[int, tuple[Any, Any]] = {key: (new, new) for key, new in (substitutes or {}).items()}

    def replaced(self) -> list[tuple[Any, Any]]:
        """Each item that was changed or copied, with what took its place."""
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
