"""Text to tokens and back: bytes, or a Hugging Face tokenizer."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from hyper_parallel.train.data import version_1
from hyper_parallel.train.data.chat import THOUGHTS, Chat
from hyper_parallel.train.data.chat_template import ChatTemplate, Encoded
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.versions import Rules


class Tokenizer(Protocol):
    vocab_size: int
    fingerprint: str
    """Differs between tokenizers that give different tokens."""
    document_start: list[int]
    end_of_text: list[int]
    known_stop_tokens: list[int]
    """Those at which its own model's `generate` stops."""

    def chat_stop_tokens(self) -> list[int]:
        """Those, and the one with which its chat template ends an answer."""

    def document_end(self, text: str) -> list[int]:
        """The tokens that close a document which ends with `text`."""

    def encode(self, texts: list[str]) -> list[np.ndarray]: ...

    def encode_chat(self, chat: Chat, rules: Rules) -> Encoded: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def save(self, folder: Path) -> None:
        """Write files that `AutoTokenizer.from_pretrained` loads."""


class ByteTokenizer:
    """Each byte of UTF-8 is a token. A newline ends a document."""

    vocab_size = 256
    fingerprint = "bytes"

    def __init__(self) -> None:
        self.document_start: list[int] = []
        self.end_of_text: list[int] = []
        self.known_stop_tokens: list[int] = []

    def chat_stop_tokens(self) -> list[int]:
        return []

    def document_end(self, text: str) -> list[int]:
        return [] if text.endswith("\n") else [ord("\n")]

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(errors="replace"), np.uint8) for text in texts]

    def encode_chat(self, chat: Chat, rules: Rules) -> Encoded:
        if rules.reads_all_row_forms and (
            chat.options or any("tool_calls" in message for message in chat.messages)
        ):
            raise TrainError("tools need a chat template. Set model.tokenizer to one that has it.")
        texts, learnt = [], []
        for at, message in enumerate(chat.messages):
            texts += [f"{message['role']}: ", f"{message['content']}\n"]
            learnt += [False, at in chat.learnt]
        parts = self.encode(texts)
        thoughts = [
            str(text) for at in chat.learnt for key in THOUGHTS if (text := chat.messages[at].get(key))
        ]
        return Encoded(np.concatenate(parts), np.repeat(learnt, [len(part) for part in parts]), thoughts)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < 256).decode(errors="replace")

    def save(self, folder: Path) -> None:
        # The byte-level format spells a byte as itself if printable, and else as a character from 256 up.
        hidden = [*range(33), *range(127, 161), 173]
        vocab = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
        byte_level = {
            "type": "ByteLevel",
            "add_prefix_space": False,
            "trim_offsets": False,
            "use_regex": False,
        }
        model = {"type": "BPE", "vocab": vocab, "merges": []}
        tokenizer = {"version": "1.0", "added_tokens": [], "model": model}
        tokenizer |= {"pre_tokenizer": byte_level, "decoder": byte_level}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}\n')


class MissingTokenizer(ByteTokenizer):
    """A model that came without a tokenizer can still train on token ids."""

    vocab_size = 0
    fingerprint = "missing"

    def __init__(self, complaint: str) -> None:
        super().__init__()
        self._complaint = complaint

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        if texts:
            raise TrainError(self._complaint)
        return []

    def save(self, folder: Path) -> None:
        pass


class HfTokenizer:
    """A document starts as the tokenizer starts any text, and ends with its end-of-text token."""

    def __init__(self, tokenizer: Any, stop_tokens: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self.end_of_text = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        first = tokenizer("a")["input_ids"][:1]
        self.document_start = first if first == [tokenizer.bos_token_id] else []
        self.known_stop_tokens = list(dict.fromkeys([*self.end_of_text, *stop_tokens]))
        self._template = ChatTemplate(tokenizer, self.document_start, self.known_stop_tokens)
        vocab = tokenizer.get_vocab()
        self.vocab_size = max(vocab.values()) + 1
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(vocab.items())
        facts = [rules, tokenizer.chat_template, self.document_start, self.end_of_text]
        self.fingerprint = hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def document_end(self, text: str) -> list[int]:
        return self.end_of_text or self.encode(["\n"])[0].tolist()

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = (
            self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        )
        return [np.array(tokens, np.int64) for tokens in encoded]

    def encode_chat(self, chat: Chat, rules: Rules) -> Encoded:
        if not rules.reads_all_row_forms:
            return version_1.encode_chat(self._template, chat, rules)
        return self._template.encode(chat, rules.today)

    def chat_stop_tokens(self) -> list[int]:
        return self._template.stop_tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    def save(self, folder: Path) -> None:
        try:
            self._tokenizer.save_pretrained(folder)
        except Exception as error:
            # The tokenizers library reports a full disk as a bare Exception.
            if "(os error" in str(error):
                raise OSError(str(error)) from error
            raise
