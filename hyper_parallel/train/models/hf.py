"""Causal language models of transformers."""

from __future__ import annotations

import copy
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel._huggingface import Stored, listed_for_fp32
from hyper_parallel._torch_compat import dtype_name
from hyper_parallel.parallel.context import check_context
from hyper_parallel.parallel.sequence_split import SequenceSplit
from hyper_parallel.parallel.transformers_attention import DocumentAttention
from hyper_parallel.platform.attention.documents import Documents
from hyper_parallel.train.data.tokenizer import MissingTokenizer, Tokenizer
from hyper_parallel.train.errors import ConfigError, TrainError
from hyper_parallel.train.files.writing import edit_json
from hyper_parallel.train.models import hf_args, hf_base
from hyper_parallel.train.models.config import ModelConfig
from hyper_parallel.train.models.hf_small import crossed_limits, small_configs
from hyper_parallel.train.models.hf_weights import Naming, checkpoint_tensors, pretrained_weights
from hyper_parallel.train.models.hub import find_file, import_transformers, load_tokenizer, loading
from hyper_parallel.train.models.source import ModelSource, TrialCopy, argument_names, forward_options
from hyper_parallel.train.models.weights import Weights, build_on_meta, grown, real_parameters
from hyper_parallel.train.ranks.job import Job
from hyper_parallel.train.versions import Rules

_ATTENTION_DROPOUT = re.compile(r"(attention|attn)_\w*drop\w*")
_TRIAL_LENGTH = 32


def _digest(stated: dict[str, Any]) -> str:
    """Hash the content of a config.json, without what only says where and by what it was saved."""
    facts = {key: value for key, value in stated.items() if key[0] != "_" and key != "transformers_version"}
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:24]


class HfModel(ModelSource):
    searches_for_documents = True

    def __init__(self, config: ModelConfig, rules: Rules) -> None:
        super().__init__(config, rules)
        self._transformers = import_transformers()
        self._access = {"trust_remote_code": config.trust_remote_code}
        args = copy.deepcopy(config.args)  # transformers writes into those that are dicts.
        with loading("config", self.name):
            self._architecture, unknown = self._transformers.AutoConfig.from_pretrained(
                self.name, revision=config.revision, return_unused_kwargs=True, **self._access, **args
            )
            stated = self._transformers.PreTrainedConfig.get_config_dict(self.name, revision=config.revision)[
                0
            ]
        known = stated.keys() if rules.edits_the_config_file else set()
        if unknown := sorted((unknown.keys() & config.args.keys()) - known):
            raise ConfigError(
                f"model.args: the config of {self.name} has no `{unknown[0]}`. Use a key of the model's "
                "config.json, or remove this one."
            )
        self.config_digest = _digest(stated)
        if config.args and rules.edits_the_config_file:
            self._architecture = self._read_edited(stated)
        # Configs are open-ended: each family names only the facts that it has.
        self._text = self._architecture.get_text_config()
        self._check_causal()
        self._stored_vocab_size = self._text.vocab_size
        self.experts_per_token = self._size("num_experts_per_tok")
        coefficients = (getattr(self._text, key, None) for key in ("router_aux_loss_coef", "aux_loss_alpha"))
        self.router_coefficient = next(filter(None, coefficients), 0.0)
        scalings = ("final_logit_softcapping", "logit_scale", "logits_scaling")
        self.transforms_logits = any(getattr(self._text, key, None) for key in scalings)
        if "quantization_config" in self._architecture.to_dict():
            raise ConfigError(f"{self.name} is quantised, and cannot be trained. Use the original model.")

    @property
    def name(self) -> str:
        return self.config.hf or ""

    def construct(self, dtype: torch.dtype = torch.float32) -> nn.Module:
        with loading("model", self.name):
            return self._transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(self._architecture), dtype=dtype, **self._access
            )

    def trial_copies(self, seq_len: int) -> Iterator[TrialCopy]:
        length = min(seq_len, _TRIAL_LENGTH)
        for architecture, is_narrow in small_configs(self._architecture, seq_len, length):
            small = copy.copy(self)
            small._architecture, small._text = architecture, architecture.get_text_config()
            yield TrialCopy(small, length, is_narrow)
        yield TrialCopy(self, length, uncrossed=crossed_limits(self._architecture, seq_len, length))

    def causality_advice(self) -> str:
        is_encoder = getattr(self._text, "is_decoder", None) is False
        return ", or set model.args.is_decoder=true" * is_encoder

    def kept_in_fp32(self, dtype: torch.dtype | None) -> frozenset[str]:
        """Name the tensors that `from_pretrained` keeps in fp32, by the class's list or its constructor."""
        if dtype in (None, torch.float32):
            return frozenset()
        floats = {name: t.dtype for name, t in self._in_half.state_dict().items() if t.is_floating_point()}
        constructed = {name for name in floats if floats[name] == torch.float32}
        return frozenset(constructed | listed_for_fp32(self._in_half, floats))

    def casts_its_activations(self, dtype: torch.dtype | None) -> bool:
        """Whether the model casts its blocks' inputs itself.

        One that would have buffers in `dtype` does not count, since the run keeps all buffers in fp32.
        """
        if dtype in (None, torch.float32) or not (self.rules.lets_models_cast or self.kept_in_fp32(dtype)):
            return False
        kept = self.kept_in_fp32(dtype)
        return all(buffer.dtype != dtype or name in kept for name, buffer in self._in_half.named_buffers())

    @cached_property
    def _in_half(self) -> Any:
        with real_parameters(range(0)):
            return self.construct(torch.bfloat16)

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
        keys = "num_attention_heads", "num_key_value_heads"
        return tuple(filter(None, (math.gcd(*self._sizes(key)) for key in keys)))

    @property
    def attention_width(self) -> int:
        sizes = zip(*map(self._sizes, ("num_attention_heads", "head_dim", "hidden_size")), strict=True)
        widths = [heads * size or hidden for heads, size, hidden in sizes]
        return self._size("num_hidden_layers") * sum(widths) // len(widths) if self.head_counts else 0

    @property
    def attention_windows(self) -> tuple[int, ...]:
        kinds = getattr(self._text, "layer_types", None) or ["sliding_attention"]
        return tuple(self._size("sliding_window") * (kind == "sliding_attention") for kind in kinds)

    @property
    def longest_sequence(self) -> int | None:
        keys = "max_position_embeddings", "max_seq_len", "max_target_positions"
        return next(filter(None, map(self._size, keys)), None)

    @property
    def stored_dtype(self) -> str:
        return dtype_name(self._architecture.dtype or torch.float32)

    def grow_vocabulary(self, size: int) -> None:
        self._text.vocab_size = size

    def grown_tables(self, model: Any) -> list[nn.Parameter]:
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        return [table.weight for table in tables if self.vocab_size > self._stored_vocab_size]

    def towers(self, model: Any) -> list[nn.Parameter]:
        if not self.rules.freezes_other_towers or model.config.get_text_config() is model.config:
            return []
        kinds = {type(getattr(model.config, name, None)) for name in model.config.sub_configs} - {
            type(self._text)
        }
        towers = [m for m in model.modules() if m is not model and type(getattr(m, "config", model)) in kinds]
        return list(dict.fromkeys(parameter for tower in towers for parameter in tower.parameters()))

    def check_context(self, model: nn.Module, ranks: int) -> None:
        check_context(model, ranks, is_tried=True)

    def attention_obstacle(self, model: Any) -> str | None:
        if getattr(self._text, "attn_logit_softcapping", None):
            return "the model caps its attention's logits"
        if self.stores_scores(model):
            return "the model computes its attention's scores itself"
        rates = [
            key for key, rate in self._text.to_dict().items() if _ATTENTION_DROPOUT.fullmatch(key) and rate
        ]
        return f"the model's attention has dropout ({rates[0]})" if rates else None

    def stores_scores(self, model: Any) -> bool:
        return model.config.get_text_config()._attn_implementation == "eager"

    def use_document_attention(
        self, model: nn.Module, split: SequenceSplit | None = None
    ) -> Callable[[], None]:
        return DocumentAttention(model, split).remove

    def stored_dtypes(self) -> dict[str, torch.dtype]:
        if not self.config.pretrained:
            return {}
        stored, model = self._stored, build_on_meta(self.construct)
        naming = Naming.of(stored, model)
        outlines = {name: stored[key].outline for key, name in naming.renamed.items()}
        for name, merge in naming.merges.items():
            outlines |= merge.run(name, lambda key: stored[key].outline, model)
        return {name: outline.dtype for name, outline in outlines.items()}

    def weights(self, seed: int, job: Job | None, say: Callable[[str], None]) -> Weights:
        if not self.config.pretrained:
            yield from super().weights(seed, job, say)
            return
        model = build_on_meta(self.construct)
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        for name, weight in pretrained_weights(self._stored, model, self.name, say):
            is_table = self.has_grown(weight.shape, shapes[name]) and len(weight) == self._stored_vocab_size
            yield name, grown(weight, self.vocab_size) if is_table else weight

    def output(
        self,
        model: nn.Module,
        tokens: Tensor,
        positions: Tensor | None = None,
        plain: bool = False,
        documents: Documents | None = None,
    ) -> Tensor:
        options = forward_options(positions, documents)
        if plain:
            is_renamed = "cache" in argument_names(type(model).forward)
            options["cache" if is_renamed else "past_key_values"] = self._forgetful_cache()
        return model(input_ids=tokens, use_cache=False, return_dict=True, **options).logits

    @cached_property
    def _forgetful_cache(self) -> type:
        """A KV cache class that stores nothing. Passing it skips transformers' search for packed rows."""

        class Forgetful(self._transformers.DynamicCache):  # type: ignore[name-defined]
            def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
                return keys, values

        return Forgetful

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        return checkpoint_tensors(self.config)

    def describe(self, seq_len: int, folder: Path) -> None:
        model: Any = build_on_meta(self.construct)
        if self.rules.exports_like_the_base:
            with loading("files", self.name):
                hf_base.copy_other_files(self.config, folder)
            dtype = getattr(torch, self.stored_dtype)
            hf_base.keep_layout(
                self._stored if self.config.pretrained else hf_base.as_if_saved(model, dtype), model, folder
            )
        if type(model).__module__.startswith("transformers_modules"):
            self._transformers.dynamic_module_utils.custom_object_save(type(model), folder)
        if not self.rules.exports_like_the_base:
            model.config.architectures = [type(model).__name__]
            model.config.save_pretrained(folder)
            if generation := find_file(self.name, self.config.revision, "generation_config.json"):
                (folder / generation.name).write_bytes(generation.read_bytes())
        else:
            edit_json(folder / "config.json", self._bring_up_to_date)
        if not self.rules.exports_like_the_base or self.config.tokenizer is not None:
            self.tokenizer.save(folder)

    def _bring_up_to_date(self, config: dict[str, Any]) -> None:
        if self.config.args and self.rules.edits_the_config_file:
            edited = hf_args.edited(config, self.config.args, self._read(config))
            config.clear()
            config |= edited
        else:
            config |= self.config.args
        if self.vocab_size != self._stored_vocab_size:
            config.get("text_config", config)["vocab_size"] = self.vocab_size

    def _read(self, content: dict[str, Any]) -> Any:
        """Return the config that a config.json with this `content` gives."""
        return type(self._architecture).from_dict(copy.deepcopy(content), name_or_path=self.name)

    def _read_edited(self, stated: dict[str, Any]) -> Any:
        """Apply `model.args` as the export does, since a constructor derives some settings from others."""
        content = hf_args.edited(stated, self.config.args, self._read(stated))
        try:
            architecture = self._read(content)
        except Exception as error:
            # Each family's constructor raises errors of its own kinds.
            cause = " ".join(str(error).split())[:400].rstrip(".")
            raise ConfigError(
                f"model.args give a config that transformers would not load: {cause}. Also set the keys that "
                "depend on those that you changed, such as lists with an entry for each layer."
            ) from error
        if key := next(hf_args.undone(self.config.args, architecture), None):
            raise ConfigError(
                f"model.args.{key} has no effect on a {type(architecture).__name__} with these settings. Set "
                "the key of its config.json that turns this one on or overrules it, such as "
                "use_sliding_window or rope_parameters."
            )
        return architecture

    def _size(self, name: str) -> int:
        return max(self._sizes(name))

    def _sizes(self, name: str) -> list[int]:
        """List the config's size `name`: once, or for each layer if layers differ. A missing size is 0."""
        do_differ = getattr(self._text, "is_heterogeneous", False)
        layers = self._text.per_layer_config if do_differ else [self._text]
        sizes = (getattr(layer, name, 0) for layer in layers)
        return [max(size, 0) if isinstance(size, int) else 0 for size in sizes]

    def _check_causal(self) -> None:
        """Refuse an encoder such as BERT by its config, before the slower test of causality would."""
        kind, facts = type(self._architecture), self._architecture.to_dict()
        encoder = kind in self._transformers.MODEL_FOR_MASKED_LM_MAPPING and facts.get("is_decoder") is False
        known = kind in self._transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if encoder or not (known or "AutoModelForCausalLM" in facts.get("auto_map", {})):
            raise ConfigError(
                f"model.hf: {self.name} is a {facts['model_type']} model, not a causal language model."
                + " Set model.args.is_decoder=true to train it as one." * (encoder and known)
            )
