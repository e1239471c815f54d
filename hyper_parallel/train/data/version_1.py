"""How rows and chats are read for a run of format version 1, which keeps the tokens that it began with."""

from __future__ import annotations

from os.path import commonprefix

import numpy as np

from hyper_parallel.train.data.chat import Chat, Message
from hyper_parallel.train.data.chat_template import ChatTemplate, Encoded
from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.data.forms import Content, Row, content_of
from hyper_parallel.train.versions import Rules

_MARKER = "\U000f0000"


def content_of_row(given: Row, place: str, config: DataConfig) -> Content:
    """Only the text, the messages or the ids count."""
    named = [key for key in (config.text_field, config.messages_field) if key not in ("text", "messages")]
    key = next(
        (key for key in named or ["messages", "text", "input_ids"] if given.get(key) is not None), None
    )
    if key != config.messages_field:
        return content_of({key: given[key]} if key else dict.fromkeys(given), place, config)
    messages = [_with_plain_content(message) for message in given[key]]
    return Chat(messages, [at for at, message in enumerate(messages) if message["role"] == "assistant"])


def encode_chat(template: ChatTemplate, chat: Chat, rules: Rules) -> Encoded:
    """What is learnt is what changes with an answer's content, and the special token that follows it."""
    messages, text = chat.messages, template.render(chat.messages, rules.today)
    tokens, starts, ends = template.tokenize(text)
    learnt = np.zeros(len(tokens), bool)
    for at in chat.learnt:
        swapped = [*messages[:at], messages[at] | {"content": _MARKER}, *messages[at + 1 :]]
        marked = template.render(swapped, rules.today)
        start = len(commonprefix([text, marked]))
        end = len(text) - len(commonprefix([text[start:][::-1], marked[start:][::-1]]))
        learnt |= (ends > start) & (starts < end)
        closing = next((i for i in np.flatnonzero(starts >= end) if tokens[i] in template.special), None)
        if closing is not None and not text[end : starts[closing]].strip():
            learnt[: closing + 1] |= starts[: closing + 1] >= end
    return Encoded(tokens, learnt)


def _with_plain_content(message: Message) -> Message:
    content = message["content"]
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    return message | {"role": message["role"].lower(), "content": text}
