"""Chats: reading a row's messages, and finding the tokens of a rendered chat that count in the loss.

The loss covers each answer from the end of its prompt to the token that stops it. A template may render a
turn differently once others follow it, so these places are found in the text of the whole chat, by rendering
it again with a marker in one message.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.train.data.long_texts import tokens_with_offsets
from hyper_parallel.train.data.rows import Row, parsed
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.versions import Rules

Message = dict[str, Any]
Render = Callable[..., str]

THOUGHTS = ("reasoning_content", "thinking", "reasoning")
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}

_MARKER = "QZXMARKERXZQ"
_VERSION_1_MARKER = "\U000f0000"
# transformers cannot be given another `strftime_now`, so this macro shadows it with a fixed date.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set now = namespace(text=format) %}{% for code, value in clock %}"
    "{% set now.text = now.text | replace(code, value) %}{% endfor %}{{ now.text }}{% endmacro %}\n"
)
_CLOCK_CODES = (*"aAbBcdDeFHIjmMpSTwxXyYzZ", "-d", "-m")
_FEW_ANSWERS, _ANSWERS_PER_EXCERPT = 16, 4
_FIX = "Set model.tokenizer to one whose template does, or write them into `content`."


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    learnt: list[int]
    """The indices of the messages whose text counts in the loss."""
    options: dict[str, Any] = field(default_factory=dict)
    """The template's other variables: `tools`, and the row's `chat_template_kwargs`."""


@dataclass(frozen=True)
class Encoded:
    """A tokenised document."""

    tokens: np.ndarray
    learnt: np.ndarray
    """Whether each token counts in the loss."""
    dropped: list[str] = field(default_factory=list)
    """The texts of a chat that its template leaves out."""


# Reading messages


def read_chat(messages: Any, row: Row, place: str, given: int = 0) -> Chat:
    """Parse messages in OpenAI's or ShareGPT's form. The first `given` are a prompt, outside the loss."""
    messages = parsed(messages)
    if not isinstance(messages, list):
        raise TrainError(f"{place}: the messages must be a list of objects with `role` and `content`.")
    read = [_read_message(message, f"{place}: message {n}") for n, message in enumerate(messages, 1)]
    if not any(message["role"] == "assistant" for message in read[given:]):
        roles = ", ".join(dict.fromkeys(message["role"] for message in read[given:])) or "none"
        raise TrainError(
            f"{place}: no message has the role `assistant` to learn from. The roles are: {roles}."
        )
    system = row.get("system") or row.get("system_prompt")
    if system and read[0]["role"] != "system":
        read, given = [_read_message({"role": "system", "content": system}, place), *read], given + 1
    elif system and read[0]["content"] != system:
        raise TrainError(f"{place}: the row has a `system` field and another system message. Remove one.")
    weights = [message.pop("weight", 1) for message in read]
    learnt = [at for at in range(given, len(read)) if read[at]["role"] == "assistant" and weights[at]]
    return Chat(read, learnt, _template_options(row, place))


def _template_options(row: Row, place: str) -> dict[str, Any]:
    options, tools = parsed(row.get("chat_template_kwargs")) or {}, parsed(row.get("tools")) or []
    if isinstance(functions := parsed(row.get("functions")), list):
        tools = tools or [{"type": "function", "function": function} for function in functions]
    if not isinstance(tools, list) or not all(isinstance(parsed(tool), dict) for tool in tools):
        raise TrainError(f"{place}: `tools` must be a list of objects.")
    if not isinstance(options, dict) or options.keys() & {
        "chat_template",
        "tokenize",
        "add_generation_prompt",
    }:
        raise TrainError(f"{place}: `chat_template_kwargs` must be an object of the template's variables.")
    return options | ({"tools": [parsed(tool) for tool in tools]} if tools else {})


def _read_message(given: Any, place: str) -> Message:
    message = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        message["role"] = _SHAREGPT_ROLES.get(speaker.strip().lower(), speaker)
        if "value" in message:
            message["function_call" if speaker == "function_call" else "content"] = message.pop("value")
    calls = parsed(message.pop("tool_calls", None)) or parsed(message.pop("function_call", None)) or []
    if calls:
        message["tool_calls"] = [
            _read_call(c, place) for c in (calls if isinstance(calls, list) else [calls])
        ]
        message.setdefault("content", "")
    if not isinstance(message.get("role"), str) or "content" not in message:
        has = f" Its fields are: {', '.join(given)}." if isinstance(given, dict) else ""
        raise TrainError(f"{place} must be an object with `role` and `content`.{has}")
    content = message["content"]
    if isinstance(content, list) and all(isinstance(p, dict) and type(p.get("text")) is str for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise TrainError(f"{place} must have text as its `content`.")
    if message.get("weight", 1) not in (0, 1):
        raise TrainError(f"{place} has the `weight` {message['weight']!r}. Only 0 and 1 are supported.")
    role = message["role"].strip().lower()
    return message | {"role": "tool" if role == "function" else role, "content": content}


def _read_call(call: Any, place: str) -> dict[str, Any]:
    """Return a tool call in the form that templates take, with its arguments as an object, not as text."""
    function = parsed(call.get("function", call)) if isinstance(call, dict) else None
    arguments = parsed(function.get("arguments") or {}) if isinstance(function, dict) else None
    if not isinstance(function, dict) or "name" not in function or not isinstance(arguments, dict):
        raise TrainError(f"{place}: a tool call needs a `name`, and `arguments` that are a JSON object.")
    outer = call if "function" in call else {}
    return {"type": "function", **outer, "function": function | {"arguments": arguments}}


# Rendering and masking


class ChatTemplate:
    """Renders and masks chats by a tokenizer's template, or without one as lines of `role: content`."""

    def __init__(self, tokenizer: Any, start: list[int], stop_tokens: list[int]) -> None:
        self._tokenizer, self._start, self._known_stops = tokenizer, start, stop_tokens
        self.special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The tokens at which `generate` must stop. The first is the one that ends a chat's last answer."""
        asked = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARKER}]
        for messages in (asked, [*asked, asked[0]]):
            after = self.render(messages, Rules.today).partition(_MARKER)[2].lstrip()
            if (first := self.tokenize(after)[0][:1].tolist()) and first[0] in self.special:
                return list(dict.fromkeys(first + self._known_stops))
        return self._known_stops

    @cached_property
    def _closing(self) -> str:
        """The text that the template prints after a chat's last answer, such as `<|im_end|>`."""
        asked = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARKER}]
        return self.render(asked, Rules.today).partition(_MARKER)[2].rstrip()

    def encode(self, chat: Chat, rules: Rules) -> Encoded:
        def render(messages: list[Message], **more: Any) -> str:
            return self.render(messages, rules.today, **chat.options | more)

        messages, text = chat.messages, render(chat.messages)
        if "tools" in chat.options and text == render(messages, tools=None):
            raise TrainError(f"the chat template does not render `tools`. {_FIX}")
        tokens, starts, ends = self.tokenize(text)
        # A normaliser may reorder characters, so the offsets themselves need not be sorted.
        latest_ends = np.maximum.accumulate(ends)
        earliest_starts = np.minimum.accumulate(starts[::-1])[::-1].copy()

        def around(start: int, end: int) -> np.ndarray:
            """List the tokens that may lie in this stretch of the text, without a pass over all of them."""
            return np.arange(latest_ends.searchsorted(start), earliest_starts.searchsorted(end))

        learnt, to_learn = np.zeros(len(tokens), bool), set(chat.learnt)
        dropped = list(_unrendered_context(messages, text, render))
        answers = [at for at, message in enumerate(messages) if at in to_learn or "tool_calls" in message]
        places = _locate_all(messages, answers, text, render)
        for at, (start, body_end, limit) in zip(answers, places, strict=True):
            message, turn = messages[at], text[start:limit]
            if any(call["function"]["name"] not in turn for call in message.get("tool_calls", ())):
                raise TrainError(f"the chat template does not render `tool_calls`. {_FIX}")
            if at not in to_learn:
                continue
            dropped += [part for part in _parts(message) if not _occurs(part, turn)]
            near = around(body_end, limit)
            stop = self._stop_among(tokens, near[(starts[near] >= body_end) & (starts[near] < limit)], rules)
            if stop is not None:
                body_end = ends[stop]
            elif at == len(messages) - 1 and self.stop_tokens:
                # Some templates end an answer only by the next turn's header.
                learnt |= ends > start
                return Encoded(np.append(tokens, self.stop_tokens[0]), np.append(learnt, True), dropped)
            elif rules.learns_every_closing:
                body_end = self._end_of_closing(message, text, body_end)
            near = around(start, body_end)
            learnt[near] |= (ends[near] > start) & (starts[near] < body_end)
        return Encoded(tokens, learnt, dropped)

    def encode_version_1(self, chat: Chat, today: datetime) -> Encoded:
        """Tokenise a chat as runs of format version 1 do: the loss covers answers and their end tokens."""
        messages, text = chat.messages, self.render(chat.messages, today)
        tokens, starts, ends = self.tokenize(text)
        learnt = np.zeros(len(tokens), bool)
        for at in chat.learnt:
            swapped = [*messages[:at], messages[at] | {"content": _VERSION_1_MARKER}, *messages[at + 1 :]]
            marked = self.render(swapped, today)
            start = _shared_start(text, marked)
            end = len(text) - _shared_start(text[start:][::-1], marked[start:][::-1])
            learnt |= (ends > start) & (starts < end)
            closing = next((i for i in np.flatnonzero(starts >= end) if tokens[i] in self.special), None)
            if closing is not None and not text[end : starts[closing]].strip():
                learnt[: closing + 1] |= starts[: closing + 1] >= end
        return Encoded(tokens, learnt)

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

    def tokenize(self, text: str) -> np.ndarray:
        """Return three rows: the tokens of `text`, and the characters at which each starts and ends."""
        if not self._tokenizer.is_fast:
            raise TrainError("chat data needs a tokenizer with a tokenizer.json. Set model.tokenizer to one.")
        return tokens_with_offsets(self._tokenizer, text)

    def _end_of_closing(self, answer: Message, text: str, body_end: int) -> int:
        """Return where an answer that has no stop token ends in `text`, with the text that closes it."""
        # `_locate` falls short by as much of the answer's end as is like the marker's.
        alike = _shared_start(answer["content"].rstrip()[::-1], _MARKER[::-1])
        body_end += alike * text.startswith(_MARKER[len(_MARKER) - alike :], body_end)
        return body_end + len(self._closing) * text.startswith(self._closing, body_end)

    def _stop_among(self, tokens: np.ndarray, following: np.ndarray, rules: Rules) -> int | None:
        """Return the index, among `following`, of the first stop token, or else of any special token.

        A template may close an earlier answer with another special token than the last answer.
        """
        stops = self._known_stops if rules.learns_every_closing else ()
        closers = [at for at in following if tokens[at] in self.special or tokens[at] in stops]
        return next((at for at in closers if tokens[at] in self.stop_tokens), closers[0] if closers else None)


class _Place(NamedTuple):
    """Where an answer lies in a rendered chat, in characters."""

    start: int
    """The end of the answer's prompt."""
    body_end: int
    """The end of its content and tool calls."""
    limit: int
    """The end of the next turn's header, or of the text."""


def _locate_all(messages: list[Message], answers: list[int], text: str, render: Render) -> Iterator[_Place]:
    """Yield the place of each of `answers`, which are indices of `messages`, in the rendered `text`.

    To render the whole chat for each answer would take quadratic time. So a long chat's answers are located
    in excerpts of it, wherever the template renders the excerpt as it does the whole.
    """
    if len(answers) <= _FEW_ANSWERS:
        yield from (_locate(messages, at, text, render) for at in answers)
        return
    # A round is an answer and what replies to it. Leaving rounds out keeps the order of roles valid.
    starts = (at for at, message in enumerate(messages) if at and message["role"] == "assistant")
    bounds = [0, *starts, len(messages)]
    last_question = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    # Templates look at these from anywhere, as when they keep only the thoughts after the last question.
    always = {bisect_right(bounds, at) - 1 for at in (0, last_question, len(messages) - 1)}
    yield (known := _locate(messages, answers[0], text, render))
    for first in range(0, len(answers) - 1, _ANSWERS_PER_EXCERPT):
        wanted = answers[first : first + 1 + _ANSWERS_PER_EXCERPT]
        near = range(max(0, bisect_right(bounds, wanted[0]) - 2), bisect_right(bounds, wanted[-1]) + 1)
        rounds = sorted(always.union(near) - {len(bounds) - 1})
        kept = [at for number in rounds for at in range(bounds[number], bounds[number + 1])]
        places = _locate_in_excerpt(
            [messages[at] for at in kept], [kept.index(at) for at in wanted], known, text, render
        )
        for known in places or (_locate(messages, at, text, render) for at in wanted[1:]):
            yield known


def _locate_in_excerpt(
    excerpt: list[Message], answers: list[int], known: _Place, text: str, render: Render
) -> list[_Place] | None:
    """Return the places in `text` of all `answers` but the first, whose place is `known`.

    Return None if the template refuses the excerpt, or renders those answers otherwise than in `text`.
    """
    try:
        part = render(excerpt)
        found = [_locate(excerpt, at, part, render) for at in answers]
    except TrainError:
        return None
    start, shift = found[0].start, known.start - found[0].start
    end = max((at for place in found for at in place if at < len(part)), default=0)
    places = [_Place(*(at + shift if at < len(part) else len(text) for at in place)) for place in found]
    is_in_order = all(a.start < b.start for a, b in pairwise(found))
    is_alike = places[0] == known and text.startswith(part[start:end], known.start)
    return places[1:] if is_in_order and is_alike else None


def _locate(messages: list[Message], at: int, text: str, render: Render) -> _Place:
    """Find the answer `messages[at]` in `text`, the rendered chat.

    It renders the chat again with a marker added to a message, and sees where the two texts differ.
    """

    def changed(index: int, **fields: Any) -> list[Message]:
        return [*messages[:index], messages[index] | fields, *messages[index + 1 :]]

    calls = [
        call | {"function": call["function"] | {"arguments": call["function"]["arguments"] | {"~": _MARKER}}}
        for call in messages[at].get("tool_calls", ())
    ]
    extended = render(changed(at, content=messages[at]["content"] + _MARKER)) if not calls else ""
    marked = extended or render(changed(at, tool_calls=calls))
    body_end = len(text) - _shared_start(text[::-1], marked[::-1])
    limit = len(text)
    if at + 1 < len(messages):
        following = render(changed(at + 1, content=_MARKER + messages[at + 1]["content"]))
        limit = _shared_start(text, following)
    if at == 0:
        start = _shared_start(text, render(changed(0, content=_MARKER + messages[0]["content"])))
    elif text.startswith(prompt := render(messages[:at], add_generation_prompt=True)):
        start = len(prompt)
    else:
        # The template changes earlier turns, so the prompt is compared only from the previous message's end.
        before = changed(at - 1, content=messages[at - 1]["content"] + _MARKER)
        header, rest = (
            rendered.rpartition(_MARKER)[2]
            for rendered in (render(before[:at], add_generation_prompt=True), render(before))
        )
        start = max(0, len(text) - len(rest)) + _shared_start(header, rest)
    return _Place(start, max(start, body_end), max(limit, body_end))


def _unrendered_context(messages: list[Message], text: str, render: Render) -> Iterator[str]:
    """Yield the first message of each role but `assistant`, if the template leaves it out of `text`."""
    firsts = {
        message["role"]: at for at, message in reversed(list(enumerate(messages))) if message["content"]
    }
    for at in sorted(firsts[role] for role in firsts.keys() & set(USUAL_ROLES) - {"assistant"}):
        content = messages[at]["content"]
        # A template may only have rewritten the text, which a marker survives.
        marked = [*messages[:at], messages[at] | {"content": _MARKER + content}, *messages[at + 1 :]]
        if not _occurs(content.strip(), text) and render(marked) == text:
            yield content


def _shared_start(first: str, second: str) -> int:
    """Count the characters that both texts start with. Slices compare far faster than a loop does."""
    return bisect_left(
        range(min(len(first), len(second))), True, key=lambda n: first[: n + 1] != second[: n + 1]
    )


def _parts(message: Message) -> Iterator[str]:
    """Yield a message's content and thoughts, stripped, since templates add their own white space."""
    texts = [message["content"], *(str(message.get(key, "")) for key in THOUGHTS)]
    return filter(None, (part.strip() for text in texts for part in re.split("</?think>", text)))


def _occurs(part: str, text: str) -> bool:
    return part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text
