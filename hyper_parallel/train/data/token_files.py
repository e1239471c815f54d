"""Files of token ids, read a range at a time: Megatron's `.bin` with its `.idx`, llm.c's shards, and arrays.

Opening a file reads its header alone. Ids, and the entries of an index, are checked as they are read.
"""

from __future__ import annotations

import math
import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.data.sources import index_of
from hyper_parallel.train.data.tokenizer import Tokenizer
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.versions import Rules

_INDEX_MAGIC, _INDEX_HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQQ")
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_SHARD_HEADER = struct.Struct("<3i1012x")
_SHARD_KINDS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
"""By llm.c's magic number, the version and the dtype: for GPT-2's tokens, and for Llama 3's."""
_EVALUATION_MAGIC = 20240522
_COPY_AGAIN = "Copy or make the file again."


@dataclass(frozen=True)
class _Array:
    """Numbers that lie side by side in a file, as the file was when it was opened."""

    path: Path
    dtype: np.dtype
    offset: int
    length: int
    stat: os.stat_result
    held_open: BinaryIO | None = None

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, at: int) -> int:
        return int(self.read(at, at + 1)[0])

    def read(self, start: int, end: int) -> np.ndarray:
        with nullcontext(self.held_open) if self.held_open else self.opened() as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            return np.frombuffer(file.read((end - start) * self.dtype.itemsize), self.dtype)

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        with _opened(self.path) as (file, now):
            if (now.st_size, now.st_mtime_ns) != (self.stat.st_size, self.stat.st_mtime_ns):
                raise TrainError(f"{self.path} has changed during the run. Restore it, and run again.")
            yield file


@dataclass(frozen=True)
class _Index:
    """Megatron's `.idx` file. What it calls sequences are documents or sentences, of any length."""

    lengths: _Array
    offsets: _Array
    """Where each sequence starts in the `.bin`, in bytes."""
    documents: _Array
    """The first sequence of each document, and then the number of sequences."""
    token_bytes: int

    def document_starts(self, start: int, end: int) -> np.ndarray:
        """Return the token offsets in [start, end) at which documents start. Raise on a corrupt entry."""
        # Opening a file is what a cluster's file system is slowest at, so all the reads share one.
        with self.offsets.opened() as file:
            arrays = [replace(each, held_open=file) for each in (self.lengths, self.offsets, self.documents)]
            return _Index(arrays[0], arrays[1], arrays[2], self.token_bytes)._bisect(start, end)

    def _bisect(self, start: int, end: int) -> np.ndarray:
        width, count = self.token_bytes, len(self.offsets)
        first = max(0, bisect_right(self.offsets, start * width) - 1)
        after = bisect_left(self.offsets, end * width, first)
        offsets = self.offsets.read(first, min(after + 1, count))
        lengths = self.lengths.read(first, first + len(offsets)).astype(np.int64)
        is_wrong = (lengths < 0) | np.append(np.diff(offsets) != lengths[:-1] * width, False)
        if is_wrong.any():
            at = int(is_wrong.argmax())
            raise self.misfit(
                f"sequence {first + at:,} has {lengths[at]:,} tokens from byte {offsets[at]:,}, "
                "so it does not end where the next one starts"
            )
        # The entries on both sides are read too, since a wrong one there would mislead the bisection.
        low = max(0, bisect_left(self.documents, first) - 2)
        high = min(bisect_left(self.documents, after, low) + 2, len(self.documents))
        sequences = self.documents.read(low, high)
        is_wrong = (sequences < 0) | (sequences > count) | np.append(False, sequences[1:] < sequences[:-1])
        if is_wrong.any():
            at = int(is_wrong.argmax())
            raise self.misfit(f"document {low + at:,} starts at sequence {sequences[at]:,}, out of order")
        starts = offsets[sequences[(first <= sequences) & (sequences < after)] - first] // width
        return starts[starts >= start]

    def misfit(self, cause: str) -> TrainError:
        return TrainError(f"{self.offsets.path} does not fit its data: {cause}. {_COPY_AGAIN}")


@dataclass(frozen=True)
class TokenFile:
    """The tokens of one file, as one stream."""

    ids: _Array
    vocab_size: int
    index: _Index | None = None
    row_length: int = 0
    """The length of each document, if the file is a 2-dim array."""
    is_column_major: bool = False
    end_of_text: tuple[int, ...] = ()
    start_of_text: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def path(self) -> Path:
        return self.ids.path

    @property
    def lists_documents(self) -> bool:
        return bool(self.index or self.row_length)

    @property
    def stats(self) -> dict[Path, os.stat_result]:
        """The file and its index, as they were when they were opened."""
        arrays = (self.ids, self.index.offsets) if self.index else (self.ids,)
        return {array.path: array.stat for array in arrays}

    def read(self, start: int, end: int) -> np.ndarray:
        """Return the ids in a range, as int64. An id outside the vocabulary is an error."""
        ids = self._read_transposed(start, end) if self.is_column_major else self.ids.read(start, end)
        is_known = (ids >= 0) & (ids < np.int64(self.vocab_size))
        if ids.dtype.kind == "f":
            is_known &= ids == np.floor(ids)
        if not is_known.all():
            at = int(is_known.argmin())
            raise TrainError(
                f"{self.path}, token {start + at:,}: the token {ids[at]} is outside the model's vocabulary "
                f"of {self.vocab_size}. Use the tokenizer that made the file, or a model with a larger "
                f"vocabulary. The file was read as {ids.dtype.name}; for a raw one, see data.token_dtype."
            )
        return ids.astype(np.int64)

    def document_starts(self, start: int, end: int) -> np.ndarray:
        """Return the places within a range at which a document starts. The first token starts one."""
        if self.index:
            starts = self.index.document_starts(start, end)
        elif self.row_length:
            starts = np.arange(start + -start % self.row_length, end, self.row_length)
        else:
            before = max(0, start - 1)
            ids = self.read(before, end)
            is_start = np.isin(ids[:-1], self.end_of_text) | np.isin(ids[1:], self.start_of_text)
            starts = before + 1 + np.flatnonzero(is_start)
        return np.union1d(starts, np.zeros(int(start == 0), np.int64))

    def _read_transposed(self, start: int, end: int) -> np.ndarray:
        shape = len(self) // self.row_length, self.row_length
        with self.ids.opened() as file:
            return np.memmap(file, self.ids.dtype, "r", self.ids.offset, shape, "F").flat[start:end]


def open_token_file(
    path: Path, config: DataConfig, tokenizer: Tokenizer, vocab_size: int, rules: Rules
) -> TokenFile:
    """Recognise a file by its index or its header. One that has neither holds ids of `data.token_dtype`."""
    with _opened(path) as (file, stat):
        head = file.read(_SHARD_HEADER.size)
        is_npy = path.suffix.lower() == ".npy" and head.startswith(np.lib.format.MAGIC_PREFIX)
        if is_npy:
            opened = _open_npy(path, file, stat, vocab_size, rules)
        elif rules.reads_tokens_in_place and (index := index_of(path)):
            opened = _open_indexed(path, stat, index, vocab_size)
        elif rules.reads_tokens_in_place and _magic(head) in (*_SHARD_KINDS, _EVALUATION_MAGIC):
            opened = TokenFile(_shard_ids(path, stat, head), vocab_size)
        else:
            opened = TokenFile(_raw_ids(path, stat, config.token_dtype), vocab_size)
    if not rules.reads_tokens_in_place:
        return opened
    starts = set(tokenizer.document_start) - set(tokenizer.end_of_text)
    return replace(opened, end_of_text=tuple(tokenizer.end_of_text), start_of_text=tuple(starts))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, os.stat_result]]:
    try:
        # A buffer would be filled for each small read, and on Lustre it has megabytes.
        with open(path, "rb", buffering=0) as file:
            yield file, os.fstat(file.fileno())
    except OSError as error:
        raise TrainError(f"Cannot read {path}: {error.strerror or error}.") from error


def _check_size(path: Path, stat: os.stat_result, stated: int, by: str) -> None:
    if stat.st_size != stated:
        fault = "is cut off" if stat.st_size < stated else "is too long"
        raise TrainError(
            f"{path} {fault}: it ends at byte {stat.st_size:,}, and {by} says {stated:,}. {_COPY_AGAIN}"
        )


def _open_indexed(path: Path, stat: os.stat_result, index_path: Path, vocab_size: int) -> TokenFile:
    with _opened(index_path) as (file, index_stat):
        head = file.read(_INDEX_HEADER.size)
    if not _INDEX_MAGIC.startswith(head[: len(_INDEX_MAGIC)]):
        raise TrainError(
            f"{index_path} is not an index of Megatron's: it starts with {head[:9]!r}, not {_INDEX_MAGIC!r}. "
            f"{_COPY_AGAIN} To read {path.name} as raw ids, move the index away."
        )
    if len(head) < _INDEX_HEADER.size:
        _check_size(index_path, index_stat, _INDEX_HEADER.size, "the length of a header")
    _, version, code, sequences, documents = _INDEX_HEADER.unpack(head)
    if version != 1:
        raise TrainError(f"{index_path} has version {version} at byte 9, and only 1 is known. {_COPY_AGAIN}")
    if code not in _INDEX_DTYPES:
        raise TrainError(f"{index_path} has the unknown dtype {code} at byte 17. {_COPY_AGAIN}")
    arrays, end = [], _INDEX_HEADER.size
    for kind, length in (("<i4", sequences), ("<i8", sequences), ("<i8", documents)):
        arrays.append(_Array(index_path, np.dtype(kind), end, length, index_stat))
        end += length * np.dtype(kind).itemsize
    # A multimodal index ends with a byte for each sequence, which leaves its ids as they are.
    if index_stat.st_size != end + sequences:
        _check_size(index_path, index_stat, end, "its header")
    dtype = np.dtype(_INDEX_DTYPES[code])
    index = _Index(arrays[0], arrays[1], arrays[2], dtype.itemsize)
    if not documents or (index.documents[0], index.documents[documents - 1]) != (0, sequences):
        raise index.misfit(f"its documents do not run from sequence 0 to sequence {sequences:,}")
    if sequences and index.offsets[0]:
        raise index.misfit(f"sequence 0 starts at byte {index.offsets[0]:,}")
    stated = index.offsets[sequences - 1] + index.lengths[sequences - 1] * dtype.itemsize if sequences else 0
    _check_size(path, stat, stated, str(index_path))
    if stated % dtype.itemsize:
        raise index.misfit(f"its last sequence ends at byte {stated:,}, within a token")
    return TokenFile(_Array(path, dtype, 0, stated // dtype.itemsize, stat), vocab_size, index)


def _magic(head: bytes) -> int:
    return int.from_bytes(head[:4], "little")


def _shard_ids(path: Path, stat: os.stat_result, head: bytes) -> _Array:
    if _magic(head) == _EVALUATION_MAGIC:
        raise TrainError(f"{path} holds llm.c's multiple-choice questions, not a text. Leave it out.")
    if len(head) < _SHARD_HEADER.size:
        _check_size(path, stat, _SHARD_HEADER.size, "the length of llm.c's header")
    magic, version, count = _SHARD_HEADER.unpack(head)
    known, dtype = _SHARD_KINDS[magic]
    if version != known:
        raise TrainError(f"{path} has version {version} at byte 4, and only {known} is known. {_COPY_AGAIN}")
    _check_size(path, stat, _SHARD_HEADER.size + count * np.dtype(dtype).itemsize, "its header")
    return _Array(path, np.dtype(dtype), _SHARD_HEADER.size, count, stat)


def _raw_ids(path: Path, stat: os.stat_result, dtype_name: str) -> _Array:
    dtype = np.dtype(dtype_name).newbyteorder("<")
    count, spare = divmod(stat.st_size, dtype.itemsize)
    if spare:
        raise TrainError(
            f"{path} ends at byte {stat.st_size:,}, which is no whole number of {dtype_name} tokens. "
            "Copy it again if it is cut off, or set data.token_dtype."
        )
    ids = _Array(path, dtype, 0, count, stat)
    if dtype_name == "uint16" and len(head := ids.read(0, min(count, 4096))) >= 64:
        # Read in halves, an id of 32 bits has an upper half below 4, in vocabularies of up to 262,144.
        lower, upper = head[::2].max(), head[1::2].max()
        if (lower and not upper) or (lower >= 2**15 and upper < 4):
            raise TrainError(
                f"Every second token of {path} would be about 0. The file seems to hold 32-bit token ids, "
                "but is being read as uint16. Set data.token_dtype=uint32."
            )
    return ids


def _open_npy(path: Path, file: BinaryIO, stat: os.stat_result, vocab_size: int, rules: Rules) -> TokenFile:
    npy = np.lib.format
    try:
        file.seek(0)
        if (major := npy.read_magic(file)[0]) not in (1, 2, 3):
            raise ValueError(f"it has the unknown version {major} at byte 6")
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, is_column_major, dtype = read_header(file)
    except (ValueError, SyntaxError, TokenError) as error:
        raise TrainError(f"{path} is not a NumPy array of token ids: {error}. {_COPY_AGAIN}") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise TrainError(
            f"{path} must hold integers in 1 or 2 dims, but has {dtype} {shape}. Save the token ids as an "
            "array of integers."
        )
    ids = _Array(path, dtype, file.tell(), math.prod(shape), stat)
    stated = ids.offset + len(ids) * dtype.itemsize
    if rules.reads_tokens_in_place or stat.st_size < stated:
        _check_size(path, stat, stated, "its header")
    row_length = shape[1] if len(shape) == 2 else 0
    return TokenFile(ids, vocab_size, None, row_length, is_column_major and bool(row_length))
