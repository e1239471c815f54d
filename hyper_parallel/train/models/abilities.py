"""What a run may rely on in its model. No config tells that, so `trials.py` finds it out."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Needs:
    """What a run would like to do with its model."""

    seq_len: int
    isolation: bool = False
    """Rows share a sequence, and must not see each other."""
    documents: bool = False
    """Attention is told where rows and padding begin."""
    split: bool = False
    """Each rank holds a stretch of every sequence."""


@dataclass(frozen=True)
class Abilities:
    returns_heads_output: bool = False
    """The logits are the last linear layer's output, neither scaled, capped nor cut."""
    skips_search_for_documents: bool = False
    """The model gives the same logits when it is told that it need not look for restarts."""
    takes_documents: bool = False
    """The model gets the attention within documents."""
    attention_obstacle: str | None = None
    """Why the model has a dense mask wherever it needs a mask."""
    packing_obstacle: str | None = None
    """Why rows cannot share a sequence."""
    padding_obstacle: str | None = None
    """Why each row must go through the model at its own length."""
    needs_whole_sequences: bool = False
    """The model fails on a row that is shorter than a sequence."""
    attention_calls: tuple[tuple[int, bool], ...] = ()
    """For each kind of call of the attention within documents, the heads' size and if it has a window."""


def find_head(model: nn.Module, vocab_size: int, blocks: list[nn.Module]) -> nn.Linear | None:
    """The last plain linear layer with a logit for each token, unless it is part of a block."""
    heads = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features >= vocab_size]
    inner = {module for block in blocks for module in block.modules()}
    wrapped = {getattr(module, "base_layer", None) for module in model.modules()}
    return next(
        (head for head in heads[-1:] if type(head) is nn.Linear and head not in inner | wrapped), None
    )
