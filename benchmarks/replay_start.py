"""What starting and saving cost one rank of 1,024: part of `python -m benchmarks.replay`."""

from __future__ import annotations

import operator
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

from benchmarks.harness import Row
from hyper_parallel.distributed.sockets import sparse_gloo
from hyper_parallel.train.checkpoint.tensors import read_metadata
from hyper_parallel.train.checkpoint.writer import ShardWriter
from hyper_parallel.train.models.initial import draw_share, list_shares


def seconds_of(action: Callable[[], object]) -> float:
    """Of this process's CPU time."""
    began = time.process_time()
    action()
    return time.process_time() - began


def socket_rows(ranks: int) -> Iterator[Row]:
    before = len(os.listdir("/proc/self/fd"))
    group = sparse_gloo(dist.HashStore(), 0, ranks, timedelta(seconds=60))
    opened = len(os.listdir("/proc/self/fd")) - before
    peers = {sign * 2**step % ranks for step in range((ranks - 1).bit_length()) for sign in (1, -1)}
    yield Row(
        f"gloo group of {group.size():,}: descriptors", opened, f"at first; {len(peers)} more once it has met"
    )


def weight_rows(construct: Callable[[], torch.nn.Module]) -> Iterator[Row]:
    shares = list_shares(construct)
    middle = len(shares) // 2
    slowest = max(seconds_of(lambda n=n: draw_share(construct, 0, n, shares[n])) for n in (0, middle))
    yield Row(
        "8B: seconds for which a rank draws weights",
        slowest,
        f"the slower of two of the {len(shares)} shares",
    )


def save_rows(state: dict[str, torch.Tensor], ranks: int) -> Iterator[Row]:
    """`state` is rank 0's, where all `ranks` shard. The others' metadata is made from its own."""
    with tempfile.TemporaryDirectory() as name:
        folder, began = Path(name), time.process_time()
        writer = ShardWriter(state, 0)
        yield Row(
            "save, each rank: seconds to plan, once", time.process_time() - began, f"{len(state)} tensors"
        )
        written = writer.write(writer.shards(state), folder, threading.Event())
        own = read_metadata(folder / "__0.metadata")
        parts = [pickle.dumps(_moved(own, rank)) for rank in range(ranks)]
        for which in ("first", "later"):
            for rank, part in enumerate(parts):
                (folder / f"__{rank}.metadata").write_bytes(part)
            seconds = seconds_of(lambda: writer.join_metadata(folder, [written] * ranks))
            size = (folder / ".metadata").stat().st_size
            yield Row(f"save, rank 0: seconds for the {which} metadata", seconds, f"{size / 1e6:.0f} MB")


def _moved(metadata: dcp.Metadata, rank: int) -> dcp.Metadata:
    entries, places = {}, {}
    for index, place in metadata.storage_data.items():
        entry = metadata.state_dict_metadata[index.fqn]
        (chunk,) = entry.chunks
        if not rank or (entry.size and rank * chunk.sizes[0] < entry.size[0]):
            offsets = torch.Size([rank * chunk.sizes[0], *chunk.offsets[1:]]) if rank else chunk.offsets
            sizes = torch.Size(map(min, chunk.sizes, map(operator.sub, entry.size, offsets)))
            entries[index.fqn] = replace(entry, chunks=[ChunkStorageMetadata(offsets, sizes)])
            places[MetadataIndex(index.fqn, offsets)] = replace(place, relative_path=f"__{rank}_0.distcp")
    return dcp.Metadata(entries, storage_data=places)
