"""Measure a step's bytes between hosts and its time, beside FSDP2 with AdamW. This needs root.

python -m benchmarks.between_hosts [bytes] [unlimited] [500] [150]

A number is the links' rate in Mbit/s. The hosts are those of `benchmarks.hosts`, and each is one replica.
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.fsdp as fsdp2
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import hyper_parallel
from benchmarks.harness import Row, barrier, run, take_turns
from benchmarks.hosts import Network, NoNamespaces, bytes_sent, limit_link
from benchmarks.llama import Workload
from hyper_parallel.distributed.host import HostChannel
from hyper_parallel.optim import AdamW, Muon, NewtonSchulz, muon_param_groups

PARTS = ("bytes", "unlimited", "500", "150")
_WORKLOAD = Workload(dim=384, ffn_dim=1024, heads=6, kv_heads=2, layers=8, tokens=1024)
# Bytes for each weight depend on neither sizes nor Newton-Schulz steps, and a CPU may have to emulate bf16.
_COUNTED = replace(_WORKLOAD, dim=192, ffn_dim=512, tokens=16)
_PEER = "FSDP2, AdamW"
_MOST_BYTES = {"Muon, two levels": 0.9, "AdamW, two levels": 0.78}
_MOST_TIME = {"unlimited": 1.15, "500": 0.9, "150": 1.1}
_SECONDS = 900


class Training:
    """A model with one unit per block, and its optimizer. Calling it takes a step."""

    def __init__(
        self,
        workload: Workload,
        shard: Callable[[nn.Module], object],
        optimizer: Callable[[nn.Module], torch.optim.Optimizer],
        micro_batches: int,
    ) -> None:
        self.model = workload.model()
        for module in (*self.model.layers, self.model):
            shard(module)
        self.optimizer, self.losses = optimizer(self.model), list[float]()
        self.profiles: list[torch.Tensor] = []
        """Each step's change in `_meters()` over its forward, its backward and its optimizer's step."""
        generator = torch.Generator().manual_seed(dist.get_rank())
        self._batches = torch.randint(256, (micro_batches, 1, workload.tokens + 1), generator=generator)

    def __call__(self) -> None:
        readings = [_meters()]
        for number, tokens in enumerate(self._batches, 1):
            self.model.set_requires_all_reduce(number == len(self._batches))
            loss = nn.functional.cross_entropy(self.model(tokens[:, :-1])[0].float(), tokens[0, 1:])
            readings.append(_meters())
            loss.backward()
            readings.append(_meters())
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())
        self.profiles.append(torch.tensor([*readings, _meters()], dtype=torch.float64).diff(dim=0))


def _meters() -> tuple[float, float, int]:
    """Read the wall clock, this thread's CPU time, and the count of bytes that this host has sent."""
    return time.perf_counter(), time.thread_time(), bytes_sent()


def contestants(
    workload: Workload, dtype: torch.dtype, micro_batches: int, ns_steps: int = 5
) -> dict[str, Training]:
    mesh = hyper_parallel.get_platform().init_mesh(shard=int(os.environ["LOCAL_WORLD_SIZE"]))
    theirs = partial(fsdp2.fully_shard, mesh=mesh, mp_policy=fsdp2.MixedPrecisionPolicy(dtype, torch.float32))
    ours = partial(
        hyper_parallel.fully_shard,
        mesh=mesh,
        mp_policy=hyper_parallel.MixedPrecisionPolicy(dtype, torch.float32),
    )
    levels = {"one level": ours, "two levels": partial(ours, shard_over_replicas=True)}
    adamw = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
    optimizers = {
        "AdamW": lambda model: AdamW(model.parameters(), **adamw),
        "Muon": lambda model: Muon(
            muon_param_groups(model), lr=1e-3, ns_steps=ns_steps, newton_schulz=NewtonSchulz(dtype=dtype)
        ),
    }
    ways = {_PEER: (theirs, lambda model: torch.optim.AdamW(model.parameters(), **adamw, fused=True))}
    ways |= {f"{name}, {level}": (levels[level], optimizers[name]) for name in optimizers for level in levels}
    return {name: Training(workload, *way, micro_batches) for name, way in ways.items()}


def _assert_same_losses(trainings: dict[str, Training]) -> None:
    for name, training in trainings.items():
        alike = next(each for other, each in trainings.items() if ("Muon" in other) == ("Muon" in name))
        torch.testing.assert_close(training.losses[:3], alike.losses[:3], rtol=2e-3, atol=0)


def _bytes() -> Iterator[Row]:
    trainings, sent = contestants(_COUNTED, torch.bfloat16, micro_batches=2, ns_steps=1), {}
    everyone = HostChannel([dist.group.WORLD], "bytes")
    for name, step in trainings.items():
        step()
        barrier()
        before = bytes_sent()
        barrier()
        step()
        barrier()
        sent[name] = list(everyone.gather(bytes_sent() - before).values())
    _assert_same_losses(trainings)
    weights = sum(param.numel() for param in trainings[_PEER].model.parameters())
    for name, counts in sent.items():
        mean = statistics.mean(counts)
        detail = f"{mean / weights:.2f} bytes a weight; the busiest host {max(counts) / weights:.2f}"
        ratio = mean / statistics.mean(sent[_PEER])
        yield Row(f"hosts, bytes sent: {name} / FSDP2's", ratio, detail, _MOST_BYTES.get(name))
    for name, training in trainings.items():
        state = [each for entry in training.optimizer.state.values() for each in entry.values() if each.dim()]
        stored = sum(everyone.gather(sum(each.to_local().numel() for each in state)).values())
        yield Row(f"hosts, copies of the optimizer's state: {name}", stored / sum(s.numel() for s in state))


def _times(rates: Sequence[str]) -> Iterator[Row]:
    trainings = contestants(_WORKLOAD, torch.float32, micro_batches=1)
    del trainings["AdamW, one level"]
    for rate in rates:
        mbit_per_s = None if rate == "unlimited" else int(rate)
        limit_link(mbit_per_s)
        rounds = 9 if mbit_per_s is None else 7 if mbit_per_s >= 300 else 3
        seconds = take_turns(trainings, rounds)
        _assert_same_losses(trainings)
        for name, own in seconds.items():
            link = f"{rate} Mbit/s" if mbit_per_s else rate
            most = _MOST_TIME.get(rate) if name == "Muon, two levels" else None
            profile = torch.stack(trainings[name].profiles[-rounds:]).median(dim=0).values
            parts = ", ".join(f"{wall:.2f} ({busy:.2f})" for wall, busy, _ in profile)
            detail = (
                f"{own:.2f} s; forward, backward, optimizer (computing): {parts}; "
                f"{profile[:, 2].sum() / 1e6:.0f} MB"
            )
            yield Row(f"hosts, step, {link}: {name} / FSDP2's", own / seconds[_PEER], detail, most)


def _measure(_: DeviceMesh) -> Iterator[Row]:
    return _bytes() if sys.argv[1:] == ["bytes"] else _times(sys.argv[1:])


def _launch(parts: Sequence[str], hosts: int, ranks_each: int) -> None:
    with Network(_SECONDS) as network:
        program = "-m", "--", "benchmarks.between_hosts", *parts
        launchers = [
            network.add_host().start([*network.torchrun(node, hosts, ranks_each), *program])
            for node in range(hosts)
        ]
        while None in (codes := [each.poll() for each in launchers]) and not any(codes):
            time.sleep(0.5)
        if any(codes):
            sys.exit("A host FAILED.")


def main(parts: Sequence[str]) -> None:
    rates = [part for part in parts if part != "bytes"]
    if not all(rate == "unlimited" or (rate.isdecimal() and int(rate)) for rate in rates):
        sys.exit(__doc__)
    try:
        if "bytes" in parts:
            _launch(["bytes"], hosts=4, ranks_each=2)
        if rates:
            _launch(rates, hosts=2, ranks_each=1)
    except NoNamespaces as refusal:
        sys.exit(str(refusal))


if __name__ == "__main__":
    if "WORLD_SIZE" in os.environ:
        run(_measure)
    else:
        main(sys.argv[1:] or PARTS)
