"""What the trainer needs to know about a kind of model, with the answers for a plain torch module."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.parallel.sequence_split import SequenceSplit
from hyper_parallel.platform.attention.documents import Documents
from hyper_parallel.train.data.tokenizer import ByteTokenizer, Tokenizer
from hyper_parallel.train.errors import ConfigError, TrainError
from hyper_parallel.train.models.abilities import Abilities
from hyper_parallel.train.models.config import ModelConfig
from hyper_parallel.train.models.hub import load_tokenizer
from hyper_parallel.train.models.initial import initial_weights
from hyper_parallel.train.models.weights import Weights
from hyper_parallel.train.ranks.job import Job
from hyper_parallel.train.versions import Rules

_LONGEST_TRIAL = 256


@dataclass(frozen=True)
class TrialCopy:
    """A version of the run's model, perhaps shrunken, to test at start-up, and the sequence length to use."""

    source: ModelSource
    length: int
    is_narrow: bool = False
    """Whether its widths were shrunk, so that it can run on the host."""
    uncrossed: Sequence[str] = ()
    """The config keys of limits, such as windows, that the run's rows cross and the trial's do not."""


class ModelSource(ABC):
    """Builds, calls and describes one kind of model. Only `weights` communicates, or loads any weight."""

    searches_for_documents = False
    """Whether the model's forward waits for the device to see if positions restart, unless told `plain`."""
    transforms_logits = False
    """Whether the model's config says that it scales or caps the output of its head."""
    config_digest: str | None = None
    """A hash of the model's config.json, if it has one."""

    experts_per_token = 0
    router_coefficient = 0.0
    """The weight that the model's own config gives the routers' auxiliary loss."""

    def __init__(self, config: ModelConfig, rules: Rules) -> None:
        self.config, self.rules = config, rules

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def construct(self) -> nn.Module:
        """Run the model's constructor. `build_on_meta` does so without allocating the weights."""

    @abstractmethod
    def tensor_parallel_plan(self, model: nn.Module) -> dict[str, str]:
        """Map patterns of module names to styles of tensor parallelism, as transformers' `tp_plan` does."""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.config.tokenizer in (None, "bytes"):
            return ByteTokenizer()
        return load_tokenizer(self.config)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size or self.tokenizer.vocab_size

    @property
    def head_counts(self) -> tuple[int, ...]:
        """The numbers of query and of key heads, where known."""
        return ()

    @property
    def attention_width(self) -> int:
        """The sum over the layers of heads × head size, for counting FLOPs. It is 0 where unknown."""
        return 0

    @property
    def attention_windows(self) -> tuple[int, ...]:
        """Each layer's window, or 0 for a layer without one. One number stands for all layers."""
        return (0,)

    @property
    def longest_sequence(self) -> int | None:
        return None

    @property
    def stored_dtype(self) -> str:
        """The dtype that the model's weights came in."""
        return "float32"

    def check_config(self, seq_len: int) -> list[str]:
        """Refuse sequences that are too long for the model. Return notes on keys that have no effect."""
        if (longest := self.longest_sequence) and seq_len > longest:
            raise ConfigError(
                f"data.seq_len={seq_len} is more than the {longest} of {self.name}. That is the most "
                "positions that the model has. Lower data.seq_len."
            )
        unused = ", ".join(self.config.unused_keys())
        return [f"{self.name} has sizes of its own, so these have no effect: {unused}."] if unused else []

    def grow_vocabulary(self, size: int) -> None:
        """Enlarge the embedding and the head to `size` tokens. Call this before the model is built."""
        raise ConfigError(f"The data has tokens that {self.name} lacks. Set model.vocab_size={size}.")

    def has_grown(self, before: Sequence[int], now: Sequence[int]) -> bool:
        """Whether the shape `now` differs from `before` only by the rows of tokens that were added."""
        return bool(now) and now[0] == self.vocab_size and before[0] < now[0] and before[1:] == now[1:]

    def grown_tables(self, model: nn.Module) -> list[nn.Parameter]:
        """Return the weights of the embedding and the head, if the vocabulary has grown."""
        return []

    def towers(self, model: nn.Module) -> list[nn.Parameter]:
        """List the parameters of vision and audio towers, which text never reaches."""
        return []

    def known_abilities(self) -> Abilities | None:
        """Return what the model is known to support, or None if it must be tested at start-up."""
        return None

    def trial_copies(self, seq_len: int) -> Iterator[TrialCopy]:
        """Yield versions of the model to test at start-up, cheapest first. The first that runs is used."""
        yield TrialCopy(self, min(seq_len, _LONGEST_TRIAL))
        if seq_len > _LONGEST_TRIAL:
            yield TrialCopy(self, seq_len)  # The model may accept no other length.

    def causality_advice(self) -> str:
        """Return a clause for the error about a non-causal model, which says how to make it causal."""
        return ""

    def kept_in_fp32(self, dtype: torch.dtype | None) -> frozenset[str]:
        """Name the tensors that stay in fp32 when the model computes in `dtype`."""
        return frozenset()

    def casts_its_activations(self, dtype: torch.dtype | None) -> bool:
        """Whether the model itself hands each block its inputs in the dtypes that the block needs."""
        return False

    def check_context(self, model: nn.Module, ranks: int) -> None:
        """Raise `ValueError` if context parallelism cannot split the model's sequences over `ranks`."""
        raise ValueError(
            f"This setting serves the built-in decoder and models of transformers, not {self.name}. Set "
            "parallel.context=1."
        )

    def attention_obstacle(self, model: nn.Module) -> str | None:
        """Say why the model cannot use our per-document attention, if that is known without running it."""
        return "a model of your own keeps its own attention"

    def stores_scores(self, model: nn.Module) -> bool:
        """Whether the model's attention is eager, and so saves a score for each pair of positions."""
        return False

    def use_document_attention(
        self, model: nn.Module, split: SequenceSplit | None = None
    ) -> Callable[[], None] | None:
        """Replace the model's attention by our per-document one, and return a function that undoes that.

        With a context-parallel `split`, the model takes whole sequences and returns this rank's logits.
        """
        raise NotImplementedError

    def stored_dtypes(self) -> dict[str, torch.dtype]:
        """Map the name of each tensor that is loaded from a file to its dtype in that file."""
        return {}

    def weights(self, seed: int, job: Job | None, say: Callable[[str], None]) -> Weights:
        """Yield the name and the unsharded value of each tensor that training starts from."""
        return initial_weights(self.construct, seed, job)

    def output(
        self,
        model: nn.Module,
        tokens: Tensor,
        positions: Tensor | None = None,
        plain: bool = False,
        documents: Documents | None = None,
    ) -> Tensor:
        """Call the model, and return its logits unchecked. `plain` says that no sequence is packed."""
        options = forward_options(positions, documents)
        if "use_cache" in argument_names(type(model).forward):
            options["use_cache"] = False
        output = model(tokens, **options)
        logits: Any = output[0] if isinstance(output, tuple) else output
        return logits["logits"] if isinstance(logits, dict) else getattr(logits, "logits", logits)

    def logits(
        self,
        model: nn.Module,
        tokens: Tensor,
        positions: Tensor | None = None,
        plain: bool = False,
        documents: Documents | None = None,
        parts: int = 1,
    ) -> Tensor:
        """Return the model's logits, and check their shape. `parts` is the context-parallel size."""
        logits = self.output(model, tokens, positions, plain, documents)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != (len(tokens), tokens.size(1) // parts):
            raise TrainError(f"{self.name} must return logits of shape (batch, length, vocabulary).")
        if logits.size(-1) < self.vocab_size:
            raise TrainError(
                f"{self.name} gives {logits.size(-1)} logits for a vocabulary of {self.vocab_size}. "
                "Set model.vocab_size or model.tokenizer to match it."
            )
        return logits

    def describe(self, seq_len: int, folder: Path) -> None:
        """Write the files that an export needs beside the weights, such as the config and the tokenizer."""
        self.tokenizer.save(folder)

    def exported_name(self, name: str) -> str:
        return name


def forward_options(positions: Tensor | None, documents: Documents | None) -> dict[str, Any]:
    given = {"position_ids": positions, "documents": documents}
    return {name: value for name, value in given.items() if value is not None}


@cache
def argument_names(forward: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(forward).parameters)
