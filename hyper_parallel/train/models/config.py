"""The `model` section of a run's config."""

from __future__ import annotations

import os
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator, model_validator

from hyper_parallel.train.settings.section import (
    BelowOne,
    Conflict,
    FolderOrName,
    Items,
    Positive,
    Section,
    Size,
    Untyped,
    switched,
)

_BUILT_IN_KEYS = ("dim", "layers", "heads", "kv_heads", "ffn_dim", "rope_theta", "norm_eps", "tie_embeddings")


class LoraConfig(Section):
    rank: Annotated[Size, Field(le=4096)] = 16
    """The rank of each adapter."""
    alpha: Positive | None = None
    """An adapter's output is scaled by `alpha / rank`. By default twice the rank."""
    dropout: BelowOne = 0.0
    """The dropout on an adapter's input."""
    targets: Items[str] = ()
    """Patterns of the linear layers to adapt, such as `q_proj`. By default all in the blocks."""


class ModelConfig(Section):
    hf: FolderOrName | None = None
    """A Hugging Face causal language model: a hub name or a folder."""
    revision: str | None = None
    """The branch, tag or commit of `model.hf` on the hub."""
    pretrained: bool = True
    """Start from the weights of `model.hf`. If false, train its architecture from scratch."""
    trust_remote_code: bool = False
    """Run Python code that comes with `model.hf` or the tokenizer."""
    factory: str | None = None
    """Your own model: a class or function, as `package.module:name` or `path/to/file.py:name`."""
    args: Untyped = {}
    """Keyword arguments for `model.factory`, or changes to the config of `model.hf`."""
    tokenizer: FolderOrName | None = None
    """A hub name, a folder, or `bytes`. By default that of `model.hf`, and for other models `bytes`."""
    blocks: Items[str] = ()
    """Class names of the modules to shard one by one. By default the layers in the outermost lists."""
    lora: Annotated[LoraConfig | None, BeforeValidator(switched)] = None
    """`true`, or any of the keys below, trains adapters through peft, and freezes all else."""
    freeze: Items[str] = ()
    """Patterns of the parameters not to train, such as `embed_tokens` or `layers.[0-3]`."""
    vocab_size: Annotated[Size, Field(le=2**24)] | None = None
    """The vocabulary of the built-in decoder or of your own model. By default the tokenizer's."""
    dim: Annotated[Size, Field(le=2**16)] = 128
    """Built-in decoder: the width."""
    layers: Annotated[Size, Field(le=2**10)] = 4
    """Built-in decoder: the number of blocks."""
    heads: Size = 4
    """Built-in decoder: query heads."""
    kv_heads: Size | None = None
    """Built-in decoder: key and value heads. By default as many as `heads`."""
    ffn_dim: Annotated[Size, Field(le=2**20)] | None = None
    """Built-in decoder: the width of the feed-forward layer. By default 3 × `dim`."""
    rope_theta: Positive = 10000.0
    """Built-in decoder: the base of the rotary frequencies."""
    norm_eps: Positive = 1e-5
    """Built-in decoder: RMSNorm's epsilon."""
    tie_embeddings: bool = False
    """Built-in decoder: share one weight between the embedding and the output head."""

    @field_validator("factory")
    @classmethod
    def _import_path(cls, path: str | None) -> str | None:
        if path is None:
            return None
        module, _, name = path.rpartition(":" if ":" in path else ".")
        if not module or not name.isidentifier() or path.endswith(".py"):
            raise ValueError("must be package.module:name or path/to/file.py:name")
        return f"{os.path.abspath(os.path.expanduser(module)) if module.endswith('.py') else module}:{name}"

    @model_validator(mode="after")
    def _check(self) -> ModelConfig:
        if self.hf and self.factory:
            raise Conflict("factory", "give model.hf or model.factory, not both.")
        if self.hf and self.vocab_size:
            raise Conflict("vocab_size", "model.hf has its own vocabulary. Remove model.vocab_size.")
        if self.hf or self.factory:
            return self
        if self.args:
            raise Conflict(
                "args",
                "model.args is for model.hf or model.factory, and neither is given. Set one of them, or "
                "remove model.args.",
            )
        if self.dim % (2 * self.heads):
            raise Conflict("dim", f"model.dim={self.dim} must be a multiple of 2 × model.heads={self.heads}.")
        if self.heads % (self.kv_heads or 1):
            raise Conflict(
                "kv_heads", f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}."
            )
        return self

    def unused_keys(self) -> list[str]:
        """List the built-in decoder's keys that were set although another model is trained."""
        fields = type(self).model_fields
        changed = [key for key, value in self if key in _BUILT_IN_KEYS and value != fields[key].default]
        return [f"model.{key}" for key in changed] if self.hf or self.factory else []
