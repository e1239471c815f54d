import codecs
import gzip
import json
import socket
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from hyper_parallel.train.data import cache, documents
from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.data.corpus import open_corpus, shuffled
from hyper_parallel.train.data.sequences import IGNORED
from hyper_parallel.train.data.tokenizer import ByteTokenizer, HfTokenizer
from hyper_parallel.train.errors import TrainError
from tests.train.reference import corpus_of
from tests.train.runs import TEXT
from tests.train.tiny_hf import CHAT_TEMPLATE, tiny_tokenizer

PLAIN = "First line, café.\n\n  Second\u2028line.\n"
ROWS = '{"text": "one é"}\n{"id": 2, "text": "two\u2028\\n"}\n'
CHAT = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "a"},
    {"role": "user", "content": "And?"},
    {"role": "assistant", "content": "That is all"},
]


@pytest.fixture
def read(tmp_path):
    def read(files, path=None, tokenizer=None, said=None, seed=0, **settings):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, np.ndarray):
                np.save(tmp_path / name, content)
            else:
                (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        settings = {"seq_len": 8, "validation_fraction": 0, "cache_dir": str(tmp_path / "cache")} | settings
        config = DataConfig(path=str(tmp_path / (path or next(iter(files)))), **settings)
        tokenizer = tokenizer or ByteTokenizer()
        return open_corpus(
            config, tokenizer, tokenizer.vocab_size, seed, ([] if said is None else said).append
        )

    return read


def tokens_of(corpus):
    cache = corpus.training.cache
    return cache.read(0, cache.facts.tokens)[0].tolist()


def targets_of(sequences):
    targets = sequences.batch(sequences.spans(range(len(sequences))), len(sequences)).targets
    return targets[targets != IGNORED].tolist()


@pytest.mark.parametrize(
    ("name", "clean", "expected"), [("a.txt", PLAIN, PLAIN), ("a.jsonl", ROWS, "one é\ntwo\u2028\n")]
)
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: f"\n \n{text}\n\n".encode(),
        lambda text: text.rstrip("\n").encode(),
    ],
)
def test_a_file_however_saved_gives_the_same_tokens(read, name, clean, expected, save):
    assert bytes(tokens_of(read({name: save(clean)}))) == expected.encode()


def test_compressed_and_legacy_files(read):
    assert bytes(tokens_of(read({"a.JSONL.gz": gzip.compress(ROWS.encode())}))).startswith("one é\n".encode())
    assert (
        bytes(tokens_of(read({"a.txt": "café\n".encode("cp1252")}, encoding="cp1252"))) == "café\n".encode()
    )


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"id": 1, "text": "b', r"a.jsonl:3: .*cut off.*id, text"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b", "id": 1}', r"a.jsonl:2: .*no `text`.*body, id"),
        ("a.jsonl", '{"text": null}', r"a.jsonl:1: .*text \(null\)"),
        ("a.jsonl", '{"text": 5}', "a.jsonl:1: .*must be text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "a.jsonl:1: .*half of a character"),
        ("a.json", '[{"text": "a"}]', "a.json:1: .*one JSON object"),
        ("a.jsonl", '{"messages": [{"from": "gpt", "value": "a"}]}', "a.jsonl:1: message 1 .*from, value"),
        ("a.jsonl", '{"messages": [{"role": "bot", "content": "a"}]}', "a.jsonl:1: .*`assistant`.*bot"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [-100, 2]}', "a.jsonl:1: `labels`"),
        ("a.jsonl", '{"input_ids": [1, 256]}', "a.jsonl:1: the token 256 is outside"),
        ("a.txt", "a\nb\ncaf\xe9".encode("cp1252"), "a.txt:3: .*data.encoding"),
        ("a.txt", " \n", "is empty"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:200], "Cannot read"),
        ("a.npy", np.array([1.5, 2]), "must hold integers"),
        ("a.npy", np.array([{}], object), "not a NumPy array"),
        ("a.npy", np.array([3, -1]), "the token -1 is outside"),
        ("a.bin", b"abc", "no whole number"),
        ("a.bin", np.arange(99, dtype="<u4").tobytes(), "token_dtype=uint32"),
        ("a.parquet", "PAR1", "Convert it"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_bad_data_is_named_and_leaves_no_cache(read, name, content, words):
    for _ in range(2):
        with pytest.raises(TrainError, match=words):
            read({name: content})


def test_pre_tokenised_files(read):
    ids = np.arange(1, 25)
    assert tokens_of(read({"a.npy": ids})) == ids.tolist()
    assert tokens_of(read({"a.bin": ids.astype("<u2").tobytes()})) == ids.tolist()
    assert tokens_of(read({"b.bin": ids.astype("<u4").tobytes()}, token_dtype="uint32")) == ids.tolist()
    assert tokens_of(read({"a.jsonl": json.dumps({"input_ids": ids.tolist()})})) == ids.tolist()
    rows = read({"b.npy": np.asfortranarray(ids.reshape(4, 6))}, packing=False)
    assert targets_of(rows.training) == ids.reshape(4, 6)[:, 1:].flatten().tolist()


def test_folders_and_globs(read):
    files = {"[x]/b.txt": "b", "[x]/a/c.jsonl": '{"text": "c"}', "[x]/.hidden.txt": "h", "[x]/d.log": "d"}
    said = []
    assert bytes(tokens_of(read(files, "[x]", said=said))) == b"c\nb\n"
    assert "d.log" in said[0]
    assert bytes(tokens_of(read(files, "[x]/*.*"))) == b"b\nd\n"
    with pytest.raises(TrainError, match="no file matches"):
        read(files, "[x]/*.md")


def test_data_is_tokenised_once_until_it_changes(read):
    said = []
    cache = read({"a.txt": "abc"}, said=said).training.cache
    read({}, "a.txt", said=said, seq_len=2)
    assert len(said) == 1
    (cache.folder / "tokens").write_bytes(b"")
    assert bytes(tokens_of(read({}, "a.txt"))) == b"abc\n"
    assert bytes(tokens_of(read({"a.txt": "xyz"}))) == b"xyz\n"


def test_a_long_file_tokenises_in_pieces_as_it_would_whole(read, monkeypatch):
    monkeypatch.setattr(documents, "PIECE_SIZE", 300)
    text, tokenizer = TEXT.strip() + "\n", tiny_tokenizer()
    whole = tokenizer(text)["input_ids"] + [tokenizer.eos_token_id]
    assert tokens_of(read({"a.txt": text}, tokenizer=HfTokenizer(tokenizer))) == whole
    assert bytes(tokens_of(read({"b.txt": "字" * 1000}))).decode() == "字" * 1000 + "\n"


def test_every_token_is_a_target_once(read):
    corpus = read({"a.txt": TEXT[:1000]}, validation_fraction=0.1)
    assert len(corpus.validation) == 12
    assert targets_of(corpus.training) + targets_of(corpus.validation) == tokens_of(corpus)[1:]
    single = read({"a.jsonl": '{"text": "abcdefghijk"}\n{"text": "xy"}'}, packing=False).training
    assert bytes(targets_of(single)) == b"bcdefghijk\ny\n"
    assert [span.valid_tokens for span in single.spans(range(len(single)))] == [8, 3, 2]


@pytest.mark.parametrize(
    ("tokenizer", "learnt"),
    [
        (ByteTokenizer, "a\nThat is all\n"),
        (lambda: HfTokenizer(tiny_tokenizer(CHAT_TEMPLATE)), "a<|end|>That is all<|end|>"),
        (lambda: HfTokenizer(tiny_tokenizer()), "a<|endoftext|>That is all<|endoftext|>"),
    ],
)
def test_chat_loss_is_on_the_assistants_turns(read, tokenizer, learnt):
    tokenizer = tokenizer()
    training = read({"a.jsonl": json.dumps({"messages": CHAT})}, tokenizer=tokenizer, seq_len=4).training
    # A token may hold the space before a turn together with its first letters.
    assert tokenizer.decode(targets_of(training)).lstrip() == learnt
    assert all(span.valid_tokens for span in training.spans(range(len(training))))


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 1000])
def test_shuffling_is_a_permutation(size):
    assert sorted(shuffled(index, size, "key") for index in range(size)) == list(range(size))


def test_each_pass_and_seed_has_its_own_order(read):
    corpus = read({"a.txt": TEXT[:800]})
    size = len(corpus.training)
    in_order = read({}, "a.txt", shuffle=False).spans_at(0, size)
    passes = [
        corpus.spans_at(0, size),
        corpus.spans_at(size, size),
        read({}, "a.txt", seed=1).spans_at(0, size),
    ]
    assert all(sorted(spans, key=lambda span: span.start) == in_order for spans in passes)
    assert len({tuple(spans) for spans in [in_order, *passes]}) == 4
    assert corpus.spans_at(size - 3, 5) == passes[0][-3:] + passes[1][:2]


def test_memory_does_not_grow_with_the_corpus(read, tmp_path):
    peaks = []
    for copies in (80, 800):
        (tmp_path / "a.txt").write_text(TEXT * copies, "utf-8")
        tracemalloc.start()
        corpus = read({}, "a.txt", seq_len=512)
        corpus.training.batch(corpus.spans_at(0, 4), 4)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_hosts_whose_locks_do_not_meet_build_one_whole_cache(work, monkeypatch):
    write, seen = cache._write, []

    def write_while_another_host_finishes(folder, *arguments):
        if not seen:
            seen.append(folder)
            monkeypatch.setattr(socket, "gethostname", lambda: "another")
            seen.append(corpus_of(work.config()))
        return write(folder, *arguments)

    monkeypatch.setattr(cache.fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(cache, "_write", write_while_another_host_finishes)
    ours, theirs = corpus_of(work.config()), seen[1]
    batches = [corpus.training.batch(corpus.spans_at(0, 4), 4).inputs.tolist() for corpus in (ours, theirs)]
    assert batches[0] == batches[1] and ours == theirs
    assert [path.name for path in (work.path / "cache").iterdir() if path.is_dir()] == [
        ours.training.cache.folder.name
    ]


@pytest.mark.parametrize("name", ["tokens", "learnt", "sequences-16-packed"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_cache_that_vanishes_during_the_run_is_named(work, name, damage):
    corpus = corpus_of(work.config())
    damage(corpus.training.cache.folder / name)
    with pytest.raises(TrainError, match="token cache .* has vanished.*same command.*data.cache_dir"):
        corpus.training.batch(corpus.spans_at(0, 4), 4)
    corpus = corpus_of(work.config())
    assert corpus.training.batch(corpus.spans_at(0, 4), 4).inputs.any()
