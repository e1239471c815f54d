"""Every schedule of torch.distributed.pipelining, on 2 pipeline ranks that are each sharded over 2."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp as fsdp2
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining.schedules import PipelineScheduleSingle
from torch.utils.checkpoint import checkpoint

import hyper_parallel
from tests.hsdp.comms import CountingComm
from tests.hsdp.reference import (
    Block,
    assert_same_grads,
    assert_same_weights,
    batch,
    count,
    recorded_collectives,
    recorded_meetings,
    sgd,
)
from tests.ranks import run_ranks

SCHEDULES = [name for name in pipelining.__all__ if name.startswith("Schedule")]
ZERO_BUBBLE = ["ScheduleInterleavedZeroBubble", "ScheduleZBVZeroBubble", "ScheduleDualPipeV"]
MICRO_BATCHES = 4


class Stage(nn.Module):
    def __init__(self, block=Block, depth=2):
        super().__init__()
        self.blocks = nn.Sequential(*(block() for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(10), nn.Linear(10, 10)

    def forward(self, x):
        return self.head(self.norm(self.blocks(x)))


class Recomputed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@functools.cache
def _mesh(replicate):
    shape = (2, replicate, 2 // replicate)
    return init_device_mesh("cpu", shape, mesh_dim_names=("pipeline", "replica", "part"))


class Pipeline:
    """This rank's stages, and all stages again as one unsharded model."""

    def __init__(self, name, shard, make=Stage, per_rank=2, replicate=1, loss=None):
        mesh, kind = _mesh(replicate), getattr(pipelining, name)
        at, is_single = mesh.get_local_rank("pipeline"), issubclass(kind, PipelineScheduleSingle)
        total = 2 if is_single else 2 * per_rank
        self.own = [at, 3 - at] if name in ZERO_BUBBLE[1:] else list(range(at, total, 2))
        torch.manual_seed(0)
        self.reference = nn.Sequential(*(make() for _ in range(total)))
        self.modules = nn.ModuleList(copy.deepcopy(self.reference[index]) for index in self.own)
        for module in self.modules:
            shard(module, mesh["replica", "part"] if replicate > 1 else mesh["part"])
        stages = [
            pipelining.PipelineStage(
                module, index, total, torch.device("cpu"), group=mesh.get_group("pipeline")
            )
            for module, index in zip(self.modules, self.own, strict=True)
        ]
        self.schedule = kind(stages[0] if is_single else stages, MICRO_BATCHES, loss or _loss)

    def run(self, step):
        x, target = _data(step, dist.get_rank() % 2)
        is_last = len(self.reference) - 1 in self.own
        self.schedule.step(*[x] * (0 in self.own), target=target if is_last else None)

    def train(self, steps=3, **tolerance):
        optimizers = [sgd(self.modules), sgd(self.reference)]
        expected = nn.ModuleList(self.reference[index] for index in self.own)
        for step in range(steps):
            self.run(step)
            for x, target in (_data(step, 0), _data(step, 1)):
                (_loss(self.reference(x), target) / 2).backward()
            assert_same_grads(self.modules, expected, **tolerance)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_same_weights(self.modules, expected, **tolerance)


def _loss(output, target):
    return nn.functional.mse_loss(output.float(), target)


def _data(step, rank):
    return [torch.cat([batch(step, role, half, rank=rank) for half in range(2)]) for role in ("x", "target")]


def _sharding(api=hyper_parallel, **options):
    def shard(stage, mesh):
        for module in (*stage.blocks, stage):
            api.fully_shard(module, mesh=mesh, **options)

    return shard


def _beside_fsdp2(name, reshard):
    ours = Pipeline(name, _sharding(reshard_after_forward=reshard))
    ours.train()
    with recorded_collectives() as calls:
        ours.run(0)

    # Under zero-bubble schedules, FSDP2 itself gives gradients only if it keeps its weights.
    kept = False if name in ZERO_BUBBLE else reshard
    theirs = Pipeline(name, _sharding(fsdp2, reshard_after_forward=kept))
    gather, reduce = CountingComm(), CountingComm()
    theirs.train(steps=1)
    for module in theirs.modules.modules():
        if isinstance(module, fsdp2.FSDPModule):
            module.set_custom_all_gather(gather)
            module.set_custom_reduce_scatter(reduce)
    theirs.run(0)
    assert 0 < count(calls, "all_gather") <= gather.calls
    assert count(calls, "reduce_scatter") == reduce.calls == 3 * len(ours.own)


def test_the_list_of_schedules_is_whole():
    assert {"ScheduleGPipe", "Schedule1F1B", "ScheduleLoopedBFS", *ZERO_BUBBLE} < set(SCHEDULES)


@pytest.mark.parametrize("reshard", [None, False])
@pytest.mark.parametrize("name", SCHEDULES)
def test_one_processs_gradients_with_no_more_collectives_than_fsdp2(name, reshard):
    run_ranks(4, _beside_fsdp2, name, reshard)


def _shard_with_a_list(stage, mesh):
    for module in (*stage.blocks, [stage.norm, stage.head], stage):
        hyper_parallel.fully_shard(module, mesh=mesh)


_VARIANTS = {
    "replicas": {"shard": _sharding(), "replicate": 2},
    "buckets, and a root that reshards": {"shard": _sharding(bucket_bytes=0, reshard_after_forward=True)},
    "one unit": {"shard": lambda stage, mesh: hyper_parallel.fully_shard(stage, mesh=mesh)},
    "a list of modules": {"shard": _shard_with_a_list},
    "recomputation": {"shard": _sharding(), "make": lambda: Stage(Recomputed)},
}


def _variant(name, variant):
    Pipeline(name, **_VARIANTS[variant]).train()


@pytest.mark.parametrize("variant", _VARIANTS)
@pytest.mark.parametrize("name", ["Schedule1F1B", "ScheduleInterleavedZeroBubble"])
def test_other_ways_to_shard_a_stage(name, variant):
    run_ranks(4, _variant, name, variant)


def _many_stages(name):
    Pipeline(name, _sharding(), lambda: Stage(depth=1), per_rank=5).train(steps=2)


@pytest.mark.parametrize("name", ["ScheduleLoopedBFS", "ScheduleInterleavedZeroBubble"])
def test_stages_that_are_resharded_within_a_step(name):
    run_ranks(4, _many_stages, name)


def _evaluating_between_steps(name):
    pipeline, losses = Pipeline(name, _sharding()), []
    pipeline.train(steps=2)
    x, target = _data("eval", dist.get_rank() % 2)
    is_last = len(pipeline.reference) - 1 in pipeline.own
    with torch.no_grad(), recorded_collectives() as calls:
        pipeline.schedule.eval(*[x] * (0 in pipeline.own), target=target if is_last else None, losses=losses)
        if is_last:
            torch.testing.assert_close(torch.stack(losses).mean(), _loss(pipeline.reference(x), target))
    assert count(calls, "reduce_scatter") == 0
    pipeline.train(steps=1)


@pytest.mark.parametrize("name", ["ScheduleGPipe", "ScheduleInterleavedZeroBubble"])
def test_an_evaluation_reduces_nothing(name):
    run_ranks(4, _evaluating_between_steps, name)


def _shard_only_the_blocks(stage, mesh):
    for module in (*stage.blocks, stage.norm, stage.head):
        hyper_parallel.fully_shard(module, mesh=mesh)


def _a_stage_that_is_no_unit(name):
    pipeline = Pipeline(name, _shard_only_the_blocks)
    if name not in ZERO_BUBBLE:
        return pipeline.train(steps=1)
    # Some schedules split only a part of the backwards, so gradients that exist prove nothing.
    for param in pipeline.modules.parameters():
        param.grad = torch.zeros_like(param)
    pipeline.run(0)
    with pytest.raises(RuntimeError, match="Call fully_shard on the module that you give to PipelineStage"):
        sgd(pipeline.modules).step()


@pytest.mark.parametrize("name", ["Schedule1F1B", *ZERO_BUBBLE])
def test_a_stage_that_is_no_unit_trains_or_else_its_step_raises(name):
    run_ranks(4, _a_stage_that_is_no_unit, name)


def _resharding_in_the_loss():
    def loss(output, target):
        pipeline.modules[-1].norm.reshard()
        return _loss(output, target)

    pipeline = Pipeline("ScheduleInterleavedZeroBubble", _shard_with_a_list, loss=loss)
    pipeline.train(steps=2)


def test_a_loss_may_reshard_the_head():
    run_ranks(4, _resharding_in_the_loss)


def _meetings_besides_unsharding(depth):
    pipeline = Pipeline("ScheduleZBVZeroBubble", _sharding(), lambda: Stage(depth=depth))
    pipeline.train(steps=2)
    with recorded_meetings() as places:
        pipeline.run(0)
    return len([place for place in places if not place.startswith("the all-gather")])


def test_a_split_backward_holds_no_meeting_for_each_layer():
    assert run_ranks(4, _meetings_besides_unsharding, 1) == run_ranks(4, _meetings_besides_unsharding, 3)


def _summing_in_float32():
    policy = hyper_parallel.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    whole, split = (
        Pipeline(name, _sharding(mp_policy=policy))
        for name in ("ScheduleInterleaved1F1B", "ScheduleInterleavedZeroBubble")
    )
    whole.run(0)
    split.run(0)
    for a, b in zip(whole.modules.parameters(), split.modules.parameters(), strict=True):
        torch.testing.assert_close(a.grad.to_local(), b.grad.to_local())


def test_a_split_backward_accumulates_in_the_reduce_dtype():
    run_ranks(4, _summing_in_float32)
