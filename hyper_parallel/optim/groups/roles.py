"""Classifies each parameter as a vector, a table or a matrix, in each version of the groups."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from torch import nn

from hyper_parallel.optim.groups.unusual import UnusualUse
from hyper_parallel.optim.groups.uses import Use, declared_heads, output_heads, uses_of
from hyper_parallel.optim.groups.wrappers import Unwrapped

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_LAYERS = nn.Linear, nn.Bilinear, *_CONVOLUTIONS
# The end of a class's name decides: a ConvNextLayerNorm is a norm, and a LayerNormLinear is not.
_NORM = re.compile(
    r"Norm(?:ali[sz](?:ation|er?))?(?![a-z])(?!.*(?:Linear|Conv|MLP|Mlp|Dense|Proj|Attention|Expert|Head$))"
)


@dataclass(frozen=True)
class Role:
    use: Use
    """The parameter's first use in the model, which decides its view."""
    is_vector: bool
    is_table: bool
    """Whether it is an embedding, an output head, or another weight that is not a hidden matrix."""


class LayerUse(UnusualUse):
    """Classifies a parameter by its layer's type before its name: any `Linear` has a matrix (version 3)."""

    def is_vector(self) -> bool:
        is_weight = self.name.rpartition(".")[2] == "weight"
        if is_weight and (isinstance(self.module, _LAYERS) or "in_features" in vars(self.module)):
            return sum(size > 1 for size in self.param.shape) < 2
        return super().is_vector()

    def is_of_a_norm(self) -> bool:
        is_norm = any(_NORM.search(kind.__name__) for kind in type(self.module).__mro__)
        is_fused_in = super().is_of_a_norm() and self.is_bare() and "norm" in self.layer
        return (is_norm or is_fused_in) and not isinstance(self.module, nn.Embedding | nn.EmbeddingBag)

    def is_transposed(self, module: nn.Module) -> bool:
        return super().is_transposed(module) and not isinstance(module, _LAYERS)


@dataclass(frozen=True)
class Grouping:
    """The rules of one version of `muon_param_groups`. Old versions stay so that their checkpoints load."""

    kind_of_use: type[Use]
    ignores_wrappers: bool


GROUPINGS = {
    1: Grouping(Use, ignores_wrappers=False),
    2: Grouping(UnusualUse, ignores_wrappers=False),
    3: Grouping(LayerUse, ignores_wrappers=True),
}
VERSION = max(GROUPINGS)


def roles_of(model: nn.Module, grouping: Grouping) -> dict[int, Role]:
    """Classify each parameter as a vector, a table (such as an embedding) or a matrix. Keys are `id`s."""
    kind, declared = grouping.kind_of_use, declared_heads(model)
    if not grouping.ignores_wrappers:
        return _roles(model, kind, declared)
    unwrapped = Unwrapped.of(model)
    roles = _roles(model, kind, declared) | _roles(unwrapped.model, kind, declared)
    for key, weight in unwrapped.adapted.items():
        roles[key] = replace(roles[key], is_table=roles[key].is_table or roles[id(weight)].is_table)
    return roles | {key: roles[id(original)] for key, original in unwrapped.originals.items()}


def _roles(model: nn.Module, kind: type[Use], declared: set[int]) -> dict[int, Role]:
    uses = uses_of(model, kind)
    heads = output_heads(uses, declared)
    return {
        key: Role(places[0], places[0].is_vector(), key in heads or any(p.is_table() for p in places))
        for key, places in uses.items()
    }
