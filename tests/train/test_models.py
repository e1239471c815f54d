import json
import math
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hyper_parallel.hsdp.init import find_blocks
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.export import export
from hyper_parallel.train.export import folder as exporting
from hyper_parallel.train.models import initial
from hyper_parallel.train.models.build import open_model
from hyper_parallel.train.models.config import ModelConfig
from hyper_parallel.train.models.hub import list_files
from hyper_parallel.train.models.initial import initial_weights
from hyper_parallel.train.models.weights import build_on_meta
from hyper_parallel.train.parallelize.tensor import plan_tensor_parallel
from hyper_parallel.train.ranks.job import Job
from tests.legs import leg_platform
from tests.ranks import cached_mesh, run_ranks
from tests.train.own_models import Toy
from tests.train.reference import held_out_loss, plain_training
from tests.train.runs import ROOT
from tests.train.tiny_hf import save_tiny_model


def pretrained(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values())
    return model


def exported(work, name="run", dtype=None):
    export(work.path / name, work.path / f"{name}-export", dtype, print)
    return work.path / f"{name}-export"


def test_a_large_model_is_built_and_planned_without_weights_or_processes():
    sizes = {"dim": 4096, "layers": 32, "heads": 32, "kv_heads": 8, "ffn_dim": 14336, "vocab_size": 128256}
    source = open_model(ModelConfig(**sizes))
    model = build_on_meta(source.construct)
    assert sum(p.numel() for p in model.parameters() if p.is_meta) == 8_030_261_248
    assert find_blocks(model) == list(model.layers)
    assert len(plan_tensor_parallel(source, model, 8)) == 32 * 7 + 1


def test_initial_weights_are_drawn_a_share_at_a_time(monkeypatch):
    monkeypatch.setattr(initial, "_PASS_ELEMENTS", 150)
    alive = []

    def construct():
        model = Toy()
        alive.append(sum(p.numel() for p in model.parameters() if not p.is_meta))
        return model

    drawn = dict(initial_weights(construct, 0))
    assert drawn.keys() == dict(Toy().named_parameters()).keys()
    assert max(alive) == 256 * 11 < sum(alive)
    assert 0.09 < drawn["embed.weight"].abs().max() <= 0.1 and drawn["frozen"].eq(0.5).all()
    assert not torch.equal(drawn["blocks.0.gain"], drawn["blocks.1.gain"])


@pytest.mark.parametrize(
    ("family", "tensor"), [("llama", 1), ("llama", 2), ("qwen3", 2), ("gpt2", 1), ("mixtral", 1)]
)
def test_fine_tuning_equals_plain_transformers_and_exports(work, family, tensor):
    original = save_tiny_model(work.path / "original", family, max_shard_size="50KB")
    settings = f"model.hf={original}", "optimizer.name=adamw", "optimizer.lr=1e-3", "moe.balance_loss=0"
    assert "no use for" not in work.train(*settings, f"parallel.tensor={tensor}", ranks=2)
    config, model = work.config(*settings), pretrained(original)
    losses, norms = plain_training(model, config)
    assert work.column("loss") == pytest.approx(losses, abs=1e-5)
    assert work.column("grad_norm") == pytest.approx(norms, rel=1e-4)
    tokens = torch.arange(32).view(2, 16)
    torch.testing.assert_close(
        pretrained(exported(work))(tokens).logits, model(tokens).logits, atol=1e-4, rtol=0
    )


def test_a_tied_bf16_model_resumes_on_one_rank_and_exports_as_it_came(work):
    original = save_tiny_model(work.path / "original", "llama", torch.bfloat16)
    settings = f"model.hf={original}", "precision.param=bf16", "optimizer.qk_clip=100"
    work.train(*settings, ranks=2)
    work.train(*settings, "train.steps=12")
    folder, config = exported(work), work.config(*settings)
    saved = load_file(folder / "model.safetensors")
    assert saved.keys() == load_file(original / "model.safetensors").keys() and "lm_head.weight" not in saved
    assert {tensor.dtype for tensor in saved.values()} == {torch.bfloat16}
    model = pretrained(folder)
    assert model.dtype == torch.bfloat16 and model.config.architectures == ["LlamaForCausalLM"]
    assert held_out_loss(model, config) == pytest.approx(work.column("val_loss")[-1], abs=1e-5)
    assert held_out_loss(model, config) < held_out_loss(pretrained(original), config) - 0.3
    tokenizers = [transformers.AutoTokenizer.from_pretrained(path) for path in (folder, original)]
    assert tokenizers[0]("the statement") == tokenizers[1]("the statement")


def test_from_scratch_uses_transformers_own_initialisation(work):
    original = save_tiny_model(work.path / "original", "gpt2")
    (original / "model.safetensors").unlink()
    with pytest.raises(TrainError, match="no weights.*model.pretrained=false"):
        work.train(f"model.hf={original}", ranks=2)
    settings = (
        f"model.hf={original}",
        "model.pretrained=false",
        "model.args.n_layer=1",
        "optimizer.name=adamw",
    )
    work.train(*settings, ranks=2)
    architecture = transformers.AutoConfig.from_pretrained(original, n_layer=1)
    torch.manual_seed(0)
    losses, _ = plain_training(
        transformers.AutoModelForCausalLM.from_config(architecture), work.config(*settings)
    )
    assert work.column("loss")[0] == pytest.approx(losses[0], abs=1e-5)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.seq_len=65", "more than the 64"),
        ("model.args.depth=3", "has no `depth`"),
        ("model.args.num_hidden_layers=3", "no values for 9 parameter.*layers.2"),
        ("model.args.intermediate_size=8", r"has the shape \(32, 48\)"),
        ("model.hf=./no-such-folder", "there is no folder"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(work, override, words):
    with pytest.raises(TrainError, match=words):
        work.train(f"model.hf={save_tiny_model(work.path / 'original', 'llama')}", override)


def test_a_model_without_a_tokenizer_trains_on_token_ids(work):
    original = save_tiny_model(work.path / "original", "llama")
    for file in original.glob("tokenizer*"):
        file.unlink()
    np.save(work.path / "ids.npy", np.arange(320))
    work.train(f"model.hf={original}", f"data.path={work.path}/ids.npy")
    assert work.column("loss")[-1] < work.column("loss")[0]
    assert not list(exported(work).glob("tokenizer*"))


def test_trusted_remote_code_trains_and_travels_with_the_export(work):
    original = save_tiny_model(work.path / "original", "llama")
    (original / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    architecture = json.loads((original / "config.json").read_text())
    (original / "config.json").write_text(
        json.dumps(architecture | {"model_type": "own", "auto_map": classes})
    )
    settings = f"model.hf={original}", "model.trust_remote_code=true"
    work.train(*settings)
    model = pretrained(exported(work), trust_remote_code=True)
    assert type(model).__name__ == "Model"
    assert held_out_loss(model, work.config(*settings)) == pytest.approx(
        work.column("val_loss")[-1], abs=1e-5
    )


def test_encoders_missing_tokenizers_and_remote_code_are_refused(tmp_path):
    def opened(architecture):
        (tmp_path / "config.json").write_text(json.dumps(architecture))
        return open_model(ModelConfig(hf=str(tmp_path))).tokenizer

    with pytest.raises(TrainError, match="not a causal language model"):
        opened({"model_type": "bert"})
    with pytest.raises(TrainError, match="model.tokenizer"):
        opened({"model_type": "gpt2"}).encode(["text"])
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'it ran')!r}, 'w')")
    with pytest.raises(TrainError, match="model.trust_remote_code=true"):
        opened({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    assert not (tmp_path / "it ran").exists()


@pytest.mark.parametrize("tied", ["false", "true"])
def test_the_built_in_decoder_exports_as_a_llama(work, monkeypatch, tied):
    monkeypatch.setattr(exporting, "FILE_BYTES", 50_000)
    settings = f"model.tie_embeddings={tied}", "model.rope_theta=50", "optimizer.lr=0.05"
    work.train(*settings, ranks=2)
    folder = exported(work)
    assert len(list(folder.glob("*.safetensors"))) > 1
    loss = held_out_loss(pretrained(folder), work.config(*settings))
    assert loss == pytest.approx(work.column("val_loss")[-1], abs=1e-5)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(folder), "a b\n\x00é字 \xad"
    assert tokenizer(text)["input_ids"] == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text


def test_a_users_own_model_exports_its_state_dict(work):
    settings = [f"model.factory={ROOT}/tests/train/own_models.py:Toy", "checkpoint.every=2"]
    work.train(*settings, ranks=2)
    (work.path / "out").mkdir()
    export(work.path / "run/checkpoints/step-00000002", work.path / "out", None, print)
    model = Toy()
    report = model.load_state_dict(load_file(work.path / "out/model.safetensors"), strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["head.weight"], [])
    assert held_out_loss(model, work.config(*settings)) == pytest.approx(work.column("val_loss")[0], abs=1e-5)
    with pytest.raises(TrainError, match="not an empty folder"):
        export(work.path / "run", work.path / "out", None, print)
    with pytest.raises(TrainError, match="not the output_dir of a run"):
        export(work.path / "out", work.path / "other", None, print)


def _draw_together(shape):
    job, runs = Job(leg_platform(), cached_mesh(*shape)), []

    def construct():
        model = Toy()
        runs.append(any(not p.is_meta for p in model.parameters()))
        return model

    with mock.patch.object(initial, "_PASS_ELEMENTS", 100):
        together = {name: weight.cpu() for name, weight in initial_weights(construct, 3, job)}
        drawn_here = sum(runs)
        torch.testing.assert_close(together, dict(initial_weights(construct, 3)), atol=0, rtol=0)
    return drawn_here, sum(runs) - drawn_here


@pytest.mark.every_platform
@pytest.mark.parametrize("shape", [(1, 2, 1), (2, 2, 1), (2, 1, 2)])
def test_each_share_is_drawn_by_one_rank_with_the_values_of_one_process(shape):
    drawn, shares = zip(*run_ranks(math.prod(shape), _draw_together, shape), strict=True)
    assert sum(drawn) == shares[0] > 2 and max(drawn) <= 1 + shares[0] // len(drawn)


def test_a_file_that_does_not_download_is_not_left_out_in_silence(tmp_path, monkeypatch):
    def download(name, filename, revision):
        if filename == "LICENSE":
            raise OSError("The connection broke.")
        (tmp_path / filename).touch()
        return tmp_path / filename

    def unreachable(name, revision):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda name, revision: ["config.json", "LICENSE"])
    with pytest.raises(OSError, match="connection broke"):
        list_files("org/model", None, bool)
    monkeypatch.setattr("huggingface_hub.list_repo_files", unreachable)
    with pytest.warns(UserWarning, match="cached files only"):
        assert list(list_files("org/model", None, bool)) == ["config.json"]
