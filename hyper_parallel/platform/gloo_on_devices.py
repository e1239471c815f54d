"""DTensor's all-gather for ranks that share a device, and so communicate over gloo."""

from __future__ import annotations

from functools import cache

import torch

from hyper_parallel._torch_compat import FUNCTIONAL_COLLECTIVES, dispatch_key, group_named
from hyper_parallel.platform.collectives import Collectives


@cache
def register_functional_all_gather(device_type: str) -> torch.library.Library:
    """Give the functional all-gather, which `DTensor.full_tensor` calls, a kernel for `device_type`.

    torch's kernel uses gloo's coalesced all-gather, which reads device memory from the host and crashes.
    `@cache` keeps the returned `Library` alive, and with it the registration.
    """
    as_bytes = Collectives(frozenset({torch.uint8}))

    def all_gather(shard: torch.Tensor, size: int, group: object) -> torch.Tensor:
        whole = shard.new_empty(size * len(shard), *shard.shape[1:])
        as_bytes.all_gather(whole.view(-1), shard.contiguous().view(-1), group_named(group)).wait()
        return whole

    library = torch.library.Library(FUNCTIONAL_COLLECTIVES, "IMPL")
    library.impl("all_gather_into_tensor", all_gather, dispatch_key(device_type))
    return library
