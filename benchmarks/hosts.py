"""Make several hosts of one Linux machine, with a real network between them. This needs root.

Each host has its own namespaces for the network, its name and its processes, and one link to a bridge. So
shared memory stays within a host, TCP crosses the link, and no packet can leave these hosts. A host's
first process reads a pipe from this one. When that closes, however this process ends, the kernel ends all
that runs on the host, and removes its link.

Run alone, this file fails with the reason if the machine cannot make hosts.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

_ROOT = Path(__file__).parents[1]
_LINK = "eth0"
# This subnet is reserved for examples, so no real host has it.
_SUBNET = "198.51.100"


class NoNamespaces(RuntimeError):
    """This machine cannot make test hosts."""

    def __str__(self) -> str:
        return f"Test hosts need Linux, root and iproute2. {self.args[0]}"


def _run(command: str, prefix: Sequence[str] = ()) -> None:
    done = subprocess.run([*prefix, *command.split()], capture_output=True, text=True, timeout=30)
    if done.returncode:
        raise NoNamespaces(f"`{command}` failed: {done.stderr.strip()}")


class _Namespaces:
    def __init__(self, stack: ExitStack, seconds: float) -> None:
        own = "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"
        command = "unshare", *own, "timeout", str(seconds), "cat"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._holder = stack.enter_context(subprocess.Popen(command, bufsize=0, **pipes))
        self.pid = self._holder.pid
        with suppress(BrokenPipeError):
            self._holder.stdin.write(b"\n")
        if not self._holder.stdout.read(1):
            raise NoNamespaces(self._holder.stderr.read().decode().strip())
        kinds = {"net": "net", "uts": "uts", "mount": "mnt", "pid": "pid_for_children"}
        self.enter = ["nsenter", *(f"--{kind}=/proc/{self.pid}/ns/{file}" for kind, file in kinds.items())]

    def run(self, command: str) -> None:
        _run(command, self.enter)

    def close(self) -> None:
        self._holder.stdin.close()


class Host:
    def __init__(self, stack: ExitStack, seconds: float, switch: _Namespaces, number: int) -> None:
        self.address = f"{_SUBNET}.{number}"
        self._stack, self._switch, self._port = stack, switch, f"port{number}"
        self._own = _Namespaces(stack, seconds)
        # The switch cannot see this machine's process ids, so the link is made from outside.
        ends = f"{self._port} netns {switch.pid} type veth peer name {_LINK} netns {self._own.pid}"
        _run(f"ip link add {ends}")
        switch.run(f"ip link set {self._port} master switch up")
        # No name server is in reach, and an address resolves without one.
        self._own.run(f"hostname {self.address}")
        self._own.run(f"ip address add {self.address}/24 dev {_LINK}")
        self._own.run(f"ip link set {_LINK} up")
        self._own.run("ip link set lo up")

    def start(
        self, arguments: Sequence[str], output: IO | None = None, variables: Mapping[str, str] | None = None
    ) -> subprocess.Popen:
        """Start Python with `arguments` on this host."""
        environment = {"OMP_NUM_THREADS": "1", **os.environ, **(variables or {})}
        environment |= {"GLOO_SOCKET_IFNAME": _LINK, "HYPER_PARALLEL_PLATFORM": "cpu"}
        environment["PYTHONPATH"] = f"{_ROOT}:{_ROOT / 'platforms'}"
        command = [*self._own.enter, "env", f"--chdir={Path.cwd()}", sys.executable, *arguments]
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        self._stack.callback(process.wait)
        self._stack.callback(self._own.close)
        return process

    def cut(self) -> None:
        """Drop all packets to and from this host. The host sees no error, since its own link stays up."""
        self._switch.run(f"ip link set {self._port} nomaster")

    def lose_power(self) -> None:
        """End all of this host's processes, so that their peers get no notice of it."""
        self.cut()
        self._own.close()


class Network(ExitStack):
    """This context manager holds test hosts. They end when it exits, or after `seconds` at the latest."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds, self.hosts = seconds, list[Host]()

    def __enter__(self) -> Network:
        with ExitStack() as stack:
            try:
                self._switch = _Namespaces(stack, self._seconds)
            except OSError as error:
                raise NoNamespaces(str(error)) from error
            self._switch.run("ip link add switch up type bridge")
            self._switch.run("tc qdisc show")
            self.push(stack.pop_all())
        return self

    def add_host(self) -> Host:
        self.hosts.append(Host(self, self._seconds, self._switch, len(self.hosts) + 1))
        return self.hosts[-1]

    def torchrun(self, node: int, nodes: int, workers: int, restarts: int = 0) -> list[str]:
        """Return Python's arguments that start torchrun on one host. The first host has the rendezvous."""
        options = {"nnodes": nodes, "node-rank": node, "nproc-per-node": workers, "max-restarts": restarts}
        options |= {"master-addr": self.hosts[0].address, "master-port": 29500}
        return ["-m", "torch.distributed.run", *(f"--{name}={value}" for name, value in options.items())]


def bytes_sent() -> int:
    """Return the kernel's count of the bytes that this test host has sent, with the packets' headers."""
    lines = (line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines())
    return next(int(fields[9]) for fields in lines if fields[0] == _LINK)


def limit_link(mbit_per_s: int | None) -> None:
    """Set the rate at which this test host sends. None lifts the limit."""
    if not os.uname().nodename.startswith(f"{_SUBNET}."):
        raise RuntimeError("This is not a test host, so its link is left alone.")
    queue = f"tbf rate {mbit_per_s}mbit burst 1mb latency 200ms" if mbit_per_s else "pfifo limit 100000"
    _run(f"tc qdisc replace dev {_LINK} root {queue}")


if __name__ == "__main__":
    try:
        with Network(seconds=30) as network:
            network.add_host()
    except NoNamespaces as refusal:
        sys.exit(str(refusal))
