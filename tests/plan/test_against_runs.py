"""On every rank of real jobs, the plan's state bytes, collectives and bytes sent are the measured ones."""

import multiprocessing

import pytest
import torch.distributed as dist

from benchmarks.replay import fake_job, narrow_config, start_trainer
from hyper_parallel.train.config.load import load_config
from hyper_parallel.train.forecast.report import make_report
from hyper_parallel.train.ranks.job import Job
from tests.legs import leg_platform
from tests.plan.measured import differences, measure_step
from tests.ranks import cached_mesh, run_ranks
from tests.train.runs import Workspace

BROADCAST = "optimizer.pipeline.transport=gather_broadcast"
TWO_LEVELS = "parallel.replicate=2 parallel.shard_over_replicas=true"
BUCKETS = "optimizer.pipeline.max_bucket_matrices=3"
ACCUMULATE = "train.micro_batch_size=1 train.global_batch_size=16"
AWKWARD = "model.factory=tests.plan.models:Awkward"
BF16 = "precision.param=bf16 optimizer.newton_schulz.dtype=bf16"
# Its feed-forward matrices are large enough to be gathered one by one.
WIDE = "model.dim=128 model.ffn_dim=2052 model.layers=1 optimizer.ns_steps=1"
# So they are on an accelerator.
WIDER = "model.dim=128 model.ffn_dim=16384 model.layers=1 optimizer.name=adamw precision.param=fp32"


def _compare(file, overrides):
    platform, world_size = leg_platform(), dist.get_world_size()
    config = load_config(file, [*overrides, f"platform={platform.name}"], world_size)
    mesh = cached_mesh(config.parallel.replicate, config.parallel.shard, config.parallel.tensor)
    measured = measure_step(start_trainer(config, Job(platform, mesh)))
    assert measured.collectives
    return differences(make_report(config, world_size, rank=dist.get_rank()), measured)


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (2, ""),
        pytest.param(2, f"{ACCUMULATE} {BUCKETS}", marks=pytest.mark.every_platform),
        (2, f"parallel.replicate=2 {ACCUMULATE} {BROADCAST}"),
        (2, f"{TWO_LEVELS} {BROADCAST} parallel.offload=true"),
        pytest.param(2, f"{TWO_LEVELS} {WIDER} {ACCUMULATE}", marks=pytest.mark.every_platform),
        (4, f"parallel.replicate=2 parallel.shard_over_replicas=false {ACCUMULATE}"),
        (2, f"{WIDE} parallel.bucket_bytes=2000000"),
        pytest.param(2, f"{WIDER} parallel.bucket_bytes=20000000", marks=pytest.mark.every_platform),
        (2, "optimizer.name=adamw parallel.reshard_after_forward=false model.tie_embeddings=true"),
        (2, f"{BF16} precision.reduce=bf16 parallel.activation_checkpointing=true {ACCUMULATE}"),
        (2, "parallel.offload=true parallel.bucket_bytes=0 model.layers=3"),
        (2, "parallel.tensor=2 model.vocab_size=260"),
        (4, f"{BROADCAST} {BUCKETS} model.layers=3 optimizer.pipeline.memory_budget_bytes=100000"),
        (4, f"parallel.replicate=2 {ACCUMULATE} parallel.reshard_after_forward=false {BF16}"),
        (4, f"parallel.replicate=2 {AWKWARD} optimizer.normuon=true optimizer.clip_norm=0.1 {ACCUMULATE}"),
        (4, f"{AWKWARD} {BROADCAST} parallel.bucket_bytes=1000"),
        (4, f"parallel.tensor=2 {BROADCAST} optimizer.qk_clip=100 optimizer.clip_norm=0.1"),
        (8, "model.dim=24 model.ffn_dim=50"),
        (8, f"parallel.replicate=2 {ACCUMULATE} {BROADCAST} optimizer.normuon=true"),
        (8, f"parallel.replicate=2 parallel.tensor=2 model.vocab_size=260 model.ffn_dim=50 {BUCKETS}"),
    ],
)
def test_the_plan_is_what_a_step_does(tmp_path, ranks, overrides):
    workspace = Workspace(tmp_path)
    found = run_ranks(ranks, _compare, workspace.file, workspace.overrides(*overrides.split()))
    assert found == [{}] * ranks


@pytest.mark.parametrize(
    ("family", "overrides"), [("qwen3", "parallel.tensor=2"), ("mixtral", ""), ("gpt2", "")]
)
def test_so_it_is_for_hugging_face_models(tmp_path, family, overrides):
    pytest.importorskip("transformers")
    from tests.train.tiny_hf import save_tiny_model

    workspace, model = Workspace(tmp_path), f"model.hf={save_tiny_model(tmp_path / family, family)}"
    assert run_ranks(2, _compare, workspace.file, workspace.overrides(model, *overrides.split())) == [{}, {}]


def _replay(replicate, shard, rank, cache_dir):
    config = narrow_config(replicate, shard, cache_dir, "model.layers=2")
    with fake_job(replicate, shard, rank) as job:
        measured = measure_step(start_trainer(config, job))
    return differences(make_report(config, replicate * shard, rank=rank), measured), measured.collectives


@pytest.mark.parametrize(("replicate", "shard", "rank"), [(16, 64, 0), (1, 1024, 1023)])
def test_one_rank_of_1024_replays_as_planned(tmp_path, replicate, shard, rank):
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        found, collectives = pool.apply_async(_replay, (replicate, shard, rank, str(tmp_path))).get(240)
    assert found == {}
    assert collectives["shard"] and bool(collectives["replicate"]) == (replicate > 1)


def _totals(file, overrides):
    platform = leg_platform()
    config = load_config(file, [*overrides, f"platform={platform.name}"], dist.get_world_size())
    parallel, report = config.parallel, make_report(config, dist.get_world_size(), rank=dist.get_rank())
    job = Job(platform, cached_mesh(parallel.replicate, parallel.shard, 1), parallel.expert, parallel.context)
    measured = measure_step(start_trainer(config, job))
    found = differences(report, measured)
    exact = {
        key: pair
        for key, pair in found.items()
        if key.startswith(("memory", "meetings")) and "gath" not in key
    }
    planned = [sum(vars(traffic)[key] for traffic in report.traffic) for key in ("collectives", "bytes_sent")]
    return exact, planned, [measured.collectives.total(), measured.bytes_sent.total()]


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (2, "parallel.context=2"),
        (2, "parallel.expert=2"),
        (4, "parallel.expert=2 parallel.context=2"),
        (4, f"parallel.expert=2 {TWO_LEVELS}"),
        (2, "parallel.expert=2 parallel.context=2 parallel.activation_checkpointing=selective"),
    ],
)
def test_so_it_is_with_experts_and_sequences_divided(tmp_path, ranks, overrides):
    from tests.train.tiny_hf import save_tiny_model

    workspace, model = Workspace(tmp_path), f"model.hf={save_tiny_model(tmp_path / 'model', 'qwen3_moe')}"
    results = run_ranks(ranks, _totals, workspace.file, workspace.overrides(model, *overrides.split()))
    for exact, (count, sent), (real_count, real_sent) in results:
        # The plan takes routing to be even, and leaves out the sum of the routers' counts over a sequence.
        assert exact == {} and count == real_count - ("context" in overrides)
        assert sent == pytest.approx(real_sent, rel=0.15)
