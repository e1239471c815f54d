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
    """A model with the same code, and the length of the rows that it is tried on."""

    source: ModelSource
    length: int
    is_narrow: bool = False
    uncrossed: Sequence[str] = ()
    """The keys of limits that the run crosses, and these rows do not."""


class ModelSource(ABC):
    """Nothing here needs a process group, and only `weights` reads or draws weights."""

    searches_for_documents = False
    """Its forward reads the device to learn whether positions restart, unless the call is `plain`."""
    transforms_logits = False
    """Its config says that it scales or caps the head's output."""

    experts_per_token = 0
    router_coefficient = 0.0
    """The weight of the routers' loss in its own config."""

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
        """Patterns of module names, each with a style in the words of transformers' `tp_plan`."""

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
        """Heads × head size, summed over the layers, for counting FLOPs. 0 where unknown."""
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
        """Refuse sequences that are too long for the model. Returns notes on keys that have no effect."""
        if (longest := self.longest_sequence) and seq_len > longest:
            raise ConfigError(f"data.seq_len={seq_len} is more than the {longest} of {self.name}.")
        unused = ", ".join(self.config.unused_keys())
        return [f"{self.name} has sizes of its own, so these have no effect: {unused}."] if unused else []

    def grow_vocabulary(self, size: int) -> None:
        """Before the model is built."""
        raise ConfigError(f"The data has tokens that {self.name} lacks. Set model.vocab_size={size}.")

    def has_grown(self, before: Sequence[int], now: Sequence[int]) -> bool:
        """Whether a tensor of the shape `before` lacks only the rows of new tokens."""
        return bool(now) and now[0] == self.vocab_size and before[0] < now[0] and before[1:] == now[1:]

    def grown_tables(self, model: nn.Module) -> list[nn.Parameter]:
        return []

    def towers(self, model: nn.Module) -> list[nn.Parameter]:
        """The parameters that text never reaches."""
        return []

    def known_abilities(self) -> Abilities | None:
        """None for a model that must be tried."""
        return None

    def trial_copies(self, seq_len: int) -> Iterator[TrialCopy]:
        """The cheapest first. The trials take the first that runs."""
        yield TrialCopy(self, min(seq_len, _LONGEST_TRIAL))
        if seq_len > _LONGEST_TRIAL:
            yield TrialCopy(self, seq_len)  # It may take no other length.

    def causality_advice(self) -> str:
        """The end of a sentence that says how the model could be made causal."""
        return ""

    def kept_in_fp32(self, dtype: torch.dtype | None) -> frozenset[str]:
        """The names of the tensors that stay in fp32 when the model computes in `dtype`."""
        return frozenset()

    def casts_its_activations(self, dtype: torch.dtype | None) -> bool:
        """Whether the model itself hands each block its inputs in the dtypes that the block needs."""
        return False

    def check_context(self, model: nn.Module, ranks: int) -> None:
        """Raise `ValueError` if `ranks` cannot hold a stretch each of its sequences."""
        raise ValueError(f"It serves the built-in decoder and models of transformers, and not {self.name}.")

    def attention_obstacle(self, model: nn.Module) -> str | None:
        """Why the model cannot have attention within documents, as far as can be told without a trial."""
        return "a model of your own keeps its own attention"

    def stores_scores(self, model: nn.Module) -> bool:
        """Whether its attention is written out, and so keeps a score for each pair of positions."""
        return False

    def use_document_attention(
        self, model: nn.Module, split: SequenceSplit | None = None
    ) -> Callable[[], None] | None:
        """Make the model take `documents`, and return what undoes that.

        With a `split`, the model takes whole sequences and gives the logits of this rank's stretch.
        """
        raise NotImplementedError

    def stored_dtypes(self) -> dict[str, torch.dtype]:
        """Of the model's tensors that come from a file."""
        return {}

    def weights(self, seed: int, job: Job | None, say: Callable[[str], None]) -> Weights:
        """The whole tensors that training starts from, a few at a time."""
        return initial_weights(self.construct, seed, job)

    def output(
        self,
        model: nn.Module,
        tokens: Tensor,
        positions: Tensor | None = None,
        plain: bool = False,
        documents: Documents | None = None,
    ) -> Tensor:
        """What the model gives as its logits. `plain` promises that no positions restart."""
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
        """Of one of the sequences' `parts`."""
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
        """Write the files that go with the weights in an export."""
        self.tokenizer.save(folder)

    def exported_name(self, name: str) -> str:
        return name


def forward_options(positions: Tensor | None, documents: Documents | None) -> dict[str, Any]:
    given = {"position_ids": positions, "documents": documents}
    return {name: value for name, value in given.items() if value is not None}


@cache
def argument_names(forward: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(forward).parameters)
