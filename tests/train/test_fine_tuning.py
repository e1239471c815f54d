import json
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from hyper_parallel.train.checkpoint.tensors import TensorReader
from hyper_parallel.train.data.sequences import IGNORED, Batch
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.export import export
from hyper_parallel.train.models import loss as losses
from hyper_parallel.train.run.loop import train
from tests.legs import leg_platform
from tests.ranks import run_ranks
from tests.train.reference import held_out_loss, plain_training
from tests.train.runs import TEXT
from tests.train.test_models import exported, pretrained
from tests.train.tiny_hf import CHAT_TEMPLATE, save_tiny_model, tiny_tokenizer

ADAMW = "optimizer.name=adamw", "optimizer.lr=1e-3"


def chats(work, count=120):
    words = [word for word in TEXT.split() if word.isalpha()]
    with open(work.path / "chats.jsonl", "w") as file:
        for at in range(count):
            turns = [("user", words[at]), ("assistant", " ".join(words[at + 1 : at + 2 + at % 3]))]
            print(
                json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=file
            )
    return f"data.path={work.path / 'chats.jsonl'}", "data.seq_len=64"


def base(work, family="llama", *arguments, **options):
    folder = save_tiny_model(work.path / "base", family, *arguments, **options)
    return folder, f"model.hf={folder}"


def weights_in(folder):
    return {
        key: tensor for file in folder.glob("model*.safetensors") for key, tensor in load_file(file).items()
    }


@pytest.mark.parametrize(
    ("family", "loss", "is_padded"),
    [
        ("llama", "chunked", False),
        ("gpt2", "chunked", False),
        ("gemma2", "whole", False),
        ("mamba", "chunked", True),
    ],
)
def test_packed_chats_train_as_each_would_alone(work, family, loss, is_padded):
    folder, model = base(work, family, template=CHAT_TEMPLATE)
    settings = [model, *chats(work), *ADAMW, "train.steps=2"]
    output = work.train(*settings, ranks=2)
    assert f"{loss} loss" in output and ("so each is padded" in output) == is_padded
    assert "<|start|>assistant\n⟦" in output
    expected, norms = plain_training(
        pretrained(folder), work.config(*settings, f"data.packing={not is_padded}")
    )
    assert work.column("loss") == pytest.approx(expected, abs=1e-5)
    assert work.column("grad_norm") == pytest.approx(norms, rel=1e-4)


@pytest.mark.every_platform
@pytest.mark.parametrize("data", ["chats", "texts"])
def test_one_pass_has_the_same_loss_packed_and_not(work, data):
    settings = [*chats(work, 16), "data.validation_fraction=0", "train.steps=", "train.epochs=1"]
    settings += ["train.global_batch_size=40", "train.micro_batch_size=10"]
    if data == "texts":
        (work.path / "chats.jsonl").write_text(
            "".join(json.dumps({"text": TEXT[: 9 * n]}) + "\n" for n in range(12))
        )
        settings.append("data.isolate_documents=true")
    variants = {"run": [], "unpacked": ["data.packing=false"], "leaky": ["data.isolate_documents=false"]}
    for name, more in variants.items():
        assert "takes 1 steps, and makes 1 pass" in work.train(*settings, *more, name=name, ranks=2)
    packed, unpacked, leaky = (work.metrics(name)[0] for name in variants)
    assert packed["tokens"] == unpacked["tokens"]
    for key in ("loss", "grad_norm"):
        assert packed[key] == pytest.approx(unpacked[key], rel=1e-5) != leaky[key]


@pytest.mark.parametrize("valid", [0, 5, 24])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_chunked_loss_against_fp64(monkeypatch, valid, dtype):
    monkeypatch.setattr(losses, "_FEWEST_LOGITS", 1)
    torch.manual_seed(0)
    head, hidden = (
        torch.nn.Linear(16, 50, dtype=dtype),
        torch.randn(2, 12, 16, dtype=dtype, requires_grad=True),
    )
    order, targets = torch.randperm(24), torch.randint(50, (24,))
    targets[order[valid:]] = IGNORED
    found = losses.chunked_loss(head, Batch(None, None, targets.view(2, 12), None, order[:valid]), hidden)
    ours = torch.autograd.grad(3 * found, inputs := (hidden, head.weight, head.bias))
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    exact = F.cross_entropy(F.linear(*wide).flatten(0, 1), targets, reduction="sum")
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    for actual, expected in zip((found, *ours), (exact, *torch.autograd.grad(3 * exact, wide)), strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(
    "family", ["llama", "gpt_neox", "mixtral", "qwen3_moe", "deepseek_v3", "gemma3", "qwen3_5"]
)
def test_the_export_is_the_base_checkpoint_with_new_weights(work, family):
    folder, model = base(work, family, torch.bfloat16, max_shard_size="40KB")
    (folder / "LICENSE").write_text("Yours")
    files, before = {file.name: file.read_bytes() for file in folder.iterdir()}, weights_in(folder)
    work.train(model, "train.steps=1", "optimizer.lr=0", name="still", ranks=2)
    work.train(model, "train.steps=2", ranks=2)
    config = work.config(model)
    shutil.move(folder, work.path / "gone")
    still, trained = exported(work, "still"), exported(work, dtype=torch.float32)
    shutil.move(work.path / "gone", folder)

    assert {file.name for file in still.iterdir()} == files.keys()
    assert all(
        (still / name).read_bytes() == data for name, data in files.items() if "safetensors" not in name
    )
    for file in folder.glob("*.safetensors"):
        torch.testing.assert_close(load_file(still / file.name), load_file(file), atol=0, rtol=0)
    after = weights_in(trained)
    assert after.keys() == before.keys()
    assert all(torch.equal(after[key], before[key]) for key in before if "vis" in key or "projector" in key)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(trained, dtype=torch.float32)
    assert held_out_loss(loaded, config) == pytest.approx(work.column("val_loss")[-1], abs=1e-5)


def test_a_wide_tensor_of_a_narrow_model_keeps_its_values(work):
    folder, model = base(work, "deepseek_v3", torch.bfloat16)
    weights = weights_in(folder)
    (key,) = (key for key in weights if key.endswith("correction_bias"))
    weights[key] = 7 + torch.arange(16) / 128
    weights["model.norm.weight"] = 1 + torch.arange(32) / 4096
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    work.train(model, "precision.param=bf16", "optimizer.lr=0", "train.steps=1")
    torch.testing.assert_close(weights_in(exported(work)), weights, atol=0, rtol=0)


def test_from_scratch_it_exports_what_save_pretrained_would(work):
    folder, model = base(work, "mixtral")
    shapes = {key: tensor.shape for key, tensor in weights_in(folder).items()}
    (folder / "model.safetensors").unlink()
    work.train(model, "model.pretrained=false", "train.steps=2")
    out = exported(work)
    assert {key: tensor.shape for key, tensor in weights_in(out).items()} == shapes
    assert held_out_loss(pretrained(out), work.config(model)) == pytest.approx(
        work.column("val_loss")[0], abs=1e-5
    )


def test_with_a_borrowed_tokenizer_the_embedding_grows_and_generate_stops(work):
    _, model = base(work)
    tokenizer = tiny_tokenizer.__wrapped__(CHAT_TEMPLATE.replace("<|end|>", "<|over|>"))
    tokenizer.add_tokens(["<|over|>"], special_tokens=True)
    tokenizer.save_pretrained(work.path / "tokenizer")
    settings = model, f"model.tokenizer={work.path / 'tokenizer'}", *chats(work)
    assert "embedding grows from 320 to 321" in work.train(*settings, "train.steps=30", ranks=2)
    tuned, tokenizer = pretrained(out := exported(work)), transformers.AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "the"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = tuned.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt["input_ids"].size(1) :]
    assert answer[-1] == 320 and len(answer) < 40


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_trains_as_peft_does_and_exports_merged_or_as_an_adapter(work, family):
    folder, model = base(work, family, torch.bfloat16, template=CHAT_TEMPLATE)
    settings = model, *chats(work), "optimizer.name=adamw", "model.lora.rank=4", "model.lora.alpha=12"
    work.train(*settings, "optimizer.lr=0", "optimizer.weight_decay=0", "train.steps=1", name="new")
    work.train(*settings, "train.steps=2", ranks=2)
    work.train(*settings, ranks=4)

    def with_adapter(name):
        export(work.path / name, work.path / f"{name}-adapter", None, print, adapter=True)
        loaded = pretrained(folder, dtype=torch.float32)
        return peft.PeftModel.from_pretrained(loaded, work.path / f"{name}-adapter", is_trainable=True)

    config, last = work.config(*settings), pytest.approx(work.column("val_loss")[-1], abs=1e-5)
    expected, norms = plain_training(with_adapter("new"), config)
    assert work.column("loss") == pytest.approx(expected, abs=1e-5)
    assert work.column("grad_norm") == pytest.approx(norms, rel=1e-4)
    assert (
        held_out_loss(with_adapter("run"), config)
        == last
        != held_out_loss(pretrained(folder).float(), config)
    )
    merged = exported(work, dtype=torch.float32)
    assert (
        held_out_loss(pretrained(merged), config) == last
        and weights_in(merged).keys() == weights_in(folder).keys()
    )
    dtypes = TensorReader(work.path / "run/checkpoints/step-00000004").dtypes
    assert all(("lora_" in name) == (dtype == torch.float32) for name, dtype in dtypes.items())


@pytest.mark.every_platform
def test_frozen_weights_stay_and_cost_no_state(work):
    settings = "model.freeze=[embed_tokens, layers.0]", "precision.param=bf16", "checkpoint.every=2"
    assert " trained)" in work.train(*settings, ranks=2)
    early, late = ({n: torch.empty(s, dtype=r.dtypes[n]) for n, s in r.shapes.items()} for r in readers(work))
    for reader, tensors in zip(readers(work), (early, late), strict=True):
        reader.load(tensors)
    for name, tensor in late.items():
        is_frozen = "embed_tokens" in name or "layers.0" in name
        assert is_frozen == torch.equal(tensor, early[name]) == (tensor.dtype == torch.bfloat16), name


def readers(work):
    return [TensorReader(work.path / "run/checkpoints" / name) for name in work.checkpoints()]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("model.freeze=nothing", "`nothing` matches no parameter"),
        ("model.freeze=*", "no trainable parameter"),
        ("model.lora.targets=qproj", "`qproj` matches no linear layer"),
        ("model.lora.targets=lm_head model.tie_embeddings=true", "shares its weight"),
        ("train.epochs=1", "not both"),
        ("model.dim=1e6", "less than or equal to 65536"),
        ("model.layers=1e9", "less than or equal to 1024"),
        ("data.seq_len=1e10", "less than or equal to 16777216"),
        ("model.dim=65536 model.ffn_dim=1e6 model.layers=9", "larger than this host|GiB for its shard"),
        ("model.dim=16384 model.layers=1000", "GiB for its shard"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(work, settings, words):
    with pytest.raises(TrainError, match=words):
        work.train(*settings.split())
    assert not (work.path / "run").exists()


def test_a_new_stage_starts_from_the_weights_and_the_optimizer_state(work):
    same_batches = "schedule.warmup_steps=0", "data.shuffle=false", "data.validation_fraction=0"
    (work.path / "text.txt").write_text(TEXT[:128], "utf-8")
    work.train(*same_batches, "checkpoint.every=2", ranks=2)
    earlier = f"checkpoint.init_from={work.path / 'run/checkpoints/step-00000002'}"
    work.train(*same_batches, earlier, "train.steps=2", name="stage")
    assert work.column("loss", "stage") == pytest.approx(work.column("loss")[2:], abs=1e-5)

    longer = f"checkpoint.init_from={work.path / 'run'}", "data.seq_len=32", "model.lora=true"
    assert "have no state there" in work.train(*longer, name="longer", ranks=2)
    assert work.column("loss", "longer")[0] < work.column("loss")[-1]
    with pytest.raises(TrainError, match="another model: model.heads was 4"):
        work.train(*longer, "model.heads=2", name="other")
    with pytest.raises(TrainError, match="Keep its model.lora"):
        work.train(f"checkpoint.init_from={work.path / 'longer'}", name="other")
    shutil.rmtree(work.path / "run")
    assert "Resuming from step 4" in work.train(*longer, "train.steps=5", name="longer")


def test_epochs_end_with_the_data_and_go_on_when_raised(work):
    (work.path / "text.txt").write_text("abcdefghijklmnop" * 21)
    settings = "train.steps=", "data.validation_fraction=0"
    work.train(*settings, "train.epochs=1", ranks=2)
    assert "takes 6 steps, and makes 2 pass" in work.train(*settings, "train.epochs=2", ranks=2)
    assert work.column("tokens") == [16 * count for count in (8, 16, 21, 29, 37, 42)]


def test_a_mix_resumes_exactly_and_validates_on_each_source(work):
    chats(work)
    sources = [
        {"path": str(work.path / name), "weight": w} for name, w in (("text.txt", 3), ("chats.jsonl", 1))
    ]
    settings = "data.path=", f"data.mix={json.dumps(sources)}", "data.seq_len=64"
    work.train(*settings, name="unbroken", ranks=2)
    for steps in (1, 4):
        work.train(*settings, f"train.steps={steps}", ranks=2)
    assert work.column("loss") == work.column("loss", "unbroken")
    of_text, of_chats = map(
        work.metrics()[-1]["val_loss_by_source"].get, (source["path"] for source in sources)
    )
    assert (
        work.metrics()[-1]["val_loss"] == pytest.approx((3 * of_text + of_chats) / 4) and of_text != of_chats
    )
    with pytest.raises(TrainError, match="training data differs"):
        work.train(*settings, f"data.mix={json.dumps(sources).replace(': 3', ': 2')}", "train.steps=5")


def test_a_jump_of_the_rate_and_a_new_start_are_announced(work):
    work.train("schedule.name=cosine", "train.steps=10")
    assert "goes from 0.001 to 0.00881" in work.train(
        "schedule.name=cosine", "train.steps=40", "train.global_batch_size=1"
    )
    shutil.rmtree(work.path / "run/checkpoints")
    assert "metrics of 40 step(s) but no checkpoint, so the run starts again" in work.train()


def test_a_factory_may_call_from_pretrained(work):
    folder, _ = base(work)
    factory = "model.factory=tests.train.test_models:pretrained", f"model.args.folder={folder}"
    settings = *factory, f"model.tokenizer={folder}", *ADAMW
    work.train(*settings, ranks=2)
    assert work.column("loss") == pytest.approx(
        plain_training(pretrained(folder), work.config(*settings))[0], abs=1e-5
    )


@pytest.mark.slow
def test_wandb_offline(work, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(work.path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run_ranks(1, _train_twice, work, fresh=True)
    first, second = sorted((work.path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert first.name == second.name and b"trial" in first.read_bytes()
    assert repr(work.column("val_loss")[-1]).encode() in second.read_bytes()


def _train_twice(work):
    for steps in (2, 4):
        train(work.config("log.wandb=trial", f"train.steps={steps}"), leg_platform())
