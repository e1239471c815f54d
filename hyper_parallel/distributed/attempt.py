"""Stores whose keys belong to this attempt of a job, and not to one before a restart.

torchrun keeps its store through restarts, and with it the addresses of dead processes. Its count of restarts
cannot tell attempts apart: each host has its own, and a new host's starts at 0.
"""

from __future__ import annotations

import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from hyper_parallel.distributed.lifetime import owned_by

_SECONDS_BETWEEN_LOOKS = 0.005


def fresh_store(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Return `store` under a random prefix that rank 0 draws. All `size` ranks call this.

    Each other rank asks for the prefix under a new ticket number, so it cannot read an earlier attempt's
    answer.
    """
    store = dist.PrefixStore("hyper_parallel", store)
    if rank:
        answer = f"answer/{store.add('tickets', 1)}"
        store.wait([answer], timeout)
        fresh = dist.PrefixStore(store.get(answer).decode(), store)
        fresh.add("arrived", 1)
        return fresh
    prefix, answered, deadline = secrets.token_hex(8), 0, time.monotonic() + timeout.total_seconds()
    fresh = dist.PrefixStore(prefix, store)
    while (arrived := 1 + fresh.add("arrived", 0)) < size:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(
                f"Timed out after {timeout.total_seconds():g} s, with {arrived} of {size} ranks here. "
                "Look for an error in the others' output."
            )
        tickets = store.add("tickets", 0)
        for ticket in range(answered + 1, tickets + 1):
            store.set(f"answer/{ticket}", prefix)
        answered = tickets
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return fresh


def share_with_all_groups(fresh: dist.Store) -> None:
    """Record that the job was joined on `fresh`, so that `attempt_store` can use it for every group."""
    _store_of_job().append(dist.PrefixStore("groups", fresh))


def attempt_store(group: dist.ProcessGroup, timeout: timedelta) -> dist.Store:
    """Return a store that the ranks of `group` share, and that has no key of an earlier attempt."""
    for store in _store_of_job():
        return store
    return owned_by(
        group, fresh_store, lambda: fresh_store(group.get_group_store(), group.rank(), group.size(), timeout)
    )


def _store_of_job() -> list[dist.Store]:
    return owned_by(None, _store_of_job, list)
