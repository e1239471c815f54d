"""One rank of a 1,024-rank job over torch's fake process group, and the cost of planning such a job.

    python -m benchmarks.replay [save]

The replayed model has the 8B model's layers and parameters, but is so narrow that a step's time is the
host's. Nothing is sent, and ranks' meetings on the host are skipped. `save` measures a checkpoint alone.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks import replay_start
from benchmarks.harness import Row, peak_bytes, run
from hyper_parallel.platform import Handle
from hyper_parallel.platform.coalesced import CoalescingCollectives
from hyper_parallel.train.config.load import load_config
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.data.corpus import open_corpus
from hyper_parallel.train.forecast.report import make_report
from hyper_parallel.train.models.build import open_model
from hyper_parallel.train.models.weights import allocate, build_on_meta, fill
from hyper_parallel.train.optimizer.build import build_optimizer
from hyper_parallel.train.parallelize.apply import parallelize
from hyper_parallel.train.ranks.job import Job
from hyper_parallel.train.run.trainer import Trainer
from hyper_parallel_cpu import CpuPlatform

LLAMA_8B = Path(__file__).parents[1] / "configs" / "llama_8b.yaml"
_NARROW = (
    "model.dim=64 model.heads=4 model.kv_heads=1 model.ffn_dim=192 model.vocab_size=512 data.seq_len=8 "
    "precision.param=fp32 optimizer.newton_schulz.dtype=fp32"
)
_WIDER = "model.dim=256 model.ffn_dim=896 model.layers=6 model.vocab_size=4096 data.seq_len=512"
_MESHES = ((2, 4), (128, 8), (16, 64), (1, 1024))
_STEPS = 5


class _ZeroingCollectives(CoalescingCollectives):
    """The fake group need not write its outputs, and what lay there might be NaN."""

    def start_all_gather(self, output: torch.Tensor, *args) -> Handle:
        return super().start_all_gather(output.zero_(), *args)

    def start_reduce_scatter(self, output: torch.Tensor, *args) -> Handle:
        return super().start_reduce_scatter(output.zero_(), *args)

    def start_all_gather_coalesced(self, outputs: list[torch.Tensor], *args) -> Handle:
        return super().start_all_gather_coalesced([output.zero_() for output in outputs], *args)

    def start_reduce_scatter_coalesced(self, outputs: list[torch.Tensor], *args) -> Handle:
        return super().start_reduce_scatter_coalesced([output.zero_() for output in outputs], *args)

    def start_all_to_all(self, output: torch.Tensor, *args) -> Handle:
        return super().start_all_to_all(output.zero_(), *args)

    def start_broadcast(self, tensor: torch.Tensor, *args) -> Handle:
        return super().start_broadcast(tensor.zero_(), *args)


def narrow_config(replicate: int, shard: int, cache_dir: str, *overrides: str) -> Config:
    """One sequence for each rank."""
    ranks = replicate * shard
    job = f"platform=cpu parallel.shard={shard} train.global_batch_size={ranks} {_NARROW}"
    return load_config(LLAMA_8B, [*job.split(), f"data.cache_dir={cache_dir}", *overrides], ranks)


@contextmanager
def fake_job(replicate: int, shard: int, rank: int = 0) -> Iterator[Job]:
    """In a process that is in no other job."""
    dist.init_process_group("fake", rank=rank, world_size=replicate * shard, store=FakeStore())
    try:
        platform = CpuPlatform()
        platform.collectives = _ZeroingCollectives(platform.capabilities.wire_dtypes)
        yield Job(platform, platform.init_mesh(replicate, shard, 1))
    finally:
        dist.destroy_process_group()


def start_trainer(config: Config, job: Job) -> Trainer:
    source = open_model(config.model)
    corpus = open_corpus(config.data, source.tokenizer, source.vocab_size, config.seed, lambda _: None)
    trainer = Trainer(config, source, corpus, job)
    fill(trainer.model, source.weights(config.seed, None, lambda _: None), source.name)
    return trainer


def measure(mesh: DeviceMesh | None = None) -> Iterator[Row]:
    """Rank 0 starts a process for the fake job, and others for `plan`."""
    if dist.is_initialized() and dist.get_rank():
        return
    output, _, _ = _child("-m", "benchmarks.replay", "--fake-job", *sys.argv[1:])
    yield from (Row(**row) for row in json.loads(output))
    if "save" in sys.argv:
        return
    plan = "-m", "hyper_parallel", "plan", str(LLAMA_8B), "--device=h100", "--json"
    _, seconds, peak = _child(*plan, "--world-size=1024")
    yield Row("plan, 8B, 1,024 ranks: seconds", seconds, "with imports, and all 11 meshes", at_most=10)
    yield Row("plan, 8B, 1,024 ranks: GB", peak / 1e9, "peak resident memory", at_most=2)
    _, later, larger = _child(*plan, "--world-size=16384")
    yield Row("plan, 16,384 / 1,024 ranks: time", later / seconds, f"{later:.1f} s", at_most=16)
    yield Row("plan, 16,384 / 1,024 ranks: memory", larger / peak, f"{larger / 1e9:.2f} GB", at_most=16)


def _child(*arguments: str) -> tuple[str, float, int]:
    """The output, seconds and peak resident bytes of a Python process that is not a rank."""
    environment = {key: value for key, value in os.environ.items() if key not in ("LOCAL_RANK", "WORLD_SIZE")}
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], env=environment, stdout=subprocess.PIPE) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"python {' '.join(arguments)} failed.")
    return output, time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _replay(replicate: int, shard: int, cache_dir: str, steps: int) -> tuple[float, float]:
    """Seconds to the end of the first step, which makes the plans, and of a later step."""
    config, start, seconds = narrow_config(replicate, shard, cache_dir), time.perf_counter(), []
    with fake_job(replicate, shard) as job:
        trainer = start_trainer(config, job)
        for _ in range(steps + 1):
            trainer.step()
            seconds.append(time.perf_counter() - start)
            start = time.perf_counter()
    return seconds[0], statistics.median(seconds[1:])


def _at_full_size(job: Job, shard: int) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    config = load_config(LLAMA_8B, [f"parallel.shard={shard}"], job.size)
    source = open_model(config.model)
    model = build_on_meta(source.construct)
    parallelize(source, model, job, config.parallel, config.precision.policy(job.platform.capabilities))
    if shard == job.size:
        allocate(model, job.platform.device, job.platform.device)
    return model, build_optimizer(model, config.optimizer)


def _shard_at_full_size(replicate: int, shard: int) -> float:
    start = time.perf_counter()
    with fake_job(replicate, shard) as job:
        _at_full_size(job, shard)
        return time.perf_counter() - start


def _peak_memory(cache_dir: str, recompute: str) -> Row:
    config = narrow_config(2, 4, cache_dir, *_WIDER.split(), f"parallel.activation_checkpointing={recompute}")
    with fake_job(2, 4) as job:
        trainer = start_trainer(config, job)
        held = sum(state.to_local().nbytes for state in trainer.state().values() if state.dim())
        measured = held + peak_bytes(trainer.step)
    estimate = make_report(config, 8).memory_bytes.peak_estimate
    what = f"peak memory, recomputation {recompute}: estimated / measured"
    return Row(what, estimate / measured, f"{estimate / 2**20:.1f} / {measured / 2**20:.1f} MiB")


def _fake_job_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache_dir:
        # Fills the token cache, and pays for torch's lazy imports.
        _replay(1, 2, cache_dir, 1)
        (first, step), *large = (_replay(*mesh, cache_dir, _STEPS) for mesh in _MESHES)
        yield from (_peak_memory(cache_dir, recompute) for recompute in ("false", "selective", "true"))
    for (replicate, shard), (its_first, its_step) in zip(_MESHES[1:], large, strict=True):
        name = f"replay, {replicate} x {shard} / 2 x 4"
        yield Row(f"{name}: start-up", its_first / first, f"{its_first:.2f} / {first:.2f} s, with one step")
        yield Row(f"{name}: step", its_step / step, f"{its_step * 1e3:.0f} / {step * 1e3:.0f} ms")
    yield Row("8B on meta, 32 x 32: seconds", _shard_at_full_size(32, 32), "mesh, model, sharding, optimizer")
    yield from _save_rows(1024)
    yield from replay_start.weight_rows(open_model(load_config(LLAMA_8B).model).construct)
    yield from replay_start.socket_rows(1024)


def _save_rows(ranks: int) -> Iterator[Row]:
    """Of the 8B model, sharded over all ranks."""
    with fake_job(1, ranks) as job:
        model, optimizer = _at_full_size(job, ranks)
        state = {f"model.{name}": weight for name, weight in model.named_parameters()}
        for name, weight in model.named_parameters():
            state |= {f"optimizer.{name}.{key}": value for key, value in optimizer.state[weight].items()}
        with torch.no_grad():
            for tensor in state.values():
                tensor.zero_()
        yield from replay_start.save_rows(state, ranks)


if __name__ == "__main__":
    if "--fake-job" in sys.argv:
        print(
            json.dumps([vars(row) for row in (_save_rows(1024) if "save" in sys.argv else _fake_job_rows())])
        )
    else:
        run(measure, nproc=1)
