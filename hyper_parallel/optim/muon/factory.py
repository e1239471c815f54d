"""Builds a Muon for a framework that creates the optimizer itself."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import ParamsT

from hyper_parallel.optim.groups.assign import muon_param_groups
from hyper_parallel.optim.groups.watch import ModelParams
from hyper_parallel.optim.muon.optimizer import Muon
from hyper_parallel.optim.state import version_of

_GROUP_OPTIONS = inspect.signature(muon_param_groups).parameters.keys()


class MuonFactory:
    """Builds a `Muon` with its parameter groups, for a framework that expects an optimizer class.

    Call it with a model, or with any of `model`'s parameters or groups of them, whose settings are kept. The
    keywords, here and in that call, are those of `Muon` and `muon_param_groups`. `betas` and `eps` go to the
    parameters that AdamW steps.
    """

    def __init__(self, model: nn.Module | None = None, **options: Any) -> None:
        self._model, self._options = model, options

    def __call__(self, params: nn.Module | ParamsT, **options: Any) -> Muon:
        model = params if isinstance(params, nn.Module) else self._model
        if model is None:
            raise ValueError(
                "MuonFactory was given parameters but no model, so it cannot tell hidden matrices from "
                "embeddings. Use MuonFactory(model)."
            )
        options = {_for_adamw(key): value for key, value in (self._options | options).items()}
        sorting = {key: options.pop(key) for key in _GROUP_OPTIONS & options.keys()}
        groups = muon_param_groups(model, **sorting)
        if params is not model:
            given: list[Any] = list(params)  # type: ignore[arg-type]
            theirs = given if given and isinstance(given[0], dict) else [{"params": given}]
            groups = [part for group in theirs for part in _sorted(group, groups)]
        return Muon(groups, **options)


def as_saved(model: nn.Module, options: Mapping[str, Any], saved: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Add to `options` the `version` of `muon_param_groups` that made the groups `saved`, if it has none."""
    sorting = {key: options[key] for key in _GROUP_OPTIONS & options.keys() - {"version"}}
    version = version_of(saved, lambda version: muon_param_groups(model, **sorting, version=version))
    return {"version": version, **options} if version else dict(options)


def _for_adamw(key: str) -> str:
    return f"adamw_{key}" if key in ("betas", "eps") else key


def _sorted(theirs: dict[str, Any], groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Split a framework's parameter group by Muon's `groups`, and keep its settings in each part."""
    items = [theirs["params"]] if isinstance(theirs["params"], torch.Tensor) else theirs["params"]
    tensors = [item[1] if isinstance(item, tuple) else item for item in items]
    left, parts = {id(tensor) for tensor in tensors if tensor.requires_grad}, []
    for ours in groups:
        params, names = ModelParams(ours["params"].watch), []
        for name, param in zip(ours["param_names"], ours["params"], strict=True):
            if id(param) in left:
                left.remove(id(param))
                params.append(param)
                names.append(name)
        is_adamw = not (ours["use_muon"] or ours.get("sinkhorn"))
        settings = {key: value for key, value in theirs.items() if is_adamw or key == _for_adamw(key)}
        if ours.get("sinkhorn"):
            # Sinkhorn has no weight decay by default, so the framework's is not passed on.
            settings.pop("weight_decay", None)
        parts += [ours | settings | {"params": params, "param_names": names}] if params else []
    if left:
        raise ValueError(
            f"MuonFactory was given {len(left)} parameter(s) that its model does not have. Give it the "
            "model that is being trained."
        )
    return parts
