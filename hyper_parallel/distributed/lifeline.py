"""A watchdog that ends this process, even if it is blocked, when another rank fails or is out of reach.

The ranks form a ring. Each tells the next, once, how things ended; a rank that dies tells it by the closing
of its socket. A host that loses its power or its link closes nothing, so a rank also sends a heartbeat if
the next is on another host. Threads do all this, whatever the rest of the process is waiting for.
"""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.distributed import sockets
from hyper_parallel.distributed.attempt import attempt_store

_SECONDS_OF_GRACE = 5.0
"""How long the watchdog waits before it ends the process.

A rank that is not blocked finds the failure itself in that time, and can give a better message.
"""
_SECONDS_ROUND_THE_RING = 1.0
_BEATS_TO_SPARE = 6
"""A peer counts as lost this many heartbeats before the timeout, so that all ranks hear of it in time."""
_FOREVER = timedelta(days=3650)
_MESSAGE_BYTES = 512


class _News(IntEnum):
    """The kind of a message, which is its first byte. A sentence for the user may follow."""

    BEAT, WELL, FAILURE, SILENCE = range(4)


class Lifeline:
    """A context in which a watchdog ends this process if another rank fails or is out of reach.

    All ranks of the job enter it together. It calls `os._exit`, so it suits programs and not libraries.
    """

    def __init__(self, timeout: timedelta) -> None:
        assert dist.group.WORLD is not None
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._next, self._previous = (self._rank + 1) % self._size, (self._rank - 1) % self._size
        self._timeout, self._store = timeout, attempt_store(dist.group.WORLD, timeout)
        self._beat_seconds = min(1.0, timeout.total_seconds() / 20)
        self._sending, self._has_told, self._has_left = threading.Lock(), threading.Event(), threading.Event()
        self._listener = threading.Thread(target=self._listen, name="lifeline", daemon=True)
        self._timers: list[threading.Thread] = []
        self._missed_beats = 0

    def __enter__(self) -> Lifeline:
        if self._size == 1:
            return self
        turn = self._store.add(f"lifelines/{self._rank}", 1)
        store = dist.PrefixStore(f"lifeline/{turn}", self._store)
        host = f"{sockets.network_identity()} {socket.gethostname()}"
        store.set(f"host/{self._rank}", host)
        self._gloo: Any = sockets.sparse_gloo(store, self._rank, self._size, self._timeout)
        # A first message opens both connections.
        sending = self._send(_News.BEAT)
        self._receive(self._timeout)
        sending.wait(self._timeout)
        before, after = (store.get(f"host/{rank}").decode() for rank in (self._previous, self._next))
        self._previous_name = f"rank {self._previous} on {before.partition(' ')[2]}"
        self._is_first_on_host = before != host
        self._listener.start()
        for work, other in ((self._beat, after), (self._count_missed_beats, before)):
            if other != host:
                self._timers.append(threading.Thread(target=work, name="lifeline timer", daemon=True))
                self._timers[-1].start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._has_left.set()
        if self._size == 1:
            return
        if kind is None:
            self._tell(_News.WELL, "", _SECONDS_OF_GRACE)
            self._listener.join(self._timeout.total_seconds())
        else:
            self._tell(_News.FAILURE, f"{self._own_name()} has failed or died", _SECONDS_OF_GRACE)
            self._listener.join(_SECONDS_ROUND_THE_RING)
        # A thread that outlived this would free the gloo group, which aborts a process that is exiting.
        for timer in self._timers:
            timer.join(_SECONDS_OF_GRACE if kind is None else _SECONDS_ROUND_THE_RING)

    def _beat(self) -> None:
        while not self._has_told.wait(self._beat_seconds):
            with self._sending:
                try:
                    if not self._has_told.is_set():
                        self._send(_News.BEAT).wait(_FOREVER)
                except RuntimeError:
                    return

    def _count_missed_beats(self) -> None:
        """End the job once the previous rank has been silent for too long.

        This counts beats and reads no clock, so that time in which this process was suspended does not count.
        """
        most = round(self._timeout.total_seconds() / self._beat_seconds) - _BEATS_TO_SPARE
        while not self._has_left.wait(self._beat_seconds) and self._listener.is_alive():
            self._missed_beats += 1
            if self._missed_beats >= most:
                self._end_for_silence(
                    f"{self._own_name()} has heard nothing from {self._previous_name} for "
                    f"{most * self._beat_seconds:g} s. That host or the link to it is down, so the job ends"
                )

    def _listen(self) -> None:
        news, text = _News.BEAT, ""
        try:
            while news is _News.BEAT:
                news, text = self._receive(_FOREVER)
                self._missed_beats = 0
        except RuntimeError:
            news, text = _News.FAILURE, f"{self._previous_name} has failed or died"
        if news is _News.SILENCE and not self._has_left.is_set():
            self._end_for_silence(text)
        elif news is not _News.WELL:
            self._tell(news, text, _SECONDS_OF_GRACE)
            if not self._has_left.wait(_SECONDS_OF_GRACE):
                if self._is_first_on_host or text.startswith(f"{self._previous_name} "):
                    _say(f"{text}, so the job ends")
                os._exit(1)

    def _end_for_silence(self, text: str) -> None:
        """Print `text`, pass it round the ring and exit. No rank knows more, so there is no grace period."""
        if self._is_first_on_host:
            _say(text)
        began = time.monotonic()
        self._tell(_News.SILENCE, text, _SECONDS_ROUND_THE_RING)
        time.sleep(max(0.0, began + _SECONDS_ROUND_THE_RING - time.monotonic()))
        os._exit(1)

    def _tell(self, news: _News, text: str, seconds: float) -> None:
        """Send the next rank this rank's last message.

        Later calls send nothing, since it has stopped listening.
        """
        # A heartbeat to a rank that is out of reach never lets go of the lock.
        if not self._sending.acquire(timeout=seconds):
            return self._has_told.set()
        try:
            if not self._has_told.is_set():
                self._has_told.set()
                with suppress(RuntimeError):
                    self._send(news, text).wait(timedelta(seconds=seconds))
        finally:
            self._sending.release()

    def _own_name(self) -> str:
        return f"rank {self._rank} on {socket.gethostname()}"

    def _send(self, news: _News, text: str = "") -> dist.Work:
        message = bytearray([news, *text.encode()])[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        return self._gloo.send([torch.frombuffer(message, dtype=torch.uint8)], self._next, 0)

    def _receive(self, timeout: timedelta) -> tuple[_News, str]:
        message = bytearray(_MESSAGE_BYTES)
        self._gloo.recv([torch.frombuffer(message, dtype=torch.uint8)], self._previous, 0).wait(timeout)
        return _News(message[0]), message[1:].decode(errors="replace").rstrip()


def _say(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"error: {text}.\n".encode())
