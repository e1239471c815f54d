"""Token files that are read where they lie: their formats, their documents and their faults."""

import io
import os
import random
import shutil
import tracemalloc
from itertools import accumulate, chain, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hyper_parallel.train.checkpoint.tensors import TensorReader
from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.data.corpus import open_corpus
from hyper_parallel.train.data.sequences import Batch
from hyper_parallel.train.data.tokenizer import ByteTokenizer
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.models.build import open_model
from hyper_parallel.train.versions import Rules
from tests.train.reference import corpus_of, rows_at
from tests.train.test_data import rows_of, targets_of, tokens_of
from tests.train.test_trials import LEAKY
from tests.train.token_files import CODES, llm_c_shard, megatron_files, random_documents, write_megatron

# megatron-core 0.16.1's IndexedDatasetBuilder wrote these sentences and documents to the files in megatron/.
BY_MEGATRON = Path(__file__).with_name("megatron")
SENTENCES = [[[1, 2, 3], [4, 5]], [[6]], [], [[7, 8, 9, 10], [], [11, 12, 13]], [list(range(14, 26))]]
IDS, (BIN, IDX) = list(range(1, 26)), megatron_files(SENTENCES)


def with_marks(end=(), start=()):
    tokenizer = ByteTokenizer()
    tokenizer.end_of_text, tokenizer.document_start = list(end), list(start)
    return tokenizer


def documents_of(corpus):
    """The tokens of each part of each sequence that is isolated."""
    rows = [row.by_document() for row in rows_of(corpus.training)]
    return [row.store.read(*span[:2])[0].tolist() for row in rows for span in row.spans if span.valid_tokens]


def cut_by_hand(documents, seq_len):
    """Windows of the joined documents, each cut where the number of its tokens' document changes."""
    pairs = [(token, number) for number, document in enumerate(documents) for token in document]
    windows = [pairs[at : at + seq_len + 1] for at in range(0, len(pairs) - 1, seq_len)]
    parts = [
        [t for t, n in window if n == own] for window in windows for own in sorted({n for _, n in window})
    ]
    return [part for part in parts if len(part) > 1]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def patched(content, at, new):
    return content[:at] + new + content[at + len(new) :]


@pytest.mark.parametrize(("name", "dtype"), [("uint16", "u2"), ("int32", "i4"), ("multimodal", "i8")])
def test_files_that_megatron_wrote(read, tmp_path, name, dtype):
    corpus = read({}, str(BY_MEGATRON / name), isolate_documents=True)
    assert tokens_of(corpus) == IDS and not (tmp_path / "cache").exists()
    assert documents_of(corpus) == cut_by_hand([list(chain(*document)) for document in SENTENCES], 8)
    # So the other tests may rely on our own writer.
    written = tuple((BY_MEGATRON / f"{name}.{suffix}").read_bytes() for suffix in ("bin", "idx"))
    assert megatron_files(SENTENCES, dtype, has_modes=name == "multimodal") == written


@pytest.mark.parametrize("dtype", CODES)
def test_each_dtype_of_megatron(read, dtype):
    files = dict(zip(("a.bin", "a.idx"), megatron_files(SENTENCES, dtype), strict=True))
    assert tokens_of(read(files)) == IDS


@pytest.mark.parametrize("path", ["d/v1.2", "d/v1.2.bin", "d/v1.2.idx", "d", "d/v1*"])
def test_megatron_files_are_named_in_any_way_and_their_neighbours_are_not_data(read, path):
    files = {"d/v1.2.bin": BIN, "d/v1.2.idx": IDX, "d/raw.jsonl": '{"text": "a"}'}
    corpus = read(files | {"d/v1.2/cache/GPTDataset_indices/shuffle_index.npy": np.arange(9)}, path)
    assert tokens_of(corpus) == IDS
    assert ["2 file(s) beside Megatron's" in note for note in corpus.notes] == [True] * (path == "d")


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.bin", llm_c_shard(IDS), {}),
        ("a.bin", llm_c_shard(IDS, 20240801, 7, "<u4"), {}),
        ("a.npy", np.array(IDS, ">i4"), {}),
        ("a.npy", np.asfortranarray(np.reshape(IDS, (5, 5))), {}),
        ("olmo.npy", np.array(IDS, "<u4").tobytes(), {"token_dtype": "uint32"}),
    ],
    ids=["gpt-2", "llama-3", "big-endian", "column-major", "olmo"],
)
def test_other_formats(read, tmp_path, name, content, settings):
    assert targets_of(read({name: content}, **settings).training) == IDS[1:]
    assert not (tmp_path / "cache").exists()
    assert tokens_of(read({f"d/{name}": content, "d/z.txt": "z"}, "d", **settings)) == [*IDS, *b"z\n"]


def test_each_source_of_a_mix_has_its_own_dtype(tmp_path):
    mix = [{"path": str(tmp_path / f"{dtype}.bin"), "token_dtype": dtype} for dtype in ("uint16", "uint32")]
    for source in mix:
        np.array(IDS, source["token_dtype"]).tofile(source["path"])
    corpus = open_corpus(DataConfig(mix=mix, validation_fraction=0), ByteTokenizer(), 256, 0, print)
    assert [targets_of([source]) for source in corpus.training] == [IDS[1:]] * 2


@pytest.mark.parametrize("seed", range(12))
def test_windows_are_the_sequences_that_a_copy_in_the_cache_gave(tmp_path, seed):
    draw = np.random.default_rng(seed)
    for number in range(draw.integers(1, 6)):
        size = draw.choice([0, 1, 8, 9, draw.integers(400)]) if number else 17
        draw.integers(1, 256, size).astype("<u2").tofile(tmp_path / f"{number}.bin")
    config = DataConfig(
        path=f"{tmp_path}/*.bin", seq_len=8, validation_fraction=0.1 * (seed % 3), cache_dir=f"{tmp_path}/c"
    )
    new, old = (open_corpus(config, ByteTokenizer(), 256, 0, str, rules) for rules in (Rules(), Rules(2)))
    assert new.streams and not old.streams and new.notes == old.notes
    for rows in (
        lambda corpus: rows_at(corpus, 0, 2 * len(corpus)),
        lambda corpus: rows_of(corpus.validation),
    ):
        ours, theirs = (
            [row.store.read(*row.spans[0][:2])[0].tolist() for row in rows(c)] for c in (new, old)
        )
        assert ours == theirs


@pytest.mark.parametrize("marked_by", ["index", "end", "start", "rows"])
def test_documents_are_isolated_or_padded(read, marked_by):
    documents = random_documents(3, 40)
    tokenizer = with_marks(end=[0] * (marked_by == "end"), start=[0] * (marked_by == "start"))
    if marked_by == "index":
        files = {}
        for name, part in (("d/a", documents[:9]), ("d/b", documents[9:])):
            files[f"{name}.bin"], files[f"{name}.idx"] = megatron_files([[d[:2], d[2:]] for d in part])
    elif marked_by == "rows":
        files, documents = {"d/a.npy": np.reshape(IDS, (5, 5))}, np.reshape(IDS, (5, 5)).tolist()
    else:
        documents = [[*d, 0] if marked_by == "end" else [0, *d] for d in documents]
        files = {"d/a.bin": llm_c_shard(list(chain(*documents)))}
    isolated = read(files, "d", tokenizer, isolate_documents=True)
    assert isolated.isolates and documents_of(isolated) == cut_by_hand(documents, 8)
    assert documents_of(read({}, "d", tokenizer)) == cut_by_hand([list(chain(*documents))], 8)
    padded = read({}, "d", tokenizer, packing=False, seq_len=64)
    assert documents_of(padded) == [document for document in documents if len(document) > 1]


@pytest.mark.parametrize(("end", "words"), [((), "has no end-of-text"), ((99,), "not among the first 25")])
def test_isolation_is_refused_where_nothing_marks_the_documents(read, end, words):
    with pytest.raises(TrainError, match=f"nothing marks the documents of .*a.bin.*{words}"):
        read({"a.bin": BIN}, tokenizer=with_marks(end), isolate_documents=True)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.bin": BIN[:-2], "a.idx": IDX}, r"a.bin is cut off: it ends at byte 48, and .*a.idx says 50"),
        ({"a.bin": BIN + b"\1\0", "a.idx": IDX}, "a.bin is too long"),
        ({"a.bin": BIN, "a.idx": IDX[:-1]}, "a.idx is cut off: it ends at byte 165"),
        ({"a.bin": BIN, "a.idx": IDX[:5]}, "a.idx is cut off: it ends at byte 5"),
        ({"a.bin": BIN, "a.idx": b"TNTIDX\0\0" + IDX[8:]}, "a.idx is not an index of Megatron's"),
        ({"a.bin": BIN, "a.idx": patched(IDX, 9, b"\2")}, "a.idx has version 2 at byte 9"),
        ({"a.bin": BIN, "a.idx": patched(IDX, 17, b"\x09")}, "a.idx has the unknown dtype 9"),
        ({"a.bin": BIN, "a.idx": patched(IDX, 38, b"\3")}, "a.idx does not fit its data: sequence 1 has 3"),
        ({"a.bin": BIN, "a.idx": patched(IDX, 134, b"\1")}, "a.idx does not fit its data: document 2"),
        ({"a.idx": IDX, "b.bin": BIN, "b.idx": IDX}, "a.bin is missing"),
        ({"a.bin": BIN, "a.idx": IDX, "b.bin": BIN}, "b.idx is missing"),
        ({"a.bin": patched(BIN, 15, b"\1"), "a.idx": IDX}, "a.bin, token 7: the token 264 is outside"),
        (
            dict(zip(("a.bin", "a.idx"), megatron_files([[[1, 2.5]]], "f4"), strict=True)),
            "token 2.5 is outside",
        ),
        (
            {"a.bin": llm_c_shard(IDS)[:-2]},
            "a.bin is cut off: it ends at byte 1,072, and its header says 1,074",
        ),
        ({"a.bin": llm_c_shard(IDS)[:100]}, "a.bin is cut off"),
        ({"a.bin": llm_c_shard(IDS, version=2)}, "a.bin has version 2 at byte 4"),
        ({"a.bin": llm_c_shard(IDS, magic=20240522)}, "multiple-choice"),
        ({"a.npy": npy(IDS)[:-8]}, "a.npy is cut off"),
        ({"a.npy": npy(IDS)[:40]}, "a.npy is not a NumPy array"),
        ({"a.npy": npy(IDS) * 2}, "a.npy is too long"),
        ({"a.npy": patched(npy(IDS), 6, b"\x09")}, "unknown version 9"),
        ({"a.bin": np.arange(40_000, 100_000, 600, "<u4").tobytes()}, "token_dtype=uint32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_named_with_the_place(read, files, words):
    with pytest.raises(TrainError, match=words):
        read({f"d/{name}": content for name, content in files.items()}, "d")


def test_a_damaged_index_is_refused_or_still_a_valid_one(read):
    documents, draw, refused = random_documents(0, 12), random.Random(0), 0
    data, index = megatron_files([[d[:2], d[2:]] for d in documents])
    for _ in range(400):
        at = draw.randrange(len(index))
        noise = draw.choice([draw.randbytes(draw.choice([1, 1, 8])), b"\xff" * 8, bytes([index[at] ^ 1])])
        damaged = draw.choice([patched(index, at, noise)] * 4 + [index[:at], index[:at] + noise + index[at:]])
        try:
            corpus = read({"a.bin": data, "a.idx": damaged}, isolate_documents=True)
        except TrainError as error:
            assert "a.idx" in str(error)
            refused += 1
            continue
        # Only a document's border can move unnoticed, to another sentence, and that is then obeyed.
        firsts = np.frombuffer(damaged, "<i8", 13, 34 + 12 * 24).tolist()
        assert damaged[34 : 34 + 12 * 24] == index[34 : 34 + 12 * 24] and firsts == sorted(firsts)
        sentences = [part for d in documents for part in (d[:2], d[2:])]
        assert documents_of(corpus) == cut_by_hand([sum(sentences[a:b], []) for a, b in pairwise(firsts)], 8)
    assert refused > 350


def test_a_large_source_is_sampled_and_checked_as_it_is_read(read, tmp_path):
    peaks, path = [], tmp_path / "a.bin"
    for tokens in (2**24, 2**34):
        lengths = np.full(1024, tokens // 1024)
        _, index = megatron_files([[[]]] * 1024)
        arrays = lengths.astype("<i4").tobytes() + (2 * np.array([0, *accumulate(lengths)][:-1])).tobytes()
        (tmp_path / "a.idx").write_bytes(patched(index, 34, arrays))
        with open(path, "wb") as file:
            file.truncate(2 * tokens)
            file.seek(2 * 5000)
            file.write(b"\xff\xff")
        tracemalloc.start()
        corpus = read({}, "a", isolate_documents=True)
        Batch.of([row.by_document() for row in rows_at(corpus, 0, 4)], 4, 8)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(corpus) == tokens // 8
        with pytest.raises(TrainError, match="a.bin, token 5,000: the token 65535 is outside"):
            Batch.of(corpus.training[0].sequences.rows([625]), 1, 8)
    assert max(peaks) < 2**20
    os.truncate(path, 10)
    with pytest.raises(TrainError, match="a.bin has changed during the run"):
        Batch.of(rows_at(corpus, 0, 1), 1, 8)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        pytest.param(2, "train.micro_batch_size=2", marks=pytest.mark.every_platform),
        (2, "parallel.context=2"),
        (1, LEAKY),
    ],
)
def test_isolated_documents_have_the_loss_that_they_have_alone(work, ranks, layout):
    documents = random_documents(1, 30, longest=12)
    data = f"data.path={write_megatron(work.path / 'a', documents)}", "data.isolate_documents=true"
    settings = *data, "data.shuffle=false", "train.steps=1", "optimizer.lr=1e-30", layout
    if layout == LEAKY:
        settings = *settings[:-1], "model=null", f"model.factory={LEAKY}", "model.args.from_before=0.5"
    assert ("cannot keep the documents" in work.train(*settings, ranks=ranks)) == (layout == LEAKY)
    model = open_model(work.config(*settings, ranks=ranks).model).construct()
    weights = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    TensorReader(work.path / "run/checkpoints/step-00000001").load(weights)
    ends = list(accumulate(map(len, documents)))
    first = [d[: max(0, 8 * 16 + 1 - end + len(d))] for d, end in zip(documents, ends, strict=True)]
    parts = [torch.tensor(part) for part in cut_by_hand(first, 16)]
    losses = [F.cross_entropy(model(p[None, :-1])[0], p[1:], reduction="none") for p in parts]
    assert work.column("loss")[0] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)


def test_a_fault_that_one_rank_reads_stops_all_and_loses_no_step(work):
    path, settings = work.path / "a.bin", ["data.shuffle=false", "data.seq_len=64", "validation.every=0"]
    with open(path, "wb") as file:
        file.truncate(2**25)
        file.seek(2 * (2 * 8 * 64 + 7 * 64 + 9))
        file.write(b"\xff\xff")
    settings.append(f"data.path={path}")
    with pytest.raises(TrainError, match="on rank 1: .*a.bin, token 1,481: the token 65535"):
        work.train(*settings, ranks=2)
    assert work.checkpoints() == ["step-00000002"]

    # The repair is in no sample, so only the file's time shows it.
    before, fingerprint = path.stat(), corpus_of(work.config(*settings)).fingerprint
    with open(path, "r+b") as file:
        file.seek(2 * 1481)
        file.write(b"\1\0")
    assert corpus_of(work.config(*settings)).fingerprint == fingerprint
    with pytest.raises(TrainError, match="a.bin has been written to .*touch -m -d @"):
        work.train(*settings)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "Resuming from step 2" in work.train(*settings)


def test_a_changed_file_is_noticed_on_resuming_and_a_copy_is_not(work):
    prefix = write_megatron(work.path / "a", random_documents(0, 50))
    work.train(f"data.path={prefix}", "train.steps=1")
    for suffix in (".bin", ".idx"):
        shutil.copyfile(f"{prefix}{suffix}", work.path / f"b{suffix}")
    assert "Resuming from step 1" in work.train(f"data.path={work.path}/b", "train.steps=2")
    (work.path / "b.bin").write_bytes(patched((work.path / "b.bin").read_bytes(), 700, b"\0"))
    with pytest.raises(TrainError, match="the training data differs"):
        work.train(f"data.path={work.path}/b")
