"""Ending a rank that is blocked, on its device say, when another rank has failed.

The ranks form a ring. Each tells the next, once, how things ended; a rank that dies tells it by the closing
of its socket. A thread hears that, whatever the rest of the process is waiting for.
"""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from hyper_parallel.distributed.attempt import attempt_store
from hyper_parallel.distributed.sockets import sparse_gloo

_SECONDS_OF_GRACE = 5.0
"""In which a rank that is not blocked finds the failure itself, and can say more about it."""
_FOREVER = timedelta(days=3650)
_WELL = -1


class Lifeline:
    """A context that all ranks of the job enter together. It ends the process, so it is for programs."""

    def __init__(self, timeout: timedelta) -> None:
        assert dist.group.WORLD is not None
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._next, self._previous = (self._rank + 1) % self._size, (self._rank - 1) % self._size
        self._timeout, self._store = timeout, attempt_store(dist.group.WORLD, timeout)
        self._may_tell, self._has_left = threading.Lock(), threading.Event()
        self._listener = threading.Thread(target=self._listen, name="lifeline", daemon=True)
        self._heard, self._told = np.full((2, 1), _WELL)

    def __enter__(self) -> Lifeline:
        if self._size > 1:
            turn = self._store.add(f"lifelines/{self._rank}", 1)
            store = dist.PrefixStore(f"lifeline/{turn}", self._store)
            self._gloo: Any = sparse_gloo(store, self._rank, self._size, self._timeout)
            # A first message opens both connections.
            sending = self._send()
            self._receive().wait(self._timeout)
            sending.wait(self._timeout)
            self._listener.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._has_left.set()
        if self._size > 1:
            self._tell(_WELL if kind is None else self._rank)
            self._listener.join(self._timeout.total_seconds() if kind is None else 1.0)

    def _listen(self) -> None:
        try:
            self._receive().wait(_FOREVER)
            failed = int(self._heard[0])
        except RuntimeError:
            failed = self._previous
        if failed == _WELL:
            return
        self._tell(failed)
        if not self._has_left.wait(_SECONDS_OF_GRACE):
            if failed == self._previous:
                with suppress(OSError):
                    os.write(2, f"error: rank {failed} has failed or died, so the job ends.\n".encode())
            os._exit(1)

    def _tell(self, failed: int) -> None:
        if self._may_tell.acquire(blocking=False):
            self._told[0] = failed
            with suppress(RuntimeError):
                self._send().wait(timedelta(seconds=_SECONDS_OF_GRACE))

    def _send(self) -> dist.Work:
        return self._gloo.send([torch.from_numpy(self._told)], self._next, 0)

    def _receive(self) -> dist.Work:
        return self._gloo.recv([torch.from_numpy(self._heard)], self._previous, 0)
