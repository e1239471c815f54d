"""What a run may rely on in its model. No config tells that, so `trials.py` finds it out."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class TensorSplit:
    """The layers between which tensor parallelism gives each rank a part of the features, by name."""

    entries: tuple[str, ...]
    exits: tuple[str, ...]
    whole_parameters: tuple[str, ...]
    """The trainable parameters whose gradients the tensor ranks do not sum."""


@dataclass(frozen=True)
class Needs:
    """The sequence length and the features of attention that a run asks of its model."""

    seq_len: int
    isolation: bool = False
    """Whether rows share a sequence, and must not attend to each other."""
    documents: bool = False
    """Whether attention is told where rows and padding begin."""
    split: bool = False
    """Whether context parallelism gives each rank a part of every sequence."""
    tensor: TensorSplit | None = None


@dataclass(frozen=True)
class Abilities:
    """What a model supports, as found by test forward passes at start-up (the trials).

    Each `*_obstacle` says why a feature cannot be used, or is None if it can.
    """

    returns_heads_output: bool = False
    """Whether the logits are the last linear layer's output, neither scaled, capped nor cut."""
    skips_search_for_documents: bool = False
    """Whether the model gives the same logits when it is told that no positions restart."""
    takes_documents: bool = False
    """Whether the model gets our attention within documents in place of its own."""
    attention_obstacle: str | None = None
    """Why the model needs a dense attention mask for documents or a window."""
    packing_obstacle: str | None = None
    """Why rows cannot share a sequence."""
    padding_obstacle: str | None = None
    """Why each row must go through the model at its own length."""
    needs_whole_sequences: bool = False
    """Whether the model fails on a row that is shorter than a sequence."""
    attention_calls: tuple[tuple[int, bool], ...] = ()
    """The distinct calls of the attention within documents, each as its head size and if it has a window."""


def find_head(model: nn.Module, vocab_size: int, blocks: list[nn.Module]) -> nn.Linear | None:
    """Find the output head: the last linear layer as wide as the vocabulary, if plain and outside blocks."""
    heads = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features >= vocab_size]
    inner = {module for block in blocks for module in block.modules()}
    # An adapted head has LoRA's factors within it, and the second of them is as wide as the vocabulary.
    wrapped = {
        part for module in model.modules() if hasattr(module, "base_layer") for part in module.modules()
    }
    return next(
        (head for head in heads[-1:] if type(head) is nn.Linear and head not in inner | wrapped), None
    )
