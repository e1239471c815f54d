"""Measure how long training waits for a checkpoint, beside `dcp.save`.

python -m benchmarks.checkpoint
"""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh

from benchmarks.harness import Row, barrier, run
from benchmarks.replay import LLAMA_8B, start_trainer
from hyper_parallel import get_platform
from hyper_parallel.train.checkpoint.manifest import RunFacts
from hyper_parallel.train.checkpoint.saver import Saver
from hyper_parallel.train.config.load import load_config
from hyper_parallel.train.ranks.job import Job

_SMOL = (
    "model.dim=576 model.ffn_dim=1536 model.heads=9 model.kv_heads=3 model.layers=8 model.vocab_size=4096 "
    "data.seq_len=128 parallel.shard= optimizer.name=adamw precision.param=auto"
)
_ROUNDS = 3


def measure(mesh: DeviceMesh) -> Iterator[Row]:
    platform, ranks = get_platform(), dist.get_world_size()
    job = Job(platform, platform.init_mesh(1, ranks, 1))
    with tempfile.TemporaryDirectory(dir=".") as own:
        root = Path(job.on_main(lambda: own))
        settings = [*_SMOL.split(), f"train.global_batch_size={ranks}", f"data.cache_dir={root}/cache"]
        trainer = start_trainer(load_config(LLAMA_8B, settings, ranks), job)
        saver = Saver(root / "ours", 1, RunFacts({}, "", {}, "float32"), job)

        def save(background: bool) -> None:
            saver.save(trainer.state(), trainer.progress, background)

        def steps() -> float:
            """Time three training steps, and the rest of a background save that runs beside them."""
            began = time.perf_counter()
            for _ in range(3):
                trainer.step()
                saver.advance()
            saver.finish()
            return time.perf_counter() - began

        savers = {
            "none": lambda: None,
            "torch": lambda: dcp.save(trainer.state(), checkpoint_id=root / str(trainer.progress.step)),
            "waiting": lambda: save(False),
            "background": lambda: save(True),
        }
        call, after = ({name: [] for name in savers} for _ in range(2))
        with closing(saver):
            for _ in range(_ROUNDS + 1):
                for name, start in savers.items():
                    barrier()
                    began = time.perf_counter()
                    start()
                    call[name].append(time.perf_counter() - began)
                    after[name].append(steps())
        barrier()
    call, after = (
        {name: statistics.median(each[1:]) for name, each in times.items()} for times in (call, after)
    )
    size = sum(tensor.numel() * tensor.element_size() for tensor in trainer.state().values())
    waits, whole = call["background"], call["waiting"]
    yield Row(
        "checkpoint: share of its time for which training waits",
        waits / whole,
        f"{waits * 1e3:.0f} / {whole * 1e3:.0f} ms, {size / 2**20:.0f} MiB",
        at_most=0.25,
    )
    yield Row(
        "checkpoint: next three steps, during it / without",
        after["background"] / after["none"],
        f"{after['background']:.2f} / {after['none']:.2f} s",
    )
    yield Row(
        "checkpoint: time / dcp.save's",
        whole / call["torch"],
        f"dcp.save {call['torch'] * 1e3:.0f} ms, no checksums",
    )


if __name__ == "__main__":
    run(measure)
