"""What a row of a data set means, by its fields."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from hyper_parallel.train.data.chat import THOUGHTS, Chat, parsed, read_chat
from hyper_parallel.train.data.chat_template import Encoded
from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.errors import TrainError

Row = dict[str, Any]

_MASKS = ("labels", "completion_mask", "assistant_masks")
_OF_CHATS = ("tools", "functions", "chat_template_kwargs")
_OF_MESSAGES = ("tool_calls", "function_call", *THOUGHTS[:2])


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


Content = str | np.ndarray | Chat | Completion | Encoded
"""All of a text or of token ids is learnt, and may be cut anywhere. The others are packed whole."""


def content_of(given: Row, place: str, config: DataConfig, joins_unmasked: bool = False) -> Content:
    """A field that the config names comes first. Then chats, so that prompts stay out of the loss.

    Runs of format version 2 `joins_unmasked`: to them, a row whose mask keeps every token is a text.
    """
    row = {key: value for key, value in given.items() if value is not None}
    row = {key.strip().lower(): value for key, value in row.items()} | row
    content, obeyed = _by_form(row, place, config)
    if content is None:
        has = ", ".join(f"{key} (null)" if value is None else key for key, value in given.items()) or "none"
        wanted = config.messages_field if config.messages_field != "messages" else config.text_field
        raise TrainError(
            f"{place}: the row has no `{wanted}` field. Its fields are: {has}. "
            "Name the one to train on with data.text_field, or data.messages_field for a chat."
        )
    for key in (*_MASKS, *_OF_CHATS, *_OF_MESSAGES, "weight"):
        if key not in obeyed and row.get(key) not in (None, "", [], {}, *([1, "1"] * (key == "weight"))):
            raise TrainError(
                f"{place}: `{key}` would change what is learnt, and is not obeyed in a row of this form. "
                "Remove it, or see the forms of rows in docs/data.md."
            )
    if joins_unmasked and isinstance(content, Encoded) and content.learnt[1:].all():
        return content.tokens
    return content


def _by_form(row: Row, place: str, config: DataConfig) -> tuple[Content | None, tuple[str, ...]]:
    """With the fields that such a row may have besides."""
    if config.text_field != "text" and config.text_field in row:
        return _text(row, config.text_field, place), ()
    if config.messages_field != "messages" and config.messages_field in row:
        return read_chat(row[config.messages_field], row, place), _OF_CHATS
    if (config.text_field, config.messages_field) != ("text", "messages"):
        return None, ()
    if "input_ids" in row and (row.keys() & set(_MASKS) or not row.keys() & {"messages", "text"}):
        return _token_ids(row, place), (*_MASKS, *_OF_CHATS)
    for key in ("messages", "conversations", "conversation"):
        if key in row and (key == "messages" or isinstance(parsed(row[key]), list)):
            return read_chat(row[key], row, place), _OF_CHATS
    if {"instruction", "output"} <= row.keys():
        return _alpaca(row, place), _OF_CHATS
    if {"prompt", "completion"} <= row.keys():
        prompt, completion = parsed(row["prompt"]), parsed(row["completion"])
        if all(
            isinstance(part, list) and all(isinstance(m, dict) for m in part) for part in (prompt, completion)
        ):
            return read_chat(prompt + completion, row, place, given=len(prompt)), _OF_CHATS
        return Completion(_text(row, "prompt", place), _text(row, "completion", place)), ()
    return _text(row, "text", place) if "text" in row else None, ()


def _text(row: Row, key: str, place: str) -> str:
    if not isinstance(value := row.get(key, ""), str):
        shown = json.dumps(value, default=str)[:40]
        raise TrainError(f"{place}: the field `{key}` must be text, but is {shown}.")
    return value


def _alpaca(row: Row, place: str) -> Chat:
    question = "\n\n".join(filter(None, (_text(row, key, place) for key in ("instruction", "input"))))
    history = parsed(row.get("history")) or []
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise TrainError(f"{place}: `history` must be a list of [question, answer] pairs.")
    turns = [text for pair in (*history, (question, _text(row, "output", place))) for text in pair]
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    return read_chat(messages, row, place)


def _token_ids(row: Row, place: str) -> np.ndarray | Encoded:
    def numbers(key: str, length: int | None = None) -> np.ndarray:
        value = parsed(row[key])
        if not isinstance(value, list) or not all(isinstance(n, int) and abs(n) < 2**63 for n in value):
            raise TrainError(f"{place}: `{key}` must be a list of whole numbers.")
        if length not in (None, len(value)):
            raise TrainError(f"{place}: `{key}` has {len(value)} entries, but `input_ids` has {length}.")
        return np.array(value, np.int64)

    tokens = numbers("input_ids")
    masks = {key: numbers(key, len(tokens)) for key in (*_MASKS, "attention_mask") if key in row}
    labels, real = masks.pop("labels", tokens), masks.pop("attention_mask", np.ones(len(tokens))) != 0
    if ((labels != tokens) & (labels != -100) & real).any():
        raise TrainError(f"{place}: each of `labels` must be its token of `input_ids`, not shifted, or -100.")
    learnt = np.logical_and.reduce([labels != -100, *masks.values()])
    is_whole = row.keys() & set(_MASKS) and real.any()
    return Encoded(tokens[real], learnt[real]) if is_whole else tokens[real]
