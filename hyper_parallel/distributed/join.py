"""Making the default process group, and destroying it when the process exits."""

from __future__ import annotations

import atexit
import logging
import os
import sys
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from hyper_parallel.distributed import sockets
from hyper_parallel.distributed.attempt import fresh_store, share_with_all_groups


def join_job(backend: str, timeout: timedelta) -> None:
    """Make the default process group from the launcher's variables. Without those, it has one rank."""
    on_one_host = os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE")
    if on_one_host:
        sockets.stay_on_loopback()
    store: dist.Store = dist.HashStore()
    rank, size = 0, 1
    if "WORLD_SIZE" in os.environ:
        serves_store = os.environ.get("RANK") == "0" and "TORCHELASTIC_RUN_ID" not in os.environ
        sockets.reserve_descriptors(int(os.environ["WORLD_SIZE"]), serves_store or backend == "gloo")
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store.set_timeout(timeout)
    store = fresh_store(store, rank, size, timeout)
    if not on_one_host:
        sockets.check_host_names(store, size)
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size)
    share_with_all_groups(store)
    atexit.unregister(_leave_job)
    atexit.register(_leave_job)


def _leave_job() -> None:
    if not dist.is_initialized():
        return
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1") and dist.get_world_size() > 1:
        # An exception went uncaught. Destroying a group would wait for peers that wait for this rank.
        logging.shutdown()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)
    # A process that exits with live groups can abort in their threads.
    dist.destroy_process_group()
