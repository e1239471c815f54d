"""Context parallelism: each rank holds a stretch of every sequence (DeepSpeed-Ulysses, arXiv:2309.14509).

Around attention, an all-to-all trades stretches for heads, and another trades them back. So it needs no
attention kernel of its own, and works with any mask.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import lcm
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel._torch_compat import disable_compiler
from hyper_parallel.layout import divisors
from hyper_parallel.parallel.exchange import all_to_all

_IMPLEMENTATION = "hyper_parallel_context"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class ContextParallel:
    """The ranks of the 1-D `mesh` all get the same sequences. Shard the weights over them too."""

    def __init__(self, mesh: DeviceMesh) -> None:
        if mesh.ndim != 1:
            raise ValueError(f"ContextParallel takes a 1-D mesh, such as mesh['context'], not {mesh.shape}.")
        self._group, self._size = mesh.get_group(), mesh.size()
        self._restarting: Tensor | None = None

    def stretch(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """This rank's part of whole sequences, such as of their labels."""
        length, rest = divmod(tensor.size(dim), self._size)
        if rest:
            raise ValueError(f"{self._size} ranks do not divide a length of {tensor.size(dim)}. Pad it.")
        return tensor.narrow(dim, self._group.rank() * length, length)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """`scaled_dot_product_attention` of (batch, heads, stretch, size). A mask is the whole's."""
        return self._attention(query, key, value, **options)

    def apply(self, model: Any) -> None:
        """Make a model of transformers take whole sequences, and give the logits of this rank's stretch.

        Call it with `input_ids`, and with `position_ids` that restart if documents are to be kept apart.
        """
        from transformers import AttentionInterface, AttentionMaskInterface

        check_context(model, self._size)
        AttentionInterface.register(_IMPLEMENTATION, _attend)
        AttentionMaskInterface.register(_IMPLEMENTATION, lambda *, mask_function, **_: _Mask(mask_function))
        for module in model.modules():
            module._context_parallel = self
        model.config.get_text_config()._attn_implementation = _IMPLEMENTATION
        model.register_forward_pre_hook(self._take_stretch, with_kwargs=True)

    @disable_compiler
    def _attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if query.size(1) % self._size:
            raise ValueError(f"{self._size} ranks do not divide {query.size(1)} attention heads.")
        # Each rank needs whole key heads, and those that its queries use.
        repeats = lcm(key.size(1), self._size) // key.size(1)
        key, value = (x.repeat_interleave(repeats, 1) if repeats > 1 else x for x in (key, value))
        query, key, value = map(self._to_heads, (query, key, value))
        options["enable_gqa"] = query.size(1) != key.size(1)
        return self._to_stretch(F.scaled_dot_product_attention(query, key, value, **options))

    def _to_heads(self, x: Tensor) -> Tensor:
        """(batch, heads, stretch, size) to (batch, some heads, length, size)."""
        by_rank = x.unflatten(1, (self._size, -1)).permute(1, 3, 0, 2, 4)
        return all_to_all(by_rank, self._group).flatten(0, 1).permute(1, 2, 0, 3)

    def _to_stretch(self, x: Tensor) -> Tensor:
        by_rank = x.unflatten(2, (self._size, -1)).permute(2, 0, 3, 1, 4)
        return all_to_all(by_rank, self._group).permute(1, 2, 0, 3, 4).flatten(2, 3).transpose(1, 2)

    def _take_stretch(
        self, model: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        given = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
        for name in ("attention_mask", "labels", "inputs_embeds", "past_key_values", "cache"):
            if given.get(name) is not None:
                raise ValueError(
                    f"Under context parallelism a model takes no {name}. Pad at the end, and compute the "
                    "loss from its logits and the stretch() of the labels, once those are shifted."
                )
        tokens, self._restarting = given["input_ids"], given.get("position_ids")
        positions = self._restarting
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device)[None]
        own = self.stretch(tokens)
        # Given a mask, transformers does not look for documents in this stretch alone.
        stretched = {
            "input_ids": own,
            "position_ids": self.stretch(positions),
            "attention_mask": torch.ones_like(own),
        }
        return (), given | stretched | {"use_cache": False}


def check_context(model: Any, ranks: int) -> None:
    """Raise `ValueError` unless a model of transformers mixes positions by attention alone."""
    config, name = model.config.get_text_config(), type(model).__name__
    others = sorted(set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS)
    others += [
        type(m).__name__ for m in model.get_decoder().modules() if isinstance(m, nn.Conv1d | nn.RNNBase)
    ]
    if others:
        raise ValueError(
            f"{name} mixes positions outside attention, in {others[0]}, so they cannot be split."
        )
    if getattr(config, "attn_logit_softcapping", None):
        raise ValueError(f"{name} caps its attention's logits, which scaled_dot_product_attention cannot.")
    if not (model.is_backend_compatible() and model._supports_sdpa):
        raise ValueError(f"{name} has an attention of its own, which is not scaled_dot_product_attention.")
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)}
    if kinds & {"dynamic", "longrope"}:
        raise ValueError(f"{name} scales its rotations by the length that it sees, so that cannot be split.")
    check_heads(config.num_attention_heads, ranks)


def check_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        fits = ", ".join(map(str, divisors(heads)))
        raise ValueError(f"{ranks} ranks do not divide the {heads} attention heads. These would: {fits}.")


@dataclass
class _Mask:
    """transformers' rule for one kind of layer. The first layer makes it a mask of the whole length."""

    allows: Callable[..., Tensor]
    options: dict[str, Any] | None = None

    def of_whole(self, length: int, positions: Tensor | None, device: torch.device) -> dict[str, Any]:
        from transformers.masking_utils import causal_mask_function

        if self.options is None and positions is None and self.allows is causal_mask_function:
            self.options = {"is_causal": True}
        elif self.options is None:
            places = torch.arange(length, device=device)
            first, queries, keys = (
                places.new_zeros(1, 1, 1, 1),
                places.view(1, 1, -1, 1),
                places.view(1, 1, 1, -1),
            )
            # The rule sees places within the document, as it would if that were alone.
            starts = 0 if positions is None else queries - positions[:, None, :, None]
            self.options = {
                "attn_mask": self.allows(first, first, queries - starts, keys - starts) & (keys >= starts)
            }
        return self.options


@disable_compiler
def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    extras = [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]
    if extras or not isinstance(attention_mask, _Mask):
        raise ValueError(
            f"Context parallelism cannot give {type(module).__name__} its {[*extras, 'mask'][0]}."
        )
    context = module._context_parallel
    mask = attention_mask.of_whole(query.size(2) * context._size, context._restarting, query.device)
    settings = {"dropout_p": options.get("dropout", 0.0), "scale": options.get("scaling")}
    return context.attention(query, key, value, **mask, **settings).transpose(1, 2).contiguous(), None
