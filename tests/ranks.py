"""Real ranks for distributed tests. Pools last the whole run, since starting them is the slow part."""

import atexit
import contextlib
import functools
import gc
import glob
import multiprocessing
import os
import pickle
import re
import secrets
import socket
import sys
import time
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch

from tests.legs import leg_platform

COLLECTIVE_TIMEOUT = 120
_MOST_THREADS = 500
_SLACK_NS = 300_000_000
# The server gets their names on its command line, so these patterns must not match thousands.
_WORTH_SHARING = re.compile(
    r"hyper_parallel(\..+)?|torch\.distributed\.\w+(\.\w+)?|hypothesis|transformers\.trainer|trl\.trainer\.\w+"
)

_context = multiprocessing.get_context("forkserver")
_preloaded = []
_pools = {}


def preload(*modules):
    """Import these once for all ranks. It counts only before the first pool starts."""
    _preloaded.extend(modules)
    _context.set_forkserver_preload(_preloaded)


preload("torch", "torch.distributed.tensor", "torch._dynamo", "pytest")


@functools.cache
def _start_the_server():
    """Ranks are forked from a server, which imports once the libraries that the collected tests use.

    On hardware it leaves those to the ranks: an import may start the driver, which does not survive a fork.
    """
    if leg_platform().device.type == "cpu":
        preload(*filter(_WORTH_SHARING.fullmatch, list(sys.modules)))
        if "transformers" in sys.modules:
            preload("transformers.models.llama.modeling_llama", "peft")
    # Before Python 3.12.8, the server does not get this process's path.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()


def run_ranks(world_size, function, *args, timeout=240, fresh=False, may_die=()):
    """Call the module-level `function(*args)` on each rank, and return the results by rank.

    It runs under the leg's `platform.checking()`. Pass `fresh=True` if it leaves the job unusable.
    Ranks in `may_die` may exit instead of returning; their result is None.
    """
    pool = (None if fresh else _pools.pop(world_size, None)) or _Pool(world_size)
    try:
        results = pool.run(function, args, timeout, may_die)
    except BaseException:
        pool.close()
        raise
    if fresh or pool.is_worn():
        pool.close()
    else:
        pool.calm_idle_threads()
        _pools[world_size] = pool
    return results


@functools.cache
def cached_mesh(replicate=None, shard=None, tensor=None):
    """On a rank: `init_mesh`, made once per pool."""
    return leg_platform().init_mesh(replicate, shard, tensor, timeout=COLLECTIVE_TIMEOUT)


def free_port():
    """It lies below the ports that the system hands out, which any connection may take before it is used."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 10_000 + secrets.randbelow(19_000)))
            return probe.getsockname()[1]


class _Pool:
    def __init__(self, world_size):
        _start_the_server()
        job = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(world_size),
            "OMP_NUM_THREADS": "1",
        }
        self.pipes, self.processes, self._seen_threads = [], [], set()
        for rank in range(world_size):
            ours, theirs = _context.Pipe()
            environment = {**os.environ, **job, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = _context.Process(target=_serve, args=(theirs, environment), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, function, args, timeout, may_die):
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, args)))
        results, failures = [None] * len(self.pipes), []
        pending, deadline = list(self.pipes), time.monotonic() + timeout
        while pending and (ready := wait(pending, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = self.pipes.index(pipe)
                pending.remove(pipe)
                try:
                    failure, results[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    failure = None if rank in may_die else "the process died"
                if failure:
                    failures.append(f"rank {rank}: {failure}")
                    deadline = min(deadline, time.monotonic() + 1)
        if pending:
            failures.append(f"ranks {[self.pipes.index(pipe) for pipe in pending]} did not finish")
        if failures:
            raise AssertionError("\n".join(failures[:2] + failures[2:][-1:]))
        return results

    def _threads(self):
        return {
            os.path.basename(thread)
            for process in self.processes
            for thread in glob.glob(f"/proc/{process.pid}/task/*")
        }

    def is_worn(self):
        """Whether tests have left so many gloo groups that their threads slow every process down."""
        return len(self._threads()) > _MOST_THREADS

    def calm_idle_threads(self):
        """Each gloo group has a thread that wakes every 10 ms, so an idle pool takes a tenth of a core.

        With timer slack it sleeps longer, and a message still wakes it at once. Only root may set that.
        """
        for thread in self._threads() - self._seen_threads:
            self._seen_threads.add(thread)
            with contextlib.suppress(OSError):
                if Path(f"/proc/{thread}/comm").read_text() == "gloo_tcp_loop\n":
                    Path(f"/proc/{thread}/timerslack_ns").write_text(str(_SLACK_NS))

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def _serve(pipe, environment):
    # A full collection would walk the libraries' objects, and so copy the server's pages.
    gc.freeze()
    os.environ.update(environment)
    torch.set_num_threads(1)
    while True:
        try:
            task = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            function, args = pickle.loads(task)
            cached_mesh()
            with leg_platform().checking():
                result = function(*args)
            reply = pickle.dumps((None, result))
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)


@atexit.register
def _close_pools():
    for pool in _pools.values():
        pool.close()
