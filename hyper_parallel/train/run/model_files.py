"""A run's `model_files/` folder, which holds all that an export needs besides a checkpoint."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import Any

from torch import nn

from hyper_parallel.train.files.writing import edit_json
from hyper_parallel.train.models.export_layout import FOLDER, TRANSPOSED
from hyper_parallel.train.models.hub import stop_tokens_in
from hyper_parallel.train.run.trainer import Trainer


def write_model_files(trainer: Trainer, folder: Path) -> None:
    source = trainer.source
    source.describe(trainer.config.data.seq_len, folder)
    if source.rules.exports_like_the_base and (folder / "config.json").exists():
        _make_generate_stop(trainer, folder)
    if source.config.lora:
        settings = copy.deepcopy(trainer.model.peft_config["default"])
        layers = trainer.model.named_modules()
        adapted = {
            source.exported_name(name): layer for name, layer in layers if hasattr(layer, "base_layer")
        }
        settings.target_modules = list(adapted)
        settings.base_model_name_or_path, settings.revision = source.config.hf, source.config.revision
        settings.task_type, settings.inference_mode = "CAUSAL_LM" if not source.config.factory else None, True
        settings.save_pretrained(folder / FOLDER)
        transposed = [name for name, layer in adapted.items() if not isinstance(layer.base_layer, nn.Linear)]
        (folder / FOLDER / TRANSPOSED).write_text(json.dumps(transposed))


def _make_generate_stop(trainer: Trainer, folder: Path) -> None:
    """Make `generate` stop at the end tokens that the run teaches, and at no ids of another tokenizer."""
    tokenizer, is_borrowed = trainer.source.tokenizer, trainer.source.config.tokenizer is not None
    has_chats = any(store.facts.chats for store in trainer.corpus.stores)
    stops = tokenizer.chat_stop_tokens() if has_chats else tokenizer.known_stop_tokens if is_borrowed else []

    def edit(config: dict[str, Any]) -> None:
        before = stop_tokens_in(config)
        wanted = stops if is_borrowed else list(dict.fromkeys(before + stops))
        if set(wanted) != set(before):
            config["eos_token_id"] = wanted[0] if len(wanted) == 1 else wanted or None

    # Without a file of its own, `generate` reads the model's config.
    generation = folder / "generation_config.json"
    edit_json(generation if generation.exists() else folder / "config.json", edit)
