"""Whether a run starts as fast, and in as little memory, on 100 GB of tokens as on 100 MB.

python -m benchmarks.token_files

The `.bin` files are sparse, so the disk needs room for their indexes alone: 500 MB.
"""

from __future__ import annotations

import json
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.data.corpus import open_corpus
from hyper_parallel.train.data.order import Progress
from hyper_parallel.train.data.sequences import Batch
from hyper_parallel.train.data.tokenizer import ByteTokenizer

_SIZES = {"100 MB": 10**8, "100 GB": 10**11}
_DOCUMENT, _SEQ_LEN, _BATCH, _ROUNDS = 2000, 4096, 256, 3
_CONFIG = Path(__file__).parents[1] / "configs" / "tiny.yaml"


def write_sparse(prefix: Path, size: int) -> None:
    """Write a pair of Megatron's files, whose `.bin` has `size` bytes of zeros."""
    count = size // 2 // _DOCUMENT
    with open(f"{prefix}.bin", "wb") as data, open(f"{prefix}.idx", "wb") as index:
        data.truncate(size)
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1))
        np.full(count, _DOCUMENT, "<i4").tofile(index)
        np.arange(0, size, 2 * _DOCUMENT, "<i8").tofile(index)
        np.arange(count + 1, dtype="<i8").tofile(index)


def whole_command(prefix: Path) -> tuple[float, float]:
    """Return the seconds and the peak MiB of a run of one step."""
    with tempfile.TemporaryDirectory(dir=prefix.parent) as run:
        settings = f"data.path={prefix}", f"output_dir={run}", "data.isolate_documents=true", "train.steps=1"
        command = [sys.executable, "-m", "hyper_parallel", "train", str(_CONFIG), *settings]
        began = time.perf_counter()
        subprocess.run([*command, "validation.every=0", "sample.tokens=0"], check=True, capture_output=True)
        seconds = time.perf_counter() - began
        return seconds, json.loads(Path(run, "metrics.jsonl").read_text())["peak_memory_bytes"] / 2**20


def reader_alone(prefix: Path) -> tuple[float, float]:
    """Return the milliseconds for opening the source, and for reading one sequence with its documents."""
    config = DataConfig(path=str(prefix), seq_len=_SEQ_LEN, isolate_documents=True)
    began = time.perf_counter()
    corpus = open_corpus(config, ByteTokenizer(), 256, 0, print)
    opened = time.perf_counter()
    Batch.of([row.by_document() for row in corpus.next_batch(Progress(), _BATCH)[0]], _BATCH, _SEQ_LEN)
    return 1e3 * (opened - began), 1e3 * (time.perf_counter() - opened) / _BATCH


def main() -> None:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        prefixes = [Path(folder, str(size)) for size in _SIZES.values()]
        for prefix, size in zip(prefixes, _SIZES.values(), strict=True):
            write_sparse(prefix, size)
        rounds = [[whole_command(each) + reader_alone(each) for each in prefixes] for _ in range(_ROUNDS)]
    print(f"{'':<32}", *(f"{name:>8}" for name in (*_SIZES, "ratio")))
    names = "a run of one step (s)", "its peak memory (MiB)", "opening (ms)", "reading a sequence (ms)"
    for at, name in enumerate(names):
        small, large = (statistics.median(each[size][at] for each in rounds) for size in range(2))
        print(f"{name:<32} {small:>8.3g} {large:>8.3g} {large / small:>8.2f}")


if __name__ == "__main__":
    main()
