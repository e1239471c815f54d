"""Time `plan`, and hold its figures against real runs and against one replayed rank of a 1,024-rank job.

    python -m benchmarks.replay [plan] [host] [metadata] [steps] [save]

plan      the time and memory that the command takes
host      the planned host memory and checkpoint size, over those of real runs on 2 ranks
metadata  the host memory that a checkpoint's metadata takes for each piece
steps     start-up and steps over torch's fake process group, of a narrow model with the 8B model's layers
save      what saving and loading the 8B model cost one rank

A replay sends nothing, and skips the ranks' meetings on the host. With no part named, all run.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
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
from hyper_parallel.train.models.weights import build_on_meta, fill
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
_PARTS = ("plan", "host", "metadata", "steps", "save")
_QWEN = LLAMA_8B.with_name("qwen3_30b_a3b.yaml")
# Qwen3-235B-A22B differs from Qwen3-30B-A3B in these four sizes.
_QWEN_235B = (
    "model.args.hidden_size=4096 model.args.num_hidden_layers=94 model.args.num_attention_heads=64 "
    f"model.args.moe_intermediate_size=1536 model.hf={_QWEN.with_suffix('')} data.seq_len=4096 "
    "train.global_batch_size=1024"
)
_REAL_RUN = (
    "platform=cpu model.dim=1024 model.heads=8 model.ffn_dim=2816 model.layers=8 model.vocab_size=512 "
    "data.seq_len=16 precision.param=fp32 optimizer.name=adamw train.global_batch_size=2 train.steps=3 "
    "checkpoint.every=1 checkpoint.keep=1 validation.every=0 sample.tokens=0"
)


class _ZeroingCollectives(CoalescingCollectives):
    """These zero their outputs, since the fake group need not write them, and might leave NaN there."""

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
    """Return the config of the narrow model, with one sequence for each rank."""
    ranks = replicate * shard
    job = f"platform=cpu parallel.shard={shard} train.global_batch_size={ranks} {_NARROW}"
    job += " optimizer.newton_schulz.dtype=bf16"  # as on an accelerator's wire
    return load_config(LLAMA_8B, [*job.split(), f"data.cache_dir={cache_dir}", *overrides], ranks)


@contextmanager
def fake_job(replicate: int, shard: int, rank: int = 0) -> Iterator[Job]:
    """Make this process one rank of a job that sends nothing. It must be in no other process group."""
    dist.init_process_group("fake", rank=rank, world_size=replicate * shard, store=FakeStore())
    try:
        platform = CpuPlatform()
        platform.collectives = _ZeroingCollectives(platform.capabilities.wire_dtypes)
        yield Job(platform, platform.init_mesh(replicate, shard, 1))
    finally:
        dist.destroy_process_group()


def start_trainer(config: Config, job: Job) -> Trainer:
    trainer = _trainer_without_weights(config, job)
    fill(trainer.model, trainer.source.weights(config.seed, None, lambda _: None), trainer.source.name)
    return trainer


def _trainer_without_weights(config: Config, job: Job) -> Trainer:
    source = open_model(config.model)
    corpus = open_corpus(config.data, source.tokenizer, source.vocab_size, config.seed, lambda _: None)
    return Trainer(config, source, corpus, job)


def measure(mesh: DeviceMesh | None = None, parts: Sequence[str] = _PARTS) -> Iterator[Row]:
    """Rank 0 measures each part in processes of its own."""
    if dist.is_initialized() and dist.get_rank():
        return
    for part in parts:
        if part in _IN_A_FAKE_JOB:
            output, _, _ = _child("-m", "benchmarks.replay", "--fake-job", part)
            yield from (Row(**row) for row in json.loads(output))
        else:
            yield from _plan_rows() if part == "plan" else _host_rows()


def _plan_rows() -> Iterator[Row]:
    plan = "-m", "hyper_parallel", "plan", "--device=h100", "--json"
    _, seconds, peak = _child(*plan, str(LLAMA_8B), "--world-size=1024")
    yield Row("plan, 8B, 1,024 ranks: seconds", seconds, "with imports, and all 11 meshes", at_most=10)
    yield Row("plan, 8B, 1,024 ranks: GB", peak / 1e9, "peak resident memory", at_most=2)
    _, later, larger = _child(*plan, str(LLAMA_8B), "--world-size=16384")
    yield Row("plan, 16,384 / 1,024 ranks: time", later / seconds, f"{later:.1f} s", at_most=16)
    yield Row("plan, 16,384 / 1,024 ranks: memory", larger / peak, f"{larger / 1e9:.2f} GB", at_most=16)
    _, seconds, peak = _child(*plan, str(_QWEN), "--world-size=1024", *_QWEN_235B.split())
    yield Row("plan, 235B with experts, 1,024 ranks: seconds", seconds, f"{peak / 1e9:.2f} GB", at_most=30)


def _host_rows() -> Iterator[Row]:
    """On a CPU the device's memory is the host's, so the resident peak is held against the sum of both."""
    for setting in ("checkpoint.background=true", "checkpoint.background=false"):
        with tempfile.TemporaryDirectory() as folder:
            words = [
                *_REAL_RUN.split(),
                setting,
                f"output_dir={folder}/run",
                f"data.cache_dir={folder}/cache",
            ]
            _, _, peak = _child("-m", "hyper_parallel", "train", str(LLAMA_8B), "--nproc=2", *words)
            size = sum(
                file.stat().st_size for file in min(Path(folder).glob("run/checkpoints/step-*")).iterdir()
            )
        report = make_report(load_config(LLAMA_8B, words), 2)
        planned = report.host_memory_bytes.peak_estimate + report.memory_bytes.peak_estimate
        yield _ratio(f"a rank's resident memory, {setting}", planned, peak)
    yield _ratio("a checkpoint's folder", report.checkpoint.bytes_estimate, size)


def _ratio(what: str, planned: int, measured: int) -> Row:
    return Row(
        f"{what}: estimated / measured",
        planned / measured,
        f"{planned / 2**20:.1f} / {measured / 2**20:.1f} MiB",
    )


def _child(*arguments: str) -> tuple[str, float, int]:
    """Run Python outside this job. Return its output, its seconds and its largest process's peak bytes."""
    of_this_job = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(of_this_job)}
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], env=environment, stdout=subprocess.PIPE) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"python {' '.join(arguments)} failed.")
    return output, time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _replay(replicate: int, shard: int, cache_dir: str, steps: int) -> tuple[float, float]:
    """Return the seconds up to the end of the first step, which makes the plans, and of a later step."""
    config, start, seconds = narrow_config(replicate, shard, cache_dir), time.perf_counter(), []
    with fake_job(replicate, shard) as job:
        trainer = start_trainer(config, job)
        for _ in range(steps + 1):
            trainer.step()
            seconds.append(time.perf_counter() - start)
            start = time.perf_counter()
    return seconds[0], statistics.median(seconds[1:])


def _shard_at_full_size(replicate: int, shard: int) -> float:
    """Return the seconds that it takes to make the mesh, shard the 8B model and build its optimizer."""
    start = time.perf_counter()
    with fake_job(replicate, shard) as job:
        config = load_config(LLAMA_8B, [f"parallel.shard={shard}"], job.size)
        source = open_model(config.model)
        model = build_on_meta(source.construct)
        parallelize(source, model, job, config.parallel, config.precision.policy(job.platform.capabilities))
        build_optimizer(model, config.optimizer)
        return time.perf_counter() - start


def _peak_memory(cache_dir: str, recompute: str) -> Row:
    config = narrow_config(2, 4, cache_dir, *_WIDER.split(), f"parallel.activation_checkpointing={recompute}")
    with fake_job(2, 4) as job:
        trainer = start_trainer(config, job)
        held = sum(state.to_local().nbytes for state in trainer.state().values() if state.dim())
        measured = held + peak_bytes(trainer.step)
    estimate = make_report(config, 8).memory_bytes.peak_estimate
    return _ratio(f"peak memory, recomputation {recompute}", estimate, measured)


def _step_rows() -> Iterator[Row]:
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
    yield from replay_start.weight_rows(open_model(load_config(LLAMA_8B).model).construct)
    yield from replay_start.socket_rows(1024)


@contextmanager
def _state_of_rank_0(ranks: int, *overrides: str) -> Iterator[dict[str, torch.Tensor]]:
    """Yield what rank 0 would save of the 8B model, with all `ranks` sharding, and every value zero."""
    with tempfile.TemporaryDirectory() as cache_dir, fake_job(1, ranks) as job, torch.no_grad():
        config = load_config(LLAMA_8B, [f"data.cache_dir={cache_dir}", *overrides], ranks)
        yield {name: tensor.zero_() for name, tensor in _trainer_without_weights(config, job).state().items()}


def _save_rows() -> Iterator[Row]:
    with _state_of_rank_0(1024) as state:
        yield from replay_start.save_rows(state, 1024)


def _metadata_rows() -> Iterator[Row]:
    with _state_of_rank_0(64, *_NARROW.split()) as state:
        yield from replay_start.metadata_rows(state, 64)


_IN_A_FAKE_JOB = {"metadata": _metadata_rows, "steps": _step_rows, "save": _save_rows}


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--fake-job", choices=_IN_A_FAKE_JOB, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(_PARTS):
        parser.error(f"There is no part {min(unknown)}. The parts are: {', '.join(_PARTS)}.")
    if args.fake_job:
        print(json.dumps([vars(row) for row in _IN_A_FAKE_JOB[args.fake_job]()]))
    else:
        run(partial(measure, parts=args.parts or _PARTS), nproc=1)


if __name__ == "__main__":
    _main()
