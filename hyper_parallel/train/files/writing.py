"""Writing files so that a crash leaves the old content or the new, never a part."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from hyper_parallel.train.errors import TrainError


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def edit_json(path: Path, edit: Callable[[dict[str, Any]], object]) -> None:
    """Apply `edit` to a JSON file's content in place. If that changes nothing, the file keeps its bytes."""
    before = path.read_bytes() if path.exists() else b"{}"
    edit(after := json.loads(before))
    if after != json.loads(before):
        path.write_text(json.dumps(after, indent=2) + "\n")


def save_safetensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    # safetensors makes its files private, whatever the umask.
    os.chmod(path, path.parent.stat().st_mode & 0o666)


def sync(path: Path) -> None:
    """Make a file, or the names in a folder, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(file: Path) -> str:
    crc = size = 0
    with open(file, "rb") as stream:
        while block := stream.read(2**20):
            crc, size = zlib.crc32(block, crc), size + len(block)
    return f"{size}:{crc:08x}"


@contextmanager
def writing(path: Path, fix: str = "Make room there, or choose another output_dir.") -> Iterator[None]:
    """Turn a full disk or a refused write into a message that names `path`."""
    try:
        yield
    except OSError as error:
        raise TrainError(f"Cannot write {path}: {error.strerror or error}. {fix}") from error
