"""What the model must write in a rendered chat: from the end of each prompt to the token that stops it.

A template may render a turn differently once others follow it. So places are found in the text of the whole
chat, by rendering it again with a marker in one message.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any

import numpy as np

from hyper_parallel.train.data.chat import THOUGHTS, Chat, Message
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.versions import Rules

_MARKER = "QZXMARKERXZQ"
# transformers gives a template no function of ours, so a macro takes the place of its clock.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set now = namespace(text=format) %}{% for code, value in clock %}"
    "{% set now.text = now.text | replace(code, value) %}{% endfor %}{{ now.text }}{% endmacro %}\n"
)
_CLOCK_CODES = (*"aAbBcdDeFHIjmMpSTwxXyYzZ", "-d", "-m")


@dataclass(frozen=True)
class Encoded:
    tokens: np.ndarray
    learnt: np.ndarray
    dropped: list[str] = field(default_factory=list)
    """Text that was to be learnt, and that the template leaves out."""


class ChatTemplate:
    """A tokenizer's template, or without one a line of `role: content` for each turn."""

    def __init__(self, tokenizer: Any, start: list[int], stop_tokens: list[int]) -> None:
        self._tokenizer, self._start, self._known_stops = tokenizer, start, stop_tokens
        self.special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}

    @cached_property
    def stop_tokens(self) -> list[int]:
        """Those at which `generate` must stop. The first is the one that ends a last answer."""
        asked = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARKER}]
        for messages in (asked, [*asked, asked[0]]):
            after = self.render(messages, Rules.today).partition(_MARKER)[2].lstrip()
            if (first := self.tokenize(after)[0][:1].tolist()) and first[0] in self.special:
                return list(dict.fromkeys(first + self._known_stops))
        return self._known_stops

    def encode(self, chat: Chat, today: datetime) -> Encoded:
        def render(messages: list[Message], **more: Any) -> str:
            return self.render(messages, today, **chat.options | more)

        messages, text = chat.messages, render(chat.messages)
        if "tools" in chat.options and text == render(messages, tools=None):
            raise TrainError(f"the chat template does not render `tools`. {_FIX}")
        tokens, starts, ends = self.tokenize(text)
        learnt, dropped = np.zeros(len(tokens), bool), []
        for at, message in enumerate(messages):
            if at not in chat.learnt and "tool_calls" not in message:
                continue
            start, body_end, limit = _locate(messages, at, text, render)
            if any(
                call["function"]["name"] not in text[start:limit] for call in message.get("tool_calls", ())
            ):
                raise TrainError(f"the chat template does not render `tool_calls`. {_FIX}")
            if at not in chat.learnt:
                continue
            dropped += [part for part in _parts(message) if not _occurs(part, text[start:limit])]
            following = np.flatnonzero((starts >= body_end) & (starts < limit))
            stop = self._stop_among(tokens, following)
            if stop is not None:
                body_end = ends[stop]
            elif at == len(messages) - 1 and self.stop_tokens:
                # Some templates end an answer only by the next turn's header.
                learnt |= ends > start
                return Encoded(np.append(tokens, self.stop_tokens[0]), np.append(learnt, True), dropped)
            learnt |= (ends > start) & (starts < body_end)
        return Encoded(tokens, learnt, dropped)

    def render(self, messages: list[Message], today: datetime, **options: Any) -> str:
        from jinja2 import TemplateError

        if self._tokenizer.chat_template is None:
            start, end = self._tokenizer.decode(self._start), self._tokenizer.eos_token or ""
            turns = [f"{m['role']}: {m['content']}{end * (m['role'] == 'assistant')}\n" for m in messages]
            return start + "".join(turns) + "assistant: " * options.get("add_generation_prompt", False)
        try:
            template = self._tokenizer.get_chat_template(None, options.get("tools"))
            if "strftime_now" in template:
                template = _FIXED_CLOCK + template
                options["clock"] = [(f"%{code}", today.strftime(f"%{code}")) for code in _CLOCK_CODES]
            return self._tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, **options
            )
        except (TemplateError, TypeError) as error:
            raise TrainError(f"the chat template refuses these messages: {error}") from error

    def tokenize(self, text: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens, and where each starts and ends in `text`."""
        if not self._tokenizer.is_fast:
            raise TrainError("chat data needs a tokenizer with a tokenizer.json. Set model.tokenizer to one.")
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        return np.array(encoded["input_ids"], np.int64), starts, ends

    def _stop_among(self, tokens: np.ndarray, following: np.ndarray) -> int | None:
        """An earlier answer may be closed by another special token than a last one."""
        closers = [at for at in following if tokens[at] in self.special]
        return next((at for at in closers if tokens[at] in self.stop_tokens), closers[0] if closers else None)


_FIX = "Set model.tokenizer to one whose template does, or write them into `content`."


def _locate(messages: list[Message], at: int, text: str, render: Any) -> tuple[int, int, int]:
    """In `text`: the end of this answer's prompt, of its content and calls, and of the next turn's header."""

    def changed(index: int, **fields: Any) -> list[Message]:
        return [*messages[:index], messages[index] | fields, *messages[index + 1 :]]

    calls = [
        call | {"function": call["function"] | {"arguments": call["function"]["arguments"] | {"~": _MARKER}}}
        for call in messages[at].get("tool_calls", ())
    ]
    extended = render(changed(at, content=messages[at]["content"] + _MARKER)) if not calls else ""
    marked = extended or render(changed(at, tool_calls=calls))
    body_end = len(text) - len(commonprefix([text[::-1], marked[::-1]]))
    limit = len(text)
    if at + 1 < len(messages):
        following = render(changed(at + 1, content=_MARKER + messages[at + 1]["content"]))
        limit = len(commonprefix([text, following]))
    if at == 0:
        start = len(commonprefix([text, render(changed(0, content=_MARKER + messages[0]["content"]))]))
    elif text.startswith(prompt := render(messages[:at], add_generation_prompt=True)):
        start = len(prompt)
    else:
        # Compare the two only from the end of the message before.
        before = changed(at - 1, content=messages[at - 1]["content"] + _MARKER)
        header, rest = (
            rendered.rpartition(_MARKER)[2]
            for rendered in (render(before[:at], add_generation_prompt=True), render(before))
        )
        start = max(0, len(text) - len(rest)) + len(commonprefix([header, rest]))
    return start, max(start, body_end), max(limit, body_end)


def _parts(message: Message) -> Iterator[str]:
    """Templates put their own white space around thoughts."""
    texts = [message["content"], *(str(message.get(key, "")) for key in THOUGHTS)]
    return filter(None, (part.strip() for text in texts for part in re.split("</?think>", text)))


def _occurs(part: str, text: str) -> bool:
    return part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text
