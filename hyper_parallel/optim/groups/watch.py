"""Lets an optimizer notice that the model has changed since its groups were made."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from hyper_parallel.optim.groups.uses import clean_name


@dataclass(frozen=True, eq=False)
class ModelWatch:
    """Lets an optimizer notice parameters that were added or replaced after `muon_param_groups` ran."""

    model: weakref.ref[nn.Module]
    handed_out: Mapping[str, torch.Tensor] = field(repr=False)
    groups_of: Callable[..., list[dict[str, Any]]]
    """Calls `muon_param_groups` again with the same options. It takes a model and a `version`."""

    def check(self, known: Set[int]) -> None:
        """Raise if a parameter has a gradient, but was added or unfrozen after the groups were made."""
        # The caller may have given some of the groups to another optimizer.
        known = known | set(map(id, self.handed_out.values()))
        for name, param in self._named_parameters().items():
            if id(param) not in known and param.grad is not None:
                raise ValueError(
                    f"Parameter {name!r} has a gradient, but the optimizer does not know it: "
                    "it was added, replaced or unfrozen after muon_param_groups(model). "
                    "Use add_param_group, or build a new optimizer."
                )

    def successors(self) -> dict[torch.Tensor, torch.Tensor]:
        """Map each parameter that the model has replaced, as `fully_shard` does, to its replacement."""
        now = self._named_parameters()
        pairs = [(old, now.get(name, old)) for name, old in self.handed_out.items()]
        # An unsharded unit holds plain tensors in place of its DTensors. Those are no replacements.
        return {
            old: new
            for old, new in pairs
            if new is not old
            and new.shape == old.shape
            and isinstance(new, DTensor) >= isinstance(old, DTensor)
        }

    def after(self, successors: Mapping[torch.Tensor, torch.Tensor]) -> ModelWatch:
        return replace(self, handed_out={name: successors.get(p, p) for name, p in self.handed_out.items()})

    def _named_parameters(self) -> dict[str, torch.Tensor]:
        model = self.model()
        return {} if model is None else {clean_name(name): p for name, p in model.named_parameters()}


class ModelParams(list[torch.Tensor]):
    """A group's list of parameters, which also tells the optimizer what model to watch for changes.

    `list(params)` drops that `ModelWatch`.
    """

    def __init__(self, watch: ModelWatch) -> None:
        super().__init__()
        self.watch = watch

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
