"""Tokenising once, into flat files that are read as they are needed.

A cache folder has `tokens` (the ids), `learnt` (a byte for each: whether it counts in the loss),
`documents` (where each ends, as int64) and `cache.json`. Its name is a hash of all that decides them.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.data.documents import PIECE_SIZE, Piece, built_in_text, read_documents
from hyper_parallel.train.data.sources import Sources
from hyper_parallel.train.data.tokenizer import Tokenizer
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files import sync, write_atomically, writing

FORMAT_VERSION = 1
_BATCH_PIECES, _BATCH_SIZE = 512, 8 * PIECE_SIZE


@dataclass(frozen=True)
class CacheFacts:
    version: int
    dtype: str
    tokens: int
    documents: int
    fingerprint: str
    """A hash of the content: the same wherever the files lie and however they were saved."""


@dataclass(frozen=True)
class TokenCache:
    folder: Path
    facts: CacheFacts

    def read(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens in a range, and whether each counts in the loss."""
        tokens = read_mapped(self.folder / "tokens", self.facts.dtype, start, end)
        return tokens.astype(np.int64), self.learnt(start, end)

    def learnt(self, start: int, end: int) -> np.ndarray:
        return read_mapped(self.folder / "learnt", "?", start, end)

    def document_ends(self) -> Iterator[int]:
        for start in range(0, self.facts.documents, PIECE_SIZE):
            end = min(start + PIECE_SIZE, self.facts.documents)
            yield from read_mapped(self.folder / "documents", "<i8", start, end).tolist()


def read_mapped(path: Path, dtype: str, start: int, end: int) -> np.ndarray:
    """Maps only the range asked for, so that pages once read do not add up in the process's memory."""
    with reading_cache(path), open(path, "rb") as file:
        return np.array(np.memmap(file, dtype, "r", start * np.dtype(dtype).itemsize, (end - start,)))


@contextmanager
def reading_cache(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, struct.error) as error:
        raise TrainError(
            f"The token cache {path.parent} has vanished or changed during the run. Run the same command "
            "again, which rebuilds it and resumes, and set data.cache_dir to a place that nothing clears."
        ) from error


def open_cache(
    sources: Sources, config: DataConfig, tokenizer: Tokenizer, vocab_size: int, say: Callable[[str], None]
) -> TokenCache:
    """The cache of `sources`, which the first process to ask for it makes while the others wait."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    root = Path(config.cache_dir or home / "hyper_parallel" / "tokens")
    folder = root / _key(sources, config, tokenizer, vocab_size)
    with exclusively(folder):
        if (facts := _whole_cache(folder)) is None:
            say("Tokenising the data, once.")
            partial = partial_of(folder)
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                facts = _write(partial, _tokenise(read_documents(sources, config), tokenizer), vocab_size)
                _put_in_place(partial, folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return TokenCache(folder, facts)


@contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """The right to write the cache `folder`. A file lock has no timeout, so a corpus may take hours."""
    with writing(folder, "Make room there, or set data.cache_dir."):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(folder.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def partial_of(path: Path) -> Path:
    """Where this host builds `path`. On a shared disk, a lock may keep out only the host's own processes."""
    return path.with_name(f".{path.name}.{socket.gethostname()}.partial")


def _put_in_place(partial: Path, folder: Path) -> None:
    """Unless another host has been faster. Its cache has the same content, and may be in use."""
    if folder.exists() and _whole_cache(folder) is None:
        shutil.rmtree(folder, ignore_errors=True)
    try:
        partial.rename(folder)
    except OSError:
        if _whole_cache(folder) is None:
            raise


def _key(sources: Sources, config: DataConfig, tokenizer: Tokenizer, vocab_size: int) -> str:
    stats = [(str(file.resolve()), file.stat()) for file in sources.files]
    files = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    reading = config.model_dump(include={"text_field", "messages_field", "encoding", "token_dtype"})
    facts = [FORMAT_VERSION, files or built_in_text(), reading, tokenizer.fingerprint, vocab_size]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]


def _whole_cache(folder: Path) -> CacheFacts | None:
    try:
        facts = CacheFacts(**json.loads((folder / "cache.json").read_text()))
        sizes = [(folder / name).stat().st_size for name in ("tokens", "learnt", "documents")]
        expected = [facts.tokens * np.dtype(facts.dtype).itemsize, facts.tokens, facts.documents * 8]
    except (OSError, ValueError, TypeError):
        return None
    return facts if facts.version == FORMAT_VERSION and sizes == expected else None


def _tokenise(
    pieces: Iterable[Piece], tokenizer: Tokenizer
) -> Iterator[tuple[Piece, np.ndarray, np.ndarray]]:
    for batch in _batches(pieces):
        texts = iter(tokenizer.encode([piece.content for piece in batch if isinstance(piece.content, str)]))
        for piece in batch:
            if isinstance(piece.content, list):
                try:
                    yield piece, *tokenizer.encode_chat(piece.content)
                except TrainError as error:
                    raise TrainError(f"{piece.place}: {error}") from error
                continue
            if isinstance(piece.content, str):
                start = np.array(tokenizer.document_start if piece.first else [], np.int64)
                end = np.array(tokenizer.document_end(piece.content) if piece.last else [], np.int64)
                tokens = np.concatenate([start, next(texts), end])
            else:
                tokens = piece.content
            yield piece, tokens, np.ones(len(tokens), bool)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """A tokenizer spreads a batch over all cores."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.content)
        if size >= _BATCH_SIZE or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    yield batch


def _write(
    folder: Path, pieces: Iterable[tuple[Piece, np.ndarray, np.ndarray]], vocab_size: int
) -> CacheFacts:
    dtype, count, documents = "<u2" if vocab_size <= 2**16 else "<u4", 0, 0
    paths = [folder / name for name in ("tokens", "learnt", "documents")]
    digests = [hashlib.sha256() for _ in paths]
    with open(paths[0], "wb") as ids, open(paths[1], "wb") as flags, open(paths[2], "wb") as ends:
        for piece, tokens, learnt in pieces:
            if len(outside := tokens[(tokens < 0) | (tokens >= vocab_size)]):
                raise TrainError(
                    f"{piece.place}: the token {outside[0]} is outside the model's vocabulary of "
                    f"{vocab_size}. Use the model's own tokenizer, or set model.vocab_size."
                )
            count, documents = count + len(tokens), documents + piece.last
            end = count.to_bytes(8, "little") if piece.last else b""
            parts = (tokens.astype(dtype).tobytes(), learnt.tobytes(), end)
            for file, digest, part in zip((ids, flags, ends), digests, parts, strict=True):
                file.write(part)
                digest.update(part)
    for path in paths:
        sync(path)
    fingerprint = hashlib.sha256(b"".join(digest.digest() for digest in digests)).hexdigest()
    facts = CacheFacts(FORMAT_VERSION, dtype, count, documents, fingerprint)
    write_atomically(folder / "cache.json", json.dumps(asdict(facts)))
    return facts
