"""`checkpoint.remote`: the copy of a run's folder in an object store, which fsspec reads and writes.

It has the layout of the local folder. A store has no rename, so a checkpoint there counts only once it has
its manifest, which is written last and deleted first.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from pydantic import TypeAdapter

from hyper_parallel.train.checkpoint.manifest import MANIFEST, Manifest, newest_first
from hyper_parallel.train.checkpoint.tensors import Damaged
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files.urls import is_url, without_credentials

CLAIM = "remote.json"
FORMAT_VERSION = 1
"""The version of `remote.json`."""
_FIX = "Check the URL, the credentials and the network."


class StoreFailed(TrainError):
    """A request to the store has failed. It may succeed later."""


@dataclass(frozen=True)
class Claim:
    """The content of `remote.json`: which run owns the URL, and which job may write to it."""

    run: str
    """A random id that the run keeps for life."""
    writer: str
    """A random id of the job that started last, which alone may write."""
    config: dict[str, Any]
    began: float
    """The modification time of `model_files/`, from which a run of format version 1 takes its date."""

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=1)

    @staticmethod
    def parse(content: bytes, origin: str) -> Claim:
        try:
            if (body := json.loads(content))["version"] > FORMAT_VERSION:
                raise TrainError(f"A newer release wrote {origin}. Upgrade hyper-parallel.")
            return TypeAdapter(Claim).validate_python(body)
        except (ValueError, KeyError, TypeError):
            raise TrainError(f"{origin} is damaged. Restore it, or set another checkpoint.remote.") from None


def checked_url(url: str) -> str:
    """Validate the setting. It is copied into configs and manifests, so it must hold no secret."""
    if not is_url(url) or "::" in url or not url.partition("://")[2].strip("/"):
        raise ValueError("must be a URL, such as s3://bucket/run or file:///mnt/backup/run")
    # Azure's URLs name a container as if it were a user.
    plain = re.sub(r"^(abfss?|az)://[\w-]+@", r"\1://", url)
    if without_credentials(plain) != plain:
        raise ValueError("must not hold credentials or a query (set those in the store's own variables)")
    if re.search(r"[\s*?\[\]#]", url):
        raise ValueError("must not hold a space or any of *?[]#")
    return url.rstrip("/")


class Remote:
    """The files under one URL, by their relative paths. A missing one raises `FileNotFoundError`."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url
        try:
            self._files, self._root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
        except Exception as error:
            hint = (
                "Run: pip install s3fs" if urlsplit(url).scheme == "s3" else "Install its client for fsspec"
            )
            raise TrainError(f"checkpoint.remote: cannot open {url}: {_cause(error)}. {hint}.") from None

    def is_folder(self, path: Path) -> bool:
        """Whether the URL names that local folder."""
        return "file" in self._files.protocol and Path(self._root).resolve() == path.resolve()

    def claim(self) -> Claim | None:
        with suppress(FileNotFoundError):
            return Claim.parse(self.read(CLAIM), f"{self.url}/{CLAIM}")
        return None

    def checkpoints(self) -> list[str]:
        """Return the names of all checkpoints, newest first. Some may have no manifest."""
        return newest_first(self.names("checkpoints"))

    def has_manifest(self, checkpoint: str) -> bool:
        with suppress(FileNotFoundError), self._request(f"checkpoints/{checkpoint}/{MANIFEST}") as at:
            return bool(self._files.info(at))
        return False

    def manifest(self, checkpoint: str) -> Manifest:
        try:
            content = self.read(f"checkpoints/{checkpoint}/{MANIFEST}")
        except FileNotFoundError:
            raise Damaged(f"{MANIFEST} is missing") from None
        return Manifest.parse(content, f"{self.url}/checkpoints/{checkpoint}")

    def remove_checkpoint(self, checkpoint: str) -> None:
        with suppress(FileNotFoundError), self._request(f"checkpoints/{checkpoint}/{MANIFEST}") as at:
            self._files.rm_file(at)
        self.remove_folder(f"checkpoints/{checkpoint}")

    def remove_folder(self, folder: str) -> None:
        with suppress(FileNotFoundError), self._request(folder) as at:
            self._files.rm(at, recursive=True)

    def names(self, folder: str = "") -> list[str]:
        """Return the names of the files and folders that lie directly in `folder`."""
        with suppress(FileNotFoundError), self._request(folder) as at:
            listed = (path.rstrip("/") for path in self._files.ls(at, detail=False))
            return [PurePosixPath(path).name for path in listed if path != at]
        return []

    def files_in(self, folder: str) -> list[PurePosixPath]:
        """Return the paths, from `folder`, of all files under it."""
        with self._request(folder) as at:
            found = [PurePosixPath(path).relative_to(at) for path in self._files.find(at)]
        return [path for path in found if path.parts and ".." not in path.parts]

    def read(self, path: str) -> bytes:
        with self._request(path) as at:
            return self._files.cat_file(at)

    def download(self, path: str, file: Path) -> None:
        with self._request(path) as at:
            file.parent.mkdir(parents=True, exist_ok=True)
            self._files.get_file(at, str(file))

    def write(self, path: str, content: bytes) -> None:
        with self._request(path, writes=True) as at:
            self._files.pipe_file(at, content)

    def upload(self, file: Path, path: str) -> None:
        with self._request(path, writes=True) as at:
            self._files.put_file(str(file), at)

    @contextmanager
    def _request(self, path: str, writes: bool = False) -> Iterator[str]:
        """Yield the store's full path for `path`, and turn the client's errors into `StoreFailed`."""
        at = f"{self._root}/{path}".rstrip("/")
        try:
            self._files.invalidate_cache()
            # The asynchronous stores have no folders, and would create a bucket whose name is mistyped.
            if writes and not self._files.async_impl:
                self._files.makedirs(at.rpartition("/")[0], exist_ok=True)
            yield at
        except Exception as error:
            if isinstance(error, FileNotFoundError) and not writes:
                raise
            raise StoreFailed(f"A request for {self.url}/{path} failed: {_cause(error)}. {_FIX}") from None


def _cause(error: Exception) -> str:
    """Return a client's message without the secrets that it may quote from the environment."""
    text = f"{type(error).__name__}: {error}"
    for name, value in os.environ.items():
        if re.search("KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING", name) and len(value.strip()) >= 6:
            text = text.replace(value.strip(), "***")
    return without_credentials(text).rstrip(".")
