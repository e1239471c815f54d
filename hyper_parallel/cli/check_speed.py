"""Times forward and backward of one small model under our HSDP and under torch's FSDP2, in turns."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh

import hyper_parallel
from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.platform import Platform

_BLOCKS, _ROUNDS = 8, 5


@dataclass(frozen=True)
class Speed:
    workload: str
    seconds: float
    fsdp2_seconds: float | None
    error: str | None
    """Why FSDP2 could not be timed. It does not run on every device."""


def measure_speed(platform: Platform, mesh: DeviceMesh, agreement: Agreement) -> Speed:
    dtype = platform.capabilities.matmul_dtype
    is_fast = platform.device.type != "cpu" and dtype != torch.float32
    width, tokens = (1024, 2048) if is_fast else (128, 64)
    workload = f"{_BLOCKS} feed-forward blocks of width {width}, {tokens} tokens a rank, {dtype}"
    batch = torch.ones(tokens, width, dtype=dtype, device=platform.device)

    def seconds(model: nn.Module) -> float:
        agreement.meet("a timed step")
        began = time.perf_counter()
        model(batch).mean().backward()
        model.zero_grad()
        platform.synchronize()
        return time.perf_counter() - began

    models, error = [_sharded_by(hyper_parallel, width, dtype, platform, mesh)], None
    seconds(models[0])
    try:
        with agreement.all_or_none("FSDP2's first step"):
            peer = _sharded_by(fsdp, width, dtype, platform, mesh)
            peer(batch).mean().backward()
        models.append(peer)
    except Exception as failure:
        error = f"FSDP2 failed: {failure}"
    rounds = [[seconds(model) for model in models] for _ in range(_ROUNDS)]
    ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
    return Speed(workload, ours, theirs[0] if theirs else None, error)


def _sharded_by(
    library: ModuleType, width: int, dtype: torch.dtype, platform: Platform, mesh: DeviceMesh
) -> nn.Module:
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        for _ in range(_BLOCKS)
    ]
    model = nn.Sequential(*blocks).to(platform.device)
    policy = library.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in (*blocks, model):
        library.fully_shard(module, mesh=mesh["shard"], mp_policy=policy)
    return model
