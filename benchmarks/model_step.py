"""Measure the trainer's step: packed rows beside a batch, recomputation, and eager beside compiled.

python -m benchmarks.model_step [packing] [recomputation] [throughput]
"""

from __future__ import annotations

import gc
import importlib
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Row, each_of, has_accelerator, peak_bytes, run, take_turns
from hyper_parallel import get_platform
from hyper_parallel.train.config.load import load_config
from hyper_parallel.train.data.corpus import open_corpus
from hyper_parallel.train.models.build import open_model
from hyper_parallel.train.ranks.job import Job
from hyper_parallel.train.run.trainer import Trainer

_CONFIGS = Path(__file__).parents[1] / "configs"
_ROWS, _ROW = 32, 256
_LLAMA = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3}
_LLAMA |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 257,
    "max_position_embeddings": 2**15,
}
_WINDOWED = _LLAMA | {"model_type": "mistral", "sliding_window": 64}


def packing(mesh: DeviceMesh) -> Iterator[Row]:
    """Compare rows that are packed into one sequence with the same rows as a batch.

    Without a window, the batch runs on torch's plain causal attention.
    """
    importlib.import_module("transformers")
    ranks = dist.get_world_size()
    cases = [("packed", _LLAMA, 1, 1.15)] + [("packed, window, context=2", _WINDOWED, 2, 1.3)] * (
        ranks % 2 == 0
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, model, context, target in cases:
            packed, batch, doubled = (
                _on_rows(Path(folder), model, sequences, length, f"parallel.context={context}")
                for sequences, length in ((1, _ROWS * _ROW), (_ROWS, _ROW), (1, 2 * _ROWS * _ROW))
            )
            ours, theirs = take_turns({"packed": packed.step, "batch": batch.step}).values()
            detail = f"{ours * 1e3:.0f} / {theirs * 1e3:.0f} ms, {_ROWS} rows of {_ROW} tokens"
            yield Row(f"{name}: step / the batch's", ours / theirs, detail, at_most=target)
            doubled.step()
            ours, theirs, longer = (peak_bytes(trainer.step) / 2**20 for trainer in (packed, batch, doubled))
            if not theirs:
                continue  # This device tells the profiler of no allocations.
            yield Row(f"{name}: peak / the batch's", ours / theirs, f"{ours:.0f} / {theirs:.0f} MiB")
            yield Row(
                f"{name}: peak at twice the length / at once", longer / ours, f"{longer:.0f} MiB", at_most=2
            )


def recomputation(mesh: DeviceMesh) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        trainers = {
            kind: _on_rows(Path(folder), _LLAMA, 1, _ROWS * _ROW, f"parallel.activation_checkpointing={kind}")
            for kind in ("false", "selective", "true")
        }
        seconds = take_turns({kind: trainer.step for kind, trainer in trainers.items()})
        kept = {kind: _kept_by_blocks(trainer) / 2**20 for kind, trainer in trainers.items()}
        products = {kind: _products(trainer) for kind, trainer in trainers.items()}
    for kind, most_kept, most_repeated in (("selective", 0.65, 0), ("true", None, None)):
        what, detail = f"recomputation, {kind}", f"{kept[kind]:.0f} / {kept['false']:.0f} MiB"
        yield Row(f"{what}: activations kept / without", kept[kind] / kept["false"], detail, most_kept)
        yield Row(f"{what}: products repeated", products[kind] - products["false"], "", most_repeated)
        yield Row(
            f"{what}: step / without", seconds[kind] / seconds["false"], f"{seconds[kind] * 1e3:.0f} ms"
        )


def throughput(mesh: DeviceMesh) -> Iterator[Row]:
    """Measure the tokens a second of configs/cuda_node.yaml, with two micro-batches for each rank."""
    platform, ranks = get_platform(), dist.get_world_size()
    file, micro_batch = ("cuda_node.yaml", 4) if has_accelerator() else ("tiny.yaml", 1)
    variants = {"eager": ""}
    if platform.capabilities.compile:
        variants["compiled"] = "parallel.compile=true"
        variants["compiled, selective"] = "parallel.compile=true parallel.activation_checkpointing=selective"
    for name, settings in variants.items():
        with tempfile.TemporaryDirectory() as cache:
            batch = f"train.micro_batch_size={micro_batch} train.global_batch_size={2 * micro_batch * ranks}"
            trainer = _start(_CONFIGS / file, f"data.cache_dir={cache} {batch} {settings}")
            steps = [trainer.step() for _ in range(7)][2:]
        speed = statistics.median(step.tokens_per_s for step in steps) / ranks
        yield Row(f"trainer, {name}: tokens a second and rank", speed, f"{file}, loss {steps[-1].loss:.3f}")
        if steps[0].mfu:
            yield Row(f"trainer, {name}: MFU", statistics.median(step.mfu or 0 for step in steps))
        del trainer
        gc.collect()


def _on_rows(folder: Path, model: dict[str, object], sequences: int, length: int, settings: str) -> Trainer:
    """Start a trainer whose step on a rank is one micro-batch of `sequences`, of rows of `_ROW` tokens."""
    (folder / "config.json").write_text(json.dumps(model))
    rows = (json.dumps({"text": f"{number:08}" * (_ROW // 8)}) + "\n" for number in range(8 * _ROWS))
    (folder / "rows.jsonl").write_text("".join(rows))
    (folder / "run.yaml").write_text(
        "model: {pretrained: false, tokenizer: bytes}\noptimizer: {name: adamw}\n"
    )
    batches = dist.get_world_size() // (2 if "context=2" in settings else 1)
    data = f"path={folder}/rows.jsonl cache_dir={folder}/cache seq_len={length} validation_fraction=0"
    data += f" isolate_documents={length > _ROW}"
    settings += f" train.micro_batch_size={sequences} train.global_batch_size={sequences * batches}"
    settings += "".join(f" data.{setting}" for setting in data.split())
    return _start(folder / "run.yaml", f"model.hf={folder} {settings}")


def _start(file: Path, settings: str) -> Trainer:
    platform, ranks = get_platform(), dist.get_world_size()
    config = load_config(file, settings.split(), ranks)
    job = Job(platform, platform.init_mesh(1, ranks, 1), context=config.parallel.context)
    source = open_model(config.model)
    corpus = open_corpus(config.data, source.tokenizer, source.vocab_size, 0, str)
    trainer = Trainer(config, source, corpus, job)
    # A step takes as long with any weights, and these are drawn faster than the model's own.
    with torch.no_grad():
        for weight in trainer.model.parameters():
            weight.to_local().normal_(float(weight.dim() < 2), 0.02)
    return trainer


def _kept_by_blocks(trainer: Trainer) -> int:
    """Return the bytes of activations that the blocks' forward passes keep."""
    ranges, hooks = [], []
    for block in trainer.model.model.layers:
        hooks += [
            block.register_forward_pre_hook(
                lambda *_: ranges.append(torch.profiler.record_function("block").__enter__())
            ),
            block.register_forward_hook(lambda *_: ranges.pop().__exit__(None, None, None)),
        ]
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer.step()
    for hook in hooks:
        hook.remove()
    return sum(e.cpu_memory_usage + e.device_memory_usage for e in profile.events() if e.name == "block")


def _products(trainer: Trainer) -> int:
    calls = []
    counters = {torch.ops.aten.mm: lambda *_, **__: calls.append(1) or 0}
    with FlopCounterMode(display=False, custom_mapping=counters):
        trainer.step()
    return len(calls)


def measure(mesh: DeviceMesh) -> Iterator[Row]:
    yield from packing(mesh)
    yield from recomputation(mesh)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (packing, recomputation, throughput)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"Unknown parts {sorted(unknown)}. Choose from: {', '.join(parts)}.")
    run(each_of(*(parts[name] for name in sys.argv[1:] or parts)))
