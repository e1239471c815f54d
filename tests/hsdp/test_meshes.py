"""A mesh for each parameter, and `dp_mesh_dims`."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp as fsdp2
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_init
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from hyper_parallel import DataParallelMeshDims, fully_shard
from tests.hsdp.reference import (
    Block,
    Net,
    assert_same,
    assert_same_grads,
    batch,
    count,
    mesh_of,
    pair,
    recorded_collectives,
    recorded_meetings,
    sgd,
    shard_blocks,
    train_both,
)
from tests.legs import leg_platform
from tests.ranks import run_ranks

needs_a_recent_torch = pytest.mark.skipif(
    not hasattr(fsdp2, "DataParallelMeshDims"), reason="this torch's FSDP2 has no such arguments to compare"
)


def _placing(model, mesh, placement=None):
    """Puts each block's `up.weight` on `mesh`."""
    chosen, info = {block.up.weight for block in model.blocks}, _fsdp_init._get_mesh_info(mesh)
    return lambda param: _fsdp_common.ShardPlacementResult(placement, info) if param in chosen else None


def _assert_means_over_each_mesh(model, step, loss):
    """Each parameter's gradient is one process's, on the batches of the ranks of its own mesh."""
    whole, references = {name: param.full_tensor() for name, param in model.named_parameters()}, {}
    for rank in range(4):
        references[rank] = pair(lambda: Net(type(model.blocks[0])._unsharded_class))[0]
        references[rank].load_state_dict(whole)
        loss(references[rank], batch(step, rank=rank), rank).backward()
    for name, param in model.named_parameters():
        ranks = param.device_mesh.mesh.flatten().tolist()
        grads = [grad for rank in ranks if (grad := references[rank].get_parameter(name).grad) is not None]
        assert (param.grad is None) == (not grads), name
        if grads:
            assert_same(param.grad, sum(grads) / len(ranks), name)


class Optional(Block):
    skips = False

    def forward(self, x):
        return x + self.up(x[:, :7]) if self.skips else super().forward(x)


def _uneven_use(model, x, rank):
    model.blocks[1].skips = rank != 1
    return model(x).square().mean()


def _on_two_meshes(kind, options):
    grid, model = mesh_of((2, 2)), pair(lambda: Net(Optional))[0]
    own, other = {
        "within": (mesh_of((4,)), grid["shard"]),
        "with replicas": (mesh_of((4,)), grid),
        "wider": (grid["shard"], mesh_of((4,))),
        "across": (grid["shard"], grid["replicate"]),
    }[kind]
    shard_blocks(model, own, shard_placement_fn=_placing(model, other, Shard(1)), **options)
    assert model.blocks[0].up.weight.device_mesh == other and model.blocks[0].up.bias.device_mesh == own
    for step in range(3):
        with recorded_meetings() as places:
            _uneven_use(model, batch(step), dist.get_rank()).backward()
        _assert_means_over_each_mesh(model, step, _uneven_use)
        model.zero_grad()
    assert len(places) == 4


@needs_a_recent_torch
@pytest.mark.every_platform
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("within", {}),
        ("within", {"reshard_after_forward": 2, "bucket_bytes": 0}),
        ("with replicas", {}),
        ("wider", {}),
        ("across", {}),
    ],
    ids=str,
)
def test_each_parameter_is_averaged_over_its_own_mesh(kind, options):
    run_ranks(4, _on_two_meshes, kind, options)


def _prefetching_across_meshes():
    grid, (model, reference) = mesh_of((2, 2)), pair()
    meshes = [mesh_of((4,)), grid, mesh_of((4,))]
    for block, mesh in zip(model.blocks, meshes, strict=True):
        fully_shard(block, mesh=mesh, shard_placement_fn=_placing(model, grid))
    fully_shard(model, mesh=grid).set_modules_to_forward_prefetch(list(model.blocks))
    model.blocks[2].set_modules_to_backward_prefetch([model.blocks[1], model.blocks[0]])
    train_both(model, reference)
    with recorded_collectives() as calls:
        model.stem.register_forward_hook(lambda *_: calls.append(("stem", 0)))
        model(batch()).sum().backward()
    # One launch for each mesh of each unit, and all of forward's before its first operator.
    assert calls.index(("stem", 0)) == 6 and count(calls, "all_gather") == 6 + 5


@needs_a_recent_torch
@pytest.mark.every_platform
def test_prefetching_across_meshes():
    run_ranks(4, _prefetching_across_meshes)


@functools.cache
def _named_mesh(names):
    shape = (1, 2, 2) if len(names) == 3 else (2, 2)
    return init_device_mesh(leg_platform().device.type, shape, mesh_dim_names=names)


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
    if hasattr(fsdp2, "DataParallelMeshDims") and leg_platform().name == "cpu":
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
        (("copies", "more", "dp"), {"shard": "dp", "replicate": ("copies", "more")}),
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
