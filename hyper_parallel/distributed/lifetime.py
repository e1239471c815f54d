"""Objects that live exactly as long as a process group does."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch.distributed as dist

from hyper_parallel._torch_compat import registered_store

T = TypeVar("T")

# The key is a group's store, which is freed when the group is destroyed. The group's own object may live on
# in meshes and models.
_owned: weakref.WeakKeyDictionary[dist.Store, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def owned_by(group: dist.ProcessGroup | None, key: Hashable, make: Callable[[], T]) -> T:
    """Return the object that `group` keeps under `key`, made by `make` at first use.

    None is the default group.

    Destroying the group drops it, and calls its `close` if it has one.
    """
    store = registered_store(group or dist.group.WORLD)
    if store is None:
        raise RuntimeError("The process group has been destroyed. Make a new mesh, and a new model on it.")
    if store not in _owned:
        _owned[store] = {}
        weakref.finalize(store, _close, _owned[store])
    objects = _owned[store]
    if key not in objects:
        objects[key] = make()
    return objects[key]


def _close(objects: dict[Hashable, Any]) -> None:
    while objects:
        _, latest = objects.popitem()
        if hasattr(latest, "close"):
            latest.close()
