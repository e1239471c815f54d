"""Tensors in torch.distributed.checkpoint's own format, read so that no file can run code.

torch unpickles `.metadata`, and every entry that is not a tensor. Here the first may name only
torch's plain metadata classes, and the second is refused. Tensors load with `weights_only=True`.
"""

from __future__ import annotations

import pickle
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from hyper_parallel.train.errors import TrainError

_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"} | {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}


class Damaged(TrainError):
    """A checkpoint's files are not what was written."""


def read_metadata(path: Path) -> Any:
    with open(path, "rb") as file:
        return _MetadataUnpickler(file).load()


class TensorReader(dcp.FileSystemReader):
    """Reads a checkpoint's tensors, and refuses any pickle in it that could run code."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            self._metadata = read_metadata(folder / ".metadata")
            entries = self._metadata.state_dict_metadata
            self.shapes: dict[str, torch.Size] = {name: entry.size for name, entry in entries.items()}
            self.dtypes: dict[str, torch.dtype] = {n: entry.properties.dtype for n, entry in entries.items()}
            self.files = {place.relative_path for place in self._metadata.storage_data.values()}
        except Exception as error:
            raise Damaged(f"its .metadata cannot be read: {error}") from error

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def load(self, tensors: dict[str, Tensor]) -> None:
        """Fill this rank's part of `tensors`, whatever layout they were saved in. It sends nothing."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(tensors, storage_reader=self, planner=_TensorsOnly(), no_dist=True)
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            refused = isinstance(cause, pickle.UnpicklingError)
            why = "it holds something other than tensors" if refused else cause
            raise TrainError(f"Cannot load {self.path}: {why}. Remove it to use the one before.") from error


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return PurePosixPath
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which a checkpoint has no use for")
        return super().find_class(module, name)


class _TensorsOnly(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: Any) -> None:
        raise pickle.UnpicklingError(read_item.dest_index.fqn)
