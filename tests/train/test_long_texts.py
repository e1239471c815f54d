"""A long text goes through the tokenizer in windows, and gets the tokens that it would get whole."""

import functools
import json
import random

import pytest
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from hyper_parallel.train.data import long_texts, tokenizer
from tests.train.runs import TEXT
from tests.train.test_data import tokens_of
from tests.train.tiny_hf import CHAT_TEMPLATE, tiny_tokenizer

RUNS = ("a", "ab ", "7", "120", " ", "\n", "é😀", "<|end|>", "=")


@functools.cache
def trained(kind):
    if kind == "byte-level BPE":
        inner = Tokenizer(models.BPE())
        words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s*\n+|\s+(?!\S)|\s+"), "isolated")
        inner.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, False, False)])
        trainer = trainers.BpeTrainer
    elif kind == "BPE without words":
        inner, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "Unigram":
        pieces = ["<unk>", *sorted(set(TEXT + "▁")), "aaaa", "===", "▁ab", "▁the", "77"]
        inner, trainer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0)), None
        inner.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        inner, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer
        inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    if trainer:
        texts = [TEXT[:3000], *(run * 40 for run in RUNS), "\n   " * 40]
        inner.train_from_iterator(
            texts, trainer(vocab_size=400, special_tokens=["<unk>"], show_progress=False)
        )
    inner.add_special_tokens(["<|end|>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(long_texts, "_OVERLAP", 512)
    for module in (long_texts, tokenizer):
        monkeypatch.setattr(module, "WINDOW", 1009)


@pytest.mark.parametrize("kind", ["byte-level BPE", "BPE without words", "Unigram", "WordPiece"])
def test_windows_give_the_tokens_and_offsets_of_the_whole_text(kind):
    draw = random.Random(0)
    for run in RUNS:
        text = (
            TEXT[: draw.randint(0, 1500)]
            + f"\n{run * (draw.randint(3000, 4000) // len(run))}\n"
            + TEXT[:2000]
        )
        whole = trained(kind)(text, add_special_tokens=False, return_offsets_mapping=True)
        tokens, starts, ends = long_texts.tokens_with_offsets(trained(kind), text).tolist()
        assert tokens == whole["input_ids"], run
        assert list(zip(starts, ends, strict=True)) == whole["offset_mapping"], run


def test_a_run_of_spaces_that_is_longer_than_a_window_is_split_by_what_ends_it():
    inner = Tokenizer(models.BPE({"\n": 0, " ": 1, "\n ": 2, "a": 3}, [("\n", " ")]))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(r"\s*\n|\s+"), "isolated")
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    tokens = long_texts.tokens_with_offsets(fast, "a\n" + " " * 5000 + "\na")[0]
    assert tokens.tolist() == [3, 2, *[1] * 4999, 0, 3]


LONG = (TEXT * 20)[:20_000].strip()


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"text": LONG}, LONG + "<|endoftext|>"),
        ({"prompt": LONG, "completion": LONG}, LONG * 2 + "<|endoftext|>"),
        (
            {"instruction": "a", "output": LONG},
            f"<|start|>user\na<|end|>\n<|start|>assistant\n{LONG}<|end|>\n",
        ),
    ],
    ids=["text", "completion", "chat"],
)
def test_the_tokenizer_is_never_given_a_long_row_whole(read, monkeypatch, row, text):
    inner, lengths = tiny_tokenizer(CHAT_TEMPLATE), []
    expected, call = inner(text)["input_ids"], type(inner).__call__

    def measuring(self, given, **options):
        lengths.extend(map(len, [given] if isinstance(given, str) else given))
        return call(self, given, **options)

    monkeypatch.setattr(type(inner), "__call__", measuring)
    corpus = read({"a.jsonl": json.dumps(row)}, tokenizer=tokenizer.HfTokenizer(inner), seq_len=2**16)
    assert tokens_of(corpus) == expected and max(lengths) < 2000
