"""What gloo needs of a host: a name that the others can reach, and descriptors for its connections."""

from __future__ import annotations

import ipaddress
import os
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

MOST_RANKS_FULLY_CONNECTED = 64
"""gloo connects every pair of a group's ranks. In a larger job, we have it connect a pair at first use."""
MORE_DESCRIPTORS = (
    "Raise it with `ulimit -n 65536` before the launch, in /etc/security/limits.conf, "
    "or with docker's --ulimit nofile=65536."
)

_LAZY = "TORCH_GLOO_LAZY_INIT"
_INTERFACE = "GLOO_SOCKET_IFNAME"
_DESCRIPTORS_OF_ANY_JOB = 64


class CannotJoin(RuntimeError):
    """This host is not set up for the job. The message says how to fix that."""


@contextmanager
def connecting_at_first_use(is_wanted: bool = True) -> Iterator[None]:
    """Make the gloo groups created in this context connect lazily, unless TORCH_GLOO_LAZY_INIT is set."""
    if not is_wanted or _LAZY in os.environ:
        yield
        return
    os.environ[_LAZY] = "1"
    try:
        yield
    finally:
        del os.environ[_LAZY]


def sparse_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroupGloo:
    """Make a gloo group that connects to a peer at first use.

    It waits for no rank, and torch does not register it.
    """
    with connecting_at_first_use():
        return dist.ProcessGroupGloo(store, rank, size, timeout)


def reserve_descriptors(world_size: int, talks_to_all: bool) -> None:
    """Raise the soft limit on open files.

    If the hard limit is too low, fail here, before gloo aborts the process.
    """
    needed = _DESCRIPTORS_OF_ANY_JOB + 4 * min(world_size, MOST_RANKS_FULLY_CONNECTED)
    needed += 2 * world_size * talks_to_all
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise CannotJoin(
            f"A job of {world_size} ranks needs about {needed} open files in a process, but the limit on "
            f"{socket.gethostname()} is {hard}. {MORE_DESCRIPTORS}"
        )
    if 0 <= soft < 4 * needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (4 * needed if hard < 0 else min(4 * needed, hard), hard))


def stay_on_loopback() -> None:
    """Make gloo use the loopback interface, for a job on one host.

    Resolving the host's name often fails in containers.
    """
    if os.path.exists("/sys/class/net/lo"):
        os.environ.setdefault(_INTERFACE, "lo")


def check_host_names(store: dist.Store, size: int) -> None:
    """Raise on every rank if the job spans several hosts, and one would give gloo a loopback address."""
    network = network_identity() or socket.gethostname()
    if store.compare_set("network", "", network).decode() != network:
        store.set("several hosts", "")
    if _INTERFACE not in os.environ and (fault := _fault_of_host_name()):
        interfaces = ", ".join(name for _, name in socket.if_nameindex() if name != "lo") or "none"
        store.set(
            "loopback",
            f"The host name {socket.gethostname()} {fault}, so other hosts cannot reach its ranks. Set "
            f"{_INTERFACE} on each host to the interface that links them (this one has: {interfaces}), "
            "or correct /etc/hosts.",
        )
    if store.add("looked", 1) == size:
        store.set("all have looked", "")
    store.wait(["all have looked"])
    if store.check(["several hosts", "loopback"]):
        message = store.get("loopback").decode()
        # The store may live in rank 0's process, so that rank stays until all have read the message.
        if store.add("told", 1) == size:
            store.set("all are told", "")
        if os.environ["RANK"] == "0":
            store.wait(["all are told"])
        raise CannotJoin(message)


def network_identity() -> str:
    """Return a string that is equal for processes that share a loopback interface, or "" if unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return ""


def _fault_of_host_name() -> str | None:
    try:
        address = str(socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return "does not resolve"
    return f"resolves to {address}" if ipaddress.ip_address(address).is_loopback else None
