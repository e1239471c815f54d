"""A state dict holds the shards, so it lacks what was written to the whole weights."""

from __future__ import annotations

import warnings
import weakref
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import nn

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.pack_plan import shard_of
from hyper_parallel.hsdp.state import HSDPState


def watch_state_dicts(state: HSDPState) -> None:
    for module in state._modules:
        module.register_state_dict_pre_hook(partial(_register_shards, state))
        module.register_load_state_dict_pre_hook(partial(_register_shards, state))
    by_holder: dict[nn.Module, list[int]] = defaultdict(list)
    for index, param in enumerate(state._params):
        by_holder[param.slots[0][0]].append(index)
    # On the holders, since peft's `merge_and_unload` returns a model without the root around it.
    for holder, indices in by_holder.items():
        holder.register_state_dict_pre_hook(partial(_compare_copies, weakref.ref(state), indices))


def _register_shards(state: HSDPState, *_: Any) -> None:
    state._register_shards_if_idle()


def _compare_copies(unit: weakref.ref[HSDPState], indices: list[int], *_: Any) -> None:
    """A write through `.data` leaves no trace but this."""
    state = unit()
    if state is None or not state._is_in_modules or state._gathered_versions != state._versions():
        return
    for index in indices:
        param = state._params[index]
        if param.unsharded is None or state._group.specs[index].is_extended:
            continue
        own = shard_of(
            compat.local_tensor(param.unsharded).detach(), param.sharding.pack, param.sharding.rank
        )
        if not torch.allclose(own, param.local.to(own), rtol=0, atol=0, equal_nan=True):
            warnings.warn(
                f"{param.name} differs from the whole copy that {state} has kept since its last forward. A "
                "state dict holds the shards, and so lacks what was written to that copy, as peft's "
                "merge_and_unload does. Call reshard() on each unit before such a change.",
                stacklevel=2,
            )
