"""Describe the hardware that a job is planned for."""

from __future__ import annotations

from dataclasses import dataclass

from hyper_parallel.platform import Platform, get_platform

USABLE_MEMORY = 0.9
"""A job may use this share of a device. The runtime, collectives and fragmentation take the rest."""

# These are the real backends over a simulated runtime, so they have the same capabilities and kernels.
_STAND_INS = {"cuda": "sim-cuda", "ascend": "sim-ascend", "npu": "sim-ascend"}

_FLOPS = "github.com/volcengine/verl, verl/utils/flops_counter.py"
_NVLINK = "livebook.manning.com/learn/concepts/switched-fabric--domain-concept/private-data-centers"
_H100 = "glennklockwood.com/garden/processors/h100"
_H200 = "github.com/mlcommons/inference_results_v4.1, closed/NVIDIA/systems/H200-SXM-141GBx8_TRT_MaxQ.json"


@dataclass(frozen=True)
class Device:
    """One accelerator and its links. Rates are nominal, and for one direction."""

    memory_gib: float
    tflops: float
    link_gb_per_s: float
    """The rate at which it sends to the other devices of its node."""
    network_gb_per_s: float
    """The rate at which it sends to other nodes."""
    devices_per_node: int = 8
    compute_efficiency: float = 0.5
    link_efficiency: float = 0.7
    name: str = "custom"
    platform: str | None = None
    sources: tuple[str, ...] = ()

    @property
    def usable_bytes(self) -> int:
        return int(self.memory_gib * 2**30 * USABLE_MEMORY)


PRESETS = {
    "a100": Device(
        80, 312, 300, 25, name="a100", platform="cuda",
        sources=(
            f"FLOP/s: {_FLOPS}",
            f"link and node: {_NVLINK}",
            "assumed: the 80 GB model, and a 200 Gbit/s network port for each device",
        ),
    ),
    "h100": Device(
        80, 989, 450, 50, name="h100", platform="cuda",
        sources=(
            f"memory and FLOP/s: {_H100}",
            f"link and node: {_NVLINK}",
            "assumed: a 400 Gbit/s network port for each device",
        ),
    ),
    "h200": Device(
        141, 989, 450, 50, name="h200", platform="cuda",
        sources=(
            f"FLOP/s: {_FLOPS}",
            f"memory, link and node: {_H200}",
            "assumed: one of that system's 400 Gbit/s network ports for each device",
        ),
    ),
    "910b": Device(
        64, 354, 196, 25, name="910b", platform="ascend",
        sources=(
            f"FLOP/s: {_FLOPS}",
            "assumed: 64 GiB, 8 devices in a node, 7 links of 28 GB/s, and a 200 Gbit/s port for each device",
        ),
    ),
}  # fmt: skip


def platform_to_plan_for(name: str) -> tuple[str, Platform]:
    """Return a platform's name, and a platform with its capabilities that needs none of its hardware."""
    name = name.strip().lower()
    platform = get_platform(_STAND_INS.get(name, name))
    return name if name in _STAND_INS else platform.name, platform
