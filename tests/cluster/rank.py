"""`hyper-parallel` as a rank with the fault that TEST_FAULT names, on the host that TEST_HOST may name.

Ranks on hosts of different names reach each other by gloo alone, as they would on a cluster.
"""

import os
import signal
import socket
import sys
import time
from pathlib import Path

from hyper_parallel.cli import main
from hyper_parallel.distributed import sockets
from hyper_parallel.train.run.trainer import Trainer

FAULTY_STEP = 8


def kill_worker():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_host():
    os.kill(os.getppid(), signal.SIGKILL)
    kill_worker()


def crash():
    raise ZeroDivisionError("the model broke")


def block():
    """As in a collective on the device, which no signal interrupts."""
    time.sleep(1000)


def warn_of_preemption():
    os.kill(os.getpid(), signal.SIGUSR1)


def hang_up_on_the_launcher():
    os.kill(os.getppid(), signal.SIGHUP)
    time.sleep(3)


def with_a_fault(step):
    def faulty_step(trainer):
        fault, host = os.environ.get("TEST_FAULT"), socket.gethostname()
        happened = Path(trainer.config.output_dir, f"fault on {host}")
        is_due = trainer.progress.step + 1 == FAULTY_STEP and os.environ["LOCAL_RANK"] == "0"
        if fault and is_due and not happened.exists():
            happened.touch()
            globals()[fault]()
        return step(trainer)

    return faulty_step


if __name__ == "__main__":
    if "TEST_HOST" in os.environ:
        socket.gethostname = sockets.network_identity = lambda: os.environ["TEST_HOST"]
    if address := os.environ.get("TEST_ADDRESS"):
        socket.getaddrinfo = lambda *_, **__: [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, 0))]
    if os.environ.get("TEST_SPARSE"):
        sockets.MOST_RANKS_FULLY_CONNECTED = 0
    Trainer.step = with_a_fault(Trainer.step)
    sys.exit(main())
