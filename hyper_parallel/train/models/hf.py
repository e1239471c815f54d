"""Causal language models of transformers."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from hyper_parallel.train.data.tokenizer import MissingTokenizer, Tokenizer
from hyper_parallel.train.errors import ConfigError, TrainError
from hyper_parallel.train.job import Job
from hyper_parallel.train.models.config import ModelConfig
from hyper_parallel.train.models.hf_weights import pretrained_weights
from hyper_parallel.train.models.hub import find_file, import_transformers, load_tokenizer, loading
from hyper_parallel.train.models.source import ModelSource
from hyper_parallel.train.models.weights import Weights


class HfModel(ModelSource):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._transformers = import_transformers()
        self._access = {"trust_remote_code": config.trust_remote_code}
        with loading("config", self.name):
            self._architecture, unknown = self._transformers.AutoConfig.from_pretrained(
                self.name, revision=config.revision, return_unused_kwargs=True, **self._access, **config.args
            )
        if unknown := sorted(unknown.keys() & config.args.keys()):
            raise ConfigError(f"model.args: the config of {self.name} has no `{unknown[0]}`.")
        # Configs are open-ended: each family names only the facts that it has.
        self._text = self._architecture.get_text_config()
        self._check_causal()
        if "quantization_config" in self._architecture.to_dict():
            raise ConfigError(f"{self.name} is quantised, and cannot be trained. Use the original model.")

    @property
    def name(self) -> str:
        return self.config.hf or ""

    def construct(self) -> nn.Module:
        with loading("model", self.name):
            return self._transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(self._architecture), dtype=torch.float32, **self._access
            )

    def tensor_parallel_plan(self, model: nn.Module) -> dict[str, str]:
        declared = self._text.base_model_tp_plan
        return dict(model.tp_plan) if declared else {}  # type: ignore[arg-type]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.config.tokenizer is not None:
            return super().tokenizer
        try:
            return load_tokenizer(self.config)
        except TrainError as error:
            if any(Path(self.name).glob("tokenizer*")) or not Path(self.name).is_dir():
                raise
            return MissingTokenizer(str(error))

    @property
    def vocab_size(self) -> int:
        return self._text.vocab_size

    @property
    def head_counts(self) -> tuple[int, ...]:
        return tuple(filter(None, map(self._size, ("num_attention_heads", "num_key_value_heads"))))

    @property
    def attention_width(self) -> int:
        width = self._size("num_attention_heads") * self._size("head_dim") or self._size("hidden_size")
        return self._size("num_hidden_layers") * width if self.head_counts else 0

    @property
    def longest_sequence(self) -> int | None:
        return self._size("max_position_embeddings") or None

    @property
    def stored_dtype(self) -> str:
        return str(self._architecture.dtype or torch.float32).removeprefix("torch.")

    def weights(self, model: nn.Module, seed: int, job: Job | None, say: Callable[[str], None]) -> Weights:
        if not self.config.pretrained:
            return super().weights(model, seed, job, say)
        return pretrained_weights(self.config, model, say)

    def logits(self, model: nn.Module, tokens: Tensor) -> Tensor:
        return model(input_ids=tokens, use_cache=False, return_dict=True).logits

    def describe(self, model: nn.Module, seq_len: int, folder: Path) -> None:
        # Sharding gives the model a subclass, with another name.
        original = next(kind for kind in type(model).__mro__ if "transformers" in kind.__module__)
        architecture = copy.deepcopy(model.config)
        architecture.architectures = [original.__name__]  # type: ignore[union-attr]
        if original.__module__.startswith("transformers_modules"):
            self._transformers.dynamic_module_utils.custom_object_save(original, folder)
        architecture.save_pretrained(folder)  # type: ignore[union-attr, operator]
        self.tokenizer.save(folder)
        with loading("generation config", self.name):
            generation = find_file(self.config, "generation_config.json")
        if generation is not None:
            (folder / generation.name).write_bytes(generation.read_bytes())

    def _size(self, name: str) -> int:
        size = getattr(self._text, name, 0)
        return max(size, 0) if isinstance(size, int) else 0

    def _check_causal(self) -> None:
        """transformers also builds a "causal" BERT, which sees the tokens that it is to predict."""
        kind, facts = type(self._architecture), self._architecture.to_dict()
        encoder = kind in self._transformers.MODEL_FOR_MASKED_LM_MAPPING and not facts.get("is_decoder")
        known = kind in self._transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if encoder or not (known or "AutoModelForCausalLM" in facts.get("auto_map", {})):
            raise ConfigError(f"{self.name} is a {facts['model_type']} model, not a causal language model.")
