"""The `data` section."""

from __future__ import annotations

from typing import Literal

from pydantic import field_validator

from hyper_parallel.train.config_section import BelowOne, FilePath, Section, Size


class DataConfig(Section):
    path: FilePath | None = None
    """A file, a folder or a glob. Without it, the text of Python's own help topics."""
    seq_len: Size = 128
    """Tokens in a sequence."""
    packing: bool = True
    """Join documents end to end and cut them into full sequences. If false, each starts a new sequence."""
    shuffle: bool = True
    """Visit the sequences in an order drawn from `seed`, a new one for each pass."""
    validation_fraction: BelowOne = 0.02
    """The share of the sequences, from the end of the data, that is held out."""
    validation_path: FilePath | None = None
    """Files to validate on, in place of a share of `data.path`."""
    text_field: str = "text"
    """The field of a JSONL row that holds its text."""
    messages_field: str = "messages"
    """The field of a JSONL row that holds its chat messages."""
    encoding: str = "utf-8"
    """The encoding of text and JSONL files. UTF-16 and UTF-32 are recognised without it."""
    token_dtype: Literal["uint16", "uint32"] = "uint16"
    """How `.bin` files store a token, little-endian."""
    cache_dir: FilePath | None = None
    """Where tokenised data is kept. By default `hyper_parallel/tokens` in `$XDG_CACHE_HOME` or `~/.cache`."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except (LookupError, UnicodeError):
            raise ValueError("must be an encoding that Python knows, such as utf-8 or cp1252") from None
        return name
