"""What a model can do that no config tells. It is tried at start-up, on weights that are then replaced."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hyper_parallel._torch_compat import local_tensor
from hyper_parallel.train.models.loss import in_place_of
from hyper_parallel.train.models.source import ModelSource
from hyper_parallel.train.ranks.job import Job

TRIAL_LENGTH = 16
# Shares of the difference between the logits of unrelated texts. At the same places, equal texts come out
# equal. At others they are rounded differently, which in bf16 may send a token to other experts.
LEAK, ROUNDING = 0.1, 0.4


@dataclass(frozen=True)
class Abilities:
    head: nn.Linear | None = None
    """The layer whose output the model returns as it is, neither scaled nor capped."""
    isolates: bool = False
    """Positions that restart keep a document from seeing those before it."""
    skips_search_for_documents: bool = False
    """The model gives the same logits when it is told that it need not look for restarts."""


def try_abilities(
    source: ModelSource, model: nn.Module, head: nn.Linear | None, job: Job, seq_len: int, isolation: bool
) -> Abilities:
    """Every rank takes part."""
    half, device = max(1, min(seq_len, TRIAL_LENGTH) // 2), job.platform.device
    generator = torch.Generator().manual_seed(0)
    first, other, second = torch.randint(source.vocab_size, (3, 1, half), generator=generator).to(device)
    tokens, positions = torch.cat([first, second], 1), torch.arange(half, device=device).repeat(1, 2)

    def logits(*parts: Tensor, **options: Tensor | bool) -> Tensor:
        return source.logits(model, torch.cat(parts, 1), **options).float()  # type: ignore[arg-type]

    def returns_the_heads_output() -> bool:
        assert head is not None
        marked, shapes = torch.tensor([[[-1000.123, 0.001, 1000.123]]]).to(device), []

        def stand_in(hidden: Tensor) -> Tensor:
            shapes.append(hidden.shape)
            return marked.clone()

        with in_place_of(head, stand_in):
            output = source.output(model, tokens)
        return shapes == [(*tokens.shape, head.in_features)] and torch.equal(output, marked)

    def isolates() -> bool:
        ahead, behind = logits(second, first, positions=positions).chunk(2, 1)
        followers = [logits(lead, second, positions=positions)[:, half:] for lead in (first, other)]
        leak, shift = (followers[0] - followers[1]).norm(), (followers[0] - ahead).norm()
        return bool(torch.maximum(leak / LEAK, shift / ROUNDING) < (behind - ahead).norm())

    def holds(claim: Callable[[], bool]) -> bool:
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                is_true = claim()
        except Exception:
            # If the model cannot run at all, the first step will say so.
            is_true = False
        model.reshard()  # type: ignore[operator]
        return job.agreement.meet("a trial of the model", is_true, min)

    randomise(model.eval(), job.hsdp_rank)
    return Abilities(
        head if head is not None and holds(returns_the_heads_output) else None,
        isolation and holds(isolates),
        source.searches_for_documents
        and holds(lambda: torch.equal(logits(tokens), logits(tokens, plain=True))),
    )


def find_head(model: nn.Module, vocab_size: int, blocks: list[nn.Module]) -> nn.Linear | None:
    """The last plain linear layer with a logit for each token, unless it is part of a block."""
    heads = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features >= vocab_size]
    inner = {module for block in blocks for module in block.modules()}
    wrapped = {getattr(module, "base_layer", None) for module in model.modules()}
    return next(
        (head for head in heads[-1:] if type(head) is nn.Linear and head not in inner | wrapped), None
    )


@torch.no_grad()
def randomise(model: nn.Module, seed: int) -> None:
    """At a scale at which every layer matters. A model's own weights may start at zero, and hide a leak."""
    torch.manual_seed(seed)
    for parameter in model.parameters():
        local = local_tensor(parameter)
        if parameter.dim() > 1 and parameter.is_floating_point():
            local.normal_(std=max(1, parameter.size(-1)) ** -0.5)
        else:
            local.fill_(1)
