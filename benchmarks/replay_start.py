"""Measure what starting and saving cost one rank of a large job, for `python -m benchmarks.replay`."""

from __future__ import annotations

import operator
import os
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult

from benchmarks.harness import Row
from hyper_parallel._torch_compat import storage_info_class
from hyper_parallel.distributed.sockets import sparse_gloo
from hyper_parallel.train.checkpoint.metadata import pickle_part
from hyper_parallel.train.checkpoint.tensors import TensorReader
from hyper_parallel.train.checkpoint.writer import ShardWriter
from hyper_parallel.train.models.initial import draw_share, list_shares


def seconds_of(action: Callable[[], object]) -> float:
    """Return the CPU time that this process spends on `action`."""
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
    """Time a save of rank 0's `state`, where all `ranks` shard. The others' metadata is made from its own."""
    with tempfile.TemporaryDirectory() as name:
        folder, began = Path(name), time.process_time()
        writer = ShardWriter(state, 0)
        yield Row(
            "save, each rank: seconds to plan, once", time.process_time() - began, f"{len(state)} tensors"
        )
        written = writer.write(writer.shards(state), folder, threading.Event())
        own, began = create_default_local_save_plan(state, False), time.process_time()
        parts = [_part_of(rank, own) for rank in range(ranks)]
        yield Row(
            "save, each rank: seconds for its part of the metadata", (time.process_time() - began) / ranks
        )
        for which in ("first", "later"):
            for rank, part in enumerate(parts):
                (folder / f"__{rank}.metadata").write_bytes(part)
            began = time.perf_counter()
            writer.join_metadata(folder, [written] * ranks)
            seconds, size = time.perf_counter() - began, (folder / ".metadata").stat().st_size
            yield Row(f"save, rank 0: seconds for the {which} metadata", seconds, f"{size / 1e6:.0f} MB", 5)
        began = time.perf_counter()
        shards = len(dcp.FileSystemReader(folder).read_metadata().storage_data)
        yield Row("load: seconds for torch to read that", time.perf_counter() - began, f"{shards:,} shards")


def metadata_rows(state: dict[str, torch.Tensor], ranks: int) -> Iterator[Row]:
    """Measure the peak of Python's allocations while a checkpoint's metadata is joined, and read."""

    def peak_of(action: Callable[[], object]) -> int:
        tracemalloc.start()
        action()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    with tempfile.TemporaryDirectory() as name:
        folder, writer, own = Path(name), ShardWriter(state, 0), create_default_local_save_plan(state, False)
        written = writer.write(writer.shards(state), folder, threading.Event())
        for rank in range(ranks):
            (folder / f"__{rank}.metadata").write_bytes(_part_of(rank, own))
        joining = peak_of(lambda: writer.join_metadata(folder, [written] * ranks))
        reading = peak_of(lambda: TensorReader(folder))
        pieces = len(TensorReader(folder).read_metadata().storage_data)
    yield Row("metadata: bytes for each piece, to join it", joining / pieces, f"{pieces:,} pieces")
    yield Row("metadata: bytes for each piece, to read it", reading / pieces)


def _part_of(rank: int, own: dcp.SavePlan) -> bytes:
    items, results = [], []
    for item in own.items:
        size, chunk = item.tensor_data.size, item.tensor_data.chunk
        if not rank or (size and rank * chunk.sizes[0] < size[0]):
            offsets = torch.Size([rank * chunk.sizes[0], *chunk.offsets[1:]]) if rank else chunk.offsets
            sizes = torch.Size(map(min, chunk.sizes, map(operator.sub, size, offsets)))
            data = replace(item.tensor_data, chunk=ChunkStorageMetadata(offsets, sizes))
            items.append(replace(item, index=MetadataIndex(item.index.fqn, offsets), tensor_data=data))
            length = 4 * sizes.numel()
            place = storage_info_class()(f"__{rank}_0.distcp", len(items) * length, length)
            results.append(WriteResult(items[-1].index, length, place))
    return pickle_part(items, results)
