"""Every mesh trains as one rank does."""

import pytest
import torch

from hyper_parallel.cli import main
from hyper_parallel.cli import train as train_command
from hyper_parallel.train.checkpoint.tensors import TensorReader
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.models.build import open_model
from hyper_parallel.train.models.flops import flops_per_token
from hyper_parallel.train.models.weights import build_on_meta
from tests.train.runs import ROOT, TEXT
from tests.train.test_fine_tuning import base, chats, weights_in
from tests.train.test_models import exported
from tests.train.tiny_hf import CHAT_TEMPLATE

EXPERT, CONTEXT = "parallel.expert=2", "parallel.context=2"
RECOMPUTE = "parallel.activation_checkpointing=true train.micro_batch_size=2"
TWO_LEVELS = "parallel.replicate=2 parallel.shard_over_replicas=true"
SHORT = "train.steps=3", "optimizer.eps=1e-4"


def assert_same(work, tolerance=2e-5):
    for key in ("loss", "val_loss", "grad_norm", "router_loss", "expert_imbalance"):
        assert work.column(key) == pytest.approx(work.column(key, "one"), rel=tolerance), key


@pytest.mark.parametrize(
    ("family", "settings", "ranks", "layout"),
    [
        pytest.param("qwen3_moe", "", 2, f"{EXPERT} {CONTEXT} {RECOMPUTE}", marks=pytest.mark.every_platform),
        ("mixtral", "moe.balance_loss=0.5", 4, f"{EXPERT} parallel.replicate=2 parallel.offload=true"),
        ("deepseek_v3", "moe.balance_loss=0.1 moe.bias_rate=0.01", 4, f"{EXPERT} {CONTEXT} {RECOMPUTE}"),
        ("deepseek_v3", "", 4, f"{EXPERT} {TWO_LEVELS} {RECOMPUTE}"),
        ("llama", "model.lora.rank=3", 4, TWO_LEVELS),
        ("qwen3_moe", "model.lora.rank=2", 4, f"parallel.expert=4 {CONTEXT}"),
        ("gemma3", "", 4, "parallel.context=4"),
        ("gpt2", "", 2, CONTEXT),
    ],
)
def test_a_model_of_transformers_on_packed_chats(work, family, settings, ranks, layout):
    _, model = base(work, family, template=CHAT_TEMPLATE)
    settings = [model, *chats(work), *SHORT, *settings.split()]
    sample = work.train(*settings, name="one").partition("Sample")[2]
    assert work.train(*settings, *layout.split(), ranks=ranks).partition("Sample")[2] == sample
    assert_same(work)
    assert bool(work.column("router_loss")) == ("expert" in layout)
    torch.testing.assert_close(
        weights_in(exported(work)), weights_in(exported(work, "one")), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("settings", "ranks", "layout"),
    [
        pytest.param("", 2, CONTEXT, marks=pytest.mark.every_platform),
        ("data.isolate_documents=true data.path=", 4, f"parallel.context=4 {RECOMPUTE}"),
        ("", 4, f"{CONTEXT} parallel.replicate=2"),
    ],
)
def test_the_built_in_decoder(work, settings, ranks, layout):
    work.train(*SHORT, *settings.split(), name="one")
    work.train(*SHORT, *settings.split(), *layout.split(), ranks=ranks)
    assert_same(work)


def test_a_sliding_window_on_plain_text_and_bf16(work):
    _, model = base(work, "mistral")
    for precision, tolerance in (("fp32", 2e-5), ("bf16", 2e-2)):
        settings = model, *SHORT, f"precision.param={precision}"
        work.train(*settings, name=f"{precision}-one")
        work.train(*settings, CONTEXT, name=precision, ranks=2)
        assert work.column("loss", precision) == pytest.approx(
            work.column("loss", f"{precision}-one"), rel=tolerance
        )


def test_experts_in_bf16(work):
    settings = base(work, "mixtral")[1], *SHORT, "precision.param=bf16"
    work.train(*settings, name="one")
    work.train(*settings, EXPERT, CONTEXT, ranks=2)
    assert work.column("loss") == pytest.approx(work.column("loss", "one"), rel=1e-2)


def test_a_checkpoint_resumes_on_any_other_mesh(work):
    """Two experts on four ranks are also cut within."""
    folder, model = base(work, "mixtral")
    settings = model, "model.pretrained=false", "model.args.num_local_experts=2", "optimizer.eps=1e-4"
    work.train(*settings, "train.steps=5", name="one")
    layouts = [(4, [EXPERT]), (2, [CONTEXT]), (4, [EXPERT, *TWO_LEVELS.split()]), (2, [EXPERT]), (1, [])]
    for steps, (ranks, layout) in enumerate(layouts, 1):
        work.train(*settings, f"train.steps={steps}", *layout, ranks=ranks)
    for key in ("loss", "grad_norm"):
        assert work.column(key) == pytest.approx(work.column(key, "one"), rel=2e-5)


def test_the_models_own_coefficient_is_the_default_and_loss_stays_the_cross_entropy(work):
    settings = base(work, "mixtral")[1], "train.steps=1", "model.args.router_aux_loss_coef=0.25"
    for name in ("null", "0.5", "0"):
        work.train(*settings, f"moe.balance_loss={name}", name=f"run-{name}")
    default, doubled, none = (work.metrics(f"run-{name}")[0] for name in ("null", "0.5", "0"))
    assert (
        default["loss"] == none["loss"] and default["grad_norm"] == doubled["grad_norm"] != none["grad_norm"]
    )


def test_each_bias_moves_by_the_rate_against_its_load(work):
    # With one sequence, every step has the same batch.
    (work.path / "text.txt").write_text(TEXT[:64], "utf-8")
    settings = base(work, "deepseek_v3")[1], "optimizer.lr=0", "train.steps=8"
    work.train(*settings, "checkpoint.every=1", "checkpoint.keep=8", "data.seq_len=64", "moe.bias_rate=0.002")
    reader = TensorReader(work.path / "run/checkpoints/step-00000001")
    (key,) = (key for key in reader.shapes if key.endswith("correction_bias"))
    reader.load({key: (bias := torch.empty(16))})
    assert set((bias / 0.002).round(decimals=3).tolist()) - {0} == {-1, 1}
    work.train(*settings, "data.seq_len=64", name="without")
    balanced, without = work.column("expert_imbalance"), work.column("expert_imbalance", "without")
    assert balanced[0] == without[0] and max(balanced[-3:]) < min(without[-3:])


def test_flops_count_the_active_experts_alone(work):
    def flops(experts):
        source = open_model(work.config(model, f"model.args.num_experts={experts}").model)
        return flops_per_token(build_on_meta(source.construct), source, 16)

    _, model = base(work, "qwen3_moe")
    # The routers of the two layers grow, and nothing else.
    assert flops(16) - flops(4) == 6 * 2 * 12 * 32


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        (None, "parallel.expert=2", "Found no experts"),
        (None, "parallel.expert=3", "must divide the 4 rank(s) that shard. These would: 1, 2, 4"),
        (None, "parallel.context=2 data.seq_len=15", "data.seq_len=14 or 16"),
        (None, "parallel.context=4 model.heads=2", "These would: 1, 2"),
        (None, "parallel.context=2 parallel.tensor=2", "not offered"),
        (None, "parallel.context=2 optimizer.qk_clip=100", "not offered"),
        (None, "parallel.context=2 model.factory=tests.train.own_models:Toy", "serves the built-in decoder"),
        ("mixtral", "parallel.expert=4 model.args.num_local_experts=6", "These would: 1, 2, 3, 6"),
        ("mamba", "parallel.context=2", "mixes positions outside attention"),
    ],
)
def test_what_is_not_offered_is_refused_before_any_process_starts(
    work, monkeypatch, capsys, family, settings, words
):
    monkeypatch.setattr(train_command, "launch", lambda args: pytest.fail("It started processes."))
    model = [base(work, family)[1]] if family else []
    assert main(["train", str(work.file), "--nproc", "4", *work.overrides(*model, *settings.split())]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "words"), [("llama", "needs layers of stacked experts"), ("mixtral", "have no bias")]
)
def test_balancing_that_cannot_be_obeyed_is_refused(work, family, words):
    with pytest.raises(TrainError, match=words):
        work.train(base(work, family)[1], "moe.bias_rate=0.1")


@pytest.mark.slow
def test_the_shipped_configs_train_and_plan(work, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    work.file = ROOT / "configs/tiny_moe.yaml"
    output = work.train(f"model.hf={ROOT}/configs/tiny_moe", "train.steps=12", "sample.tokens=1", ranks=2)
    assert "expert 2" in output and work.column("loss")[-1] < 0.7 * work.column("loss")[0]
    assert main(["plan", "configs/qwen3_30b_a3b.yaml", "--world-size=256", "--device=h100"]) == 0
    plan = capsys.readouterr().out
    assert "30,532," in plan and "The fastest that fits" in plan and "parallel.expert=" in plan
