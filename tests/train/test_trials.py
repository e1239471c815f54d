"""A model trains as it would on each row alone, or is refused. Runs that began otherwise say so."""

import contextlib
import json
import re
from unittest import mock

import pytest
import torch
import transformers

from hyper_parallel.parallel import ContextParallel
from hyper_parallel.train.checkpoint.tensors import TensorReader
from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.data.corpus import open_corpus
from hyper_parallel.train.data.tokenizer import ByteTokenizer
from hyper_parallel.train.errors import ConfigError, TrainError
from hyper_parallel.train.models import trials
from hyper_parallel.train.models.abilities import Abilities, Needs
from hyper_parallel.train.models.build import open_model
from hyper_parallel.train.models.config import ModelConfig
from hyper_parallel.train.models.hf import HfModel
from hyper_parallel.train.run import trainer
from hyper_parallel.train.versions import Rules
from tests.optim.families import model_of, tiny_config
from tests.ranks import cached_mesh, run_ranks
from tests.train import sweep
from tests.train.own_models import Leaky
from tests.train.reference import corpus_of, mean_loss, plain_training, rows_at
from tests.train.runs import ROOT
from tests.train.test_fine_tuning import ADAMW, base, weights_in
from tests.train.test_models import exported, pretrained
from tests.train.tiny_hf import tiny_model

LEAKY = "tests.train.own_models:Leaky"


def saved(work, family, dtype=torch.float32, **changes):
    config = sweep.with_low_limits(tiny_config(family, **changes))
    sweep.with_strong_weights(model_of(config)).to(dtype).save_pretrained(work.path / "base")
    return work.path / "base"


def rows(work, lengths):
    """Rows of token ids, whose labels mask nothing."""
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randint(3, 190, (length + 1,), generator=generator).tolist() for length in lengths)
    lines = (json.dumps({"input_ids": row, "labels": row}) + "\n" for row in drawn)
    (work.path / "rows.jsonl").write_text("".join(lines))
    return (
        f"data.path={work.path / 'rows.jsonl'}",
        *["data.seq_len=64", "data.validation_fraction=0", "train.global_batch_size=4", "train.steps=2"],
        "moe.balance_loss=0",
        *ADAMW,
    )


def tried(needs, **model):
    return trials.run_trials(open_model(ModelConfig(**model)), needs, torch.device("cpu"), None)


def assert_trained_as(work, model, *settings):
    losses, norms = plain_training(model, work.config(*settings))
    assert work.column("loss") == pytest.approx(losses, abs=1e-5)
    assert work.column("grad_norm") == pytest.approx(norms, rel=1e-4)


def test_a_leak_of_any_size_fails():
    def obstacle(**args):
        return tried(Needs(64, True, True), factory=LEAKY, args=args).packing_obstacle

    assert obstacle() is None
    assert obstacle(from_before=1e-12) == "a row's logits depend on the row before it"
    with pytest.raises(ConfigError, match="model.factory: .* is not causal"):
        obstacle(from_later=1e-12)


def test_an_encoder_is_refused_unless_it_is_made_a_decoder(tmp_path):
    tiny_config("bert-generation").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="model.hf: .* is not causal.*model.args.is_decoder=true"):
        tried(Needs(64), hf=str(tmp_path))
    tried(Needs(64), hf=str(tmp_path), args={"is_decoder": True})


def test_the_trials_cross_the_limits_of_the_run_on_a_small_copy_of_a_large_model(tmp_path):
    # Llama 4 Scout has 108 billion parameters, and scales its queries from position 8,191 on.
    transformers.AutoConfig.for_model("llama4_text", num_hidden_layers=4).save_pretrained(tmp_path)
    sizes, build = [], trials.build_stand_in

    def watched(*arguments):
        model = build(*arguments)
        sizes.append(sum(weight.numel() for weight in model.parameters()))
        return model

    with mock.patch.object(trials, "build_stand_in", watched):
        assert tried(Needs(4096, True, True, split=True), hf=str(tmp_path)).packing_obstacle is None
        assert tried(Needs(8192, True, True), hf=str(tmp_path)).packing_obstacle
        with pytest.raises(ConfigError, match="parallel.context: .* cannot be split.*Set it to 1"):
            tried(Needs(2**17, split=True), hf=str(tmp_path))
    assert len(sizes) == 3 and max(sizes) < 5e6


@pytest.mark.parametrize(
    ("family", "change", "name"),
    [("apertus", {}, "mlp.act_fn.alpha"), ("phi", {"qk_layernorm": True}, "_layernorm")],
)
def test_a_parameter_that_the_tensor_parallel_plan_overlooks_is_refused(work, family, change, name):
    folder, model = base(work, family)
    tiny_model(family, **change).save_pretrained(folder)
    with pytest.raises(TrainError, match=f"parallel.tensor: .*{name}.* between its split layers"):
        work.train(model, "parallel.tensor=2", ranks=2)
    work.train(
        model,
        "parallel.tensor=2",
        "model.freeze=[act_fn]" if family == "apertus" else "model.freeze=['?_layernorm']",
        "train.steps=1",
        ranks=2,
    )


def _split_in_the_library():
    context = ContextParallel(cached_mesh()["shard"])
    model = sweep.with_strong_weights(model_of(tiny_config("llama4_text", floor_scale=16)))
    tokens = torch.arange(3, 19)[None]
    whole = model(tokens[:, :14]).logits
    context.apply(model)
    torch.testing.assert_close(model(tokens[:, :14]).logits, context.stretch(whole))
    with pytest.raises(ValueError, match="shorter than its floor_scale of 16"):
        model(input_ids=tokens)


def test_the_library_refuses_to_split_a_scale_that_goes_by_place():
    run_ranks(2, _split_in_the_library)


def test_a_small_leak_of_state_leads_to_padding(work):
    folder = saved(work, "granitemoehybrid", residual_multiplier=0.22)
    settings = f"model.hf={folder}", *rows(work, [20, 9, 30, 14] * 2)
    assert "so each is padded: when packed, a row's logits depend" in work.train(*settings, ranks=2)
    assert_trained_as(work, pretrained(folder), *settings, "data.packing=false")


@pytest.mark.every_platform
def test_padding_that_would_select_the_long_rotary_factors_is_trimmed(work):
    folder = saved(work, "phi3", rope_parameters=dict(sweep.LONG_ROPE))
    # The long factors begin after 16 tokens. The ranks get unequal numbers of rows, of unequal lengths.
    settings = f"model.hf={folder}", *rows(work, [12, 12, 12, 30, 16, 17, 5, 12]), "data.shuffle=false"
    assert "cannot take padding, so it is trimmed" in work.train(*settings, ranks=2)
    assert_trained_as(work, pretrained(folder), *settings, "data.packing=false")


def test_a_trial_that_fails_on_one_rank_stops_all_and_shows_why(work):
    settings = f"model.factory={LEAKY}", "model.args.failing_rank=1", *rows(work, [9] * 8)
    with pytest.raises(TrainError, match="rank 0, none; on rank 1, .*ZeroDivisionError: this host has"):
        work.train(*settings, ranks=2)


def test_rows_whose_labels_mask_nothing_stay_whole_unless_the_run_began_by_joining_them(work):
    rows(work, [40, 40, 40])
    config = DataConfig(path=str(work.path / "rows.jsonl"), cache_dir=str(work.path / "cache"), seq_len=64)
    new, old = (open_corpus(config, ByteTokenizer(), 256, 0, print, Rules(version)) for version in (3, 2))
    assert new.isolates and [row.tokens for row in rows_at(new, 0, len(new))] == [40] * len(new)
    assert not old.isolates and rows_at(old, 0, 1)[0].tokens > 40


@contextlib.contextmanager
def without_trials():
    with mock.patch.object(trainer, "try_model", lambda *_: Abilities(attention_obstacle="it is untried")):
        yield


def test_a_run_that_began_with_a_leak_goes_on_without_it_from_the_same_place_and_says_so(work):
    settings = f"model.factory={LEAKY}", "model.args.from_before=0.5", *rows(work, [20, 9, 30, 14] * 8)
    settings += ("optimizer.lr=0", "optimizer.weight_decay=0")
    work.train(*settings, "train.steps=1", within=without_trials)
    output = work.train(*settings, ranks=2)
    assert "now keeps packed rows apart" in output and "losses may differ" in output
    assert "losses may differ" not in work.train(*settings, "train.steps=3")

    model, corpus = Leaky(from_before=0.5), corpus_of(work.config(*settings))
    model.load_state_dict(weights_in(exported(work)))
    first, *later = (mean_loss(model, rows_at(corpus, 4 * step, 4)).item() for step in range(3))
    assert abs(work.column("loss")[0] - first) > 1e-3
    assert work.column("loss")[1:] == pytest.approx(later, abs=1e-5)


def test_a_run_that_began_with_padding_keeps_it(work):
    settings = f"model.factory={LEAKY}", *rows(work, [20, 9, 30, 14] * 4)
    work.train(*settings, "data.packing=false", name="unbroken")
    work.train(*settings, "train.steps=1", within=finding_an_obstacle)
    assert "began with one row in each sequence" in work.train(*settings)
    assert work.column("loss") == pytest.approx(work.column("loss", "unbroken"), abs=1e-5)


@contextlib.contextmanager
def finding_an_obstacle():
    found = Abilities(attention_obstacle="it is untried", packing_obstacle="it seemed to leak")
    with mock.patch.object(trainer, "try_model", lambda *_: found):
        yield


@contextlib.contextmanager
def rounding_everything():
    with mock.patch.object(HfModel, "kept_in_fp32", lambda *_: frozenset()):
        yield


@pytest.mark.parametrize("tuning", [[], ["model.lora=true"]], ids=["full", "lora"])
def test_what_transformers_keeps_in_fp32_is_not_rounded(work, tuning):
    folder = saved(work, "ernie4_5_moe", torch.bfloat16, moe_intermediate_size=16, moe_k=2)
    model = pretrained(folder)
    for name, bias in model.named_parameters():
        if name.endswith("correction_bias"):
            bias.data = torch.tensor([[8, 8, 8, 8, 8.03, 8.03]])
    model.save_pretrained(folder)
    settings = f"model.hf={folder}", *rows(work, [64] * 4), "precision.param=bf16", *tuning
    settings += ("optimizer.lr=0", "optimizer.weight_decay=0", "train.global_batch_size=2")
    work.train(*settings, "train.steps=1", within=rounding_everything, ranks=2)
    assert "now computes in fp32 what transformers keeps so" in work.train(*settings, ranks=2)

    corpus = corpus_of(work.config(*settings))
    right = [mean_loss(pretrained(folder), rows_at(corpus, 2 * step, 2)).item() for step in range(2)]
    rounded, corrected = work.column("loss")
    assert corrected == pytest.approx(right[1], abs=1e-5) and abs(rounded - right[0]) > 1e-4


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("ernie4_5_moe", {"moe_k": 2}),
        ("afmoe", {}),
        ("deepseek_v4", {"num_hidden_layers": 2, "mlp_layer_types": ["hash_moe", "moe"]}),
    ],
)
def test_routing_biases_move_and_the_next_step_uses_them(work, family, changes):
    folder = saved(work, family, **changes)
    settings = f"model.hf={folder}", *rows(work, [64] * 4), "optimizer.lr=0", "moe.bias_rate=0.25"
    work.train(*settings, "checkpoint.every=1", ranks=2)
    model, reader = pretrained(folder), TensorReader(work.path / "run/checkpoints/step-00000001")
    biases = {
        key: value for key, value in model.state_dict().items() if re.search("(correction|expert)_bias", key)
    }
    moved = {f"model.{key}": torch.empty_like(value) for key, value in biases.items()}
    reader.load(moved)
    for (name, bias), after in zip(biases.items(), moved.values(), strict=True):
        assert set(((after - bias) / 0.25).round(decimals=3).flatten().tolist()) - {0} == {-1, 1}, name
        bias.copy_(after)
    first, second = work.column("loss")
    right = mean_loss(model, rows_at(corpus_of(work.config(*settings)), 4, 4)).item()
    assert second == pytest.approx(right, abs=1e-5) and abs(second - first) > 1e-4


def test_lora_leaves_out_a_router_that_returns_its_choices(work):
    settings = f"model.hf={saved(work, 'phimoe')}", *rows(work, [20] * 4), "model.lora=true"
    work.train(*settings, "optimizer.lr=1e-2")
    assert work.column("loss")[1] < work.column("loss")[0]
    with pytest.raises(TrainError, match="model.lora.targets: .*router returns more than its product"):
        work.train(*settings, "model.lora=", "model.lora.targets=router", name="named")


@pytest.mark.slow
@pytest.mark.every_family
@pytest.mark.timeout(2800)
def test_every_causal_family_is_right_or_refused_as_the_manual_says(work):
    outcomes = sweep.sweep(work, timeout=1400)
    for family, by_kind in outcomes.items():
        for kind, outcome in by_kind.items():
            is_refused = re.match(r"refused: (model\.hf|parallel\.context): .{20}", outcome)
            assert is_refused or outcome.partition(":")[0] in sweep.RIGHT, (family, kind, outcome)
    assert sweep.report(outcomes) in (ROOT / "docs/models.md").read_text(), sweep.report(outcomes)
