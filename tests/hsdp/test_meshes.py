"""A mesh for each parameter."""

import pytest
import torch.distributed as dist
import torch.distributed.fsdp as fsdp2
from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_init
from torch.distributed.tensor import Shard

from hyper_parallel import fully_shard
from hyper_parallel.optim import Muon, muon_param_groups
from tests.hsdp.reference import (
    Block,
    Net,
    assert_same,
    batch,
    count,
    mesh_of,
    pair,
    recorded_collectives,
    recorded_meetings,
    shard_blocks,
    train_both,
)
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
    train_both(model, reference, optimizer=lambda each: Muon(muon_param_groups(each), lr=0.01))
    with recorded_collectives() as calls:
        model.stem.register_forward_hook(lambda *_: calls.append(("stem", 0)))
        model(batch()).sum().backward()
    # One launch for each mesh of each unit, and all of forward's before its first operator.
    assert calls.index(("stem", 0)) == 6 and count(calls, "all_gather") == 6 + 5


@needs_a_recent_torch
@pytest.mark.every_platform
def test_prefetching_across_meshes():
    run_ranks(4, _prefetching_across_meshes)
