"""Showing a failure once, however many ranks meet it or fall with it."""

from __future__ import annotations

import errno
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from hyper_parallel.cli.launch import FAILED_RUN, is_rank
from hyper_parallel.distributed.agreement import RankFailed
from hyper_parallel.distributed.host import PeerLost
from hyper_parallel.distributed.sockets import MORE_DESCRIPTORS, CannotJoin
from hyper_parallel.platform import PlatformUnavailable
from hyper_parallel.train.errors import ConfigError, TrainError
from hyper_parallel.train.files.urls import without_credentials

_SECONDS_FOR_THE_CAUSE = 2.0


def report_failure(error: Exception) -> int:
    """Print `error` and return the exit code. A rank of a launched job exits here."""
    code = 2 if isinstance(error, ConfigError) else 1
    if not is_rank():
        print(_describe(error), file=sys.stderr)
        return code
    # The launcher ends all ranks once one has gone, and must not cut the message short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if any(isinstance(each, RankFailed | PeerLost) for each in (error, error.__cause__)):
        # The rank that has the cause may be on this host, and can say more.
        time.sleep(_SECONDS_FOR_THE_CAUSE)
    elif folder := _folder_of_this_rank():
        with suppress(OSError):
            (folder / FAILED_RUN).touch()
    if _first_on_this_host():
        # A TrainError is the whole job's, and names a rank itself where only one had the cause.
        rank = "" if isinstance(error, TrainError) else f"[rank {os.environ.get('RANK', 0)}] "
        print(rank + _describe(error), file=sys.stderr, flush=True)
    else:
        time.sleep(0.5)
    # An orderly exit would wait for collectives that the other ranks never finish.
    os._exit(code)


def _describe(error: Exception) -> str:
    trace = "".join(traceback.format_exception(error)).rstrip()
    if os.strerror(errno.EMFILE) in trace:
        return f"error: This process has reached its limit on open files. {MORE_DESCRIPTORS}"
    if isinstance(error, (TrainError, PlatformUnavailable, PeerLost, CannotJoin)):
        return without_credentials(f"error: {error}")
    return trace


def _folder_of_this_rank() -> Path | None:
    """Return the folder that torch's launcher has made for this rank, within that of the attempt."""
    folder = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent
    return folder if folder.name == os.environ["LOCAL_RANK"] else None


def _first_on_this_host() -> bool:
    """Whether no other rank of this host has reported a failure yet. The first to fail has the cause."""
    if not (folder := _folder_of_this_rank()):
        return True
    try:
        (folder.parent / "reported").touch(exist_ok=False)
    except OSError as refusal:
        return not isinstance(refusal, FileExistsError)
    return True
