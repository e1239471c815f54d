"""A chat, as the rows of a data set give it."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from hyper_parallel.train.errors import TrainError

Message = dict[str, Any]

THOUGHTS = ("reasoning_content", "thinking", "reasoning")
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    learnt: list[int]
    """The messages whose text counts in the loss."""
    options: dict[str, Any] = field(default_factory=dict)
    """For the template: `tools`, and the row's `chat_template_kwargs`."""


def read_chat(messages: Any, row: dict[str, Any], place: str, given: int = 0) -> Chat:
    """The first `given` messages are a prompt."""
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


def parsed(value: Any) -> Any:
    """Tables hold nested values as JSON text."""
    try:
        return (
            json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
        )
    except ValueError:
        return value


def _template_options(row: dict[str, Any], place: str) -> dict[str, Any]:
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
        raise TrainError(f"{place} has the `weight` {message['weight']!r}. Only 0 and 1 are obeyed.")
    role = message["role"].strip().lower()
    return message | {"role": "tool" if role == "function" else role, "content": content}


def _read_call(call: Any, place: str) -> dict[str, Any]:
    """In the form that templates take, whose arguments are an object and not JSON text."""
    function = parsed(call.get("function", call)) if isinstance(call, dict) else None
    arguments = parsed(function.get("arguments") or {}) if isinstance(function, dict) else None
    if not isinstance(function, dict) or "name" not in function or not isinstance(arguments, dict):
        raise TrainError(f"{place}: a tool call needs a `name`, and `arguments` that are a JSON object.")
    outer = call if "function" in call else {}
    return {"type": "function", **outer, "function": function | {"arguments": arguments}}
