"""Joining a job, and leaving it."""

from __future__ import annotations

import atexit
import os
from datetime import timedelta

import torch.distributed as dist


def join_job(backend: str, timeout: timedelta) -> None:
    """Make the default process group: the launcher's, or else one of this process alone."""
    on_one_host = os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE")
    if on_one_host and os.path.exists("/sys/class/net/lo"):
        # gloo would resolve the host's name, which often fails in containers.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend, timeout=timeout)
    else:
        dist.init_process_group(backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)
    atexit.unregister(_leave_job)
    atexit.register(_leave_job)


def _leave_job() -> None:
    # A process that exits with live groups can abort in their threads.
    if dist.is_initialized():
        dist.destroy_process_group()
