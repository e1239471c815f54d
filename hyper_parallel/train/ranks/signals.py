"""Ctrl-C, a scheduler's signal or a lost terminal asks the run to save and stop after the current step."""

from __future__ import annotations

import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any

from hyper_parallel.train.ranks.job import Job

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
# Schedulers and launchers may each pass one signal on, so two close together count as one.
_SECONDS_APART = 1.0


class StopRequest:
    """This context manager records stop signals. A second Ctrl-C ends the process at once, without saving."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._received: tuple[int, float] | None = None
        self._before: dict[int, Any] = {}
        self.signal: int | None = None
        """The signal that `agreed` last returned."""

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            wanted = [number for number in _SIGNALS if number != signal.SIGHUP or not under_nohup]
            self._before = {number: signal.signal(number, self._note) for number in wanted}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def agreed(self) -> int | None:
        """Return the signal that any rank has received. All ranks call this after the same step."""
        own = self._received[0] if self._received else 0
        self.signal = self._job.agreement.meet("the end of a step", own) or None
        return self.signal

    def _note(self, number: int, frame: object) -> None:
        if self._received is None:
            self._received = number, time.monotonic()
            if number == signal.SIGINT and self._job.is_main:
                # `print` is not safe here, since this handler may have interrupted it.
                with suppress(OSError):
                    os.write(1, b"\nSaving after this step. Press Ctrl-C again to quit without saving.\n")
        elif self._is_second_ctrl_c(number, *self._received):
            os._exit(128 + signal.SIGINT)

    def _is_second_ctrl_c(self, number: int, first: int, first_at: float) -> bool:
        # torch's launcher passes a second Ctrl-C on as SIGTERM.
        is_ctrl_c = number == signal.SIGINT or (
            number == signal.SIGTERM and "TORCHELASTIC_RUN_ID" in os.environ
        )
        return first == signal.SIGINT and is_ctrl_c and time.monotonic() - first_at > _SECONDS_APART
