"""Translate the tensor-parallel plan that a model declares into torch's `ParallelStyle` objects."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatchcase
from math import gcd

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
)

from hyper_parallel.layout import divisors
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.models.abilities import TensorSplit
from hyper_parallel.train.models.source import ModelSource

_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
    # This is for a norm within each head. Each rank sees other heads, so the weight's gradient is summed.
    "replicated_with_grad_allreduce": lambda: SequenceParallel(sequence_dim=0, use_local_output=True),
}
_EARLIER_NAMES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}
# These styles take and return whole tensors, so a layer that cannot be split may stay whole.
_OPTIONAL = ("colwise_gather_output", "rowwise_split_input")


def plan_tensor_parallel(source: ModelSource, model: nn.Module, size: int) -> dict[str, ParallelStyle]:
    """Return the style of each module that `size` ranks split. Embeddings and tied weights stay whole."""
    return {name: _STYLES[style]() for name, style in _styles(source, model, size).items()}


def tensor_split(source: ModelSource, model: nn.Module, size: int) -> TensorSplit | None:
    """Describe the plan for the trial that it leaves no gradient partial, or return None if `size` is 1."""
    if not (styles := _styles(source, model, size)):
        return None
    planned = {parameter for name in styles for parameter in model.get_submodule(name).parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return TensorSplit(
        entries=tuple(name for name in styles if styles[name] == "colwise"),
        exits=tuple(name for name in styles if styles[name] == "rowwise"),
        whole_parameters=tuple(name for name, each in named if each.requires_grad and each not in planned),
    )


def _styles(source: ModelSource, model: nn.Module, size: int) -> dict[str, str]:
    if size == 1:
        return {}
    declared = source.tensor_parallel_plan(model)
    if not declared:
        raise ConfigError(f"{source.name} declares no tensor-parallel plan. Set parallel.tensor=1.")
    if any(heads % size for heads in source.head_counts):
        counts = " and ".join(map(str, source.head_counts))
        fits = divisors(gcd(*source.head_counts))
        raise ConfigError(
            f"parallel.tensor={size} must divide the query and key heads of {source.name} ({counts}). "
            f"These would: {', '.join(map(str, fits))}."
        )
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    plan = {}
    for pattern, style in declared.items():
        style = _EARLIER_NAMES.get(style, style)
        for name, module in _matching(model, pattern):
            if isinstance(module, nn.Embedding):
                continue
            if style not in _STYLES or (
                style.startswith(("col", "row")) and not isinstance(module, nn.Linear)
            ):
                raise ConfigError(
                    f"{source.name} splits {name} as `{style}`, which torch's tensor parallelism does not "
                    "offer. Set parallel.tensor=1."
                )
            obstacle = _obstacle(module, style, size, uses)
            if obstacle and style not in _OPTIONAL:
                raise ConfigError(f"parallel.tensor={size} cannot split {name}: {obstacle}.")
            if not obstacle:
                plan[name] = style
    if not plan:
        raise ConfigError(f"The tensor-parallel plan of {source.name} splits no module. Check its patterns.")
    return plan


def _matching(model: nn.Module, pattern: str) -> list[tuple[str, nn.Module | nn.Parameter]]:
    named = [*model.named_modules(), *model.named_parameters()]
    return [(n, part) for n, part in named if n.count(".") == pattern.count(".") and fnmatchcase(n, pattern)]


def _obstacle(module: nn.Module | nn.Parameter, style: str, size: int, uses: Counter[int]) -> str | None:
    if not isinstance(module, nn.Linear):
        return None
    features = module.out_features if style.startswith("col") else module.in_features
    if uses[id(module.weight)] > 1:
        return "its weight is tied to another"
    return f"{size} does not divide its {features} features" if features % size else None
