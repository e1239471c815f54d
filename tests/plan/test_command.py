"""`hyper-parallel plan`, as a user meets it."""

import cProfile
import json
import os
import pstats
import subprocess
import sys

import pytest
import torch

from hyper_parallel.cli import main
from hyper_parallel.train.config.load import load_config
from hyper_parallel.train.forecast.report import make_report
from hyper_parallel.train.models.build import open_model
from tests.train.runs import ROOT

TINY, LLAMA = ROOT / "configs/tiny.yaml", ROOT / "configs/llama_8b.yaml"
# Llama's width with few layers, which is quicker to build.
SHORT = "model.layers=4 model.vocab_size=1024"
DEVICE = "--memory-gib 80 --tflops 400 --link-gb-per-s 200 --network-gb-per-s 20"


def test_8b_on_1024_ranks_takes_under_2_gb():
    words = ["-m", "hyper_parallel", "plan", str(LLAMA), "--world-size", "1024", "--json", "--device", "h100"]
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, cwd=ROOT) as process:
        report = json.load(process.stdout)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    assert usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) < 2e9
    assert (report["format_version"], report["parameter_count"]) == (1, 8_030_261_248)
    assert (len(report["muon"]["owners"]), report["muon"]["idle_ranks"]) == (32 * 7, 1024 - 32 * 7)
    meshes = report["ranking"]["meshes"]
    assert sorted((m["shard"], m["replicate"]) for m in meshes) == [(2**n, 1024 >> n) for n in range(11)]
    times = [mesh["step_seconds_estimate"]["total"] for mesh in meshes if mesh["fits"]]
    assert times == sorted(times) and meshes[0]["fits"] and report["ranking"]["advice"] is None
    # Sharded over the replicas, even one shard fits.
    assert all(mesh["fits"] for mesh in meshes)


def test_on_one_level_an_unsharded_8b_does_not_fit(plan):
    report = plan(LLAMA, "--json --world-size 8 --device h100 parallel.shard_over_replicas=false")
    # Its fp32 weights, gradients and momentum alone take 90 GiB.
    assert [(mesh["shard"], mesh["fits"]) for mesh in report["ranking"]["meshes"]][-1] == (1, False)


@pytest.mark.parametrize("shard", ["null", "8"])
def test_the_work_grows_no_faster_than_the_ranks(shard):
    def calls(ranks):
        with cProfile.Profile() as profile:
            make_report(config, ranks)
        return pstats.Stats(profile).total_calls

    config = load_config(LLAMA, [*SHORT.split(), f"parallel.shard={shard}"])
    make_report(config, 8)
    few, small, large = calls(8), calls(1024), calls(16384)
    # With 8 shards nothing grows at all, and the first difference may be negative: allow a call per rank.
    assert large - small <= 16 * max(small - few, 1024)


@pytest.mark.parametrize(("name", "device"), [("cuda", "h100"), ("ascend", "910b")])
def test_a_node_config_plans_without_its_hardware_or_data(plan, name, device):
    config, words = ROOT / f"configs/{name}_node.yaml", "--world-size 8 --json data.path=/not/here"
    report = plan(config, f"{words} precision.param=auto")
    assert (report["platform"], report["compute_dtype"], report["warnings"]) == (name, "bfloat16", [])
    meshes = plan(config, f"{words} --device {device}")["ranking"]["meshes"]
    assert next(mesh["fits"] for mesh in meshes if mesh["shard"] == 8)


def test_the_tables_name_every_figure(plan):
    text = plan(TINY, "--world-size 8 --device A100 parallel.replicate=2 parallel.tensor=2")
    rows = [" ".join(line.split()) for line in text.splitlines()]
    for start in (
        *("parameters", "gradients", "optimizer state", "gathered units", "communication buffers"),
        *("Muon's scratch", "replicate gradients", "shard weights", "shard all", "tensor muon"),
        *("TFLOP per owner", "imbalance", "idle ranks", "buckets", "schedule"),
        *("Run 200 steps", "Speed about", "Disk about", "peak of a host of 8", "metadata to resume"),
        *("The fastest that fits: parallel.replicate=", "Assumptions", "Sources for a100", "- assumed"),
    ):
        assert any(row.startswith(start) for row in rows), start
    assert [row.endswith("estimate") for row in rows if "activations" in row] == [True, True]


def test_json_is_alone_even_if_the_model_prints(plan):
    words = "model.factory=tests.plan.models:Awkward model.args.loud=true optimizer.name=adamw"
    report = plan(TINY, f"--json --world-size 1 {words}")
    assert (report["muon"], report["ranking"], report["traffic"]) == (None, None, [])


def test_it_says_when_the_budget_makes_muon_serial(plan):
    words = f"--world-size 8 {SHORT} optimizer.pipeline."
    assert "overlapped" in plan(LLAMA, f"{words}memory_budget_bytes=4e9")
    assert "serial, forced by" in plan(LLAMA, f"{words}memory_budget_bytes=4e8")
    muon = plan(LLAMA, f"--json {words}overlap=false")["muon"]
    assert muon["serial"] and not muon["serial_for_budget"]


def test_a_slow_network_keeps_the_shards_within_a_node(plan):
    def best(more):
        words = f"--json --world-size 64 {SHORT} {DEVICE} --network-gb-per-s 0.5 {more}"
        return plan(LLAMA, words)["ranking"]["meshes"][0]["shard"]

    one_level = "parallel.shard_over_replicas=false"
    assert (best(one_level), best(f"{one_level} --devices-per-node 4")) == (8, 4)
    # On two levels, all meshes whose shards stay within a node send the same between nodes.
    assert best("") <= 8 and best("--devices-per-node 4") <= 4


def test_one_rank_takes_its_flops_over_its_rate(plan):
    report = plan(TINY, f"--json --world-size 1 {DEVICE} --compute-efficiency 0.25 optimizer.name=adamw")
    matrices = 4 * 128 * (2 * 128 + 2 * 64 + 3 * 384) + 128 * open_model(load_config(TINY).model).vocab_size
    flops = 16 * 128 * (6 * matrices + 12 * 4 * 128 * 128)
    assert report["ranking"]["meshes"][0]["step_seconds_estimate"]["total"] == pytest.approx(flops / 100e12)


def test_the_advice_works_when_it_is_followed(plan):
    words = f"--world-size 2 {SHORT} model.layers=8 train.micro_batch_size=2 --device h100 --memory-gib 12"
    ranking = plan(LLAMA, f"{words} --json")["ranking"]
    advice, least = ranking["advice"], min(mesh["peak_bytes_estimate"] for mesh in ranking["meshes"])
    assert not any(mesh["fits"] for mesh in ranking["meshes"])
    assert advice["short_by_bytes"] == least - int(0.9 * 12 * 2**30) > 0
    overrides = [change["override"] for change in advice["changes"]]
    assert advice["changes_suffice"] and len(overrides) > 1
    for some, fits in ((overrides, True), (overrides[:-1], False)):
        assert plan(LLAMA, f"{words} --json {' '.join(some)}")["ranking"]["meshes"][0]["fits"] is fits
    assert all(part in plan(LLAMA, words) for part in ("No mesh fits", "make it fit", *overrides))
    assert "are not enough" in plan(LLAMA, f"{words} --memory-gib 1")


def test_it_finds_the_world_size_that_fits(plan):
    words = f"--json {SHORT} --device h100 --memory-gib 9 --world-size"
    enough = plan(LLAMA, f"{words} 1")["ranking"]["advice"]["world_size_that_fits"]
    assert plan(LLAMA, f"{words} {enough}")["ranking"]["advice"] is None
    assert plan(LLAMA, f"{words} {enough // 2}")["ranking"]["advice"] is not None


def test_more_ranks_are_advised_where_each_ranks_share_is_its_micro_batch(plan):
    words = "--json train.global_batch_size=64 train.micro_batch_size=null --device h100 --memory-gib 0.05"
    enough = plan(TINY, f"{words} --world-size 2")["ranking"]["advice"]["world_size_that_fits"]
    assert enough and plan(TINY, f"{words} --world-size {enough}")["ranking"]["advice"] is None


def test_frozen_weights_are_planned_in_the_dtype_that_auto_means(plan):
    words = "--json --world-size 2 --device h100 model.freeze=layers precision.param"
    auto, bf16, fp32 = (plan(TINY, f"{words}={dtype}")["checkpoint"] for dtype in ("auto", "bf16", "fp32"))
    assert auto == bf16 and auto["tensor_bytes"] < fp32["tensor_bytes"]


def test_a_batch_too_small_for_the_ranks_grows_with_a_warning(plan):
    report = plan(TINY, "--json --world-size 64")
    assert report["global_batch_size"] == 64 and "train.global_batch_size=64" in report["warnings"][0]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_activations_estimate_is_near_what_autograd_keeps(dtype):
    config = load_config(TINY, [f"precision.param={dtype}", "train.global_batch_size=1"])
    model = open_model(config.model).construct().to(torch.float32 if dtype == "fp32" else torch.bfloat16)
    kept, tokens = set(), torch.zeros(1, config.data.seq_len, dtype=torch.long)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.untyped_storage()), lambda _: None):
        torch.nn.functional.cross_entropy(model(tokens)[0].float(), tokens[0])
    measured = sum(storage.nbytes() for storage in kept - {p.untyped_storage() for p in model.parameters()})
    assert make_report(config, 1).memory_bytes.activations_estimate == pytest.approx(measured, rel=0.25)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "--world-size"),
        ("--world-size 0", "whole number"),
        ("--world-size 1000000000000", "at most"),
        ("--world-size 3", "train.global_batch_size=15 or 18"),
        ("--world-size 8 parallel.shard=3", "does not fit 8"),
        ("--world-size 1 parallel.tensor=2", "does not fit 1"),
        ("--world-size 8 parallel.tensor=8", "must divide the query and key heads"),
        ("--world-size 8 parallel.shrad=2", "parallel.shard"),
        ("--world-size 8 platform=tpu", "no platform 'tpu'"),
        ("--world-size 8 optimizer.ns_steps=100", "ns_steps"),
        ("--world-size 8 optimizer.muon_params=norm.weight", "norm.weight"),
        ('--world-size 8 optimizer.views={"*.q_proj.weight":{"split":[1,2]}}', "splits 3 rows"),
        ("--world-size 8 --device z80", "h100"),
        ("--world-size 8 --memory-gib 80", "--tflops, --link-gb-per-s, --network-gb-per-s"),
        ("--world-size 8 --device h100 --tflops nan", "above 0"),
        ("--world-size 8 --device h100 --memory-gib 80GB", "above 0"),
        ("--world-size 8 --device h100 --link-efficiency 70", "up to 1"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(capsys, words, message):
    try:
        code = main(["plan", str(TINY), "--json", *words.split()])
    except SystemExit as exit:
        code = exit.code
    output = capsys.readouterr()
    assert code and not output.out
    assert message in output.err and "Traceback" not in output.err


def test_each_kind_of_recomputation_has_its_memory_and_its_time(plan):
    def forecast(kind):
        words = (
            f"--world-size 8 --json {DEVICE} model.vocab_size=1024 parallel.activation_checkpointing={kind}"
        )
        report = plan(LLAMA, f"{words} parallel.shard=8")
        compute = report["ranking"]["meshes"][0]["step_seconds_estimate"]["compute"]
        return report["memory_bytes"]["activations_estimate"], compute

    (plain, quick), (selective, as_quick), (least, slow) = map(forecast, ("false", "selective", "true"))
    # In bf16: the outputs of q, k, v, attention, o, gate, up and down. In fp32: a number for each head.
    kept = 2 * (4096 + 1024 + 1024 + 4096 + 4096 + 14336 + 14336 + 4096) + 4 * 32
    assert least < 0.1 * plain and selective - least == 32 * 4096 * kept
    assert quick == as_quick == pytest.approx(0.75 * slow, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "bytes_per_pair"),
    [
        ({}, 0),
        ({"attention_dropout": 0.1}, 2),
        ({"attn_implementation": "eager"}, 4 * 6),
    ],
    ids=["kernel", "mask", "scores"],
)
def test_attention_of_length_squared_is_counted_and_announced(plan, tmp_path, settings, bytes_per_pair):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "vocab_size": 8} | sizes | settings)
    )
    (tmp_path / "run.yaml").write_text("precision: {param: bf16}\ntrain: {global_batch_size: 1}")
    short, long = (
        plan(tmp_path / "run.yaml", f"--world-size 1 --json model.hf={tmp_path} data.seq_len={length}")
        for length in (512, 1024)
    )
    beyond_linear = (
        long["memory_bytes"]["activations_estimate"] - 2 * short["memory_bytes"]["activations_estimate"]
    )
    assert beyond_linear == 3 * bytes_per_pair * (1024**2 - 2 * 512**2)
    assert any("length²" in warning for warning in long["warnings"]) == bool(bytes_per_pair)
