"""Attention within documents for models of transformers, on whole sequences or on split ones."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyper_parallel._torch_compat import disable_compiler
from hyper_parallel.parallel.sequence_split import SequenceSplit
from hyper_parallel.platform.attention.documents import Documents
from hyper_parallel.platform.attention.operator import causal_attention
from hyper_parallel.platform.attention_kernel import plain_attention
from hyper_parallel.platform.transfers import upload

_IMPLEMENTATION = "hyper_parallel"
_BEYOND_THE_KERNEL = {"softcap": "capped logits", "s_aux": "sinks", "position_bias": "a bias"}


class _Sequences(NamedTuple):
    """The whole sequences of one call of a model."""

    shape: torch.Size
    documents: Documents | None
    split: SequenceSplit | None


# transformers does not pass the model's arguments to its mask function, so they travel in this variable.
_current: ContextVar[_Sequences | None] = ContextVar("sequences", default=None)


class DocumentAttention:
    """Replaces a model's attention and masks, through transformers' two registries.

    The model then takes `documents`, beside `input_ids` and `position_ids`. With a `split` it takes whole
    sequences, and gives the logits of this rank's stretch.
    """

    def __init__(self, model: Any, split: SequenceSplit | None = None) -> None:
        from transformers import AttentionInterface, AttentionMaskInterface

        AttentionInterface.register(_IMPLEMENTATION, _attend)
        AttentionMaskInterface.register(_IMPLEMENTATION, _make_mask)
        self._config = model.config.get_text_config()
        self._before, self._config._attn_implementation = self._config._attn_implementation, _IMPLEMENTATION
        self._hooks = [
            model.register_forward_pre_hook(partial(_begin_call, split), with_kwargs=True),
            model.register_forward_hook(_end_call, always_call=True),
        ]

    def remove(self) -> None:
        """Give the model its own attention back."""
        self._config._attn_implementation = self._before
        for hook in self._hooks:
            hook.remove()


@disable_compiler
def _begin_call(
    split: SequenceSplit | None, model: nn.Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    given = _by_name(model, args) | kwargs
    for name in ("attention_mask", "labels", "inputs_embeds", "past_key_values", "cache"):
        if given.get(name) is not None:
            raise ValueError(
                f"Under context parallelism a model takes no {name}. Pad at the end, and compute the loss "
                "from its logits and the stretch() of the labels, once those are shifted. stretch() is the "
                "method of ContextParallel that returns this rank's part of each sequence."
            )
    tokens, positions, documents = given["input_ids"], given.get("position_ids"), given.pop("documents", None)
    if positions is not None:
        documents = documents or Documents.of_positions(positions.expand_as(tokens), tokens.device)
        positions = given["position_ids"] = upload(positions, tokens.device)
    _current.set(_Sequences(tokens.shape, documents, split))
    if split:
        whole = torch.arange(tokens.size(1), device=tokens.device)[None] if positions is None else positions
        given |= {"input_ids": split.stretch(tokens), "position_ids": split.stretch(whole)}
    # Without a mask, transformers would read the device to look for documents.
    return (), given | {"attention_mask": torch.ones_like(given["input_ids"]), "use_cache": False}


def _by_name(model: nn.Module, args: tuple[Any, ...]) -> dict[str, Any]:
    """Name a call's positional arguments. Families differ in the order of those after the first."""
    names = ["input_ids"]
    if len(args) > 1:
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        names = names or ["input_ids", "attention_mask"]
    if len(args) > len(names):
        raise ValueError(f"{type(model).__name__} does not name argument {len(args)}. Give it by keyword.")
    return dict(zip(names, args, strict=False))


@disable_compiler
def _end_call(*_: Any) -> None:
    _current.set(None)


class _Mask:
    """The object that attention layers get in place of a mask tensor. It says what each query may attend to.

    It holds all that a layer needs, so recomputation in backward works after the model's call has ended.
    """

    def __init__(self, allows: Callable[..., Tensor], sequences: _Sequences, device: torch.device) -> None:
        self.allows = allows
        (count, length), self.documents, self.split = sequences
        limits = _limits_of(allows)
        self.needs_dense = limits is None
        self.window, chunk = limits or (0, 0)
        if self.documents is None and any(0 < limit < length for limit in (self.window, chunk)):
            self.documents = Documents.of_rows(count, length, device)
        if self.documents is None:
            self.window = 0
        elif 0 < chunk < length:
            self.documents = self.documents.in_chunks(chunk)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        if not (self.needs_dense or dropout):
            return causal_attention(query, key, value, self.documents, self.window, scale)
        mask = self._dense(query.size(2), query.device) if self.needs_dense or self.documents else None
        return plain_attention(
            query, key, value, attn_mask=mask, is_causal=mask is None, scale=scale, dropout_p=dropout
        )

    def _dense(self, length: int, device: torch.device) -> Tensor:
        places = torch.arange(length, device=device)
        first, queries, keys = (
            places.new_zeros(1, 1, 1, 1),
            places.view(1, 1, -1, 1),
            places.view(1, 1, 1, -1),
        )
        # The rule gets positions within the document, as it would if the document were alone in its row.
        starts = self.documents.starts_in_rows(length)[:, None, :, None] if self.documents else 0
        return self.allows(first, first, queries - starts, keys - starts) & (keys >= starts)


@disable_compiler
def _make_mask(*, mask_function: Callable[..., Tensor], device: torch.device, **_: Any) -> _Mask:
    if (sequences := _current.get()) is None:
        raise ValueError("Call the model that context parallelism was applied to, and not a part of it.")
    return _Mask(mask_function, sequences, device)


def _limits_of(rule: Any) -> tuple[int, int] | None:
    """Return the (window, chunk size) of one of transformers' three causal mask rules, or None for any other.

    A size of 0 means no limit.
    """
    from transformers import masking_utils as known

    def captured(function: Any, like: Any, name: str) -> Any:
        if getattr(function, "__code__", None) is not like.__code__:
            return None
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents

    if rule is known.causal_mask_function:
        return 0, 0
    match captured(rule, known.and_masks(), "mask_functions"):
        case (overlay, known.causal_mask_function):
            window = captured(overlay, known.sliding_window_overlay(1), "sliding_window")
            chunk = captured(overlay, known.chunked_overlay(1, None), "chunk_size")
            if window or chunk:
                return window or 0, chunk or 0
    return None


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    needs = [what for name, what in _BEYOND_THE_KERNEL.items() if options.get(name) is not None]
    if needs or not isinstance(attention_mask, _Mask):
        lacking = [*needs, "a mask of its own"][0]
        raise ValueError(f"{type(module).__name__} needs {lacking}, which hyper_parallel's attention lacks.")
    attend = partial(attention_mask.attend, scale=options.get("scaling"), dropout=options.get("dropout", 0.0))
    split = attention_mask.split
    mixed = split.around(attend, query, key, value) if split else attend(query, key, value)
    return mixed.transpose(1, 2).contiguous(), None
