"""Measure the chunked loss, expert parallelism and context parallelism, each beside a step without it.

python -m benchmarks.trainer_parts
"""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from benchmarks.harness import Row, peak_bytes, run, take_turns
from benchmarks.replay import start_trainer
from hyper_parallel import get_platform
from hyper_parallel.train.config.load import load_config
from hyper_parallel.train.data.sequences import Batch
from hyper_parallel.train.models.loss import chunked_loss, whole_loss
from hyper_parallel.train.ranks.job import Job
from hyper_parallel.train.run.trainer import Trainer

_CONFIGS = Path(__file__).parents[1] / "configs"
_TOKENS, _WORDS, _WIDTH = 2048, 100_000, 64
_EXPERTS = "model.args.hidden_size=256 model.args.moe_intermediate_size=512 model.args.num_hidden_layers=2"


def measure(mesh: DeviceMesh) -> Iterator[Row]:
    yield from _loss()
    with tempfile.TemporaryDirectory() as cache:
        yield from _experts(cache)
        yield from _context(cache)


def _loss() -> Iterator[Row]:
    platform = get_platform()
    head = torch.nn.Linear(_WIDTH, _WORDS, False, platform.device, platform.capabilities.matmul_dtype)
    hidden = head.weight.new_ones(1, _TOKENS, _WIDTH).normal_().requires_grad_()
    targets = torch.randint(_WORDS, (1, _TOKENS), device=platform.device)
    batch = Batch(targets, targets, targets, targets, targets.flatten())
    steps = {
        "chunked": lambda: torch.autograd.grad(chunked_loss(head, batch, hidden), [hidden, head.weight]),
        "whole": lambda: torch.autograd.grad(whole_loss(head(hidden), batch), [hidden, head.weight]),
    }
    torch.testing.assert_close(steps["chunked"](), steps["whole"](), atol=2e-2, rtol=2e-2)
    peak, seconds = (
        {name: peak_bytes(step) / _TOKENS / _WORDS for name, step in steps.items()},
        take_turns(steps, 3),
    )
    yield Row(
        "chunked loss: peak bytes for each logit", peak["chunked"], f"whole: {peak['whole']:.1f}", at_most=2
    )
    times = f"{seconds['chunked']:.2f} / {seconds['whole']:.2f} s"
    yield Row("chunked loss: time / the whole one's", seconds["chunked"] / seconds["whole"], times, at_most=1)


def _trainer(name: str, cache: str, settings: str) -> Trainer:
    platform, ranks = get_platform(), dist.get_world_size()
    config = load_config(_CONFIGS / name, [f"data.cache_dir={cache}", *settings.split()], ranks)
    parallel = config.parallel
    return start_trainer(
        config, Job(platform, platform.init_mesh(1, ranks, 1), parallel.expert, parallel.context)
    )


def _experts(cache: str) -> Iterator[Row]:
    ranks = dist.get_world_size()
    for optimizer in ("adamw", "muon"):
        common = f"model.hf={_CONFIGS / 'tiny_moe'} {_EXPERTS} train.global_batch_size={2 * ranks}"
        trainers = {
            str(size): _trainer(
                "tiny_moe.yaml", cache, f"{common} optimizer.name={optimizer} parallel.expert={size}"
            )
            for size in (ranks, 1)
        }
        # Routing changes from step to step, and with it the wait for the busier rank.
        divided, alone = take_turns({name: trainer.step for name, trainer in trainers.items()}, 15).values()
        detail = f"{divided * 1e3:.0f} ms, HSDP alone {alone * 1e3:.0f} ms"
        yield Row(f"16 experts, {optimizer}: speed / HSDP alone's", alone / divided, detail, at_least=1.3)
        if optimizer == "adamw":
            divided, alone = map(_bytes_sent, trainers.values())
            yield Row(
                "16 experts: bytes sent / HSDP alone's",
                divided / alone,
                f"{divided / 1e6:.1f} / {alone / 1e6:.1f} MB",
            )


def _bytes_sent(trainer: Trainer) -> int:
    collectives, sent, ranks = get_platform().collectives, Counter[str](), dist.get_world_size()

    def counted(name: str, position: int) -> object:
        start = getattr(collectives, name)

        def call(*args: object) -> object:
            whole = args[position]
            sent[name] += sum(part.nbytes for part in (whole if isinstance(whole, list) else [whole]))
            return start(*args)

        return call

    wholes = {"all_gather_coalesced": 0, "reduce_scatter_coalesced": 1, "all_to_all": 1}
    with mock.patch.multiple(collectives, **{name: counted(name, at) for name, at in wholes.items()}):
        trainer.step()
    return sent.total() * (ranks - 1) // ranks


def _context(cache: str) -> Iterator[Row]:
    """Compare the peak memory of a step on one sequence, which is nearly all activations."""
    ranks, peaks = dist.get_world_size(), []
    for size in (ranks, 1):
        settings = f"data.seq_len=2048 train.global_batch_size={ranks} train.micro_batch_size=1"
        trainer = _trainer("tiny.yaml", cache, f"{settings} parallel.context={size}")
        trainer.step()
        peaks.append(peak_bytes(trainer.step))
    detail = f"{peaks[0] / 2**20:.0f} / {peaks[1] / 2**20:.0f} MiB"
    yield Row(f"context={ranks}: peak of a step / without", peaks[0] / peaks[1], detail, at_most=0.6)


if __name__ == "__main__":
    run(measure)
