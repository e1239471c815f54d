"""Sorts a model's parameters into groups for Muon, AdamW and Sinkhorn."""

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
from hyper_parallel.optim.groups.roles import GROUPINGS, VERSION, roles_of
from hyper_parallel.optim.groups.uses import Use, uses_of
from hyper_parallel.optim.groups.watch import ModelParams, ModelWatch
from hyper_parallel.optim.matrices import MatrixView, check_table


def muon_param_groups(
    model: nn.Module,
    *,
    muon: str | Iterable[str] = (),
    adamw: str | Iterable[str] = (),
    sinkhorn: str | Iterable[str] = (),
    views: Mapping[str, MatrixView] | None = None,
    adjust_lr_fn: str | None = "match_rms_adamw",
    per_head: bool = False,
    version: int = VERSION,
) -> list[dict[str, Any]]:
    """Return parameter groups for `Muon`: hidden matrices get Muon, and other trainable parameters get AdamW.

    AdamW takes embeddings, depthwise convolutions and the output head. It also takes norms, biases and
    scalars, which get no weight decay. Fused QKV and gate/up weights, transposed weights and `Conv1d` weights
    get a `MatrixView`, which says what matrices they hold. With `per_head`, each head of Q, K and V is a
    matrix of its own. With the default `adjust_lr_fn`, one learning rate serves all groups.

    `muon`, `adamw`, `sinkhorn` and the keys of `views` override these choices. They are `fnmatch` patterns on
    the parameters' names, without the prefixes that compiling and activation checkpointing add. `sinkhorn` is
    for embeddings and heads: it normalises the momentum's rows and columns in turn, and keeps half of AdamW's
    state.

    `version` 1 or 2 gives an earlier release's groups. Use it to load that release's distributed checkpoint
    of a model whose groups have changed since.
    """
    check_choice("version", version, tuple(GROUPINGS))
    uses, roles = uses_of(model), roles_of(model, GROUPINGS[version])
    given = {"muon": muon, "adamw": adamw, "sinkhorn": sinkhorn}
    patterns: dict[str, Any] = {rule: [of] if isinstance(of, str) else list(of) for rule, of in given.items()}
    forced: dict[int, str] = {}
    for rule in patterns:
        for key in _matching(patterns[rule], uses):
            if forced.setdefault(key, rule) != rule:
                name = uses[key][0].name
                raise ValueError(
                    f"Parameter {name!r} matches patterns of both {forced[key]} and {rule}. Narrow the "
                    "patterns, so that only one of the two matches it."
                )
    forced_views = {
        key: view for pattern, view in (views or {}).items() for key in _matching([pattern], uses)
    }
    trainable = {key: places for key, places in uses.items() if places[0].param.requires_grad}
    watch = ModelWatch(
        weakref.ref(model),
        {places[0].name: places[0].param for places in trainable.values()},
        partial(muon_param_groups, **patterns, views=views, adjust_lr_fn=adjust_lr_fn, per_head=per_head),
    )
    has_heads = False

    groups: dict[tuple[int, MatrixView | None], dict[str, Any]] = {}
    for key, places in trainable.items():
        use, is_vector = roles[key].use, roles[key].is_vector and key not in forced_views
        rule = forced.get(key, "adamw" if is_vector or roles[key].is_table else "muon")
        view = None
        options: dict[str, Any]
        if rule == "muon":
            view = forced_views.get(key) or use.view()
            if per_head and key not in forced_views and (cut := by_head(use, view)):
                view, has_heads = cut, True
            order, options = 0, {"use_muon": True, "adjust_lr_fn": adjust_lr_fn, "view": view}
        elif rule == "sinkhorn":
            view = forced_views.get(key) or use.view()
            try:
                check_table(use.param.shape, view)
            except ValueError as error:
                raise ValueError(f"Parameter {places[0].name!r} cannot be optimized: {error}.") from None
            order, options = 3, {"use_muon": False, "sinkhorn": True, "view": view}
        elif is_vector:
            order, options = 2, {"use_muon": False, "weight_decay": 0.0}
        else:
            order, options = 1, {"use_muon": False}
        group = groups.setdefault((order, view), {"params": ModelParams(watch), "param_names": [], **options})
        group["params"].append(places[0].param)
        group["param_names"].append(places[0].name)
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
