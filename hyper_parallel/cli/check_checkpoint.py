"""Checks that tensors on the device survive a checkpoint."""

from __future__ import annotations

import tempfile
import threading
from pathlib import Path

import torch

from hyper_parallel.platform import Platform
from hyper_parallel.platform.contract.expect import expect
from hyper_parallel.train.checkpoint.tensors import TensorReader
from hyper_parallel.train.checkpoint.writer import ShardWriter


def check_checkpoint(platform: Platform) -> None:
    """Snapshot some tensors as a background save does, write them, and read them back.

    Each rank uses a folder of its own, so this needs no shared disk.
    """
    values = torch.randn(512, 67, generator=torch.Generator().manual_seed(3), device="cpu")
    state = {str(dtype): values.to(platform.device, dtype) for dtype in (torch.float32, torch.bfloat16)}
    state["transposed"] = values.to(platform.device).mT
    writer, loaded = ShardWriter(state, 0), {name: torch.zeros_like(part) for name, part in state.items()}
    with tempfile.TemporaryDirectory(prefix="hyper_parallel_") as folder:
        written = writer.write(writer.snapshot(state, platform), Path(folder), threading.Event())
        writer.join_metadata(Path(folder), [written])
        TensorReader(Path(folder)).load(loaded)
    for name, part in state.items():
        expect(torch.equal(loaded[name], part), f"the {name} tensor came back with other values")
