"""A root that was unsharded by hand, with every unit within it, stays so through forwards with gradients.

That is how a pipeline runs a stage. Its zero-bubble schedules call `autograd.grad` on `parameters()`, which
must then be the whole weights, and add to their `.grad` themselves.
"""

from __future__ import annotations

import torch

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.state import HSDPState


def begin_forward(root: HSDPState, training: bool) -> None:
    is_whole = root._is_held and (root._holds_inner or all(state._is_held for state in root._inner))
    root._holds_inner = training and is_whole


def between_backwards(root: HSDPState) -> None:
    """A pipeline sets the gradient sync before each backward, and once more after the last."""
    if not root._is_held:
        return
    for state in (root, *root._inner):
        # Held by us, the sum is in the reduce dtype.
        state._collect_grads()
        if root._holds_inner and root._stays_held and not state._is_held:
            # A loss may have resharded the head, as torchtitan's chunked one does.
            state.unshard()


def needs_no_pass(root: HSDPState) -> bool:
    """Whether this `autograd.grad` has nothing to gather, free or reduce. A stage makes one per layer."""
    if not root._is_held or compat.backward_fills_grads() or torch.is_grad_enabled():
        return False
    return all(state._stays_held for state in (root, *root._inner))
