import codecs
import contextlib
import gzip
import json
import socket
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from hyper_parallel.train.data import cache, cache_folder, documents
from hyper_parallel.train.data.order import shuffled
from hyper_parallel.train.data.sequences import IGNORED, Batch
from hyper_parallel.train.data.tokenizer import ByteTokenizer, HfTokenizer
from hyper_parallel.train.errors import TrainError
from tests.train.reference import corpus_of, rows_at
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


def tokens_of(corpus):
    cache = corpus.stores[0]
    return cache.read(0, cache.facts.tokens)[0].tolist()


def rows_of(sources):
    return [row for source in sources for row in source.sequences.rows(range(len(source.sequences)))]


def targets_of(sources):
    rows = rows_of(sources)
    targets = Batch.of(rows, len(rows), max(row.tokens for row in rows)).targets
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
        ("a.json", '[{"text": "a"}, 5]', "a.json, row 2: .*JSON object"),
        ("a.json", '[{"text": "a"}, {"te', "Cannot read .*a.json"),
        ("a.csv", "text,id\na,1\nb,2,3", "a.csv, row 2: the row has 3 cells"),
        ("a.csv", "text\ncaf\xe9".encode("cp1252"), "a.csv:2: .*data.encoding"),
        ("a.jsonl", '{"messages": [{"by": "gpt", "says": "a"}]}', "a.jsonl:1: message 1 .*by, says"),
        ("a.jsonl", '{"messages": [{"role": "bot", "content": "a"}]}', "a.jsonl:1: .*`assistant`.*bot"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [2, -100]}', "a.jsonl:1: .*not shifted"),
        ("a.jsonl", '{"input_ids": [1, 256]}', "a.jsonl:1: the token 256 is outside"),
        ("a.txt", "a\nb\ncaf\xe9".encode("cp1252"), "a.txt:3: .*data.encoding"),
        ("a.txt", " \n", "is empty"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:200], "Cannot read"),
        ("a.npy", np.array([1.5, 2]), "must hold integers"),
        ("a.npy", np.array([{}], object), "must hold integers"),
        ("a.npy", np.array([3, -1]), "the token -1 is outside"),
        ("a.bin", b"abc", "no whole number"),
        ("a.bin", np.arange(99, dtype="<u4").tobytes(), "token_dtype=uint32"),
        ("a.parquet", "PAR1", "Cannot read"),
        ("a.zst", "a", "Convert it"),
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
    assert bytes(tokens_of(corpus := read(files, "[x]"))) == b"c\nb\n"
    assert "d.log" in corpus.notes[0] and ".hidden.txt" in corpus.notes[1]
    assert bytes(tokens_of(read(files, "[x]/*.*"))) == b"b\nd\n"
    with pytest.raises(TrainError, match="no file matches"):
        read(files, "[x]/*.md")


def test_a_file_that_a_link_repeats_is_mentioned(read, tmp_path):
    assert not read({"d/v1/a.txt": "a"}, "d").notes
    (tmp_path / "d/latest").symlink_to("v1")
    assert "1 file(s) of" in read({}, "d").notes[0]


def test_data_is_tokenised_once_until_it_changes(read):
    said = []
    cache = read({"a.txt": "abc"}, said=said).stores[0]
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
    assert len(rows_of(corpus.validation)) == 12
    assert targets_of(corpus.training) + targets_of(corpus.validation) == tokens_of(corpus)[1:]
    single = read({"a.jsonl": '{"text": "abcdefghijk"}\n{"text": "xy"}'}, packing=False).training
    assert bytes(targets_of(single)) == b"bcdefghijk\ny\n"
    assert [row.valid_tokens for row in rows_of(single)] == [8, 3, 2]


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
    training = read({"a.jsonl": json.dumps({"messages": CHAT})}, tokenizer=tokenizer, seq_len=99).training
    # A token may hold the space before a turn together with its first letters.
    assert tokenizer.decode(targets_of(training)).lstrip() == learnt


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 1000])
def test_shuffling_is_a_permutation(size):
    assert sorted(shuffled(index, size, "key") for index in range(size)) == list(range(size))


def test_each_pass_and_seed_has_its_own_order(read):
    corpus = read({"a.txt": TEXT[:800]})
    size = len(corpus)
    in_order = rows_at(read({}, "a.txt", shuffle=False), 0, size)
    passes = [
        rows_at(corpus, 0, size),
        rows_at(corpus, size, size),
        rows_at(read({}, "a.txt", seed=1), 0, size),
    ]
    assert all(sorted(spans, key=lambda row: row.spans) == in_order for spans in passes)
    assert len({tuple(spans) for spans in [in_order, *passes]}) == 4
    assert rows_at(corpus, size - 3, 5) == passes[0][-3:] + passes[1][:2]


def test_memory_does_not_grow_with_the_corpus(read, tmp_path):
    peaks = []
    for copies in (80, 800):
        (tmp_path / "a.txt").write_text(TEXT * copies, "utf-8")
        tracemalloc.start()
        corpus = read({}, "a.txt", seq_len=512)
        Batch.of(rows_at(corpus, 0, 4), 4, corpus.seq_len)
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

    monkeypatch.setattr(cache_folder, "FileLock", contextlib.nullcontext)
    monkeypatch.setattr(cache, "_write", write_while_another_host_finishes)
    ours, theirs = corpus_of(work.config()), seen[1]
    batches = [
        Batch.of(rows_at(corpus, 0, 4), 4, corpus.seq_len).inputs.tolist() for corpus in (ours, theirs)
    ]
    assert batches[0] == batches[1] and ours == theirs
    assert [path.name for path in (work.path / "cache").iterdir() if path.is_dir()] == [
        ours.stores[0].folder.name
    ]


@pytest.mark.parametrize("name", ["tokens", "learnt", "training.rows", "training.spans"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_cache_that_vanishes_during_the_run_is_named(work, name, damage):
    corpus = corpus_of(work.config())
    damage(next(corpus.stores[0].folder.rglob(name)))
    with pytest.raises(TrainError, match="token cache .* has vanished.*same command.*data.cache_dir"):
        Batch.of(rows_at(corpus, 0, 4), 4, corpus.seq_len)
    corpus = corpus_of(work.config())
    assert Batch.of(rows_at(corpus, 0, 4), 4, corpus.seq_len).inputs.any()
