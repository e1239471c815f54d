"""Splits the rows of Q, K and V into heads, for per-head Muon."""

from __future__ import annotations

import re
from dataclasses import replace

from torch import nn

from hyper_parallel.optim.groups.uses import FUSED_QKV, Use
from hyper_parallel.optim.matrices import MatrixView

PROJECTION = re.compile(
    r"(?:w|to_|in_proj_|project_)?(?P<of>q|k|v|kv|query|key|value|q_gate|query_key_value|qkvz?)(?P<up>_b)?(?:_proj|_lin|_attn)?"
)
# A name ends so if a wrapper, such as peft's, holds the real layer.
_HOLDERS = (".base_layer.weight", ".linear.weight")
_SIZES = "head_dim head_size attention_head_size d_head dim_head dim_per_head kv_channels depth"
_KEY_SIZES = f"qk_head_dim q_head_dim head_k_dim {_SIZES}".split()
_VALUE_SIZES = f"v_head_dim head_v_dim value_head_dim {_SIZES}".split()
_COUNTS = ["num_heads", "n_heads", "n_head", "num_attention_heads", "heads"]


def by_head(use: Use, view: MatrixView) -> MatrixView | None:
    """Return `view` split into attention heads, or None if the weight is not a Q, K or V projection."""
    depth = 1 + use.name.endswith(_HOLDERS) if use.name.endswith(".weight") else 0
    layer = use.name.split(".")[-1 - depth].lower()
    found = PROJECTION.fullmatch("qkv" if layer in FUSED_QKV else layer.removesuffix("_weight"))
    if not found or use.param.dim() != 2:
        return None
    attention, rows = use.path[max(0, len(use.path) - 1 - depth)], use.param.shape[view.transposed]
    key, value = head_sizes(attention)
    if found["of"] == "kv" and found["up"]:
        # Latent attention makes each head's key, without its rotary part, and its value in one piece.
        key = value = value + _number(attention, ["qk_nope_head_dim"])
    elif found["of"] == "q_gate":
        key += value
    parts = view.split or (rows,)
    has_values = found["of"] in ("v", "value") or len(parts) > 1
    sizes = [key] * (len(parts) - 1) + [value if has_values else key]
    if not all(size and part % size == 0 for part, size in zip(parts, sizes, strict=True)):
        raise ValueError(
            f"per_head finds no head size in {type(attention).__name__} that fits {use.name!r}. Set that "
            "module's head_dim, or give the parameter's view: MatrixView(split=(head_dim,) * heads)."
        )
    heads = [size for part, size in zip(parts, sizes, strict=True) for _ in range(part // size)]
    return replace(view, split=tuple(heads) if len(heads) > 1 else ())


def head_sizes(attention: nn.Module) -> tuple[int, int]:
    """Return the sizes of a key head and of a value head, or zeros if the module does not tell them."""
    key, value = _number(attention, _KEY_SIZES), _number(attention, _VALUE_SIZES)
    if key:
        return key, value or key
    count = _number(attention, _COUNTS)
    return (attention_width(attention) // count,) * 2 if count else (0, 0)


def attention_width(attention: nn.Module) -> int:
    """Return the width of all heads together, read from the last matrix: the output projection."""
    return [0, *(weight.size(1) for weight in attention.parameters() if weight.dim() == 2)][-1]


def _number(module: nn.Module, names: list[str]) -> int:
    return next((value for name in names if type(value := vars(module).get(name)) is int), 0)
