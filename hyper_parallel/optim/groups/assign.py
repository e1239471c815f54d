"""`muon_param_groups`."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn

from hyper_parallel.optim.checks import check_choice
from hyper_parallel.optim.groups.heads import by_head
from hyper_parallel.optim.groups.unusual import UnusualUse
from hyper_parallel.optim.groups.uses import Use, output_heads, uses_of
from hyper_parallel.optim.groups.watch import ModelParams, ModelWatch
from hyper_parallel.optim.matrices import MatrixView


def muon_param_groups(
    model: nn.Module,
    *,
    muon: str | Iterable[str] = (),
    adamw: str | Iterable[str] = (),
    views: Mapping[str, MatrixView] | None = None,
    adjust_lr_fn: str | None = "match_rms_adamw",
    per_head: bool = False,
    version: int = 2,
) -> list[dict[str, Any]]:
    """Groups for `Muon`: hidden matrices get Muon, and the other trainable parameters get AdamW.

    AdamW takes embeddings, depthwise convolutions and the output head, and without weight decay norms,
    biases and scalars. Fused QKV and gate/up weights, transposed storage and `Conv1d` weights get their
    `MatrixView`. With `per_head`, each head of Q, K and V is a matrix of its own.
    `muon`, `adamw` and the keys of `views` override all this. They are `fnmatch` patterns on the
    parameters' names, without the prefixes that compiling and activation checkpointing add.
    With the default scaling one learning rate serves all groups. `version=1` gives the groups of the
    first release, for its distributed checkpoints of models whose groups have changed since.
    """
    check_choice("version", version, (1, 2))
    uses = uses_of(model, Use if version == 1 else UnusualUse)
    muon, adamw = ([given] if isinstance(given, str) else list(given) for given in (muon, adamw))
    forced_muon, forced_adamw = _matching(muon, uses), _matching(adamw, uses)
    forced_views = {
        key: view for pattern, view in (views or {}).items() for key in _matching([pattern], uses)
    }
    for key in forced_muon & forced_adamw:
        raise ValueError(f"Parameter {uses[key][0].name!r} matches both a muon and an adamw pattern.")
    heads = output_heads(model, uses)
    trainable = {key: places for key, places in uses.items() if places[0].param.requires_grad}
    watch = ModelWatch(
        weakref.ref(model),
        {places[0].name: places[0].param for places in trainable.values()},
        partial(muon_param_groups, muon=muon, adamw=adamw, views=views, adjust_lr_fn=adjust_lr_fn, version=1),
    )
    has_heads = False

    groups: dict[tuple[int, MatrixView | None], dict[str, Any]] = {}
    for key, places in trainable.items():
        use = places[0]
        is_vector = use.is_vector() and key not in forced_views
        is_hidden = not (is_vector or key in heads or any(place.is_table() for place in places))
        view = None
        options: dict[str, Any]
        if key in forced_muon or (is_hidden and key not in forced_adamw):
            view = forced_views.get(key) or use.view()
            if per_head and key not in forced_views and (cut := by_head(use, view)):
                view, has_heads = cut, True
            order, options = 0, {"use_muon": True, "adjust_lr_fn": adjust_lr_fn, "view": view}
        elif is_vector:
            order, options = 2, {"use_muon": False, "weight_decay": 0.0}
        else:
            order, options = 1, {"use_muon": False}
        group = groups.setdefault((order, view), {"params": ModelParams(watch), "param_names": [], **options})
        group["params"].append(use.param)
        group["param_names"].append(use.name)
    if per_head and not has_heads and not views:
        raise ValueError(
            "per_head finds no matrix for Muon with a name like q_proj, query, wq or qkv. "
            "Give each one's view instead: MatrixView(split=(head_dim,) * heads)."
        )
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


def _matching(patterns: Iterable[str], uses: Mapping[int, list[Use]]) -> set[int]:
    names = {use.name: key for key, places in uses.items() for use in places}
    matched = set()
    for pattern in patterns:
        if not (found := {key for name, key in names.items() if fnmatchcase(name, pattern)}):
            nearest = get_close_matches(pattern, names, n=1, cutoff=0.0)
            raise ValueError(
                f"The pattern {pattern!r} matches no parameter's whole name. The nearest is {nearest}."
            )
        matched |= found
    return matched
