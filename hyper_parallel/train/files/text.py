"""Opening text files as people save them: any Unicode encoding, any line ending, compressed or not."""

from __future__ import annotations

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import chardet

from hyper_parallel.train.errors import TrainError

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_HEAD_BYTES = 1024
# Undecodable bytes become NUL, which no text holds, so that the reader can tell their line.
codecs.register_error("hyper_parallel.nul", lambda error: ("\0", cast(UnicodeDecodeError, error).end))


class NotText(TrainError):
    """A file holds bytes that its encoding does not allow."""


@contextmanager
def open_text(path: Path, encoding: str = "utf-8") -> Iterator[IO[str]]:
    """Open `path` as text with \\n line endings. A byte-order mark overrules `encoding`.

    Bytes that do not decode are read as NUL, which `check_text` then reports with their line.
    """
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else open(path, "rb") as raw:
            yield io.TextIOWrapper(
                raw, _other_unicode(raw.peek(_HEAD_BYTES)) or encoding, "hyper_parallel.nul"
            )
    except (OSError, EOFError, zlib.error) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise TrainError(f"Cannot read {path}: {cause}.") from error


def check_text(text: str, path: Path, first_line: int) -> None:
    """Raise if `text`, which `open_text` read from line `first_line` on, did not decode."""
    if "\0" in text:
        line = first_line + text.count("\n", 0, text.index("\0"))
        raise NotText(
            f"{path}:{line}: this line has a NUL or a byte that is not valid text. Save the file as UTF-8"
        )


def _other_unicode(head: bytes) -> str | None:
    """Return the encoding that a byte-order mark or the zeros of UTF-16 or UTF-32 show, or else None."""
    # A file of a few characters is too little to go by, unless it is repeated.
    sample = (head * 8)[:_HEAD_BYTES]
    found = chardet.detect(sample, include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"]
    return None if found == "utf-8" else found
