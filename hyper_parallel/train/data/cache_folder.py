"""A folder that is built once, by whichever process comes first, and built again if it has been damaged."""

from __future__ import annotations

import json
import os
import shutil
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files.writing import checksum, sync, write_atomically, writing

_LISTING = "files.json"


def build_once(folder: Path, build: Callable[[Path], None]) -> None:
    """Create `folder` with `build`, unless it is intact. Other processes wait, without a timeout.

    On a shared disk the lock may cover only this host, so each host builds its own copy and renames it.
    """
    with writing(folder, "Make room there, or set data.cache_dir."):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if is_intact(folder):
                return
            partial = folder.with_name(f".{folder.name}.{socket.gethostname()}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                list_files(partial)
                _put_in_place(partial, folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)


def list_files(folder: Path) -> None:
    files = [file for file in folder.iterdir() if file.is_file() and file.suffix != ".lock"]
    for file in files:
        sync(file)
    listing = {file.name: [checksum(file), _stamp(file)] for file in files if file.name != _LISTING}
    write_atomically(folder / _LISTING, json.dumps(listing))


def is_intact(folder: Path) -> bool:
    """Whether all files match their checksums. Only those touched since the last check are read."""
    try:
        listing = json.loads((folder / _LISTING).read_bytes())
        touched = [name for name, (_, stamp) in listing.items() if stamp != _stamp(folder / name)]
        if any(checksum(folder / name) != listing[name][0] for name in touched):
            return False
    except (OSError, ValueError, AttributeError):
        return False
    with suppress(OSError):
        for name in touched:
            listing[name][1] = _stamp(folder / name)
            write_atomically(folder / _LISTING, json.dumps(listing))
    return True


def read_mapped(path: Path, dtype: str, start: int, end: int) -> np.ndarray:
    """Map only the range asked for, so that pages once read do not add up in the process's memory."""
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


def _put_in_place(partial: Path, folder: Path) -> None:
    """Rename `partial` to `folder`, unless another host has been faster: its folder may be in use."""
    if folder.exists() and not is_intact(folder):
        shutil.rmtree(folder, ignore_errors=True)
    try:
        partial.rename(folder)
    except OSError:
        if not is_intact(folder):
            raise


def _stamp(file: Path) -> list[int]:
    stat = os.stat(file)
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
