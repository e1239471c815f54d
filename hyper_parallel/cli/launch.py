"""`--nproc`: running a command again as several ranks, on torch's own launcher.

A subcommand calls `add_nproc_argument(parser)`, and starts its `run` with
`if should_launch(args): return launch(args)`.
"""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path

from hyper_parallel.train.errors import ConfigError

FAILED_RUN = "failed"
"""The name of the file that a rank leaves in its folder of the launcher's when the run fails."""
_LAUNCHER_PID = "HYPER_PARALLEL_LAUNCHER_PID"
_SECONDS_TO_SAVE = 600


def add_nproc_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc", type=positive_int, metavar="N", help="processes to start on this host (default: 1)"
    )


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def is_rank() -> bool:
    """Whether a launcher, ours, torchrun or srun, started this process."""
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def should_launch(args: argparse.Namespace) -> bool:
    """Whether this process must start the ranks, as opposed to being one of them."""
    if not is_rank():
        return (args.nproc or 1) > 1
    started = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if args.nproc not in (None, started):
        raise ConfigError(f"The launcher has started {started} process(es) here. Leave out --nproc.")
    return False


def world_size(args: argparse.Namespace) -> int:
    """Return the number of ranks that the job has, or will have once it is launched."""
    return args.nproc if should_launch(args) else int(os.environ.get("WORLD_SIZE", 1))


def launch(args: argparse.Namespace) -> int:
    """Run this command line on `args.nproc` ranks, and return the job's exit code."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    os.environ[_LAUNCHER_PID] = str(os.getpid())
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    with tempfile.TemporaryDirectory(prefix="hyper_parallel_") as log_dir:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=args.nproc,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir),
            signals_to_handle="SIGTERM,SIGINT,SIGQUIT,SIGUSR1" + ("" if under_nohup else ",SIGHUP"),
        )
        # The launcher fills in ${local_rank} and reads $$ as $.
        words = [word.replace("$", "$$") for word in args.argv]
        try:
            # The ranks explain their own failures; the launcher's account would bury that.
            logging.disable(logging.ERROR)
            elastic_launch(config, sys.executable)("-m", "hyper_parallel", *words)
        except SignalException as stop:
            # After a signal the launcher drops the ranks' exit codes, and 128 + N would say that they saved.
            has_failed = any(Path(log_dir).glob(f"**/{FAILED_RUN}"))
            return 1 if has_failed else 128 + stop.sigval
        except ChildFailedError as error:
            return _exit_code({rank: failure.exitcode for rank, failure in error.failures.items()})
        finally:
            logging.disable(logging.NOTSET)
    return 0


def die_with_launcher() -> None:
    """End this rank when its launcher is killed, so that no orphan trains on and keeps the run locked."""
    if not is_rank() or "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    launcher = int(os.environ.pop(_LAUNCHER_PID, os.getppid()))

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, name="launcher watch", daemon=True).start()


def _exit_code(codes: dict[int, int]) -> int:
    """Return the job's exit code from those of its failed ranks, and report a rank that a signal killed.

    SIGTERM is not a cause, since that is how the launcher ends the other ranks.
    """
    causes = {rank: code for rank, code in codes.items() if code != -signal.SIGTERM} or codes
    rank, code = min(causes.items(), key=lambda item: item[1])
    if code > 0:
        return code
    hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
    print(f"error: rank {rank} was ended by {signal.Signals(-code).name}.{hint}", file=sys.stderr)
    return 128 - code
