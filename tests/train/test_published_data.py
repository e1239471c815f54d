import gzip
import http.server
import io
import json
import os
import random
import subprocess
import sys
import threading
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hyper_parallel.train.data import documents, rows
from hyper_parallel.train.data.order import Turns
from hyper_parallel.train.data.packing import Packing, pack
from hyper_parallel.train.data.sequences import Span, sample
from hyper_parallel.train.errors import TrainError
from tests.train.runs import TEXT
from tests.train.test_data import rows_of, targets_of, tokens_of

ROWS = [
    {"instruction": 'Say "é",\nplease', "input": "", "output": "007"},
    {"instruction": "a", "input": "b", "output": "NA"},
]
CSV = 'instruction,input,output\n"Say ""é"",\nplease",,007\na,b,NA\n'


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO(), **options)
    return sink.getvalue()


def arrow(rows, writer=pa.ipc.new_stream):
    table = pa.Table.from_pylist(rows)
    with writer(sink := io.BytesIO(), table.schema) as opened:
        opened.write_table(table)
    return sink.getvalue()


def texts(*words):
    return [{"text": word} for word in words]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.parquet", parquet(ROWS)),
        ("b.arrow", arrow(ROWS)),
        ("b.arrow", arrow(ROWS, pa.ipc.new_file)),
        ("b.json", json.dumps(ROWS, indent=2)),
        ("b.json", ("\n" + json.dumps(ROWS, ensure_ascii=False)).encode("utf-16")),
        ("b.json.gz", gzip.compress(json.dumps(ROWS).encode())),
        ("b.csv", CSV),
        ("b.csv", CSV.replace("input", "Input").replace("output", "OUTPUT") + "  \n"),
        ("b.csv", 'instruction, input, output\n"Say ""é"",\nplease", , 007\na, "b", NA'),
        ("b.jsonl", jsonl(ROWS).replace('"input"', '"Input "')),
        ("b.csv", (CSV + ",,\n\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("b.csv", 'instruction;input;output\n"Say ""é"",\nplease";;007\na;b;NA'),
        ("b.csv", "sep=,\n" + CSV),
        ("b.csv", 'id,"a\nnote",instruction,input,output\n1,,"Say ""é"",\nplease",,007\n2,,a,b,NA'),
        ("b.csv", '"sep=|"\r\n\r\ninstruction|input|output\n"Say ""é"",\nplease"||007\na|b|NA'),
        ("b.csv", 'sep=;;;\nChats, 2024;;\n;;\ninstruction;input;output\n"Say ""é"",\nplease";;007\na;b;NA'),
        ("b.csv", 'Output, instructions, and more\n# by "us\n' + CSV),
        ("b.csv", "Chats,,\nExported,today,\n,,\n" + CSV),
        ("b.tsv", 'instruction\tinput\toutput\n"Say ""é"",\nplease"\t\t007\na\tb\tNA\n'.encode("utf-16")),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_every_format_gives_the_tokens_of_jsonl(read, name, content):
    assert tokens_of(read({name: content}, seq_len=64)) == tokens_of(
        read({"a.jsonl": jsonl(ROWS)}, seq_len=64)
    )


@pytest.mark.parametrize(
    "top", ["", "sep=;\n", "Poems\n", "# Poems\n# 2024\n", "Poems, old\nExported today\n\n"]
)
def test_a_csv_of_one_column_may_have_a_title(read, top):
    assert bytes(tokens_of(read({"a.csv": top + "body\na\nbody\nb\n"}, text_field="body"))) == b"a\nbody\nb\n"


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        ("sentence,kind\na,text\nb,image\n", "sentence, kind"),
        ("sentence,kind\n\na,text\n\nb,image\n", "sentence, kind"),
        ("sentence,kind\n,a\nb,c\nd,e\n", "sentence, kind"),
        ("word\na\nb\ntext\nc\n", "word"),
        ("Poems\nsentence,kind\na,b\n", "sentence, kind"),
    ],
)
def test_a_csv_without_known_columns_is_refused_and_no_row_is_taken_for_its_header(read, content, fields):
    with pytest.raises(TrainError, match=f"Its fields are: {fields}\\."):
        read({"a.csv": content})


@pytest.mark.parametrize("table", ["text\na\n", "text,kind\na,b\n", "word\na\n"])
@pytest.mark.parametrize("title", ["", "Poems\n\n"])
def test_a_csv_in_a_markdown_fence_is_refused(read, title, table):
    with pytest.raises(TrainError, match="fence|Its fields are: Poems"):
        read({"a.csv": f"{title}```csv\n{table}```\n"})


def test_a_role_is_read_despite_spaces_and_a_misspelt_one_is_named(read):
    def chat(role):
        turns = ("user", "a"), (role, "b"), ("user", "c"), ("assistant", "d")
        rows = [{"messages": [{"role": role, "content": text} for role, text in turns]}]
        return read({f"{len(role)}.jsonl": jsonl(rows)}, seq_len=64)

    spaced, misspelt = chat(" Assistant "), chat("asistant")
    assert bytes(targets_of(spaced.training)) == b"b\nd\n" and not spaced.notes
    assert bytes(targets_of(misspelt.training)) == b"d\n" and "'asistant' at " in misspelt.notes[0]


def test_a_table_of_chats_gains_no_keys_from_other_rows(tmp_path):
    calls = [
        {"messages": [{"role": "assistant", "arguments": arguments}]} for arguments in ({"a": 1}, {"b": 2})
    ]
    (tmp_path / "a.parquet").write_bytes(parquet(calls))
    assert [row for _, row in rows.read_parquet(tmp_path / "a.parquet")] == calls


DOWNLOADED = {
    "set/README.md": "# A data set",
    "set/.cache/huggingface/a.json": "{}",
    "set/data/train-00000-of-00001.parquet": parquet(texts("train")),
    "set/data/test-00000-of-00001.parquet": parquet(texts("test")),
}
CARD = """---
configs:
- config_name: first
  data_files:
  - {split: train, path: a/*}
  - {split: dev, path: b/*}
- config_name: second
  data_files: c/*
---
"""
WITH_SUBSETS = {"set/README.md": CARD} | {f"set/{name}/0.parquet": parquet(texts(name * 2)) for name in "abc"}


def test_a_downloaded_folder_gives_its_split_and_names_the_rest(read, tmp_path):
    corpus = read(DOWNLOADED, "set", validation_split="test")
    assert (bytes(targets_of(corpus.training)), bytes(targets_of(corpus.validation))) == (b"rain\n", b"est\n")
    assert "README.md" in corpus.notes[0] and "test-00000" in corpus.notes[1]
    assert bytes(targets_of(read({}, "set", validation_path=str(tmp_path / "set")).validation)) == b"est\n"
    with pytest.raises(TrainError, match="no split `tune`. Its splits are: train, test"):
        read({}, "set", split="tune")


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        ("train.txt validation.txt test.txt", {"validation_split": "validation"}),
        ("data.jsonl validation.jsonl test.jsonl", {"validation_split": "validation"}),
        ("data.jsonl val.jsonl test.jsonl", {"validation_split": "validation", "split": "train"}),
        ("train.jsonl holdout.jsonl", {"validation_split": "holdout"}),
        ("train/unit_test.jsonl dev/train_like.jsonl test/a.jsonl", {"validation_split": "validation"}),
        ("a.txt b.txt", {"validation_path": "set/b.txt"}),
        ("shard_0.npy val.npy", {"validation_path": "set/val.npy"}),
    ],
)
def test_a_run_trains_on_no_file_that_is_held_out(read, tmp_path, monkeypatch, names, settings):
    monkeypatch.chdir(tmp_path)
    forms = {
        "txt": str,
        "jsonl": lambda word: jsonl(texts(word)),
        "npy": lambda word: np.array([*word.encode(), 10]),
    }
    words = zip(names.split(), ("first", "second", "third"), strict=False)
    corpus = read(
        {f"set/{name}": forms[name.partition(".")[2]](word) for name, word in words}, "set", **settings
    )
    assert bytes(targets_of(corpus.training)) == b"irst\n"
    assert bytes(targets_of(corpus.validation)) == b"econd\n"


def test_validating_on_the_training_file_is_said(read, tmp_path):
    corpus = read({"a.txt": "some text"}, validation_path=str(tmp_path / "a.txt"))
    assert "val_loss is a training loss" in corpus.notes[0] and len(corpus) == 2


def test_the_configs_field_is_found_in_any_letter_case(read):
    assert bytes(tokens_of(read({"a.csv": "body\nab\n"}, text_field="Body"))) == b"ab\n"


def test_a_card_decides_subsets_and_splits(read):
    assert bytes(tokens_of(read(WITH_SUBSETS, "set", subset="second"))) == b"cc\n"
    assert bytes(tokens_of(read({}, "set", subset="first", split="dev"))) == b"bb\n"
    with pytest.raises(TrainError, match="first.*second"):
        read({}, "set")


def test_a_folder_of_save_to_disk(read, tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_list(texts(name)) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    assert bytes(tokens_of(read({}, "set"))) == b"train\n"


class Hub(http.server.BaseHTTPRequestHandler):
    """As much of the hub as it takes to serve WITH_SUBSETS as `org/set`."""

    files = {
        name.removeprefix("set/"): c if isinstance(c, bytes) else c.encode()
        for name, c in WITH_SUBSETS.items()
    }
    commit = "1" * 40

    def do_GET(self):
        path, body = self.path.partition("?")[0].replace("%2F", "/"), None
        listing = [{"type": "file", "path": n, "size": len(c), "oid": n} for n, c in self.files.items()]
        listing += [{"type": "directory", "path": name, "oid": name} for name in "abc"]
        if path.startswith("/datasets/org/set/resolve/"):
            body = self.files.get(path.split("/", 6)[6])
        elif path.startswith("/api/datasets/org/set/tree/"):
            folder = "".join(path.split("/", 7)[7:])
            is_deep = "recursive=true" in self.path.lower()
            inside = [e for e in listing if e["path"].startswith(folder) and e["path"] != folder]
            body = json.dumps([e for e in inside if is_deep or os.path.dirname(e["path"]) == folder]).encode()
        elif path.startswith("/api/datasets/org/set"):
            siblings = [{"rfilename": name} for name in self.files]
            body = json.dumps({"id": "org/set", "sha": self.commit, "siblings": siblings}).encode()
        self.send_response(404 if body is None else 200)
        headers = {
            "X-Repo-Commit": self.commit,
            "ETag": f'"{abs(hash(body))}"',
            "Content-Length": len(body or b""),
        }
        for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if body is None else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if body and self.command != "HEAD" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_data_set_of_the_hub_by_name(work):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(work.path / "hub")}
        hub |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "USE_PARQUET_EXPORT": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        settings = work.overrides(
            "data.path=", "data.hf=org/set", "data.subset=first", "data.validation_split=dev"
        )
        command = [sys.executable, "-m", "hyper_parallel", "train", work.file, *settings]
        done = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True, timeout=200)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    assert "org/set:first, 3 tokens, 1 + 1 held-out" in done.stdout


def test_no_data_file_is_passed_over_without_a_word(read, tmp_path):
    assert "set/empty.jsonl" in read({"set/a.txt": "abc", "set/empty.jsonl": ""}, "set").notes[0]
    (tmp_path / "set/gone.txt").symlink_to("nowhere")
    for path in ("set", "set/*"):
        with pytest.raises(TrainError, match="cannot read .*gone.txt"):
            read({}, path)
    with pytest.raises(TrainError, match="has no data file"):
        read({"other/README.md": "# A data set", "other/train.jsonl.zst": "a"}, "other")


@pytest.mark.parametrize("name", ["tokens", "learnt", "training.spans"])
def test_a_cache_that_is_zeroed_at_the_same_size_is_rebuilt(read, name):
    corpus = read({"a.txt": TEXT[:500]})
    before, file = targets_of(corpus.training), next(corpus.stores[0].folder.rglob(name))
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert targets_of(read({}, "a.txt").training) == before


def test_validation_is_from_every_source_in_a_folder(read):
    files = {"set/a.txt": "a" * 2000, "set/b.jsonl": jsonl([{"prompt": "?", "completion": "b"}] * 200)}
    (held_out,) = read(files, "set", validation_fraction=0.1).validation
    shown = [bytes(row.store.read(*row.spans[0][:2])[0].tolist())[1] for row in sample(held_out.sequences, 6)]
    assert set(shown) == {ord("a"), ord("b")}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
def test_a_row_past_the_limit_is_refused(read, monkeypatch, name):
    monkeypatch.setattr(rows, "LONGEST_ROW", 50_000)
    write = {"a.jsonl": jsonl, "a.json": json.dumps, "a.parquet": parquet}[name]
    assert len(read({name: write(texts(*["a" * 30_000] * 4))}))
    with pytest.raises(TrainError, match="may have 50,000 characters"):
        read({name: write(texts("a", "a" * 100_000))})


def test_a_long_string_of_a_json_array_takes_few_reads(tmp_path, monkeypatch):
    """ijson scans an unfinished string again after each read."""
    reads, given = [], texts("a", "é\n" * 1_000_000, "b")
    monkeypatch.setattr(rows, "check_text", lambda text, *_: reads.append(len(text)))
    (tmp_path / "a.json").write_text(json.dumps(given))
    assert [row for _, row in rows.read_json(tmp_path / "a.json", "utf-8")] == given
    assert len(reads) < 20


def test_a_long_run_of_spaces_is_searched_once(read, monkeypatch):
    searched = []

    class Counting:
        def __init__(self, pattern):
            self.match = lambda text: searched.append(len(text)) or pattern.match(text)

    monkeypatch.setattr(documents, "PIECE_SIZE", 100)
    monkeypatch.setattr(documents, "_CUTS", list(map(Counting, documents._CUTS)))
    text = "a" + " " * 100_000 + "b\n"
    assert bytes(tokens_of(read({"a.txt": text}))) == text.encode()
    assert sum(searched) < 10 * len(text)


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.parquet"])
def test_memory_does_not_grow_with_the_rows(read, tmp_path, name):
    write = {
        "a.json": json.dumps,
        "a.csv": lambda rows: "text\n" + "".join(row["text"] + "\n" for row in rows),
    }
    peaks = []
    for count in (300, 3000):
        content = write.get(name, parquet)(texts(*["word " * 2000] * count))
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        tracemalloc.start()
        read({}, name, seq_len=4096)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**22 * 3


def test_packing_keeps_each_span_whole_and_wastes_little():
    draw = random.Random(0)
    spans = [Span(100 * at, 100 * at + draw.randint(2, 65), 1) for at in range(5000)]
    sequences = list(pack(spans, Packing(64, True, True, 0)))
    lengths = [sum(span.length for span in sequence) for sequence in sequences]
    assert sorted(span for sequence in sequences for span in sequence) == spans
    assert max(lengths) == 64 and sum(lengths) > 0.98 * 64 * len(sequences)


def test_rows_that_are_too_long_are_cut_at_their_ends_and_counted(read):
    given = [("?", "abcdefghijkl"), ("?" * 20, "z"), ("?", "x"), ("?", "y")]
    corpus = read({"a.jsonl": jsonl({"prompt": prompt, "completion": text} for prompt, text in given)})
    assert bytes(targets_of(corpus.training)) == b"abcdefghx\ny\n" and len(rows_of(corpus.training)) == 2
    assert corpus.notes[0].startswith("Warning: 2 row(s)") and corpus.notes[1].startswith("1 row(s)")


@pytest.mark.parametrize("weights", [(1,), (0, 2, 0, 1, 0), (3, 1), (1, 5, 2), (0.7, 0.2, 0.09, 0.01)])
def test_a_mix_keeps_to_its_weights_at_every_position(weights):
    turns, taken = Turns(weights), Counter()
    for position in range(500):
        assert turns.counts_before(position) == [taken[n] for n in range(len(weights))]
        taken[turns.source_at(position)] += 1
        assert all(abs(taken[n] - (position + 1) * w / sum(weights)) < 2 for n, w in enumerate(weights))
