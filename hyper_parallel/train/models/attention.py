"""Which attention a run's model uses. It gets the one within documents if that changes no logit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hyper_parallel.parallel.sequence_split import SequenceSplit
from hyper_parallel.platform.attention.documents import Documents
from hyper_parallel.platform.attention.operator import ATTENTION
from hyper_parallel.platform.attention.trial import choose_kernel
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.models.abilities import LEAK, ROUNDING, TRIAL_LENGTH, randomise
from hyper_parallel.train.models.source import ModelSource
from hyper_parallel.train.ranks.job import Job

_FP32_ROUNDING = 1e-2


@dataclass(frozen=True)
class AttentionUse:
    takes_documents: bool = False
    kernel: str = ""
    has_window: bool = False
    obstacle: str | None = None
    """Why the model has a dense mask wherever it needs a mask."""

    def describe(self, has_documents: bool) -> str:
        if self.obstacle:
            return f"attention with a mask of length² for documents or a window, since {self.obstacle}"
        if has_documents or self.has_window:
            return f"attention within documents, by the {self.kernel}"
        return "torch's causal attention, since each sequence is one document"


def switch_attention(source: ModelSource, model: Any, job: Job, seq_len: int, isolates: bool) -> AttentionUse:
    """Give the model attention within documents, unless it needs more. Every rank takes part."""
    if obstacle := source.attention_obstacle(model):
        return AttentionUse(obstacle=obstacle)
    half, device = max(1, min(seq_len, TRIAL_LENGTH) // 2), job.platform.device
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(source.vocab_size, (2, 2 * half), generator=generator)
    # The two rows end alike, so their second documents must come out alike.
    tokens[1, half:] = tokens[0, half:]
    tokens, documents = tokens.to(device), Documents.of_rows(4, half, device)
    positions = torch.arange(half, device=device).repeat(2, 2) if isolates else None
    # A model that does not isolate gets documents only to cut its padding off.
    compared, watch, undo = slice(None if isolates else half), _Watch(), None
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            before = source.logits(model, tokens, positions)[:, compared]
            undo = source.use_document_attention(model)
            with watch:
                after = source.logits(model, tokens, positions, documents=documents)[:, compared]
        obstacle = watch.obstacle or _difference(before.float(), after.float(), half, watch.rounding)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        obstacle = f"the model fails with another attention ({type(error).__name__}: {first_line})"
    model.reshard()
    if obstacle := job.agreement.meet("a trial of the model", obstacle or "", max):
        if undo:
            undo()
        return AttentionUse(obstacle=obstacle)
    return watch.use()


@torch.no_grad()
def split_context(source: ModelSource, model: Any, split: SequenceSplit, job: Job) -> AttentionUse:
    """Split the model's sequences, and refuse a model whose logits change with that."""
    randomise(model, job.hsdp_rank)
    generator, ranks, device = torch.Generator().manual_seed(0), job.context_size, job.platform.device
    tokens = torch.randint(source.vocab_size, (4, 2 * ranks), generator=generator).to(device)
    documents, obstacle = Documents.of_rows(4, 2 * ranks, device), source.attention_obstacle(model)
    with torch.compiler.set_stance("force_eager"):
        whole = split.stretch(source.logits(model.eval(), tokens)).float()
        source.use_document_attention(model, split)
        try:
            with _Watch() as watch:
                found = source.logits(model, tokens, documents=documents, parts=ranks)
        except ValueError as error:
            raise ConfigError(f"parallel.context: {error} Set it to 1.") from error
    model.reshard()
    if job.agreement.meet("a trial of the model", bool((found - whole).norm() > ROUNDING * whole.norm())):
        raise ConfigError(f"parallel.context: {source.name} mixes positions outside attention. Set it to 1.")
    return watch.use(obstacle or watch.obstacle)


def _difference(before: Tensor, after: Tensor, half: int, rounding: float) -> str | None:
    unrelated = (before[0, :half] - before[1, :half]).norm()
    leak, shift = (after[0, half:] - after[1, half:]).norm(), (after - before).norm()
    if leak <= LEAK * unrelated and shift <= rounding * before.norm():
        return None
    return "the model's logits change with another attention"


class _Watch(TorchFunctionMode):
    """Notes which attention a forward pass calls."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: set[str] = set()
        self.has_window = self.is_dense = False
        self.rounding = _FP32_ROUNDING

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is ATTENTION:
            query, *_, window, _ = args
            self.kernels.add(str(choose_kernel(query, bool(window))))
            self.has_window |= bool(window)
            self.rounding = ROUNDING if query.element_size() < 4 else self.rounding
        self.is_dense |= func is F.scaled_dot_product_attention and kwargs.get("attn_mask") is not None
        return func(*args, **kwargs)

    @property
    def obstacle(self) -> str | None:
        if self.is_dense:
            return "the model's mask is neither causal, nor a window, nor chunks"
        return None if self.kernels else "the model has no attention that can be replaced"

    def use(self, obstacle: str | None = None) -> AttentionUse:
        return AttentionUse(True, " and the ".join(sorted(self.kernels)), self.has_window, obstacle)
