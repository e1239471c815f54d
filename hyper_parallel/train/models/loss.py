"""The summed cross-entropy of a batch: from whole logits, or from the head's input a few tokens at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyper_parallel._torch_compat import mark_dynamic
from hyper_parallel.train.data.sequences import IGNORED, Batch

CHUNKS = 8
"""The number of chunks of the loss. More would take less memory, but each passes over the head's gradient."""
_FEWEST_LOGITS = 2**21


def whole_loss(logits: Tensor, batch: Batch) -> Tensor:
    targets = batch.targets.flatten()
    return F.cross_entropy(logits.flatten(0, 1).float(), targets, ignore_index=IGNORED, reduction="sum")


def log_probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the log-probability of each of the `targets`, given a row of `logits` for each."""
    return -F.cross_entropy(logits.float(), targets, reduction="none")


def score_chunk(
    logits: Tensor, wanted: Tensor, needs_gradient: bool, needs_bias: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the summed cross-entropy of a chunk of tokens, and its gradients for `logits` and the bias.

    `wanted` has the target ids. A gradient that is not needed is None. `logits` may be overwritten.
    """
    if torch.compiler.is_compiling():
        # The compiler fuses these, and so never stores the logits in fp32.
        is_wanted = torch.arange(logits.size(1), device=logits.device) == wanted
        log_shares = logits.float().log_softmax(1)
        of_wanted = log_shares.gather(1, wanted)
        exact = torch.where(is_wanted, of_wanted.expm1(), log_shares.exp())
    else:
        exact = logits.float()
        of_wanted = torch.log_softmax(exact, 1, out=exact).gather(1, wanted)
        if needs_gradient:
            exact.exp_().scatter_(1, wanted, of_wanted.expm1())
    gradient = None
    if needs_gradient:
        gradient = exact.to(logits.dtype) if torch.compiler.is_compiling() else logits.copy_(exact)
    return -of_wanted.sum(), gradient, exact.sum(0) if needs_bias else None


def for_any_rows(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Make a compiled `score_chunk` serve every number of rows with one graph."""

    def score(logits: Tensor, wanted: Tensor, *needs: bool) -> Any:
        if len(logits) == 1:
            return score_chunk(logits, wanted, *needs)  # The compiler would make a graph for this size alone.
        wanted = wanted.clone()
        mark_dynamic(logits, 0)
        mark_dynamic(wanted, 0)
        return compiled(logits, wanted, *needs)

    return score


def chunked_loss(
    head: nn.Linear, batch: Batch, hidden: Tensor, score: Callable[..., Any] = score_chunk
) -> Tensor:
    """Sum the cross-entropy of `head(hidden)` a chunk of tokens at a time. Masked tokens get no logits."""
    hidden, targets = hidden.flatten(0, 1), batch.targets.flatten()
    if len(batch.kept) < len(targets):
        hidden, targets = hidden.index_select(0, batch.kept), targets.index_select(0, batch.kept)
    rows = chunk_rows(batch.targets.numel(), head.out_features)
    return _HeadAndLoss.apply(hidden, head.weight, head.bias, targets, rows, torch.is_grad_enabled(), score)


def chunk_rows(tokens: int, vocab_size: int) -> int:
    return max(-(-tokens // CHUNKS), _FEWEST_LOGITS // vocab_size)


@contextmanager
def in_place_of(head: nn.Module, function: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace the head's forward, so that the loss runs while the head's weight is still unsharded."""
    head.forward = function
    try:
        yield
    finally:
        del head.forward


class _HeadAndLoss(torch.autograd.Function):
    """Fuses the head and the loss. Forward computes the gradients too, so no logits are kept or redone."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rows: int,
        trains: bool,
        score: Callable[..., Any],
    ) -> Tensor:
        needs = [trains and needed for needed in ctx.needs_input_grad[:3]]
        of_hidden = torch.empty_like(hidden) if needs[0] else None
        of_weight = weight.new_zeros(weight.shape, dtype=torch.float32) if needs[1] else None
        of_bias = weight.new_zeros(len(weight), dtype=torch.float32) if needs[2] else None
        loss = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(hidden), rows):
            inputs, wanted = hidden[start : start + rows], targets[start : start + rows, None]
            part, of_logits, summed = score(F.linear(inputs, weight, bias), wanted, any(needs), needs[2])
            loss += part
            if of_hidden is not None:
                torch.mm(of_logits, weight, out=of_hidden[start : start + rows])
            if of_weight is not None and hidden.dtype == torch.float32:
                of_weight.addmm_(of_logits.T, inputs)
            elif of_weight is not None:
                of_weight += of_logits.T @ inputs
            if of_bias is not None:
                of_bias += summed
            del of_logits
        ctx.gradients, ctx.dtype = (of_hidden, of_weight, of_bias), hidden.dtype
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = (None if grad is None else grad.mul_(scale).to(ctx.dtype) for grad in gradients)
        return *scaled, None, None, None, None
