"""`dp_mesh_dims`, against FSDP2's shards and one process. Its many process groups are slow to make."""

import functools

import pytest
import torch
import torch.distributed.fsdp as fsdp2
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from hyper_parallel import DataParallelMeshDims, fully_shard
from tests.hsdp.reference import (
    assert_same_grads,
    batch,
    pair,
    sgd,
)
from tests.ranks import run_ranks


@functools.cache
def _named_mesh(names):
    shape = (1, 2, 2) if len(names) == 3 else (2, 2)
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def _distributed(model, mesh):
    """Every parameter on the whole mesh, and cut where it has the axis "tp"."""
    cuts = {"0.weight": Shard(0), "0.bias": Shard(0), "2.weight": Shard(1)}
    for name, param in list(model.named_parameters()):
        placements = [
            cuts.get(name, Replicate()) if at == "tp" else Replicate() for at in mesh.mesh_dim_names
        ]
        holder, key = name.split(".")
        setattr(model[int(holder)], key, nn.Parameter(distribute_tensor(param.detach(), mesh, placements)))
    return model


def _mlp():
    return nn.Sequential(nn.Linear(10, 8), nn.Tanh(), nn.Linear(8, 4, bias=False))


def _with_named_axes(names, dims):
    mesh, (model, reference) = _named_mesh(names), pair(_mlp)
    fully_shard(_distributed(model, mesh), mesh=mesh, dp_mesh_dims=DataParallelMeshDims(**dims))
    theirs = _distributed(pair(_mlp)[0], mesh)
    fsdp2.fully_shard(theirs, mesh=mesh, dp_mesh_dims=fsdp2.DataParallelMeshDims(**dims))
    for a, b in zip(model.parameters(), theirs.parameters(), strict=True):
        assert (a.device_mesh, a.placements) == (b.device_mesh, b.placements)
        assert torch.equal(a.to_local(), b.to_local())
    # The loss is that of the whole batch, so the ranks' terms are only to be summed.
    model.set_gradient_divide_factor(1)
    optimizers = [sgd(model), sgd(reference)]
    for step in range(2):
        x = batch(step, rank=0)
        rows = distribute_tensor(x, mesh, [Replicate() if name == "tp" else Shard(0) for name in names])
        model(rows).full_tensor().square().mean().backward()
        reference(x).square().mean().backward()
        assert_same_grads(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(
    ("names", "dims"),
    [
        (("dp", "tp"), {"shard": "dp"}),
        (("tp", "dp"), {"shard": "dp"}),
        (("dp", "tp"), {"replicate": "dp"}),
        (("copies", "dp"), {"shard": "dp", "replicate": "copies"}),
        (("dp", "cp"), {"shard": ("dp", "cp")}),
        (("dp", "cp", "tp"), {"shard": ("dp", "cp")}),
        (("copies", "dp", "cp"), {"shard": ("dp", "cp"), "replicate": "copies"}),
        (("copies", "dp", "cp"), {"shard": "cp", "replicate": ("copies", "dp")}),
    ],
    ids=str,
)
def test_dp_mesh_dims_gives_fsdp2s_shards_and_one_processs_gradients(names, dims):
    run_ranks(4, _with_named_axes, names, dims)


def _misnamed_axes():
    mesh = _named_mesh(("dp", "tp"))
    for model, dims, message in [
        (_distributed(_mlp(), mesh), {"shard": "data"}, "axes are named"),
        (_distributed(_mlp(), mesh), {"shard": "tp"}, r"0.weight: it must be Replicate\(\) .* 'tp'"),
        (_mlp(), {"shard": "dp"}, "0.weight: .* must be a DTensor"),
        (_mlp(), {"shard": "dp", "replicate": "dp"}, "none twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            fully_shard(model, mesh=mesh, dp_mesh_dims=DataParallelMeshDims(**dims))

    model = fully_shard(_distributed(_mlp(), mesh), mesh=mesh, dp_mesh_dims=DataParallelMeshDims("dp"))
    model.unshard()
    weight = model[2].weight
    weight.grad = distribute_tensor(torch.ones(4, 8), mesh, [Shard(0), Shard(1)])
    assert isinstance(weight, DTensor)
    with pytest.raises(RuntimeError, match=r"must be Partial\(\) or Replicate\(\)"):
        fully_shard.state(model).set_grad_ready(weight)


def test_mistakes_with_dp_mesh_dims_are_named():
    run_ranks(4, _misnamed_axes)
