"""The ranking keeps the user's batch, offers only what `train` accepts, and sums a whole run."""

import json
import shlex

import pytest

from hyper_parallel.train.config.load import load_config
from hyper_parallel.train.forecast.devices import Device, platform_to_plan_for
from hyper_parallel.train.forecast.outline import outline_model
from hyper_parallel.train.forecast.plans import Planner
from hyper_parallel.train.forecast.report import make_report
from tests.train.runs import ROOT

TINY, LLAMA = ROOT / "configs/tiny.yaml", ROOT / "configs/llama_8b.yaml"
SHORT = "model.layers=2 model.vocab_size=1024"
RAMP = "'train.global_batch_size={0: 16, 30: 64, 70: 32, 500: 128}'"


def test_256_long_sequences_on_1024_ranks_are_ranked_as_256(plan):
    words = f"{SHORT} data.seq_len=32768 train.global_batch_size=256 optimizer.name=adamw --world-size 1024"
    report = plan(LLAMA, f"{words} --device h100 --json")
    assert (report["global_batch_size"], report["mesh"]["context"], report["micro_batches"]) == (256, 4, 1)
    assert report["run"]["tokens"] == 50_000 * 256 * 32768 and "parallel.context=4" in report["warnings"][0]
    for key in ("meshes", "choices"):
        found = sorted((mesh["shard"], mesh["context"]) for mesh in report["ranking"][key])
        assert found == [(2**n, 4) for n in range(2, 11)]
    assert "To keep the batch, add parallel.context=4" in plan(LLAMA, words)


@pytest.mark.parametrize(
    ("ranks", "words", "batch"),
    [
        (16, "train.global_batch_size=8", 8),
        (16, "train.global_batch_size=24 parallel.shard=1", 24),
        (8, "train.global_batch_size=24 train.micro_batch_size=2", 24),
        (4, "train.global_batch_size=32 train.micro_batch_size=null", 32),
        (32, RAMP, 64),
        # No mesh can give each rank a part of a sequence, so the batch must grow.
        (16, "train.global_batch_size=2", 16),
        (16, "'train.global_batch_size={0: 2, 5: 32}'", 32),
    ],
)
def test_train_accepts_each_candidate_and_it_is_what_was_estimated(ranks, words, batch):
    given = ["model.layers=1", "optimizer.name=adamw", "platform=cuda", *shlex.split(words)]
    # Nothing fits, so that every context and recomputation is tried.
    device = Device(1e-4, 100, 100, 10)
    ranking = make_report(load_config(TINY, given), ranks, device).ranking
    for candidate in {*ranking.meshes, *ranking.choices, ranking.planned}:
        config = load_config(TINY, [*given, *candidate.overrides], ranks)
        assert config.train.micro_batch_size == candidate.micro_batch_size
        report = make_report(config, ranks)
        assert (report.global_batch_size, report.warnings) == (batch, ())
        assert report.memory_bytes.peak_estimate == candidate.peak_bytes_estimate


def test_each_mesh_gets_the_least_recomputation_that_fits(plan):
    words = f"--json --world-size 1 {SHORT} model.layers=8 train.micro_batch_size=8 optimizer.name=adamw"
    peaks = {
        kind: plan(LLAMA, f"{words} platform=cuda parallel.activation_checkpointing={kind}")["memory_bytes"]
        for kind in (False, "selective", True)
    }
    for kind, memory in peaks.items():
        room = 1.001 * memory["peak_estimate"] / 0.9 / 2**30
        more = f"--device h100 --memory-gib {room} parallel.activation_checkpointing=true"
        ranking = plan(LLAMA, f"{words} {more}")["ranking"]
        (best,), (own,) = ranking["choices"], ranking["meshes"]
        assert (best["activation_checkpointing"], best["fits"]) == (kind, True)
        assert own["activation_checkpointing"] is True and own == ranking["planned"]
        assert (best["days_estimate"] < own["days_estimate"]) == (kind is not True)


def test_a_larger_context_is_weighed_against_recomputation(plan):
    words = f"--json --world-size 4 {SHORT} model.layers=8 data.seq_len=32768 optimizer.name=adamw"
    full = plan(LLAMA, f"{words} platform=cuda parallel.activation_checkpointing=true")["memory_bytes"]
    room = 1.05 * full["peak_estimate"] / 0.9 / 2**30
    best, *others = plan(LLAMA, f"{words} --device h100 --memory-gib {room}")["ranking"]["choices"]
    assert best["context"] > 1 and best["activation_checkpointing"] is not True
    assert any(other["fits"] and other["context"] == 1 for other in others)


def test_a_ramp_is_the_sum_of_its_stages_and_needs_the_memory_of_its_largest(plan):
    words = "--json --world-size 16 --device a100 parallel.shard=8 train.steps=100 train.micro_batch_size=1"
    ramp = plan(TINY, f"{words} {RAMP}")
    steps = {16: 30, 64: 40, 32: 30}
    steady = {batch: plan(TINY, f"{words} train.global_batch_size={batch}") for batch in steps}
    assert ramp["memory_bytes"] == steady[64]["memory_bytes"] != steady[16]["memory_bytes"]
    assert ramp["run"]["tokens"] == 128 * (30 * 16 + 40 * 64 + 30 * 32)
    seconds = sum(
        n * steady[b]["ranking"]["planned"]["step_seconds_estimate"]["total"] for b, n in steps.items()
    )
    own = ramp["ranking"]["planned"]
    assert own["days_estimate"] == pytest.approx(seconds / 86400)
    assert own["tokens_per_second_estimate"] == pytest.approx(ramp["run"]["tokens"] / seconds)


def test_epochs_have_a_speed_but_no_days(plan):
    words = "--world-size 2 --device a100 train.steps=null train.epochs=2"
    report = plan(TINY, f"{words} --json")
    own = report["ranking"]["planned"]
    assert (report["run"]["tokens"], own["days_estimate"]) == (None, None)
    assert own["tokens_per_second_estimate"] * own["step_seconds_estimate"]["total"] == pytest.approx(
        16 * 128
    )
    assert "of unknown length" in plan(TINY, words)


def test_more_ranks_are_advised_only_if_they_can_share_the_batch(plan):
    words = (
        f"--json {SHORT} optimizer.name=adamw parallel.tensor=2 --device h100 --memory-gib 5 --world-size 2"
    )
    many, few = (plan(LLAMA, f"{words} train.global_batch_size={n}")["ranking"]["advice"] for n in (64, 1))
    assert many["world_size_that_fits"] > 2 and few["world_size_that_fits"] is None


@pytest.fixture
def mixture(tmp_path):
    pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 64,
        "moe_intermediate_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    sizes |= {"model_type": "qwen3_moe", "vocab_size": 300, "num_hidden_layers": 12, "num_experts": 32}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    (tmp_path / "run.yaml").write_text(f"model: {{hf: {tmp_path}, pretrained: false}}")
    return tmp_path / "run.yaml"


def test_a_few_layers_of_experts_stand_for_all(mixture):
    config = load_config(mixture, ["parallel.replicate=8", "parallel.shard_over_replicas=false"], 16)
    _, platform = platform_to_plan_for("cuda")
    outline = outline_model(config, platform)
    whole, scaled = (Planner(outline, platform, 0, samples).plans(config).muon for samples in (False, True))
    assert scaled != whole and max(scaled.flops_by_rank) == pytest.approx(max(whole.flops_by_rank), rel=0.1)
    sent = [sum(axis.bytes_sent for axis in muon.traffic.values()) for muon in (scaled, whole)]
    assert sent[0] == pytest.approx(sent[1], rel=0.15)
