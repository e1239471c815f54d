"""Context parallelism: each rank holds a slice of every sequence (DeepSpeed-Ulysses, arXiv:2309.14509).

Around attention, an all-to-all trades slices for heads, and another trades them back. So any attention
kernel serves, with any mask.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.layout import divisors
from hyper_parallel.parallel.sequence_split import SequenceSplit
from hyper_parallel.parallel.transformers_attention import DocumentAttention
from hyper_parallel.platform.attention_kernel import plain_attention

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class ContextParallel:
    """Splits sequences over the 1-D `mesh`. Give its ranks one batch, and shard the weights over them too."""

    def __init__(self, mesh: DeviceMesh) -> None:
        if mesh.ndim != 1:
            raise ValueError(f"ContextParallel takes a 1-D mesh, such as mesh['context'], not {mesh.shape}.")
        self._split = SequenceSplit(mesh.get_group())

    def stretch(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """Return this rank's slice of whole sequences along `dim`, such as of their labels."""
        return self._split.stretch(tensor, dim)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Run `scaled_dot_product_attention` on (batch, heads, slice, size). A mask covers all slices."""
        return self._split.around(partial(plain_attention, **options), query, key, value)

    def apply(self, model: Any) -> None:
        """Make a model of transformers take whole sequences, and return the logits of this rank's slice.

        Call it with `input_ids`, and with `position_ids` that restart if documents are to be kept apart.
        Leave those on the host, or else each call waits to read them from the device.
        """
        check_context(model, self._split.size)
        config = model.config.get_text_config()
        if getattr(config, "attn_temperature_tuning", False):
            model.register_forward_pre_hook(partial(_check_length, config.floor_scale), with_kwargs=True)
        DocumentAttention(model, self._split)


def _check_length(limit: int, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Refuse sequences of `limit` tokens or more, where the model would scale queries by the wrong index."""
    if (args[0] if args else kwargs["input_ids"]).size(1) >= limit:
        raise ValueError(
            f"{type(model).__name__} scales its queries by their index, which splitting changes. Only "
            f"sequences that are shorter than its floor_scale of {limit} can be split."
        )


def check_context(model: Any, ranks: int, is_tried: bool = False) -> None:
    """Raise `ValueError` unless context parallelism can split this transformers model's sequences.

    Attention scales that change beyond some length are refused too, unless `is_tried` says that the caller
    tries the model at the run's length.
    """
    config, name = model.config.get_text_config(), type(model).__name__
    others = sorted(set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS)
    others += [
        type(m).__name__ for m in model.get_decoder().modules() if isinstance(m, nn.Conv1d | nn.RNNBase)
    ]
    if others:
        raise ValueError(
            f"{name} mixes positions outside attention, in {others[0]}, so its sequences cannot be split."
        )
    if getattr(config, "attn_logit_softcapping", None):
        raise ValueError(
            f"{name} caps its attention's logits, so its sequences cannot be split. Context parallelism "
            "uses scaled_dot_product_attention, which has no cap."
        )
    if not (model.is_backend_compatible() and model._supports_sdpa):
        raise ValueError(
            f"{name} has an attention of its own, so its sequences cannot be split. Context parallelism "
            "needs a model that takes its attention from transformers' AttentionInterface."
        )
    if rates := [key for key, rate in config.to_dict().items() if key.endswith("layerdrop") and rate]:
        raise ValueError(
            f"{name} skips layers at random, so ranks that share a sequence would wait for each other in "
            f"different ones. Set its {rates[0]} to 0."
        )
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)}
    if kinds & {"dynamic", "longrope"} and not is_tried:
        raise ValueError(
            f"{name} scales its rotary embeddings by the length that it sees, so its sequences cannot be "
            "split. Use a rope_type other than dynamic or longrope."
        )
    check_heads(config.num_attention_heads, ranks)


def check_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        fits = ", ".join(map(str, divisors(heads)))
        raise ValueError(f"{ranks} ranks do not divide the {heads} attention heads. These would: {fits}.")
