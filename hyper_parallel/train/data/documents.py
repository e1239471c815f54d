"""Reading each format as a stream of documents, in pieces small enough to hold in memory."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from hyper_parallel.train.data import rows, version_1
from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.data.forms import Content, content_of
from hyper_parallel.train.data.sources import format_of
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files.text import NotText, check_text, open_text
from hyper_parallel.train.versions import Rules

PIECE_SIZE = 2**16
# Places where tokenizers split anyway, best first: between two lines, before a word, anywhere.
_CUTS = [re.compile(pattern, re.S) for pattern in (r".*\S\n(?=\S)", r".*\S(?= \S)", r".*\S(?=\s*\S)")]
_BLANK_LINES = re.compile(r"\A\s*\n")


@dataclass(frozen=True)
class Piece:
    """A document, or a part of a long one."""

    content: Content
    place: str
    """The file and line, for messages."""
    first: bool = True
    last: bool = True


def read_documents(file: Path | None, config: DataConfig, rules: Rules) -> Iterator[Piece]:
    """Without a file, of the built-in text."""
    if file is None:
        yield from (Piece(text.strip() + "\n", "the built-in text") for text in built_in_text())
        return
    try:
        if file.stat().st_size:
            yield from _read(file, config, rules)
    except NotText as error:
        raise TrainError(f"{error}, or name its encoding, as in data.encoding=cp1252.") from error
    except OSError as error:
        raise TrainError(f"Cannot read {file}: {error.strerror or error}.") from error


def _read(file: Path, config: DataConfig, rules: Rules) -> Iterator[Piece]:
    kind = format_of(file, rules)
    if read := {"text": _read_text, "npy": _read_npy, "bin": _read_bin}.get(kind):
        return read(file, config)
    if not rules.reads_all_row_forms:
        found, interpret = rows.read_json_lines(file, config, None), version_1.content_of_row
    else:
        tables = {"parquet": rows.read_parquet, "arrow": rows.read_arrow, "csv": rows.read_csv}
        found = tables.get(kind, rows.read_json)(file, config)
        interpret = partial(content_of, joins_unmasked=not rules.keeps_masked_rows_whole)
    pieces = (Piece(interpret(row, place, config), place) for place, row in found)
    return (p for p in pieces if not isinstance(p.content, str | np.ndarray) or len(p.content))


def built_in_text() -> list[str]:
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]


def _read_text(file: Path, config: DataConfig) -> Iterator[Piece]:
    """A file is one document. Blank lines around it are dropped, and it ends with one newline."""
    held, line, first, is_uncut = "", 1, True, False
    with open_text(file, config.encoding) as stream:
        while block := stream.read(PIECE_SIZE):
            check_text(block, file, line)
            line += block.count("\n")
            held += block.replace("\ufeff", "")
            if is_uncut and block.isspace():
                # More white space gives no new place to cut, and looking again would take quadratic time.
                continue
            held = _BLANK_LINES.sub("", held) if first else held
            is_uncut = len(held) >= PIECE_SIZE
            if is_uncut and (cut := next(filter(None, (c.match(held) for c in _CUTS)), None)):
                yield Piece(held[: cut.end()], str(file), first, last=False)
                held, first, is_uncut = held[cut.end() :], False, False
    if held.strip():
        yield Piece(held.rstrip() + "\n", str(file), first)


def _read_npy(file: Path, config: DataConfig) -> Iterator[Piece]:
    """One document, or one for each row."""
    try:
        tokens = np.lib.format.open_memmap(file, "r")
    except (ValueError, EOFError) as error:
        raise TrainError(f"{file} is not a NumPy array of token ids: {error}.") from None
    if tokens.dtype.kind not in "iu" or tokens.ndim not in (1, 2):
        raise TrainError(f"{file} must hold integers in 1 or 2 dims, but has {tokens.dtype} {tokens.shape}.")
    if tokens.ndim == 1:
        yield from _raw_pieces(file, tokens.dtype, tokens.offset, len(tokens))
        return
    count = max(1, PIECE_SIZE // max(1, tokens.shape[1]))
    for start in range(0, len(tokens), count):
        # A fresh mapping for each block, so that the pages already read do not stay in memory.
        block: Iterable[np.ndarray] = np.array(np.lib.format.open_memmap(file, "r")[start : start + count])
        yield from (Piece(row, f"{file}, row {number}") for number, row in enumerate(block, start))


def _read_bin(file: Path, config: DataConfig) -> Iterator[Piece]:
    dtype = np.dtype(config.token_dtype).newbyteorder("<")
    count, spare = divmod(file.stat().st_size, dtype.itemsize)
    if spare:
        raise TrainError(f"{file} is no whole number of {config.token_dtype} tokens. See data.token_dtype.")
    head = np.fromfile(file, "<u2", min(count, 4096))
    if config.token_dtype == "uint16" and len(head) >= 64 and head.any() and not head[1::2].any():
        raise TrainError(f"Every second token of {file} would be 0. Set data.token_dtype=uint32.")
    yield from _raw_pieces(file, dtype, 0, count)


def _raw_pieces(file: Path, dtype: np.dtype, offset: int, count: int) -> Iterator[Piece]:
    for start in range(0, count, PIECE_SIZE):
        size = min(PIECE_SIZE, count - start)
        tokens = np.fromfile(file, dtype, size, offset=offset + start * dtype.itemsize)
        yield Piece(tokens, str(file), first=start == 0, last=start + size == count)
