"""An export is the trained model, says what it lacks, or is refused."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hyper_parallel.cli import main
from hyper_parallel.train.checkpoint.tensors import TensorReader
from hyper_parallel.train.errors import ConfigError, TrainError
from hyper_parallel.train.export import export
from hyper_parallel.train.export import folder as exporting
from hyper_parallel.train.models.build import open_model
from tests.train.reference import held_out_loss
from tests.train.test_fine_tuning import base, chats
from tests.train.test_models import pretrained
from tests.train.tiny_hf import CHAT_TEMPLATE, tiny_model, tiny_tokenizer

LORA = "model.lora.rank=4", "optimizer.name=adamw", "train.steps=2", "sample.tokens=0"


def said_by_export(work, name="run", dtype=None, **flags):
    said = []
    shutil.rmtree(work.path / "out", ignore_errors=True)
    export(work.path / name, work.path / "out", dtype, said.append, **flags)
    return "\n".join(said)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param("parallel.context=2", marks=pytest.mark.every_platform),
        "parallel.tensor=2 precision.param=bf16",
        "model.factory=tests.train.own_models:Toy precision.param=bf16",
    ],
)
def test_the_check_passes_an_export_and_fails_one_that_lost_a_weight(work, monkeypatch, settings):
    work.train(*settings.split(), "optimizer.lr=0.05", ranks=2)
    assert "Checked the export: on 16 tokens" in said_by_export(work, check=True)

    def with_one_reversed(tensors, file):
        key = max(key for key in tensors if key.endswith(("down_proj.weight", "linear.weight")))
        save_file(tensors | {key: tensors[key].flip(0)}, file, {"format": "pt"})

    monkeypatch.setattr(exporting, "save_safetensors", with_one_reversed)
    with pytest.raises(TrainError, match="is not the trained model"):
        said_by_export(work, check=True)


def test_a_short_lora_run_exports_both_ways_and_the_rounding_of_its_merge_is_announced(work, capsys):
    folder, model = base(work, "llama", torch.bfloat16)
    work.train(model, *LORA, "optimizer.lr=3e-4", ranks=2)
    assert "what the adapters learnt by" in (said := said_by_export(work, check=True))
    assert "--dtype fp32" in said and "Checked the export" in said
    for flags in ({"dtype": torch.float32}, {"adapter": True}):
        said = said_by_export(work, check=True, **flags)
        assert "Checked the export" in said and "Warning" not in said

    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"] *= 1.1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert main(["export", str(work.path / "run"), str(work.path / "late"), "--adapter", "--check"]) == 1
    assert "Its base model may have changed" in capsys.readouterr().err


@pytest.mark.parametrize(("family", "layer"), [("qwen3", "q_proj"), ("gpt2", "attn.c_proj")])
def test_an_adapted_head_has_the_right_loss_and_merges_beside_transposed_layers(work, family, layer):
    folder, model = base(work, family)
    tiny_model(family, tie_word_embeddings=False).save_pretrained(folder)
    settings = model, *LORA, f"model.lora.targets=[{layer},lm_head]"
    work.train(*settings)
    said_by_export(work)
    found = held_out_loss(pretrained(work.path / "out"), work.config(*settings))
    assert found == pytest.approx(work.column("val_loss")[-1], abs=1e-5)


def test_a_stage_keeps_the_scale_of_its_adapters_and_fp32_keeps_what_it_froze(work):
    _, model = base(work, "llama", torch.bfloat16)
    work.train(model, "train.steps=1", "optimizer.lr=1e-4", name="full")
    work.train(model, *LORA, f"checkpoint.init_from={work.path / 'full'}")
    said_by_export(work, dtype=torch.float32)
    trained = {"model.model.norm.weight": torch.empty(32)}
    TensorReader(work.path / "full/checkpoints/step-00000001").load(trained)
    assert torch.equal(load_file(work.path / "out/model.safetensors")["model.norm.weight"], *trained.values())
    with pytest.raises(TrainError, match="alpha was 2 times the rank"):
        work.train(
            model, *LORA, "model.lora.alpha=1", f"checkpoint.init_from={work.path / 'run'}", name="next"
        )


def stating(folder, **keys):
    """Change config.json, as to the form of transformers 4. A value of ... removes its key."""
    config = json.loads((folder / "config.json").read_text()) | keys
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))


LINEAR = {"rope_type": "linear", "factor": 8.0}
OLD_ROPE = {"rope_parameters": ..., "rope_theta": 500.0, "rope_scaling": LINEAR}
NEW_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
NO_WINDOW = {"layer_types": ..., "use_sliding_window": False, "max_window_layers": 0}


@pytest.mark.parametrize(
    ("family", "stated", "args", "expected"),
    [
        (
            "llama",
            OLD_ROPE,
            {"rope_parameters": {"rope_type": "default", "rope_theta": 9.0}},
            {"rope_type": "default", "rope_theta": 9.0},
        ),
        ("llama", OLD_ROPE, {"rope_theta": 9.0}, LINEAR | {"rope_theta": 9.0}),
        ("llama", OLD_ROPE, {"rope_scaling": None}, NEW_ROPE["rope_parameters"]),
        ("llama", NEW_ROPE, {"rope_scaling": LINEAR}, LINEAR | {"rope_theta": 500.0}),
        ("qwen3", NO_WINDOW, {"use_sliding_window": True, "sliding_window": 4}, ["sliding_attention"] * 2),
        (
            "qwen3",
            {},
            {"sliding_window": 4, "layer_types": ["sliding_attention"] * 2},
            ["sliding_attention"] * 2,
        ),
        ("qwen3", {}, {"num_hidden_layers": 1}, ["full_attention"]),
        ("gemma3", {}, {"text_config": {"layer_types": ["full_attention"] * 2}}, ["full_attention"] * 2),
    ],
)
def test_model_args_mean_the_same_to_the_run_and_its_export(work, family, stated, args, expected):
    folder, model = base(work, family)
    stating(folder, **stated)
    work.train(model, f"model.args={json.dumps(args)}", "train.steps=1", "sample.tokens=0")
    said_by_export(work)
    config = transformers.AutoConfig.from_pretrained(work.path / "out").get_text_config()
    assert config.hidden_size == 32
    assert (config.rope_parameters if family == "llama" else config.layer_types) == expected
    assert "Checked the export" in said_by_export(work, check=True)


@pytest.mark.parametrize(
    ("family", "stated", "arg"),
    [("qwen3", NO_WINDOW, "sliding_window=4"), ("llama", NEW_ROPE | {"rope_theta": 500.0}, "rope_theta=9")],
)
def test_model_args_that_the_config_would_undo_are_refused(work, family, stated, arg):
    folder, model = base(work, family)
    stating(folder, **stated)
    with pytest.raises(ConfigError, match="has no effect"):
        open_model(work.config(model, f"model.args.{arg}").model)


def test_model_args_that_would_give_an_export_that_does_not_load_are_refused(work):
    settings = base(work, "qwen3")[1], "model.args.layer_types=[full_attention]"
    with pytest.raises(ConfigError, match="would not load: .*layer_types"):
        open_model(work.config(*settings).model)


def test_a_model_may_move_but_another_in_its_place_is_refused(work):
    folder, model = base(work)
    work.train(model, "train.stop_at=1")
    moved = folder.rename(work.path / "moved")
    assert "Resuming from step 1" in work.train(f"model.hf={moved}", "train.stop_at=2")
    stating(other := moved.rename(work.path / "other"), rms_norm_eps=0.1)
    with pytest.raises(TrainError, match="has another config.json"):
        work.train(f"model.hf={other}")
    assert main(["eval", str(work.path / "run"), f"model.hf={other}"]) == 2


def test_an_adapter_on_a_base_that_an_earlier_stage_changed_is_refused(work):
    _, model = base(work)
    work.train(model, "train.steps=1", name="full")
    work.train(model, *LORA, name="adapters")
    for earlier in ("full", "adapters"):
        work.train(model, *LORA, f"checkpoint.init_from={work.path / earlier}", name=f"after-{earlier}")
        shutil.rmtree(work.path / earlier)
    assert "Checked the export" in said_by_export(work, "after-adapters", adapter=True, check=True)
    with pytest.raises(TrainError, match="checkpoint.init_from took them.*Leave out --adapter"):
        said_by_export(work, "after-full", adapter=True)
    assert not (work.path / "out").exists()
    assert "Checked the export" in said_by_export(work, "after-full", check=True)


@pytest.mark.parametrize(
    ("family", "change", "words"),
    [
        ("deepseek_v3", "moe.bias_rate=0.1", "moe.bias_rate has moved"),
        ("llama", "model.args.rms_norm_eps=0.1", "model.args.rms_norm_eps changes"),
        ("llama", "model.pretrained=false", "drawn at random"),
    ],
)
def test_an_adapter_on_a_base_that_the_run_changed_is_refused(work, family, change, words):
    work.train(base(work, family)[1], *LORA, change, "train.steps=1")
    with pytest.raises(TrainError, match=words):
        said_by_export(work, adapter=True)
    assert "Checked the export" in said_by_export(work, check=True)


@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["tied", "untied"])
def test_an_adapter_whose_vocabulary_grew_loads_as_the_export_says(work, family):
    folder, model = base(work, family)
    tokenizer = tiny_tokenizer.__wrapped__(CHAT_TEMPLATE.replace("<|end|>", "<|over|>"))
    tokenizer.add_tokens(["<|over|>"], special_tokens=True)
    tokenizer.save_pretrained(work.path / "tokenizer")
    settings = model, f"model.tokenizer={work.path / 'tokenizer'}", *chats(work), *LORA
    work.train(*settings)
    assert "Call model.resize_token_embeddings(321)" in said_by_export(work, adapter=True, check=True)
    loaded = pretrained(folder)
    loaded.resize_token_embeddings(321)
    tuned = peft.PeftModel.from_pretrained(loaded, work.path / "out")
    found = held_out_loss(tuned, work.config(*settings, "model.args.vocab_size=321"))
    assert found == pytest.approx(work.column("val_loss")[-1], abs=1e-5)
