"""The Muon benchmarks step these matrices."""

from __future__ import annotations

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from hyper_parallel import get_platform

Shapes = list[tuple[int, int]]


def layers(width: int, hidden: int, kv: int, count: int) -> Shapes:
    attention = [(width, width), (kv, width), (kv, width), (width, width)]
    return [*attention, (hidden, width), (hidden, width), (width, hidden)] * count


WORKLOADS = {
    "smol": layers(576, 1536, 192, 4),
    "wide": layers(1024, 4096, 256, 2),
    "many": layers(128, 384, 32, 16),
}


def sharded(whole: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0)]
    return distribute_tensor(whole.to(get_platform().device), mesh, placements, src_data_rank=None)


def parameters(shapes: Shapes, mesh: DeviceMesh) -> list[torch.nn.Parameter]:
    """Return sharded fp32 parameters with gradients. Each call gives the same values."""
    torch.manual_seed(0)
    params, device = [], get_platform().device
    for shape in shapes:
        params.append(torch.nn.Parameter(sharded(0.02 * torch.randn(shape, device=device), mesh)))
        params[-1].grad = sharded(torch.randn(shape, device=device), mesh)
    return params


def textbook(matrix: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Orthogonalise `matrix` by five plain steps of Newton-Schulz."""
    x = (matrix.T if matrix.size(0) > matrix.size(1) else matrix).to(dtype)
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.T if matrix.size(0) > matrix.size(1) else x
