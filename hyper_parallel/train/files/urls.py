"""Telling URLs from local paths, and keeping their credentials out of messages."""

from __future__ import annotations

import re

from hyper_parallel.train.errors import ConfigError

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*://"


def is_url(text: object) -> bool:
    """Whether `text` is like `s3://bucket/run`, which `Path` would take for a local folder named `s3:`."""
    return isinstance(text, str) and re.match(rf"\s*(\w+::)*{_SCHEME}", text) is not None


def refuse_url(word: str) -> None:
    """Raise if a word of the command line that stands for a local path is a URL."""
    if is_url(word):
        raise ConfigError(
            f"{word} is a URL, and this command needs a local path. Copy the files, or mount the store. "
            "Only checkpoint.remote takes a URL."
        )


def without_credentials(text: str) -> str:
    """Return `text` with the user, password and query of each URL in it replaced by `***`."""
    text = re.sub(rf"({_SCHEME})(?:[^\s/@]*:\S*|[^\s/]*)@", r"\1***@", text)
    return re.sub(rf"({_SCHEME}[^\s?]*\?)[^\s`\"']+", r"\1***", text)
