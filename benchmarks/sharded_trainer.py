"""Measure rank 0's memory under `sharded_trainer`, in a step with `bf16=True`, in saving and in loading.

    MALLOC_MMAP_THRESHOLD_=65536 torchrun --nproc-per-node 2 -m benchmarks.sharded_trainer

It counts anonymous memory, on Linux. The kernel may drop the pages of mapped files, so those do not count.
The variable makes freed tensors go back to the system at once.
"""

from __future__ import annotations

import gc
import os
import re
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from hyper_parallel import MixedPrecisionPolicy
from hyper_parallel.integrations import sharded_trainer

_MIB = 2**20
_SIZES = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 32, "vocab_size": 1024}


def _anonymous_bytes() -> int:
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _extra_mib(work: Callable[[], Any]) -> int:
    gc.collect()
    readings, is_over = [_anonymous_bytes()], threading.Event()

    def watch() -> None:
        while not is_over.wait(0.001):
            readings.append(_anonymous_bytes())

    (watcher := threading.Thread(target=watch)).start()
    try:
        work()
    finally:
        is_over.set()
        watcher.join()
    return (max(readings) - readings[0]) // _MIB


def _trainer(folder: str, policy: MixedPrecisionPolicy | None) -> Any:
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=8, **_SIZES))
    args = transformers.TrainingArguments(
        folder, use_cpu=True, bf16=True, max_steps=1, per_device_train_batch_size=1, save_strategy="no"
    )
    rows = [{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}] * 2
    trainer = sharded_trainer(transformers.Trainer, muon=False, mp_policy=policy)(
        model, args, train_dataset=rows
    )
    trainer.train()
    # The gradients' shards then exist, and do not count.
    _step(trainer)
    return trainer


def _step(trainer: Any) -> None:
    tokens = torch.arange(4)[None]
    trainer.model(input_ids=tokens, labels=tokens).loss.backward()


def _gather_whole(trainer: Any) -> list[torch.Tensor]:
    return [tensor.full_tensor() for tensor in trainer.model.state_dict().values()]


def main() -> None:
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        raise SystemExit("Set MALLOC_MMAP_THRESHOLD_=65536, or reused memory would not be counted.")
    with tempfile.TemporaryDirectory() as own:
        trainer = _trainer(own, MixedPrecisionPolicy())
        figures = {"the model": 4 * trainer.model.num_parameters() // _MIB}
        figures["forward and backward, gathered in fp32"] = _extra_mib(lambda: _step(trainer))
        trainer, folders = _trainer(own, None), [own]
        figures["forward and backward, gathered in bf16"] = _extra_mib(lambda: _step(trainer))
        torch.distributed.broadcast_object_list(folders)
        figures["gathering the model whole"] = _extra_mib(lambda: _gather_whole(trainer))
        figures["saving the model"] = _extra_mib(lambda: trainer.save_model(folders[0]))
        figures["saving AdamW's state"] = _extra_mib(
            lambda: trainer._save_optimizer_and_scheduler(folders[0])
        )
        figures["loading the model"] = _extra_mib(lambda: trainer._load_from_checkpoint(folders[0]))
    if trainer.is_world_process_zero():
        print(*(f"{name:42}{mib:6} MiB" for name, mib in figures.items()), sep="\n")


if __name__ == "__main__":
    main()
