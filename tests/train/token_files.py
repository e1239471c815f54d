"""Writers of other trainers' token files."""

import struct
from pathlib import Path

import numpy as np

CODES = {"u1": 1, "i1": 2, "i2": 3, "i4": 4, "i8": 5, "f8": 6, "f4": 7, "u2": 8}


def megatron_files(documents, dtype="u2", has_modes=False):
    """The bytes of the `.bin` and the `.idx`. A document is a list of sentences."""
    sentences = [sentence for document in documents for sentence in document]
    lengths = np.array([len(sentence) for sentence in sentences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, documents)], dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(firsts))
    index = (
        header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes() + bytes(len(lengths) * has_modes)
    )
    return np.array([token for sentence in sentences for token in sentence], f"<{dtype}").tobytes(), index


def write_megatron(prefix, documents, dtype="u2"):
    """Each document is one sentence here."""
    for suffix, content in zip(
        (".bin", ".idx"), megatron_files([[d] for d in documents], dtype), strict=True
    ):
        Path(f"{prefix}{suffix}").write_bytes(content)
    return prefix


def llm_c_shard(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + np.array(ids, dtype).tobytes()


def random_documents(seed, count, low=1, high=256, longest=30):
    draw = np.random.default_rng(seed)
    return [draw.integers(low, high, draw.integers(1, longest)).tolist() for _ in range(count)]
