"""Estimate a step's time from FLOPs and bytes. The estimate is meant for ranking meshes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from math import gcd, log2, prod

from hyper_parallel.train.forecast.devices import USABLE_MEMORY, Device
from hyper_parallel.train.forecast.plans import Plans
from hyper_parallel.train.forecast.traffic import Flow, Phase

_LINK_HOP_SECONDS = 1e-6
_NETWORK_HOP_SECONDS = 5e-6
SELECTIVE_MARGIN = 0.03
"""Selective recomputation repeats elementwise work, which is not timed, so it must win by this much."""


@dataclass(frozen=True)
class StepTime:
    """The parts of one step's time, in seconds."""

    compute: float
    waiting: float
    """The time of those collectives of forward and backward that computation does not hide."""
    muon: float
    total: float


def estimate_time(plans: Plans, flows: list[Flow], device: Device) -> StepTime:
    outline, batches = plans.outline, plans.micro_batches
    flops_per_s = device.tflops * 1e12 * device.compute_efficiency
    tokens = batches * plans.micro_batch_tokens / plans.mesh["tensor"]
    recomputed = outline.block_flops_per_token / 3 * plans.config.parallel.recomputes_everything
    forward = tokens * outline.flops_per_token / 3 / flops_per_s
    backward = 2 * forward + tokens * recomputed / flops_per_s

    busy: dict[Phase, float] = defaultdict(float)
    for flow in flows:
        busy[flow.phase] += _seconds(flow, plans, device)
    ahead, behind = (busy["forward"] - forward) / batches, (busy["backward"] - backward) / batches
    waiting = (
        busy["exposed"]
        + max(0.0, ahead + busy["first forward"])
        + (max(0.0, ahead) + max(0.0, behind)) * (batches - 1)
        + max(0.0, behind + busy["last backward"])
    )
    muon = 0.0
    if steps := [part.muon for part in plans.parts if part.muon]:
        work = sum(max(step.flops_by_rank) for step in steps) / flops_per_s
        muon = (
            work + busy["optimizer"] if all(step.serial for step in steps) else max(work, busy["optimizer"])
        )
    return StepTime(forward + backward, waiting, muon, forward + backward + waiting + muon)


def assumptions(device: Device) -> tuple[str, ...]:
    return (
        f"A mesh fits if its estimated peak is within {USABLE_MEMORY:.0%} of the device's memory.",
        f"Computation reaches {device.compute_efficiency:.0%} of the given FLOP/s, in any dtype, and "
        f"collectives {device.link_efficiency:.0%} of the given link rates.",
        "Ranks fill the nodes in order, with the tensor axis innermost. The network is never congested.",
        "A collective that leaves a node uses the ports of all its members there. An all-to-all uses one.",
        f"A hop takes {_LINK_HOP_SECONDS * 1e6:g} us within a node and {_NETWORK_HOP_SECONDS * 1e6:g} us "
        "between nodes. Gathers and reduce-scatters go round a ring, and other collectives through a tree.",
        "Blocks' collectives overlap with computation. The root's and those of the other axes do not.",
        "Attention spans the whole sequence, or its window. Packed documents cost less.",
        "Not counted: the host's time, elementwise work, offloading's copies, data, validation, checkpoints "
        "and restarts.",
        f"For its elementwise work, selective recomputation is ranked as {SELECTIVE_MARGIN:.0%} slower.",
    )


def _seconds(flow: Flow, plans: Plans, device: Device) -> float:
    sizes, ranks, stride, per_node = plans.mesh.values(), flow.ranks, flow.stride, device.devices_per_node
    if flow.kind == "muon" and flow.axis == "replicate" and not plans.shards_over_replicas:
        # A broadcast's bytes are booked to its source, but each link carries a rank's update only once.
        parts = [part for part in plans.parts if part.muon]
        matrices = [(p, w, count) for p in parts for w, count in p.outline.weight_counts.items() if w.view]
        numel = sum(count * part.local_numel(weight) for part, weight, count in matrices) // len(parts)
        if dion2 := plans.config.optimizer.dion2:
            numel = int(numel * dion2.fraction)
        flow = replace(flow, bytes_sent=numel * plans.muon_dtype.itemsize * (ranks - 1) // ranks)
    if prod(sizes) <= per_node or per_node % (ranks * stride) == 0:
        nodes, gb_per_s, slowest_hop = 0.0, device.link_gb_per_s, _LINK_HOP_SECONDS
    else:
        neighbours = gcd(ranks, per_node // stride) if per_node % stride == 0 else 1
        ports = 1 if flow.kind in ("muon", "all_to_all") else neighbours
        nodes, slowest_hop = ranks / neighbours, _NETWORK_HOP_SECONDS
        gb_per_s = ports * device.network_gb_per_s
        if neighbours > 1:
            gb_per_s = min(gb_per_s, device.link_gb_per_s)
    if flow.kind in ("all_gather", "reduce_scatter"):
        latency = nodes * _NETWORK_HOP_SECONDS + (ranks - nodes) * _LINK_HOP_SECONDS
    else:
        latency = 2 * log2(ranks) * slowest_hop
    return flow.collectives * latency + flow.bytes_sent / (gb_per_s * 1e9 * device.link_efficiency)
