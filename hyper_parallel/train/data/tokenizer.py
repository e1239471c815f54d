"""Documents to tokens, by bytes or by a Hugging Face tokenizer, with the tokens that count in the loss."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from hyper_parallel.train.data.chats import THOUGHTS, Chat, ChatTemplate, Encoded
from hyper_parallel.train.data.documents import PIECE_SIZE, Completion, Piece
from hyper_parallel.train.data.long_texts import WINDOW, tokens_with_offsets
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.versions import Rules

_BATCH_PIECES, _BATCH_SIZE = 512, 8 * PIECE_SIZE


class Tokenizer(Protocol):
    vocab_size: int
    fingerprint: str
    """A string that differs between tokenizers that give different tokens."""
    document_start: list[int]
    end_of_text: list[int]
    known_stop_tokens: list[int]
    """The tokens at which `generate` stops in the model that the tokenizer came with."""

    def chat_stop_tokens(self) -> list[int]:
        """Return `known_stop_tokens`, and the token with which the chat template ends an answer."""

    def document_end(self, text: str) -> list[int]:
        """Return the tokens that close a document which ends with `text`."""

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
            raise TrainError("tools need a chat template. Set model.tokenizer to a tokenizer with one.")
        texts, learnt, to_learn = [], [], set(chat.learnt)
        for at, message in enumerate(chat.messages):
            texts += [f"{message['role']}: ", f"{message['content']}\n"]
            learnt += [False, at in to_learn]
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
    """Stands in for the tokenizer of a model that has none. It refuses text, but token ids can be trained."""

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
    """A tokenizer of transformers. Documents start with its BOS token, if it adds one, and end with EOS."""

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
        is_long = [self._tokenizer.is_fast and len(text) > 4 * WINDOW for text in texts]
        short = [text for text, long in zip(texts, is_long, strict=True) if not long]
        ids = iter(
            self._tokenizer(short, add_special_tokens=False, verbose=False)["input_ids"] if short else ()
        )
        return [
            tokens_with_offsets(self._tokenizer, text)[0].copy() if long else np.array(next(ids), np.int64)
            for text, long in zip(texts, is_long, strict=True)
        ]

    def encode_chat(self, chat: Chat, rules: Rules) -> Encoded:
        if not rules.reads_all_row_forms:
            return self._template.encode_version_1(chat, rules.today)
        return self._template.encode(chat, rules)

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


def encode(pieces: Iterable[Piece], tokenizer: Tokenizer, rules: Rules) -> Iterator[tuple[Piece, Encoded]]:
    """Yield each piece of a document with its tokens and its loss mask."""
    for batch in _batches(pieces):
        texts = iter(tokenizer.encode([piece.content for piece in batch if isinstance(piece.content, str)]))
        for piece in batch:
            content = piece.content
            if isinstance(content, str):
                content = _framed(next(texts), content, piece, tokenizer, rules)
            if isinstance(content, np.ndarray):
                content = Encoded(content, np.ones(len(content), bool))
            elif isinstance(content, Completion):
                content = _completion(content, piece, tokenizer, rules)
            elif isinstance(content, Chat):
                try:
                    content = tokenizer.encode_chat(content, rules)
                except TrainError as error:
                    raise TrainError(f"{piece.place}: {error}") from error
            yield piece, content


def _framed(tokens: np.ndarray, text: str, piece: Piece, tokenizer: Tokenizer, rules: Rules) -> np.ndarray:
    """Add the tokens that start and end a document, unless its text has them already."""
    start = tokenizer.document_start if piece.first else []
    end = tokenizer.document_end(text) if piece.last else []
    if rules.frames_documents_once:
        start = [] if tokens[:1].tolist() == start else start
        if end and end == tokenizer.end_of_text and text.rstrip().endswith(tokenizer.decode(end)):
            (ends,) = np.nonzero(tokens == end[0])
            tokens, end = (tokens[: ends[-1] + 1], []) if len(ends) else (tokens, end)
    return np.concatenate([np.array(start, np.int64), tokens, np.array(end, np.int64)])


def _completion(row: Completion, piece: Piece, tokenizer: Tokenizer, rules: Rules) -> Encoded:
    """Tokenise a prompt and its completion together, and mask the prompt. A token that spans both counts."""
    text = row.prompt + row.completion
    prompt, whole = tokenizer.encode([row.prompt, text])
    tokens = _framed(whole, text, piece, tokenizer, rules)
    added = len(tokenizer.document_start) * (whole[:1].tolist() != tokenizer.document_start)
    shared = min(len(prompt), len(whole))
    given = added + np.append(prompt[:shared] != whole[:shared], True).argmax()
    return Encoded(tokens, np.arange(len(tokens)) >= given)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Group pieces into batches, since a tokenizer spreads a batch of texts over all cores."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.content) if isinstance(piece.content, str | np.ndarray) else _BATCH_SIZE
        if size >= _BATCH_SIZE or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    yield batch
