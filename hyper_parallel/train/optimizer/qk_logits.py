"""Measure each attention head's largest logit during the forward pass, for QK-clip."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hyper_parallel.optim import QKClip
from hyper_parallel.optim.groups.heads import attention_width, head_sizes
from hyper_parallel.optim.groups.unusual import UnusualUse
from hyper_parallel.optim.groups.uses import FUSED_QKV
from hyper_parallel.platform.attention.operator import ATTENTION, pattern_of
from hyper_parallel.platform.attention_tiles import AttentionPattern, tile
from hyper_parallel.train.errors import ConfigError

_QUERIES_AT_ONCE = 256


class LogitProbe(TorchFunctionMode):
    """Records each head's largest attention logit, from the queries and keys of one attention module."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.attention = attention
        self.largest: Tensor | None = None
        forward = attention.forward

        @torch.compiler.disable
        def probed(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        attention.forward = probed

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and self.attention.training:
            given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
            self._note(
                largest_logits(given["query"], given["key"], given.get("scale"), given.get("attn_mask"))
            )
        elif func is ATTENTION and self.attention.training:
            self._note(largest_in_documents(args[0], args[1], pattern_of(*args[3:])))
        return func(*args, **kwargs)

    def _note(self, found: Tensor) -> None:
        self.largest = found if self.largest is None else torch.maximum(self.largest, found)


class QKLogits:
    """Puts a `LogitProbe` on each attention module of a model, and collects what QK-clip needs."""

    def __init__(self, model: nn.Module, threshold: float, tensor_rank: int) -> None:
        self._threshold, self._tensor_rank = threshold, tensor_rank
        modules = dict(model.named_modules())
        # If some layers have separate projections, those with a fused one are not softmax attention.
        self._describe = _separate if any(map(_separate, modules.values())) else _fused
        self._probes, self._heads = {}, {}
        for name, module in modules.items():
            if fields := self._describe(module):
                norms = [child for child, _ in module.named_children() if "norm" in child]
                if any(child[0] in "qk" and "_a_" not in child for child in norms):
                    raise ConfigError(
                        f"{name} normalises its queries and keys, so QK-clip has no effect. "
                        "Remove optimizer.qk_clip."
                    )
                self._probes[name], self._heads[name] = LogitProbe(module), fields["heads"]
        if not self._probes:
            raise ConfigError(
                "optimizer.qk_clip needs attention modules with head_dim, and q_proj and k_proj or a fused "
                "projection such as qkv_proj; or with the q_b_proj and kv_b_proj of latent attention."
            )

    def clips(self) -> dict[str, QKClip]:
        """Return the `qk_clip` argument of `Muon`. Call it after sharding, which replaces the weights."""
        return {
            name: QKClip(threshold=self._threshold, **self._describe(probe.attention))
            for name, probe in self._probes.items()
        }

    def take(self) -> dict[str, tuple[Tensor, list[int]]]:
        """Return `qk_logits` for `Muon.step`: this rank's heads' largest logits since the last call."""
        logits = {}
        for name, probe in self._probes.items():
            if probe.largest is None:
                raise ConfigError(
                    f"optimizer.qk_clip needs {name} to call scaled_dot_product_attention. No such call was "
                    "seen in this step, so its logits are unknown. Change its attention, or remove "
                    "optimizer.qk_clip."
                )
            heads = len(probe.largest)
            first = self._tensor_rank * heads if heads < self._heads[name] else 0
            logits[name], probe.largest = (probe.largest, list(range(first, first + heads))), None
        return logits


def _separate(attention: Any) -> dict[str, Any]:
    """Return the `QKClip` fields of a module with separate query and key projections, or else nothing."""
    layers = dict(attention.named_children())
    query, key = layers.get("q_b_proj", layers.get("q_proj")), layers.get("k_proj", layers.get("kv_b_proj"))
    head, value = head_sizes(attention)
    if query is None or key is None or not head:
        return {}
    fields = _tensors(query, key) | {"heads": query.out_features // head}
    if "k_proj" in layers:
        return fields | {"kv_heads": key.out_features // head}
    return fields | {"rotary": attention.qk_rope_head_dim, "value": value}


def _fused(attention: Any) -> dict[str, Any]:
    """Return the `QKClip` fields of a module with a fused QKV projection, or else nothing."""
    layers = {name.lower(): (name, layer) for name, layer in attention.named_children()}
    name, layer = next(
        (layers[name] for name in layers if name in (*FUSED_QKV, "query_key_value")), ("", None)
    )
    head, _ = head_sizes(attention)
    if layer is None or not head or not hasattr(layer, "weight"):
        return {}
    use = UnusualUse(f"{name}.weight", layer.weight, (attention, layer))
    view, interleaved = use.view(), use.interleaves_qkv()
    heads = (view.split[0] if view.split else attention_width(attention)) // head
    kv_heads = (layer.weight.shape[view.transposed] // head - heads) // 2
    return _tensors(layer, layer) | {"heads": heads, "kv_heads": kv_heads, "interleaved": interleaved}


def _tensors(query: Any, key: Any) -> dict[str, Any]:
    return {"query": query.weight, "key": key.weight, "query_bias": query.bias, "key_bias": key.bias}


def largest_in_documents(query: Tensor, key: Tensor, pattern: AttentionPattern) -> Tensor:
    """Find each head's largest logit within any document. The inputs are (tokens, heads, head size)."""
    found = [
        largest_logits(
            tiles.of_queries(query),
            tiles.of_keys(key),
            pattern.scale,
            tiles.mask(pattern.window, query.device),
        )
        for tiles in tile(pattern.bounds, pattern.window)
    ]
    return torch.stack(found).amax(dim=0)


@torch.no_grad()
def largest_logits(query: Tensor, key: Tensor, scale: float | None, mask: Tensor | None) -> Tensor:
    """Find each head's largest logit under `mask`, or a causal one, for (batch, heads, length, size)."""
    key = key.repeat_interleave(query.size(1) // key.size(1), dim=1)
    positions = torch.arange(query.size(2), device=query.device)
    found = []
    for start in range(0, len(positions), _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        if mask is None:
            hidden = positions[rows, None] < positions
        else:
            hidden = ~mask[..., rows, :] if mask.dtype == torch.bool else mask[..., rows, :] < -1e4
        found.append((query[:, :, rows] @ key.mT).masked_fill_(hidden, -torch.inf).amax(dim=(0, 2, 3)))
    return torch.stack(found).amax(dim=0).float() * (query.size(-1) ** -0.5 if scale is None else scale)
