"""HSDP with the rest of torch: meta devices, checkpoints, tensor parallelism, compile, optimizers."""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.fsdp as fsdp2
from torch import nn
from torch.distributed._composable import checkpoint as checkpoint_by_hooks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from hyper_parallel import CPUOffloadPolicy, clip_grad_norm_, fully_shard
from hyper_parallel._torch_compat import local_tensor
from tests.hsdp.reference import (
    Block,
    Net,
    assert_same,
    assert_same_grads,
    assert_same_weights,
    backward_both,
    batch,
    mesh_of,
    pair,
    sgd,
    shard_blocks,
    train_both,
)
from tests.legs import leg_platform
from tests.ranks import cached_mesh, run_ranks


def _tied():
    model = Net()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return model


def _from_meta(how):
    source, reference = pair(_tied)
    with torch.device("meta"):
        model = _tied()
    shard_blocks(
        model, mesh_of((2, 2)), **({"offload_policy": CPUOffloadPolicy()} if how == "offload" else {})
    )
    assert all(param.is_meta for param in model.parameters())
    if how == "whole":
        model.to_empty(device=leg_platform().device)
        set_model_state_dict(model, source.state_dict(), options=StateDictOptions(full_state_dict=True))
    elif how == "assign":
        model.load_state_dict(shard_blocks(source, mesh_of((2, 2))).state_dict(), assign=True)
        model.blocks[1].up.weight = model.blocks[0].up.weight
    else:
        model.to_empty(device="cpu").load_state_dict(shard_blocks(source, mesh_of((2, 2))).state_dict())
    train_both(model, reference)


@pytest.mark.parametrize("how", ["whole", "assign", "offload"])
def test_building_on_the_meta_device(how):
    run_ranks(4, _from_meta, how)


def _sharding_under_the_meta_context():
    source, reference = pair()
    mesh = mesh_of((2, 2))
    with torch.device("meta"):
        model = shard_blocks(Net(), mesh)
    model.to_empty(device="cpu").load_state_dict(shard_blocks(source, mesh).state_dict())
    train_both(model, reference)


def test_sharding_under_the_meta_context():
    run_ranks(4, _sharding_under_the_meta_context)


def _experts_on_a_smaller_mesh():
    mesh, (model, reference) = mesh_of((2, 2)), pair()
    fully_shard(model.blocks[1], mesh=mesh["shard"])
    fully_shard(model.blocks[2], mesh=mesh)
    backward_both(fully_shard(model, mesh=mesh, bucket_bytes=0), reference)
    expert = pair()[0]
    for rank in mesh["shard"].mesh.tolist():
        (expert(batch(0, rank=rank)).square().mean() / 2).backward()
    reference.blocks[1] = expert.blocks[1]
    assert_same_grads(model, reference)


def test_a_unit_on_some_of_the_ranks_averages_over_those():
    run_ranks(4, _experts_on_a_smaller_mesh)


def _loading_while_unsharded():
    model, reference = pair()
    shard_blocks(model, mesh_of((4,)), reshard_after_forward=False)
    saved = {name: value.clone() for name, value in model.state_dict().items()}
    train_both(model, pair()[0], steps=1)
    model(batch())
    model.unshard()
    model.load_state_dict(saved)
    train_both(model, reference)


def test_loading_replaces_weights_that_are_still_gathered():
    run_ranks(4, _loading_while_unsharded)


def _loading_in_place(folder, shape, two_levels):
    """One state dict, into which checkpoints are loaded in turn, as a script that evaluates them does."""
    model, options = pair()[0], {"reshard_after_forward": False, "shard_over_replicas": two_levels}
    state = shard_blocks(model, mesh_of(shape), **options).state_dict()
    for seed in (1, 2):
        torch.manual_seed(seed)
        reference = Net()
        dcp.save(reference.state_dict(), checkpoint_id=folder / str(seed))
        with torch.no_grad():
            model(batch())
            dcp.load(state, checkpoint_id=folder / str(seed))
            torch.testing.assert_close(model(batch()), reference(batch()))

    loss = model(batch()).sum()
    dcp.load(state, checkpoint_id=folder / "1")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    model(batch())
    model.load_state_dict({name: value * 0 + 1 for name, value in state.items()})
    assert_same(model.head.weight, torch.ones(3, 10))


@pytest.mark.parametrize(("shape", "two_levels"), [((2,), False), ((2, 1), True)], ids=str)
def test_a_load_into_a_state_dict_reaches_weights_that_are_kept(tmp_path, shape, two_levels):
    run_ranks(2, _loading_in_place, tmp_path, shape, two_levels)


def _step_before_backward(options):
    model = shard_blocks(pair()[0], mesh_of((2,)))
    optimizer = torch.optim.AdamW(model.blocks.parameters(), **options)
    model(batch()).sum().backward()
    loss = model(batch()).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation: blocks.2.up.weight"):
        loss.backward()


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_step_between_a_forward_and_its_backward_is_refused(options):
    run_ranks(2, _step_before_backward, options)


def _scaled_steps(shape):
    def make():
        model = Net()
        model.scale = nn.Parameter(torch.ones(()))
        return model

    (model, reference), scales = pair(make), []
    shard_blocks(model, mesh_of(shape))
    for net in (model, reference):
        optimizer, scaler = sgd(net), torch.amp.GradScaler(batch().device.type, init_scale=8.0)
        for step in range(3):
            scaler.scale(net(batch(step, rank=0)).sum()).backward()
            net.scale.grad = torch.ones_like(net.scale)
            if step == 1 and (net is reference or dist.get_rank() == 1):
                local_tensor(net.stem.weight.grad)[0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == [4.0, 4.0]
    assert_same_weights(model, reference)


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
def test_grad_scaler_skips_a_step_on_all_ranks_though_a_scalar_comes_first(shape):
    run_ranks(4, _scaled_steps, shape)


def _across_libraries(folder, writer, reader):
    adam = lambda model: torch.optim.AdamW(model.parameters(), lr=0.01)  # noqa: E731
    (first, reference), second = pair(), Net()
    shard_blocks(first, mesh_of((4,)), writer)
    shard_blocks(second, mesh_of((2, 2)), reader)
    optimizers = {model: adam(model) for model in (first, second, reference)}

    def step(model, key):
        backward_both(model, reference, key)
        for each in (model, reference):
            optimizers[each].step()
            optimizers[each].zero_grad()

    step(first, 0)
    dcp.save(dict(enumerate(get_state_dict(first, optimizers[first]))), checkpoint_id=folder)
    loaded = dict(enumerate(get_state_dict(second, optimizers[second])))
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(second, optimizers[second], model_state_dict=loaded[0], optim_state_dict=loaded[1])
    step(second, 1)
    assert_same_weights(second, reference)


@pytest.mark.parametrize("ours_writes", [True, False])
def test_checkpoints_move_between_fsdp2_and_ours(tmp_path, ours_writes):
    run_ranks(4, _across_libraries, tmp_path, *[fully_shard, fsdp2.fully_shard][:: 1 if ours_writes else -1])


def _tensor_parallel(sizes, hidden, folder, two_levels=False):
    def make():
        model = Net()
        for block in model.blocks:
            block.down, block.up = nn.Linear(10, hidden), nn.Linear(hidden, 10)
        return model

    mesh, (model, reference) = cached_mesh(*sizes), pair(make)
    for block in model.blocks:
        parallelize_module(block, mesh["tensor"], {"down": ColwiseParallel(), "up": RowwiseParallel()})
    shard = functools.partial(fully_shard, shard_over_replicas=two_levels)
    shard(model.blocks[0], mesh=mesh, shard_placement_fn=lambda param: Shard(-1))
    shard(model.blocks[1], mesh=mesh["replicate", "shard"])
    shard(model, mesh=mesh)
    optimizers = [sgd(model), sgd(reference)]
    data_ranks = dist.get_world_size() // 2
    for step in range(2):
        model(batch(step, rank=dist.get_rank() // 2)).square().mean().backward()
        for rank in range(data_ranks):
            (reference(batch(step, rank=rank)).square().mean() / data_ranks).backward()
        assert_same_grads(model, reference)
        assert_same(
            clip_grad_norm_(model.parameters(), 0.1), nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, reference)
    if folder:
        dcp.save(model.state_dict(), checkpoint_id=folder)
        whole = make().state_dict()
        dcp.load(whole, checkpoint_id=folder)
        torch.testing.assert_close(whole, reference.state_dict())


@pytest.mark.parametrize(
    ("sizes", "hidden"), [((1, 2, 2), 10), pytest.param((2, 2, 2), 8, marks=pytest.mark.slow)], ids=str
)
def test_tensor_parallelism_and_rows_come_back_in_order(tmp_path, sizes, hidden):
    run_ranks(sizes[0] * 4, _tensor_parallel, sizes, hidden, tmp_path)


@pytest.mark.parametrize(("sizes", "hidden"), [((2, 1, 2), 10), ((2, 2, 2), 10)], ids=str)
def test_tensor_parallelism_on_two_levels(tmp_path, sizes, hidden):
    run_ranks(sizes[1] * 4, _tensor_parallel, sizes, hidden, tmp_path, True)


def _checkpointing(kind):
    class Selective(Net):
        def forward(self, x):
            contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
            x = self.stem(x)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False, context_fn=contexts)
            return self.head(x)

    model, reference = pair(Selective if kind == "selective" else Net)
    for at, block in enumerate(model.blocks):
        if kind == "wrapper":
            model.blocks[at] = checkpoint_wrapper(block)
        elif kind == "hooks":
            checkpoint_by_hooks(block)
    shard_blocks(model, mesh_of((2,)))
    with torch.autograd.graph.save_on_cpu() if kind == "offloaded" else warnings.catch_warnings():
        train_both(model, reference)


@pytest.mark.parametrize("kind", ["selective", "wrapper", "hooks", "offloaded"])
def test_other_ways_to_checkpoint_activations(kind):
    run_ranks(2, _checkpointing, kind)


def _compiled(how):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    model, reference = pair()
    for at, block in enumerate(model.blocks):
        if how == "in place, before":
            block.compile(backend=backend, fullgraph=True)
        elif how == "wrapped, before":
            block = model.blocks[at] = torch.compile(block, backend=backend, fullgraph=True)
        fully_shard(block, mesh=mesh_of((2,)))
        if how == "in place, after":
            block.compile(backend=backend, fullgraph=True)
        elif how == "wrapped, after":
            model.blocks[at] = torch.compile(block, backend=backend)
    fully_shard(model, mesh=mesh_of((2,)))
    train_both(torch.compile(model, backend=backend) if how == "whole model" else model, reference)
    blocks = [graph for graph in graphs if "tanh" in graph.code]
    assert len(blocks) == 1 and blocks[0].code.count("nn.linear(") == 2, [graph.code for graph in graphs]


@pytest.mark.parametrize(
    "how", ["in place, before", "in place, after", "wrapped, before", "wrapped, after", "whole model"]
)
@pytest.mark.slow
def test_a_block_compiles_once_and_whole(how):
    run_ranks(2, _compiled, how)


def _optimizers():
    for make in (
        functools.partial(torch.optim.AdamW, lr=0.01, fused=True),
        functools.partial(torch.optim.Adam, lr=0.01, foreach=True),
        functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
    ):
        model, reference = pair(lambda: Net(Block, 2))
        shard_blocks(model, mesh_of((2,)), reshard_after_forward=False).set_reshard_after_backward(False)
        train_both(model, reference, optimizer=lambda model, make=make: make(model.parameters()))


def test_torch_optimizers_never_meet_stale_weights():
    run_ranks(2, _optimizers)


def _settings_of_our_own():
    model, reference = pair()
    shard_blocks(model, mesh_of((2, 2)), replicate_params=[model.blocks[0].up.weight, model.head.bias])
    assert model.blocks[0].up.weight.to_local().shape == (10, 7)
    for unit in (model, *model.blocks):
        unit.set_gradient_divide_factor(3.0)
    model.blocks[1].up.forward = reference.blocks[1].up.forward = lambda x: x[:, :1]
    model.set_reduce_scatter_unused_params(True)
    backward_both(model, reference)
    for param in reference.parameters():
        param.grad = torch.zeros_like(param) if param.grad is None else param.grad * 4 / 3
    assert_same_grads(model, reference)


def test_replicated_parameters_a_divide_factor_and_zeros_for_unused():
    run_ranks(4, _settings_of_our_own)
