"""Packed and padded rows train as each would alone, without a mask of length², in every family that packs."""

import contextlib
from itertools import accumulate
from unittest import mock

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hyper_parallel.parallel import ContextParallel
from hyper_parallel.parallel.transformers_attention import DocumentAttention
from hyper_parallel.platform.attention.documents import Documents
from hyper_parallel.train.optimizer.qk_logits import QKLogits
from hyper_parallel.train.run.trainer import Trainer
from tests.legs import leg_platform
from tests.ranks import cached_mesh, run_ranks
from tests.train.reference import corpus_of, plain_training, rows_at
from tests.train.test_fine_tuning import ADAMW, base, chats
from tests.train.tiny_hf import CHAT_TEMPLATE, tiny_model

LENGTHS = [13, 1, 7, 19]


def packed(lengths, device="cpu"):
    tokens = torch.randint(3, 300, (1, sum(lengths)), generator=torch.Generator().manual_seed(0))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    documents = Documents(list(accumulate(lengths, initial=0)), torch.device(device))
    return tokens.to(device), positions.to(device), documents


def each_alone(model, tokens, lengths):
    return torch.cat([model(input_ids=part, use_cache=False).logits for part in tokens.split(lengths, 1)], 1)


class NoSquares(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            assert not isinstance(tensor, torch.Tensor) or tensor.shape[-2:] != (60, 60), func
        return result


@contextlib.contextmanager
def refusing_squares():
    step = Trainer.step

    def watched(trainer):
        with NoSquares():
            return step(trainer)

    with mock.patch.object(Trainer, "step", watched):
        yield


@pytest.mark.parametrize(
    ("family", "settings", "ranks"),
    [
        pytest.param("mistral", "", 2, marks=pytest.mark.every_platform),
        ("gemma3", "parallel.context=2", 2),
        ("deepseek_v3", "data.packing=false moe.balance_loss=0", 1),
    ],
)
def test_a_run_makes_no_tensor_of_length_squared(work, family, settings, ranks):
    folder, model = base(work, family, template=CHAT_TEMPLATE)
    settings = model, *chats(work), *ADAMW, "train.steps=2", "data.seq_len=60", *settings.split()
    output = work.train(*settings, ranks=ranks, within=refusing_squares)
    assert "Kernel  attention within documents" in output
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    losses, norms = plain_training(plain, work.config(*settings, ranks=ranks))
    assert work.column("loss") == pytest.approx(losses, abs=1e-5)
    assert work.column("grad_norm") == pytest.approx(norms, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "change", "words"),
    [
        ("gemma2", "attn_logit_softcapping=5.0", "caps its attention's logits"),
        ("llama", "attention_dropout=0.1", "has dropout (attention_dropout)"),
    ],
)
def test_a_model_that_needs_more_keeps_its_mask_and_the_run_says_so(work, family, change, words):
    settings = base(work, family, template=CHAT_TEMPLATE)[1], *chats(work), f"model.args.{change}"
    output = work.train(*settings, "train.steps=1")
    assert "with a mask of length²" in output and words in output and "padded" not in output
    with pytest.raises(AssertionError, match="aten"):
        work.train(*settings, "data.seq_len=60", name="squares", within=refusing_squares)


def test_dropout_and_an_unknown_rule_fall_back_to_a_dense_mask():
    tokens, positions, documents = packed(LENGTHS)
    model = tiny_model("mistral", attention_dropout=1e-9).train()
    expected = each_alone(model, tokens, LENGTHS)
    DocumentAttention(model)
    with NoSquares(), pytest.raises(AssertionError):
        model(input_ids=packed([60])[0])
    torch.testing.assert_close(model(input_ids=tokens, position_ids=positions).logits, expected)
    with mock.patch("hyper_parallel.parallel.transformers_attention._limits_of", lambda rule: None):
        torch.testing.assert_close(model.eval()(input_ids=tokens, position_ids=positions).logits, expected)


def _split_by_host_positions():
    device, context = leg_platform().device, ContextParallel(cached_mesh()["shard"])
    model, (tokens, positions, _) = tiny_model("mistral").to(device), packed(LENGTHS)
    expected = each_alone(model, tokens.to(device), LENGTHS)
    context.apply(model)
    for given in (positions, positions.to(device)):
        found = model(tokens.to(device), position_ids=given).logits
        torch.testing.assert_close(found, context.stretch(expected))


@pytest.mark.every_platform
def test_the_library_finds_the_documents_in_positions_on_the_host_or_the_device():
    run_ranks(2, _split_by_host_positions)


@pytest.mark.parametrize("family", ["mistral", "deepseek_v3"])
def test_qk_clip_sees_the_largest_logit_of_any_document_alone(family):
    model, (tokens, positions, documents) = tiny_model(family).train(), packed(LENGTHS)
    probes = QKLogits(model, 1.0, 0)
    each_alone(model, tokens, LENGTHS)
    expected = probes.take()
    DocumentAttention(model)
    model(input_ids=tokens, position_ids=positions, documents=documents)
    torch.testing.assert_close(probes.take(), expected)


def test_mfu_counts_the_documents_own_squares(work):
    settings = *chats(work), "train.steps=1", "log.peak_flops=1"
    work.train(base(work, template=CHAT_TEMPLATE)[1], *settings)
    (row,), config = work.metrics(), work.config(f"model.hf={work.path / 'base'}", *settings)
    lengths = [span.length for each in rows_at(corpus_of(config), 0, 8) for span in each.spans]
    weights = sum(p.numel() for p in tiny_model("llama").parameters() if p.dim() > 1)
    expected = 6 * weights + 12 * 2 * 32 * sum(n * n for n in lengths) / sum(lengths)
    assert row["mfu"] / row["tokens_per_s"] == pytest.approx(expected)
