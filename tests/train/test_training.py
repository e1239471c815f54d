import contextlib
import json
import xml.etree.ElementTree as ElementTree
from unittest import mock

import pytest
import torch

from hyper_parallel import get_platform
from hyper_parallel.optim import Dion2, Muon, muon_param_groups
from hyper_parallel.train.config.load import load_config
from hyper_parallel.train.config.replicas import shards_over_replicas
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.models.decoder import Decoder
from hyper_parallel.train.optimizer.build import build_optimizer
from hyper_parallel.train.optimizer.qk_logits import QKLogits, largest_logits
from hyper_parallel.train.run.trainer import Trainer
from hyper_parallel.train.watch import monitor
from hyper_parallel.train.watch.loss_curve import as_svg
from tests.optim.families import tiny_model
from tests.train.own_models import Toy
from tests.train.reference import held_out_loss, plain_training
from tests.train.runs import TEXT, Workspace

TOY = "model.factory=tests.train.own_models:Toy"
TWO_LEVELS = "parallel.replicate=2", "parallel.shard_over_replicas=true"
LAYOUTS = {
    "one rank": (1, []),
    "shard": (2, ["parallel.shard=2"]),
    "replicate and shard": (4, ["parallel.replicate=2", "parallel.shard=2", "train.micro_batch_size=1"]),
    "one level": (2, ["parallel.replicate=2", "parallel.shard_over_replicas=false"]),
    "tensor": (2, ["parallel.tensor=2"]),
    "shard and tensor": (4, ["parallel.shard=2", "parallel.tensor=2"]),
}


def decoder_of(config):
    torch.manual_seed(config.seed)
    return Decoder(config.model, 256)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("one_rank"))
    work.train("train.steps=20", "validation.every=10")
    return work


def test_muon_trains_as_a_plain_loop_with_torchs_muon(one_rank):
    config = one_rank.config("train.steps=20")
    losses, norms = plain_training(decoder_of(config), config)
    assert one_rank.column("loss")[0] == pytest.approx(losses[0], abs=1e-5)
    assert one_rank.column("grad_norm")[0] == pytest.approx(norms[0], rel=1e-5)
    # torch's Muon iterates in bf16.
    assert one_rank.column("loss") == pytest.approx(losses, rel=0.01)
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
def test_the_loss_does_not_depend_on_the_layout(work, one_rank, layout):
    ranks, overrides = LAYOUTS[layout]
    work.train("train.steps=20", "validation.every=10", *overrides, ranks=ranks)
    assert work.column("loss")[0] == pytest.approx(one_rank.column("loss")[0], abs=1e-5)
    for key in ("loss", "val_loss", "grad_norm"):
        assert work.column(key) == pytest.approx(one_rank.column(key), rel=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loss_is_the_mean_over_all_valid_tokens(work, layout):
    ranks, overrides = LAYOUTS[layout]
    answers = (TEXT[20 * n : 20 * n + 1 + n % 13] for n in range(60))
    rows = (json.dumps({"messages": [{"role": "assistant", "content": answer}]}) for answer in answers)
    (work.path / "chat.jsonl").write_text("\n".join(rows))
    settings = [f"data.path={work.path}/chat.jsonl", "data.packing=false", "data.validation_fraction=0.2"]
    settings += ["optimizer.name=adamw", "model.tie_embeddings=true", "data.seq_len=32"]
    work.train(*settings, *overrides, ranks=ranks)
    model = decoder_of(config := work.config(*settings))
    losses, norms = plain_training(model, config)
    assert work.column("loss") == pytest.approx(losses, abs=2e-5)
    assert work.column("grad_norm") == pytest.approx(norms, rel=1e-4)
    assert work.column("val_loss")[-1] == pytest.approx(held_out_loss(model, config), abs=2e-5)


@pytest.mark.every_platform
@pytest.mark.parametrize(
    "options",
    [
        ["train.micro_batch_size=2", "parallel.activation_checkpointing=true", "parallel.bucket_bytes=0"],
        ["parallel.offload=true", "parallel.reshard_after_forward=false", "optimizer.pipeline.lookahead=0"],
        [*TWO_LEVELS, "train.micro_batch_size=2", "parallel.activation_checkpointing=selective"],
        [*TWO_LEVELS, "train.micro_batch_size=2", "parallel.offload=true"],
    ],
)
def test_options_that_save_memory_change_no_loss(work, one_rank, options):
    work.train(*options, "train.steps=2", ranks=2)
    work.train(*options, "train.steps=3", ranks=2)
    assert work.column("loss") == pytest.approx(one_rank.column("loss")[:3], abs=1e-4)


def test_bf16_stays_close_to_fp32(work, one_rank):
    work.train("precision.param=bf16", ranks=2)
    assert work.column("loss") != pytest.approx(one_rank.column("loss")[:4], abs=1e-6)
    assert work.column("loss") == pytest.approx(one_rank.column("loss")[:4], rel=0.01)


def test_a_users_own_model_trains_as_it_would_unsharded(work):
    settings = TOY, "model.args.width=13", "optimizer.name=adamw", "seed=7"
    work.train(*settings, ranks=4)
    torch.manual_seed(7)
    losses, norms = plain_training(Toy(13), work.config(*settings))
    assert work.column("loss") == pytest.approx(losses, abs=2e-5)
    assert work.column("grad_norm") == pytest.approx(norms, rel=1e-4)


def test_qk_clip_acts_and_does_not_depend_on_the_layout(work, one_rank):
    work.train("optimizer.qk_clip=0.01", name="one")
    assert work.column("grad_norm", "one") != pytest.approx(one_rank.column("grad_norm")[:4], rel=1e-4)
    options = "parallel.tensor=2", "train.micro_batch_size=2", "parallel.activation_checkpointing=true"
    work.train("optimizer.qk_clip=0.01", *options, ranks=4)
    assert work.column("grad_norm") == pytest.approx(work.column("grad_norm", "one"), rel=2e-5)
    work.train("optimizer.qk_clip=0.01", "parallel.tensor=2", *TWO_LEVELS, name="two", ranks=4)
    assert work.column("grad_norm", "two") == pytest.approx(work.column("grad_norm", "one"), rel=2e-5)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", True),
        ("optimizer.name=adamw", True),
        ("parallel.replicate=1 parallel.shard_over_replicas=true", False),
        ("parallel.shard_over_replicas=false", False),
        ("parallel.offload=true", False),
        ("parallel.offload=true parallel.shard_over_replicas=true", True),
        ("optimizer.pipeline.transport=gather_broadcast", False),
        ("precision.param=fp32 precision.reduce=bf16", False),
        ("optimizer.dion2.fraction=0.25", False),
        ("optimizer.dion2.fraction=0.25 parallel.replicate=8", True),
    ],
)
def test_the_default_shards_over_the_replicas_where_that_costs_no_more(work, overrides, expected):
    config = work.config("parallel.replicate=2", *overrides.split(), ranks=8)
    assert shards_over_replicas(config, get_platform("cpu")) is expected


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "gpt_neox", "falcon", "deepseek_v3"])
def test_qk_clip_brings_each_kind_of_projection_to_the_threshold(family):
    model, tokens = tiny_model(family).train(), torch.arange(1, 41).view(2, 20)
    with torch.no_grad():
        for param in model.parameters():
            param.normal_(std=0.3)
    probes = QKLogits(model, 0.5, 0)
    clips = probes.clips()
    optimizer, first = Muon(muon_param_groups(model), qk_clip=clips), next(iter(clips))

    def logits():
        torch.manual_seed(0)
        model(input_ids=tokens)
        return probes.take()[first]

    before = logits()
    optimizer.step(qk_logits={first: before})
    by_key_head = before[0].view(clips[first].kv_heads or clips[first].heads, -1)
    assert by_key_head.amax(1).min() > 0.5
    torch.testing.assert_close(logits()[0], (0.5 * by_key_head / by_key_head.amax(1, keepdim=True)).flatten())


def test_the_new_rules_reach_the_optimizer_and_do_not_depend_on_the_layout(work, one_rank):
    rules = "optimizer.per_head=true", "optimizer.cautious_decay=true", "optimizer.dion2.fraction=0.5"
    rules += ("optimizer.ns_coefficients=cubic5",)
    config = work.config(*rules)
    optimizer = build_optimizer(decoder_of(config), config.optimizer)
    assert optimizer._options.rule == Dion2(fraction=0.5) and optimizer._options.cautious_decay
    assert len(optimizer.param_groups[0]["view"].split) == config.model.heads
    work.train(*rules, name="one")
    work.train(*rules, ranks=2)
    assert work.column("loss") == pytest.approx(work.column("loss", "one"), rel=2e-5)
    assert work.column("loss")[-1] != pytest.approx(one_rank.column("loss")[3], rel=1e-3)


@pytest.mark.parametrize("masked", [False, True])
def test_largest_logits_are_those_that_attention_sees(masked):
    torch.manual_seed(0)
    query, key = torch.randn(2, 4, 300, 8), torch.randn(2, 2, 300, 8)
    visible = torch.ones(300, 300, dtype=torch.bool).tril().triu(-5 if masked else -300)
    expected = [(query[:, head] @ key[:, head // 2].mT)[:, visible].max() / 8**0.5 for head in range(4)]
    found = largest_logits(query, key, None, visible if masked else None)
    torch.testing.assert_close(found, torch.stack(expected))


def test_muons_options_reach_the_optimizer(work):
    config = work.config(
        *(
            "optimizer.adamw_lr=0.5",
            "optimizer.momentum=0.8",
            "optimizer.ns_steps=3",
            "optimizer.normuon=true",
        ),
        *("optimizer.adamw_params=*.o_proj.*", "optimizer.views={'*.up_proj.weight': {split: [48, 48]}}"),
        *("optimizer.betas=[0.5, 0.6]", "optimizer.ns_coefficients=[3, -4, 2]"),
    )
    model = decoder_of(config)
    optimizer = build_optimizer(model, config.optimizer)
    groups = {name: group for group in optimizer.param_groups for name in group["param_names"]}
    muon, adamw = groups["layers.0.mlp.up_proj.weight"], groups["layers.0.self_attn.o_proj.weight"]
    assert (muon["lr"], muon["momentum"], muon["ns_steps"], muon["view"].split) == (0.01, 0.8, 3, (48, 48))
    assert (adamw["use_muon"], adamw["lr"], tuple(adamw["betas"])) == (False, 0.5, (0.5, 0.6))
    assert "row_second_moment" in optimizer.state[model.layers[0].mlp.up_proj.weight]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["parallel.tensor=2", "model.kv_heads=1"], r"must divide .*\(4 and 1\)"),
        (["parallel.tensor=2", "model.ffn_dim=33"], "does not divide its 33 features"),
        (["parallel.tensor=2", TOY], "declares no tensor-parallel plan"),
        (["optimizer.qk_clip=100", TOY], "needs attention modules"),
        (["model.args.depth=2", TOY], "unexpected keyword argument 'depth'"),
        (["model.blocks=Layer", TOY], "no block of class Layer.*Mixer"),
        (["model.factory=no_such_module:Model"], "cannot import no_such_module"),
        (["optimizer.adamw_params=nothing*"], r"nothing\*"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused_before_a_folder_is_made(work, overrides, words):
    with pytest.raises(TrainError, match=words):
        work.train(*overrides, ranks=2)
    assert not (work.path / "run").exists()


def test_watching_a_run(work):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = ["log.tensorboard=true", "log.profile_steps=2", "log.peak_flops=1e9", "log.every=3"]
    settings += ["sample.prompt=[bold]:smile:\x1b[2J"]
    output = work.train(*settings, name="[red]run", ranks=2)
    run, rows = work.path / "[red]run", work.metrics("[red]run")
    assert [line.split()[1] for line in output.splitlines() if "grad norm" in line] == [
        "1/4",
        "2/4",
        "3/4",
        "4/4",
    ]
    assert "[red]run" in output and "[bold]:smile:" in output and "\x1b" not in output
    assert [(row["step"], row["tokens"], row["lr"], "val_loss" in row) for row in rows[:2]] == [
        (1, 128, 0.005, False),
        (2, 256, 0.01, True),
    ]
    weights = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 96) + 32 * 256
    assert rows[0]["mfu"] == pytest.approx(rows[0]["tokens_per_s"] * (6 * weights + 12 * 64 * 16) / 2e9)
    assert rows[0]["peak_memory_bytes"] > 4 * weights
    assert load_config(run / "resolved_config.yaml") == work.config(*settings, name="[red]run", ranks=2)
    logged = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([row["loss"] for row in rows])
    for rank in range(2):
        assert "muon.apply" in (run / "traces" / f"step-2-rank-{rank}.json").read_text()


def drawn_points(run):
    svg = ElementTree.parse(run / "loss.svg")
    fields = ("loss", "val_loss", "grad_norm", "lr", "tokens_per_s")
    return [svg.find(f".//{{*}}g[@id='{field}']/{{*}}path").get("d").count("L") + 1 for field in fields]


@contextlib.contextmanager
def drawing_and_failing_at_step_four():
    step = Trainer.step

    def failing_step(trainer):
        if trainer.progress.step == 3:
            raise TrainError("The power is cut.")
        return step(trainer)

    with mock.patch.object(Trainer, "step", failing_step), drawing():
        yield


def drawing():
    return mock.patch.object(monitor, "as_svg", as_svg)


def test_the_curves_are_drawn_at_a_checkpoint_and_at_the_end(work):
    with pytest.raises(TrainError, match="power is cut"):
        work.train("checkpoint.every=3", within=drawing_and_failing_at_step_four)
    assert drawn_points(work.path / "run") == [3, 1, 3, 3, 3]
    work.train(within=drawing)
    assert drawn_points(work.path / "run") == [4, 2, 4, 4, 4]
