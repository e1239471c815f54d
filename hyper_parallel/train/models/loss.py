"""The summed cross-entropy of a batch: from whole logits, or from the head's input a few tokens at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyper_parallel.train.data.sequences import IGNORED, Batch

CHUNKS = 8
"""More would take less memory, but each is a pass over the head's gradient."""
_FEWEST_LOGITS = 2**21


def whole_loss(logits: Tensor, batch: Batch) -> Tensor:
    targets = batch.targets.flatten()
    return F.cross_entropy(logits.flatten(0, 1).float(), targets, ignore_index=IGNORED, reduction="sum")


def chunked_loss(head: nn.Linear, batch: Batch, hidden: Tensor) -> Tensor:
    """Tokens that do not count get no logits at all."""
    hidden, targets = hidden.flatten(0, 1), batch.targets.flatten()
    if len(batch.kept) < len(targets):
        hidden, targets = hidden.index_select(0, batch.kept), targets.index_select(0, batch.kept)
    rows = chunk_rows(batch.targets.numel(), head.out_features)
    return _HeadAndLoss.apply(hidden, head.weight, head.bias, targets, rows, torch.is_grad_enabled())


def chunk_rows(tokens: int, vocab_size: int) -> int:
    return max(-(-tokens // CHUNKS), _FEWEST_LOGITS // vocab_size)


@contextmanager
def in_place_of(head: nn.Module, function: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """So that the loss runs within the model's forward, where the head's weight is unsharded."""
    head.forward = function
    try:
        yield
    finally:
        del head.forward


class _HeadAndLoss(torch.autograd.Function):
    """It computes the gradients with the loss, while it has the logits, and so no product twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rows: int,
        trains: bool,
    ) -> Tensor:
        needs = [trains and needed for needed in ctx.needs_input_grad[:3]]
        of_hidden = torch.empty_like(hidden) if needs[0] else None
        of_weight = weight.new_zeros(weight.shape, dtype=torch.float32) if needs[1] else None
        of_bias = weight.new_zeros(len(weight), dtype=torch.float32) if needs[2] else None
        loss = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(hidden), rows):
            inputs, wanted = hidden[start : start + rows], targets[start : start + rows, None]
            logits = F.linear(inputs, weight, bias).float()
            torch.log_softmax(logits, 1, out=logits)
            of_wanted = logits.gather(1, wanted)
            loss -= of_wanted.sum()
            if any(needs):
                of_logits = logits.exp_().scatter_(1, wanted, of_wanted.expm1()).to(hidden.dtype)
                if of_hidden is not None:
                    torch.mm(of_logits, weight, out=of_hidden[start : start + rows])
                if of_weight is not None and hidden.dtype == torch.float32:
                    of_weight.addmm_(of_logits.T, inputs)
                elif of_weight is not None:
                    of_weight += of_logits.T @ inputs
                if of_bias is not None:
                    of_bias += logits.sum(0)
                del of_logits
            del logits
        ctx.gradients, ctx.dtype = (of_hidden, of_weight, of_bias), hidden.dtype
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (
            *(None if grad is None else grad.mul_(scale).to(ctx.dtype) for grad in gradients),
            None,
            None,
            None,
        )
