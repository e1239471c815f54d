"""Copies between the host and the device, which go through pinned memory so that the host does not wait."""

from __future__ import annotations

import torch

from hyper_parallel.platform.interface import Platform
from hyper_parallel.platform.lookup import platform_for


def empty_on_host(like: torch.Tensor, platform: Platform) -> torch.Tensor:
    """Return an empty host tensor like `like`, which is pinned if `platform` can pin memory."""
    pinned = platform.capabilities.pinned_memory
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=pinned)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`. The caller may change a host tensor as soon as this returns."""
    if tensor.is_cpu and device.type != "cpu":
        return empty_on_host(tensor, platform_for(device)).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)
