"""Shrinking the config of a model of transformers, so that the start-up trials are cheap.

The small model keeps all its layers. Its limits, such as a sliding window, are lowered until a few tokens
cross them. Keys are recognised by the words in their names, never by the family. A size that is not
recognised only makes the copy larger. Any other whole number that a sequence could reach counts as a limit.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from fractions import Fraction
from math import ceil
from typing import Any

LOWERED_LIMIT = 4
_VOCABULARY, _INNER_WIDTH, _STATE, _EXPERTS = 512, 64, 16, 8

# An indexer with few heads would give many keys a score of 0, and choose among those by chance.
_HEADS = re.compile(r"(?!index)(.*_)?(heads|n_head|num_query_groups)")
_STATES = re.compile(r".*(d_state|state_size)|linear_\w*head_dim")
_WIDTHS = re.compile(r"(.*_)?(hidden_size|d_model|n_embd|emb(ed|edding)?_(proj_)?(dim|size)|width|d_ssm)")
_INNER_WIDTHS = re.compile(r".*(intermediate_size|ffn_dim|ffn_hidden_size|lora_rank).*|n_inner|d?_?ff")
_EXPERT_COUNTS = re.compile(r"(.*_)?(num|n)_(local_|routed_)?experts|zero_expert_num")
_EXPERT_CHOICES = re.compile(r"num_experts_per_tok(en)?|moe_(k|topk)|top_k_experts")
_EXPERT_GROUPS = re.compile(r"(mamba_)?n_groups?|topk_group|num_expert_group")
_TOKENS = re.compile(r".*(token_(id|index)|_index)")
_LIMITS = re.compile(r".*(window|chunk|block_size|position|index_topk|_len|length).*")
_NO_LIMITS = re.compile(r".*(layer|head|expert|dim|size|rank|vocab|group|state|channel|theta|token_i).*")


def small_configs(config: Any, seq_len: int, length: int) -> Iterator[tuple[Any, bool]]:
    """Yield shrunken configs for start-up tests, smallest first, each with whether its widths shrank.

    Limits such as attention windows are lowered, so that `length` tokens exceed those that `seq_len` does. A
    config with smaller widths may not build or run, since only the model knows how its sizes are related.
    """
    for shrinks_widths, shrinks_tables in ((True, True), (False, True), (False, False)):
        small = copy.deepcopy(config)
        text = small.get_text_config()
        heads, vocabulary = vars(text).get(_heads_key(text)), text.vocab_size
        ratio = Fraction(2, heads) if isinstance(heads, int) and heads > 2 else Fraction(1)
        for holder, key, value in list(_whole_numbers(small, text)):
            if _is_limit(key):
                holder[key] = _lowered(value, seq_len, length)
            elif shrinks_tables and (size := _table_size(key, value, vocabulary)) is not None:
                holder[key] = size
            elif shrinks_widths and _HEADS.fullmatch(key):
                holder[key] = ceil(value * ratio)
            elif shrinks_widths and _WIDTHS.fullmatch(key) and value > _INNER_WIDTH:
                holder[key] = 4 * ceil(value * ratio / 4)  # Grouped products need aligned rows.
        yield small, shrinks_widths


def crossed_limits(config: Any, seq_len: int, length: int) -> list[str]:
    """List the config's length limits, such as windows, that `seq_len` exceeds but `length` does not."""
    numbers = _whole_numbers(config, config.get_text_config())
    return sorted({key for _, key, value in numbers if _is_limit(key) and length <= value < seq_len})


def _heads_key(text: Any) -> str:
    return text.attribute_map.get("num_attention_heads", "num_attention_heads")


def _is_limit(key: str) -> bool:
    if any(kind.fullmatch(key) for kind in (_TOKENS, _HEADS, _INNER_WIDTHS, _WIDTHS, _EXPERT_CHOICES)):
        return False
    return bool(_LIMITS.fullmatch(key) and "layers" not in key) or not _NO_LIMITS.fullmatch(key)


def _lowered(limit: int, seq_len: int, length: int) -> int:
    """Lower a length limit so that `length` is below, at or above it, as `seq_len` is with the original."""
    if limit > seq_len:
        return limit
    return length if limit == seq_len else min(limit, LOWERED_LIMIT)


def _table_size(key: str, value: int, vocabulary: int) -> int | None:
    if "vocab" in key and value > 2 * _VOCABULARY:
        # A table that is longer or shorter than the vocabulary stays so.
        return _VOCABULARY + 8 * ((value > vocabulary) - (value < vocabulary))
    if _TOKENS.fullmatch(key) and "layer" not in key:
        return value if value < _VOCABULARY - 8 else 1
    if _INNER_WIDTHS.fullmatch(key):
        return min(value, _INNER_WIDTH)
    if _STATES.fullmatch(key):
        return min(value, _STATE)
    if _EXPERT_COUNTS.fullmatch(key):
        return min(value, _EXPERTS)
    if _EXPERT_CHOICES.fullmatch(key):
        return min(value, 2)
    return min(value, 1) if _EXPERT_GROUPS.fullmatch(key) else None


def _whole_numbers(config: Any, text: Any) -> Iterator[tuple[dict[str, Any], str, int]]:
    """Yield the dict, key and value of each integer in a config, except in vision and audio towers."""
    holder = config if isinstance(config, dict) else vars(config)
    has_towers = config is not text and any(value is text for value in holder.values())
    for key, value in holder.items():
        is_table = isinstance(value, dict) and key != "label2id"
        if type(value) is int and isinstance(key, str):
            yield holder, key, value
        elif hasattr(value, "get_text_config"):
            if value is text or not has_towers:
                yield from _whole_numbers(value, text)
        elif is_table or is_dataclass(value):  # A record holds the sizes of layers that differ.
            yield from _whole_numbers(value, text)
