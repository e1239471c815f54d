"""Compiled and recomputed blocks train as plain ones do, with few graphs and no product repeated."""

import contextlib
import copy
import re
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.parallelize.compiler import Compiler
from hyper_parallel.train.parallelize.recompute import selective_checkpoint
from hyper_parallel.train.run.trainer import Trainer
from tests.train.test_fine_tuning import base, chats
from tests.train.tiny_hf import CHAT_TEMPLATE, tiny_model

COMPILE, EVERYTHING = "parallel.compile=true", "parallel.activation_checkpointing=true"
SELECTIVE = "parallel.activation_checkpointing=selective"
WINDOW = "model.args.sliding_window=6 model.args.layer_types=[full_attention,sliding_attention]"
DEAR = ("aten::mm", "aten::addmm", "hyper_parallel::")


def without_code_generation():
    """Dynamo and AOT autograd trace and partition as usual. Only Inductor, which is slow, is left out."""
    return torch.compiler.set_stance(force_backend="aot_eager")


def assert_same(work, tolerance=2e-5):
    for key in ("loss", "grad_norm", "val_loss"):
        assert work.column(key) == pytest.approx(work.column(key, "plain"), rel=tolerance), key


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.name()] += 1
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def counting_dear_operators(is_compiled=False):
    """The last step's count goes into the run's folder. Only the profiler sees into compiled code."""
    step = Trainer.step

    def counted(trainer):
        if trainer.progress.step + 1 < trainer.steps or not trainer.job.is_main:
            return step(trainer)
        with torch.profiler.profile() if is_compiled else Calls() as seen:
            metrics = step(trainer)
        counts = Counter(event.name for event in seen.events()) if is_compiled else seen.counts
        with open(f"{trainer.config.output_dir}/operators", "w") as file:
            print(sorted(item for item in counts.items() if item[0].startswith(DEAR)), file=file)
        return metrics

    with mock.patch.object(Trainer, "step", counted):
        yield


def dear_operators(work, name="run"):
    return (work.path / name / "operators").read_text()


@pytest.mark.parametrize(
    ("family", "settings", "ranks"),
    [
        pytest.param(
            "qwen3_moe", "parallel.expert=2 parallel.context=2", 2, marks=pytest.mark.every_platform
        ),
        ("gpt2", "model.args.resid_pdrop=0.2 model.args.attn_pdrop=0.2", 1),
        ("mistral", "model.lora.rank=2 model.lora.dropout=0.2", 2),
        ("llama", "parallel.tensor=2", 2),
    ],
)
def test_selective_recomputation_has_the_plain_gradients_and_repeats_nothing_dear(
    work, family, settings, ranks
):
    settings = base(work, family, template=CHAT_TEMPLATE)[1], *chats(work), "train.steps=2", *settings.split()
    work.train(*settings, name="plain", ranks=ranks, within=counting_dear_operators)
    work.train(*settings, SELECTIVE, ranks=ranks, within=counting_dear_operators)
    assert_same(work, 1e-6)
    assert dear_operators(work) == dear_operators(work, "plain")


class ChangesInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)

    def forward(self, x):
        hidden = self.first(x)
        hidden += x
        weights, chosen = hidden.topk(2)
        weights /= 2
        return F.dropout(self.second(hidden.sin()), 0.5).gather(2, chosen).sin() * weights


def test_a_kept_result_may_be_changed_in_place():
    block, x, found = ChangesInPlace(), torch.randn(2, 3, 4, requires_grad=True), []
    for call in (block, lambda x: selective_checkpoint(block, x)):
        torch.manual_seed(0)
        loss = call(x).sum()
        with Calls() as backward:
            found.append((torch.autograd.grad(loss, [x, *block.parameters()]), backward.counts))
    (expected, plain), (gradients, selective) = found
    torch.testing.assert_close(gradients, expected, atol=0, rtol=0)
    assert (selective["aten::mm"], selective["aten::topk"]) == (plain["aten::mm"], 0)
    assert selective["aten::sin"] == 2


def test_the_setting_is_read_in_any_case_and_others_are_refused(work):
    key = "parallel.activation_checkpointing"
    read = [
        work.config(f"{key}={word}").parallel.activation_checkpointing for word in ("Selective", "yes", "0")
    ]
    assert read == ["selective", True, False]
    with pytest.raises(ConfigError, match="true, false or selective"):
        work.config(f"{key}=some")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "ranks", "graphs"),
    [
        (None, f"{EVERYTHING}", 1, 1),
        ("llama", "", 1, 1),
        ("llama", f"{EVERYTHING} train.micro_batch_size=2", 2, 1),
        ("llama", f"{SELECTIVE} parallel.replicate=2 train.micro_batch_size=2", 2, 1),
        ("mistral", f"{SELECTIVE} parallel.context=2", 2, 1),
        # The first block's input needs no gradient.
        ("llama", f"{SELECTIVE} model.lora.rank=2", 1, 2),
        # One layer has a window, and the other has none.
        ("qwen3", f"{EVERYTHING} {WINDOW}", 1, 2),
        ("llama", f"{EVERYTHING} optimizer.qk_clip=0.01", 1, None),
        ("llama", f"{SELECTIVE} parallel.tensor=2", 2, None),
        ("qwen3_moe", f"{EVERYTHING} parallel.expert=2", 2, None),
        ("qwen3_moe", f"{SELECTIVE} parallel.expert=2 parallel.context=2", 2, None),
    ],
)
def test_blocks_compile_once_and_change_no_loss(work, family, settings, ranks, graphs):
    model = [base(work, family, template=CHAT_TEMPLATE)[1], *chats(work)] if family else []
    settings = *model, "train.steps=5", "optimizer.eps=1e-4", *settings.split()
    work.train(*settings, "parallel.activation_checkpointing=false", name="plain", ranks=ranks)
    output = work.train(*settings, COMPILE, ranks=ranks, within=without_code_generation)
    assert_same(work)
    assert re.search(rf"Compiled {graphs or '[0-9]+'} graph\(s\) for the blocks", output), output
    assert ("1 graph(s) for the loss" in output) == ("chunked loss" in output) and "Warning" not in output


@pytest.mark.slow
def test_inductor_keeps_the_products_under_selective_recomputation(work):
    settings = base(work, template=CHAT_TEMPLATE)[1], *chats(work), "optimizer.eps=1e-4"
    profiling = partial(counting_dear_operators, is_compiled=True)
    work.train(*settings, name="plain", within=profiling)
    output = work.train(*settings, COMPILE, SELECTIVE, within=profiling)
    assert (
        "Compiled 1 graph(s) for the blocks and 1 graph(s) for the loss." in output
        and "Warning" not in output
    )
    assert_same(work, 1e-4)

    def products(name):
        return sum(map(int, re.findall(r"mm', (\d+)", dear_operators(work, name))))

    assert products("run") == products("plain") and "'hyper_parallel::attention', 2)" in dear_operators(work)


@pytest.mark.slow
def test_selective_recomputation_keeps_less_whether_compiled_or_not():
    model, x = tiny_model("llama", intermediate_size=96).model, torch.randn(4, 64, 32, requires_grad=True)
    rotations, block = model.rotary_emb(x, torch.arange(64)[None]), model.layers[0]

    def kept(forward):
        forward(x, position_embeddings=rotations).sum().backward()
        with torch.profiler.profile(profile_memory=True) as profile:
            out = forward(x, position_embeddings=rotations)
        assert out.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.events())

    with without_code_generation():
        compiled = kept(Compiler().compile(copy.deepcopy(block).forward, "blocks", selective=True))
    eager = kept(lambda *args, **kwargs: selective_checkpoint(block, *args, **kwargs))
    assert 0 < compiled <= eager < 0.65 * kept(block)


def test_it_says_when_nothing_is_compiled_and_when_compiling_goes_on():
    compiler = Compiler()
    hidden = torch.compiler.disable(lambda x: x + 1)
    with without_code_generation():
        compiler.compile(lambda x: hidden(x), "blocks")(torch.ones(2))
    assert "compiled nothing" in compiler.finish_step()

    compiler, notes = Compiler(), []
    block = compiler.compile(lambda x, name: x + len(name), "blocks")
    with torch.compiler.set_stance(force_backend="eager"):
        for name in "abbcdefghijkl":
            block(torch.ones(2), name)
            notes.append(compiler.finish_step())
    assert notes[:3] == ["Compiled 1 graph(s) for the blocks.", None, None]
    assert [re.search(r"again in (\d+) step", note)[1] for note in notes[3:] if note] == ["1", "2", "4", "8"]
