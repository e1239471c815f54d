"""Choosing the `ModelSource` of a config, with those of the built-in decoder and of `model.factory`."""

from __future__ import annotations

import copy
import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from hyper_parallel.parallel.context import check_heads
from hyper_parallel.parallel.sequence_split import SequenceSplit
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.models.abilities import Abilities
from hyper_parallel.train.models.config import ModelConfig
from hyper_parallel.train.models.decoder import Decoder, ffn_dim
from hyper_parallel.train.models.hf import HfModel
from hyper_parallel.train.models.source import ModelSource
from hyper_parallel.train.versions import Rules


def open_model(config: ModelConfig, rules: Rules = Rules()) -> ModelSource:
    """Return the source of the model that `config` names. This neither builds it nor loads any weight."""
    if config.hf:
        return HfModel(config, rules)
    return OwnModel(config, rules) if config.factory else BuiltInModel(config, rules)


class BuiltInModel(ModelSource):
    @property
    def name(self) -> str:
        return "the built-in decoder"

    def construct(self) -> nn.Module:
        return Decoder(self.config, self.vocab_size)

    def tensor_parallel_plan(self, model: nn.Module) -> dict[str, str]:
        return {
            "layers.*.self_attn.[qkv]_proj": "colwise",
            "layers.*.self_attn.o_proj": "rowwise",
            "layers.*.mlp.gate_proj": "colwise",
            "layers.*.mlp.up_proj": "colwise",
            "layers.*.mlp.down_proj": "rowwise",
            "lm_head": "colwise_gather_output",
        }

    @property
    def head_counts(self) -> tuple[int, ...]:
        return self.config.heads, self.config.kv_heads or self.config.heads

    @property
    def attention_width(self) -> int:
        return self.config.layers * self.config.dim

    def known_abilities(self) -> Abilities:
        """Return what the built-in decoder supports. It is fixed, so it is not tested at start-up."""
        size = -(-self.config.dim // self.config.heads // 8) * 8
        return Abilities(self.rules.chunks_the_loss, takes_documents=True, attention_calls=((size, False),))

    def check_context(self, model: nn.Module, ranks: int) -> None:
        check_heads(self.config.heads, ranks)

    def attention_obstacle(self, model: nn.Module) -> None:
        return None

    def use_document_attention(self, model: Any, split: SequenceSplit | None = None) -> None:
        model.split = split
        for block in model.layers:
            block.self_attn.split = split

    def describe(self, seq_len: int, folder: Path) -> None:
        super().describe(seq_len, folder)
        config, start, end = self.config, self.tokenizer.document_start, self.tokenizer.end_of_text
        llama = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": self.vocab_size,
            "hidden_size": config.dim,
            "intermediate_size": ffn_dim(config),
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "num_key_value_heads": self.head_counts[1],
            "max_position_embeddings": seq_len,
            "rope_theta": config.rope_theta,
            "rms_norm_eps": config.norm_eps,
            "tie_word_embeddings": config.tie_embeddings,
            "bos_token_id": start[0] if start else None,
            "eos_token_id": end[0] if end else None,
        }
        (folder / "config.json").write_text(json.dumps(llama, indent=2) + "\n")

    def exported_name(self, name: str) -> str:
        return name if name.startswith("lm_head.") else f"model.{name}"


class OwnModel(ModelSource):
    def __init__(self, config: ModelConfig, rules: Rules) -> None:
        super().__init__(config, rules)
        self._factory = _import_factory(self.name)
        try:
            inspect.signature(self._factory).bind(**config.args)
        except TypeError as error:
            raise ConfigError(f"model.args does not fit {self.name}: {error}.") from error

    @property
    def name(self) -> str:
        return self.config.factory or ""

    def construct(self) -> nn.Module:
        model = self._factory(**copy.deepcopy(self.config.args))
        if not isinstance(model, nn.Module):
            raise ConfigError(f"{self.name} must return a torch.nn.Module, not a {type(model).__name__}.")
        return model

    def tensor_parallel_plan(self, model: nn.Module) -> dict[str, str]:
        return dict(getattr(model, "tp_plan", {}))


def _import_factory(path: str) -> Callable[..., Any]:
    module_name, _, name = path.rpartition(":")
    file = Path(module_name) if module_name.endswith(".py") else None
    if file is not None and not file.is_file():
        raise ConfigError(f"model.factory: there is no file {file}.")
    folder = str(file.parent) if file else os.getcwd()
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        module = importlib.import_module(file.stem if file else module_name)
    except ModuleNotFoundError as error:
        raise ConfigError(f"model.factory: cannot import {module_name}: {error}.") from error
    if file is not None and Path(module.__file__ or "").resolve() != file.resolve():
        raise ConfigError(f"model.factory: another module is already called {file.stem}. Rename {file}.")
    if not callable(factory := getattr(module, name, None)):
        raise ConfigError(f"model.factory: {module_name} has no class or function `{name}`.")
    return factory
