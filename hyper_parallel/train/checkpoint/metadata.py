"""A checkpoint's `.metadata`, which all ranks pickle in parts, and one rank splices.

It has three objects for each shard of each tensor. For a large job that is millions, which one process needs
most of a minute to load and pickle again. Here that process only copies their bytes.
"""

from __future__ import annotations

import io
import pickle
from collections import defaultdict
from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    StorageMeta,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.storage import WriteResult

from hyper_parallel._torch_compat import storage_info_class
from hyper_parallel.train.checkpoint.tensors import read_metadata

_SHARED = (
    *(torch.Size, ChunkStorageMetadata, MetadataIndex, storage_info_class()),
    *("offsets", "sizes", "fqn", "index", "offset", "relative_path", "length"),
)


class _Fragments:
    """Pickles objects into fragments that can be joined, in any order, into one pickle after `start`."""

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        # Later protocols cut the stream into frames.
        self._pickler = pickle.Pickler(self._buffer, protocol=3)
        self.start = pickle.PROTO + b"\x03" + self.of(_SHARED) + pickle.POP
        # The memo grows no more, so a fragment refers to nothing but `_SHARED`.
        self._pickler.fast = True

    def of(self, value: object) -> bytes:
        self._buffer.seek(0)
        self._buffer.truncate()
        self._pickler.dump(value)
        return self._buffer.getvalue()[2:-1]

    def with_fields(self, value: object, **fields: bytes) -> bytes:
        """Return the fragment of the dataclass `value`, with the ready-made fragments `fields` in it."""
        state = {name: self.of(each) for name, each in vars(value).items()} | fields
        items = (self.of(name) + each for name, each in state.items())
        return self.of(type(value)) + pickle.EMPTY_TUPLE + pickle.NEWOBJ + _dict(items) + pickle.BUILD


def pickle_part(items: Iterable[dcp.WriteItem], results: Iterable[WriteResult]) -> bytes:
    """Pickle one rank's part of the metadata: the shards that it wrote, and their places in its file."""
    fragments, places = _Fragments(), {result.index: result.storage_data for result in results}
    # Plain tuples load several times faster than objects, and the garbage collector soon ignores them.
    shards = {}
    for item in items:
        assert item.tensor_data is not None
        chunk, place = item.tensor_data.chunk, fragments.of(item.index) + fragments.of(places[item.index])
        shards[item.index.fqn] = str(chunk.offsets), prod(chunk.sizes), fragments.of(chunk), place
    return pickle.dumps(shards)


def join_parts(parts: Iterable[Path], tensors: dict[str, TensorStorageMetadata]) -> bytes:
    """Return the pickle of a `dcp.Metadata` for `tensors`, with the chunks from all ranks' `parts`."""
    by_name: dict[str, list[Any]] = defaultdict(list)
    for part in parts:
        for name, shard in read_metadata(part).items():
            by_name[name].append(shard)
    fragments, entries, places = _Fragments(), [], []
    for name, tensor in tensors.items():
        shards = by_name.pop(name, [])
        sizes = {offsets: numel for offsets, numel, _, _ in shards}
        if not shards or len(sizes) < len(shards) or sum(sizes.values()) != prod(tensor.size):
            raise RuntimeError(
                f"The shards that the ranks wrote of {name} do not make up the whole tensor. Every rank "
                "must build the same model, and shard it in the same way."
            )
        chunks = pickle.MARK + b"".join(chunk for _, _, chunk, _ in shards) + pickle.LIST
        entries.append(fragments.of(name) + fragments.with_fields(tensor, chunks=chunks))
        places.append(b"".join(place for _, _, _, place in shards))
    if by_name:
        raise RuntimeError(
            f"Some rank wrote {min(by_name)}, which the first rank does not have. A checkpoint needs the "
            "same state_dict keys on every rank. Register each parameter and buffer on all ranks."
        )
    empty = dcp.Metadata({}, storage_meta=StorageMeta(), version=CURRENT_DCP_VERSION)
    whole = fragments.with_fields(empty, state_dict_metadata=_dict(entries), storage_data=_dict(places))
    return fragments.start + whole + pickle.STOP


def _dict(items: Iterable[bytes]) -> bytes:
    return b"".join([pickle.EMPTY_DICT, pickle.MARK, *items, pickle.SETITEMS])
