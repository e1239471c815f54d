"""Mistakes raise on every rank and name the culprit. Nothing hangs, and nothing is silently wrong."""

import copy
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from hyper_parallel import MixedPrecisionPolicy, fully_shard
from tests.hsdp.reference import Block, Net, batch, mesh_of, pair, sgd, shard_blocks, train_both
from tests.legs import leg_platform
from tests.ranks import run_ranks

_DISAGREEMENTS = {
    "shape": (
        lambda block: setattr(block, "up", nn.Linear(7, 11)),
        {},
        r"rank 2 has Block.up.weight of shape \(11, 7\)",
    ),
    "dtype": (lambda block: block.up.half(), {}, "rank 2 has Block.up.weight .*float16"),
    "extra": (lambda block: block.add_module("more", nn.Linear(1, 1)), {}, "rank 2 has Block.more.weight"),
    "frozen": (lambda block: block.up.bias.requires_grad_(False), {}, "rank 2 has Block.up.bias .*frozen"),
    "policy": (
        id,
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)},
        "rank 2 has .*param_dtype=torch.bfloat16",
    ),
    "buckets": (id, {"bucket_bytes": 0}, "rank 2 has bucket_bytes=0"),
    "invalid": (id, {"shard_placement_fn": lambda param: Shard(1)}, "Cannot shard Block.down.bias"),
    "invalid argument": (id, {"bucket_bytes": -1}, "bucket_bytes must be"),
    "invalid reshard": (id, {"reshard_after_forward": 3}, "a divisor of 2 shards"),
}


def _disagree(kind):
    change, options, message = _DISAGREEMENTS[kind]
    block, is_odd = Block(), dist.get_rank() == 2
    if is_odd:
        change(block)
    with pytest.raises(ValueError, match=message):
        fully_shard(block, mesh=mesh_of((2, 2)), **(options if is_odd else {}))
    assert type(block) is Block and not any(isinstance(param, DTensor) for param in block.parameters())


@pytest.mark.parametrize("kind", _DISAGREEMENTS)
def test_ranks_that_disagree_at_sharding_all_raise(kind):
    run_ranks(4, _disagree, kind)


def _run_other_roots():
    model, reference = pair()
    for module in (model.stem, *model.blocks, model.head):
        fully_shard(module, mesh=mesh_of((2, 2)))
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=r"rank 0 is at .*\(Block\).*rank 3 is at .*\(Linear\).*within one"
        ):
            (model.stem if dist.get_rank() == 3 else model.blocks[0])(batch())
        train_both(model, reference, steps=1)


def test_ranks_that_run_different_roots_are_named_and_training_can_go_on():
    run_ranks(4, _run_other_roots)


def _later_disagreements():
    model, reference = pair()
    shard_blocks(model, mesh_of((2, 2)))
    is_odd = dist.get_rank() == 1
    for change in (
        lambda odd: model.blocks[1].set_requires_gradient_sync(not odd),
        lambda odd: model.blocks[1].set_gradient_divide_factor(3 if odd else 4),
        lambda odd: model.blocks[1].up.requires_grad_(not odd),
    ):
        change(is_odd)
        with pytest.raises(RuntimeError, match=r"disagree on how to reduce .*\(blocks.1\)"):
            model(batch()).sum().backward()
        change(False)
        model.zero_grad()
        train_both(model, reference, steps=1)

    loss = model(batch()).sum()
    with pytest.raises(RuntimeError, match="rank 0 is at backward.*rank 1 is at .* in forward"):
        model(batch()) if is_odd else loss.backward()
    train_both(model, reference, steps=1)

    if is_odd:
        model.blocks[2].double()
    with pytest.raises(ValueError, match="rank 1 has blocks.2.down.weight as torch.float64"):
        model(batch())


def test_ranks_that_disagree_later_all_raise():
    run_ranks(4, _later_disagreements)


def _prefetch_other_units():
    model = shard_blocks(pair()[0], mesh_of((2,)))
    handle = model.blocks[dist.get_rank()].unshard(async_op=True)
    with pytest.raises(RuntimeError, match=r"after starting .*\(blocks.0\).*after starting .*\(blocks.1\)"):
        handle.wait()
    with pytest.raises(RuntimeError, match="no longer usable"):
        model(batch())


def test_another_units_bytes_are_never_registered():
    run_ranks(2, _prefetch_other_units, fresh=True)


def _lose_a_rank(fault, in_backward):
    model = shard_blocks(pair()[0], leg_platform().init_mesh(timeout=4))
    model(batch()).sum().backward()

    def strike(*_):
        if dist.get_rank() == 1:
            time.sleep(5 if fault == "stuck" else 0)
            os._exit(1)

    if in_backward:
        model.blocks[2].up.register_full_backward_hook(strike)
    else:
        model.blocks[0].up.register_forward_hook(strike)
    with pytest.raises(RuntimeError, match=r"(all-gather|reduce-scatter) of unit \d+ \(blocks.[12]\)"):
        model(batch()).sum().backward()
    with pytest.raises(RuntimeError, match="no longer usable"):
        model(batch())
    return True


@pytest.mark.parametrize(("fault", "in_backward"), [("dead", True), ("stuck", False)])
def test_a_lost_rank_ends_the_others_with_the_unit_and_collective_named(fault, in_backward):
    assert run_ranks(2, _lose_a_rank, fault, in_backward, fresh=True, may_die=[1], timeout=60)[0]


def _misuse():
    mesh = mesh_of((2,))

    def sharded():
        return shard_blocks(pair()[0], mesh)

    model = pair()[0]
    model.blocks[1].up.weight = model.blocks[0].up.weight
    fully_shard(model.blocks[0], mesh=mesh)
    for options in ({"mesh": mesh_of((2, 1))}, {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(torch.half)}):
        with pytest.raises(
            ValueError, match=r"Block.up.weight \(unit \d+\) and Block.up.weight .*one weight"
        ):
            fully_shard(model.blocks[1], **options)

    for call, error, message in [
        (lambda: fully_shard(sharded(), mesh=mesh), ValueError, "already a unit"),
        (lambda: fully_shard(Net().blocks, mesh=mesh), ValueError, "has no forward"),
        (lambda: fully_shard([], mesh=mesh), ValueError, "empty list"),
        (lambda: fully_shard(nn.LazyLinear(3), mesh=mesh), ValueError, "no shape yet"),
        (lambda: fully_shard(Net(), mesh=(2,)), TypeError, "DeviceMesh"),
        (lambda: fully_shard(Net(), mp_policy=torch.half), TypeError, "MixedPrecisionPolicy"),
        (lambda: MixedPrecisionPolicy("bf16"), ValueError, "param_dtype"),
        (lambda: fully_shard(Net(), dp_mesh_dims=object()), TypeError, "dp_mesh_dims"),
        (
            lambda: fully_shard(Net(), shard_placement_fn=lambda p: Replicate()),
            NotImplementedError,
            "replicate_params",
        ),
        (lambda: sharded().set_custom_all_gather(None), TypeError, "allocate"),
        (lambda: sharded().set_symm_mem_for_comm(), NotImplementedError, "not offered"),
        (lambda: sharded().set_modules_to_forward_prefetch([Block()]), ValueError, "not a unit"),
        (lambda: sharded().set_gradient_divide_factor(0), ValueError, "other than 0"),
        (lambda: copy.deepcopy(sharded()), TypeError, "state_dict"),
        (lambda: sharded().to("meta")(batch()), RuntimeError, "to_empty"),
    ]:
        with pytest.raises(error, match=message):
            call()

    model = sharded()
    model(batch())
    model.blocks[0].up = nn.Sequential(model.blocks[0].up, nn.Linear(10, 10))
    with pytest.raises(RuntimeError, match="up.1.weight was added to .* after fully_shard"):
        model(batch())

    model = sharded()
    model.head.weight = nn.Parameter(torch.ones(3, 10))
    with pytest.raises(RuntimeError, match="head.weight was removed or replaced"):
        model(batch())

    model = nn.Sequential(nn.Linear(10, 10), nn.Linear(10, 10)).to(batch().device)
    model[1].weight = model[0].weight
    fully_shard(model, mesh=mesh)[1].weight = nn.Parameter(model[0].weight.detach().clone())
    with pytest.raises(RuntimeError, match="tied to Sequential.0.weight, but was removed or replaced"):
        model(batch())

    model = sharded()
    loss = model(batch()).sum()
    with torch.no_grad():
        model.blocks[1].up.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation: blocks.1.up.weight"):
        loss.backward()

    model, x = sharded(), batch()
    loss = model(x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    model = sharded()
    model.set_requires_gradient_sync(False)
    model(batch()).sum().backward()
    with pytest.warns(UserWarning, match="holding back"):
        sgd(model).step()
    model.zero_grad()

    model.unshard()
    nn.init.zeros_(model.head.weight)
    with pytest.warns(UserWarning, match="head.weight was changed in place"):
        model.reshard()


def test_misuse_gets_a_clear_error():
    run_ranks(2, _misuse)
