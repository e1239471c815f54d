"""Rows to documents: what a row means by its fields, and how a text file is cut into pieces."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parallel.train.data import rows
from hyper_parallel.train.data.chats import THOUGHTS, Chat, Encoded, Message, read_chat
from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.data.rows import Row, parsed
from hyper_parallel.train.data.sources import format_of
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files.text import NotText, check_text, open_text
from hyper_parallel.train.versions import Rules

PIECE_SIZE = 2**16
# A long file is cut where tokenizers split anyway. The best come first: between lines, words, or any.
_CUTS = [re.compile(pattern, re.S) for pattern in (r".*\S\n(?=\S)", r".*\S(?= \S)", r".*\S(?=\s*\S)")]
_BLANK_LINES = re.compile(r"\A\s*\n")

_FORMS = (
    {"input_ids"},
    {"conversations"},
    {"conversation"},
    {"instruction", "output"},
    {"prompt", "completion"},
)
"""The fields by which `_by_form` recognises a row, besides those that the config names."""
_MASKS = ("labels", "completion_mask", "assistant_masks")
_OF_CHATS = ("tools", "functions", "chat_template_kwargs")
_OF_MESSAGES = ("tool_calls", "function_call", *THOUGHTS[:2])
_MASKING_FLAGS = {"train": False, "training": False, "weight": False, "mask": True, "masked": True}
"""The values with which other trainers leave a message out of the loss."""


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


Content = str | np.ndarray | Chat | Completion | Encoded
"""What a document holds. Text and bare token ids may be cut anywhere; those with a mask are packed whole."""


@dataclass(frozen=True)
class Piece:
    """A document, or a part of a long one."""

    content: Content
    place: str
    """The file and line, for error messages."""
    first: bool = True
    last: bool = True


def read_documents(file: Path | None, config: DataConfig, rules: Rules) -> Iterator[Piece]:
    """Yield the documents of `file` in pieces that fit in memory. If it is None, yield the built-in text."""
    if file is None:
        yield from (Piece(text.strip() + "\n", "the built-in text") for text in built_in_text())
        return
    try:
        if file.stat().st_size:
            yield from _read(file, config, rules)
    except NotText as error:
        raise TrainError(f"{error}, or name its encoding, as in data.encoding=cp1252.") from error
    except OSError as error:
        raise TrainError(f"Cannot read {file}: {error.strerror or error}.") from error


def _read(file: Path, config: DataConfig, rules: Rules) -> Iterator[Piece]:
    kind = format_of(file, rules)
    if kind == "text":
        return _read_text(file, config)
    if rules.reads_all_row_forms:
        found = _read_rows(file, kind, config)
        pieces = (Piece(_content_of(row, place, config, rules), place) for place, row in found)
    else:
        found = rows.read_json_lines(file, config.encoding, None)
        pieces = (Piece(_content_of_version_1(row, place, config, rules), place) for place, row in found)
    return (p for p in pieces if not isinstance(p.content, str | np.ndarray) or len(p.content))


def _read_rows(file: Path, kind: str, config: DataConfig) -> rows.Rows:
    if kind == "csv":
        named = [{config.text_field.lower()}, {config.messages_field.lower()}]
        return rows.read_csv(file, config.encoding, [*named, *_FORMS])
    if kind == "json":
        return rows.read_json(file, config.encoding)
    return rows.read_parquet(file) if kind == "parquet" else rows.read_arrow(file)


# The forms of rows


def _content_of(given: Row, place: str, config: DataConfig, rules: Rules) -> Content:
    """Return the text, chat or token ids in a row of data. Raise if it has a field that would be ignored."""
    row = {key: value for key, value in given.items() if value is not None}
    row = {key.strip().lower(): value for key, value in row.items()} | row
    row = {
        key: row[key.lower()] for key in (config.text_field, config.messages_field) if key.lower() in row
    } | row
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
    if rules.refuses_foreign_masks and (fault := next(_foreign_masks(row, content), None)):
        raise TrainError(f"{place}: {fault}.")
    if not rules.keeps_masked_rows_whole and isinstance(content, Encoded) and content.learnt[1:].all():
        return content.tokens
    return content


def _foreign_masks(row: Row, content: Content) -> Iterator[str]:
    """Describe each field by which another trainer would learn something else from this row, and its fix."""

    def listed(key: str) -> list[Any]:
        return value if isinstance(value := parsed(row.get(key)), list) else []

    for key in ("loss_mask", "loss_masks"):
        # Trainers differ in whether this mask is shifted by a token.
        if not all(listed(key)):
            yield f"`{key}` is not obeyed. Give a `completion_mask` that is 1 at each token to learn"
    if isinstance(content, np.ndarray | Encoded):
        real = listed("attention_mask")
        positions = [
            at for at, counts in zip(listed("position_ids"), real or repeat(1), strict=False) if counts
        ]
        borders = {
            "position_ids": 0 in positions[1:],
            "attention_mask": len(set(real) - {0}) > 1,
            "seq_lengths": len(listed("seq_lengths")) > 1,
        }
        for key in filter(borders.get, borders):
            yield f"`{key}` shows several documents in this row. Give each a row: the trainer packs them"
    if isinstance(content, Chat | Completion) and row.get("label") is False:
        yield "`label` marks this answer as one to avoid, but it would be learnt. Remove such rows"
    if isinstance(content, Completion) and str(row.get("system", "")) not in content.prompt:
        yield "`system` is not obeyed beside a `prompt` that is text. Write it into the prompt"
    if isinstance(content, Chat):
        for key, value in (pair for at in content.learnt for pair in content.messages[at].items()):
            if key.lower() in _MASKING_FLAGS and value == _MASKING_FLAGS[key.lower()]:
                yield f"`{key}` of a message is not obeyed. A `weight` of 0 leaves it out of the loss"


def _by_form(row: Row, place: str, config: DataConfig) -> tuple[Content | None, tuple[str, ...]]:
    """Recognise a row's form, such as a chat or Alpaca's. Return its content and the optional fields used.

    The content is None for an unknown form. A field that the config names goes first. Chats go before `text`,
    so that prompts stay out of the loss.
    """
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


def _content_of_version_1(given: Row, place: str, config: DataConfig, rules: Rules) -> Content:
    """Read a row as runs of format version 1 do, which ignore all but its text, messages or token ids."""
    named = [key for key in (config.text_field, config.messages_field) if key not in ("text", "messages")]
    key = next(
        (key for key in named or ["messages", "text", "input_ids"] if given.get(key) is not None), None
    )
    if key != config.messages_field:
        return _content_of({key: given[key]} if key else dict.fromkeys(given), place, config, rules)
    messages = [_with_plain_content(message) for message in given[key]]
    return Chat(messages, [at for at, message in enumerate(messages) if message["role"] == "assistant"])


def _with_plain_content(message: Message) -> Message:
    content = message["content"]
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    return message | {"role": message["role"].lower(), "content": text}


# Text files


def built_in_text() -> list[str]:
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]


def _read_text(file: Path, config: DataConfig) -> Iterator[Piece]:
    """Read a text file as one document, without blank lines around it and with one newline at its end."""
    held, line, first, is_uncut = "", 1, True, False
    with open_text(file, config.encoding) as stream:
        while block := stream.read(PIECE_SIZE):
            check_text(block, file, line)
            line += block.count("\n")
            held += block.replace("\ufeff", "")
            if is_uncut and block.isspace():
                # More white space gives no new place to cut, and looking again would take quadratic time.
                continue
            held = _BLANK_LINES.sub("", held) if first else held
            is_uncut = len(held) >= PIECE_SIZE
            if is_uncut and (cut := next(filter(None, (c.match(held) for c in _CUTS)), None)):
                yield Piece(held[: cut.end()], str(file), first, last=False)
                held, first, is_uncut = held[cut.end() :], False, False
    if held.strip():
        yield Piece(held.rstrip() + "\n", str(file), first)
