"""Writing a torch.distributed.checkpoint folder with no collective, and so on any thread.

`dcp.save` sends every rank's plan to rank 0 and back. Here each rank knows from the placements what it is to
write. Rank 0 then joins their metadata, and keeps the result for as long as no rank's changes.
"""

from __future__ import annotations

import hashlib
import threading
from collections import defaultdict
from concurrent.futures import CancelledError
from dataclasses import dataclass
from itertools import count
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.metadata import TensorProperties, TensorStorageMetadata
from torch.distributed.tensor import DTensor

from hyper_parallel._torch_compat import local_tensor
from hyper_parallel.platform import Platform
from hyper_parallel.platform.transfers import empty_on_host
from hyper_parallel.train.checkpoint.metadata import join_parts, pickle_part
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files.writing import checksum, sync


class NotFinite(TrainError):
    """A tensor that was to be saved holds a NaN or an infinity. The error's argument is its name."""


@dataclass(frozen=True)
class Written:
    """A report of the files that one rank has written."""

    checksums: dict[str, str]
    layout: str
    """A hash of the rank's part of the metadata, which tells rank 0 whether to join the parts again."""


class ShardWriter:
    """Writes one rank's shards. It plans once, so the state must keep its names and layout between saves."""

    def __init__(self, tensors: dict[str, Tensor], rank: int) -> None:
        self.names, self._rank = list(tensors), rank
        own = _own_share(tensors, rank)
        self._plan = create_default_local_save_plan(own, is_coordinator=False)
        self._entries = {
            name: TensorStorageMetadata(TensorProperties.create_from_tensor(local_tensor(t)), t.shape, [])
            for name, t in tensors.items()
        }
        self._own = list(own)
        # A buffer may rightly hold -inf, as a mask does.
        self._trained = {
            n for n, t in own.items() if isinstance(t, torch.nn.Parameter) or n.startswith("optimizer.")
        }
        self._copies: dict[str, Tensor] = {}
        self._joined: tuple[list[str], bytes] = [], b""

    def shards(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the shards that this rank writes, without copying them."""
        return {name: local_tensor(tensors[name]).detach() for name in self._own}

    def snapshot(self, tensors: dict[str, Tensor], platform: Platform) -> dict[str, Tensor]:
        """Return copies of this rank's shards in host memory, which is reused by the next snapshot."""
        for name, shard in self.shards(tensors).items():
            if name not in self._copies:
                self._copies[name] = empty_on_host(shard, platform)
            self._copies[name].copy_(shard, non_blocking=True)
        platform.synchronize()
        return self._copies

    def write(self, shards: dict[str, Tensor], folder: Path, cancelled: threading.Event) -> Written:
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        writer.set_up_storage_writer(False, rank=self._rank, use_collectives=False)
        source = _Shards(shards, self._trained, cancelled)
        try:
            results = writer.write_data(writer.prepare_local_plan(self._plan), source).wait()
        except RuntimeError as error:
            # torch.save reports a short write in words of its own.
            if "enforce fail" in str(error):
                raise OSError("the write was cut short, as on a full disk") from error
            raise
        part = pickle_part(self._plan.items, results)
        _part(folder, self._rank).write_bytes(part)
        file = folder / f"__{self._rank}_0.distcp"
        return Written({file.name: checksum(file)}, hashlib.sha256(part).hexdigest())

    def join_metadata(self, folder: Path, written: list[Written]) -> dict[str, str]:
        """Write `.metadata`, on one rank, once all have written. Returns the checksums of all files."""
        layouts, whole = [each.layout for each in written], folder / ".metadata"
        parts = [_part(folder, rank) for rank in range(len(written))]
        if layouts != self._joined[0]:
            self._joined = layouts, join_parts(parts, self._entries)
        whole.write_bytes(self._joined[1])
        sync(whole)
        for part in parts:
            part.unlink()
        return {name: value for each in written for name, value in each.checksums.items()} | {
            whole.name: checksum(whole)
        }


class _Shards(dcp.DefaultSavePlanner):
    def __init__(self, shards: dict[str, Tensor], trained: set[str], cancelled: threading.Event) -> None:
        super().__init__()
        self._shards, self._trained, self._cancelled = shards, trained, cancelled

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        if self._cancelled.is_set():
            raise CancelledError
        shard = self._shards[name := write_item.index.fqn].cpu().contiguous()
        assert write_item.tensor_data is not None
        if shard.shape != (sizes := write_item.tensor_data.chunk.sizes):
            # torch would write it, and fail only to load it.
            raise RuntimeError(
                f"This rank's shard of {name} has the shape {tuple(shard.shape)}, but its placements "
                f"give it {tuple(sizes)}, so a checkpoint of it could not be loaded."
            )
        # The last update comes after the last loss, so a finite loss does not vouch for it.
        if name in self._trained and shard.numel() and not torch.stack(shard.aminmax()).isfinite().all():
            raise NotFinite(name)
        return shard


def _own_share(tensors: dict[str, Tensor], rank: int) -> dict[str, Tensor]:
    """Return the tensors whose local shard this rank writes.

    Replicas take turns, from the largest tensor down. Rank 0 writes those that are not sharded.
    """
    own: set[str] = set()
    turns: dict[tuple[int, ...], Any] = defaultdict(count)
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].numel()):
        if not isinstance(tensor, DTensor) or not tensor.numel():
            is_own = rank == 0
        else:
            mesh = tensor.device_mesh
            axes = tuple(axis for axis, p in enumerate(tensor.placements) if p.is_replicate())
            sizes, here = [mesh.size(axis) for axis in axes], tuple(map(mesh.get_local_rank, axes))
            is_turn = np.unravel_index(next(turns[axes]) % prod(sizes), sizes) == here
            # Along an axis of the job that its mesh lacks, the tensor is replicated too.
            is_own = is_turn and local_tensor(tensor).numel() > 0 and int(mesh.mesh.min()) == 0
        if is_own:
            own.add(name)
    return {name: tensor for name, tensor in tensors.items() if name in own}


def _part(folder: Path, rank: int) -> Path:
    return folder / f"__{rank}.metadata"
