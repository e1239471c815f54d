"""Measure HSDP's forward and backward, and a whole training step, beside FSDP2.

python -m benchmarks.hsdp_step [smol] [deep] [training] [growth]
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.distributed.fsdp as fsdp2
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import hyper_parallel
from benchmarks.harness import (
    Row,
    Step,
    count_calls,
    has_accelerator,
    in_fast_dtype,
    peak_bytes,
    run,
    take_turns,
)
from benchmarks.llama import WORKLOADS, Workload, with_our_collectives
from hyper_parallel.optim import Muon, muon_param_groups

PARTS = ("smol", "deep", "training", "growth")


def measure(mesh: DeviceMesh, parts: Sequence[str] = PARTS) -> Iterator[Row]:
    mesh = mesh["shard"]
    for part in parts:
        if part in WORKLOADS:
            yield from forward_backward(part, WORKLOADS[part], mesh)
        else:
            yield from {"training": _training, "growth": _growth}[part](mesh)


def forward_backward(name: str, workload: Workload, mesh: DeviceMesh) -> Iterator[Row]:
    models = {
        "unsharded": workload.model().to(hyper_parallel.get_platform().capabilities.matmul_dtype),
        "ours": workload.sharded(hyper_parallel, mesh),
        "FSDP2": workload.sharded(fsdp2, mesh),
        "same collectives": with_our_collectives(workload.sharded(fsdp2, mesh)),
    }
    steps = {key: workload.forward_backward(model) for key, model in models.items()}
    for key in ("FSDP2", "same collectives"):
        _assert_same(steps["ours"](), steps[key]())
        for ours, theirs in zip(models["ours"].parameters(), models[key].parameters(), strict=True):
            _assert_same(ours.grad.to_local(), theirs.grad.to_local())

    ms = {
        key: 1e3 * seconds for key, seconds in take_turns(steps, rounds=25 if name == "deep" else 15).items()
    }
    ours, theirs = (ms[key] - ms["unsharded"] for key in ("ours", "FSDP2"))
    times = f"unsharded {ms['unsharded']:.0f}, ours {ms['ours']:.0f}, FSDP2 {ms['FSDP2']:.0f} ms"
    yield Row(f"HSDP {name}: overhead / FSDP2's", ours / theirs, times, at_most=0.3)
    yield Row(
        f"HSDP {name}: speed / FSDP2's, same collectives",
        ms["same collectives"] / ms["ours"],
        f"ours {ms['ours']:.0f}, FSDP2 {ms['same collectives']:.0f} ms",
        at_least=1.05 if name == "smol" else 1.25,
    )
    peaks = [_peak_mib(workload, library, mesh) for library in (hyper_parallel, fsdp2)]
    detail = "ours {:.2f}, FSDP2 {:.2f} MiB".format(*peaks)
    yield Row(f"HSDP {name}: peak memory / FSDP2's", peaks[0] / peaks[1], detail, at_most=1.0)
    if name == "deep":
        count = len(list(models["ours"].parameters()))
        detail = f"FSDP2 {1e3 * theirs / count:.0f}; the tensors are so small that this is host time"
        yield Row(f"HSDP {name}: overhead per parameter, us", 1e3 * ours / count, detail)
    calls = {key: count_calls(steps[key]) for key in ("unsharded", "ours", "same collectives")}
    (base, _), (operators, collectives), (their_operators, their_collectives) = calls.values()
    yield Row(
        f"HSDP {name}: operators added per step",
        operators - base,
        f"FSDP2 {their_operators - base}",
        their_operators - base,
    )
    yield Row(
        f"HSDP {name}: collectives per step", collectives, f"FSDP2 {their_collectives}", their_collectives
    )


def _assert_same(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    if not has_accelerator():
        torch.testing.assert_close(ours, theirs)
    elif not (ours - theirs).norm() <= 5e-2 * theirs.norm():
        # A device's attention adds its gradients in no fixed order, and bf16 magnifies that.
        raise AssertionError("The two libraries compute different gradients.")


def _peak_mib(workload: Workload, library: object, mesh: DeviceMesh) -> float:
    """Return the size of the model's shards plus the peak memory of its first two steps."""
    # With gloo's own collectives, the profiler would miss what its threads free.
    model = with_our_collectives(workload.sharded(library, mesh))
    step = workload.forward_backward(model)
    shards = sum(param.to_local().nbytes for param in model.parameters())
    return (shards + peak_bytes(lambda: (step(), step()))) / 2**20


def _training(mesh: DeviceMesh) -> Iterator[Row]:
    workload = WORKLOADS["smol"]
    ours, theirs = (workload.sharded(library, mesh) for library in (hyper_parallel, fsdp2))
    matrices = [param for param in theirs.layers.parameters() if param.dim() == 2]
    rest = [param for param in theirs.parameters() if not any(param is matrix for matrix in matrices)]
    their_optimizers = [
        torch.optim.Muon(matrices, lr=1e-3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=1e-3, betas=(0.9, 0.95)),
    ]
    steps = {
        "ours": _training_step(workload, ours, [Muon(muon_param_groups(ours), lr=1e-3)]),
        "FSDP2": in_fast_dtype(_training_step(workload, theirs, their_optimizers)),
    }
    seconds = take_turns(steps, rounds=3)
    losses = [float(workload.forward_backward(model)()) for model in (ours, theirs)]
    torch.testing.assert_close(*losses, rtol=0.05, atol=0.05)
    detail = f"ours {seconds['ours']:.2f}, FSDP2 with torch's Muon {seconds['FSDP2']:.2f} s"
    yield Row("Training step: speed / FSDP2's", seconds["FSDP2"] / seconds["ours"], detail, at_least=2.6)


def _training_step(workload: Workload, model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> Step:
    forward_backward = workload.forward_backward(model)
    return lambda: [forward_backward(), *(optimizer.step() for optimizer in optimizers)]


def _growth(mesh: DeviceMesh) -> Iterator[Row]:
    small = replace(WORKLOADS["deep"], layers=8)
    workloads = {"1": small, "count": replace(small, layers=80), "size": replace(small, dim=208, ffn_dim=388)}
    seconds = take_turns(
        {k: w.forward_backward(w.sharded(hyper_parallel, mesh)) for k, w in workloads.items()}
    )
    for key in ("count", "size"):
        detail = f"{1e3 * seconds['1']:.0f} to {1e3 * seconds[key]:.0f} ms"
        yield Row(f"HSDP: time for 10x the parameters, by {key}", seconds[key] / seconds["1"], detail)


if __name__ == "__main__":
    run(lambda mesh: measure(mesh, sys.argv[1:] or PARTS))
