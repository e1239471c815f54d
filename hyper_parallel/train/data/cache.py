"""Tokenising once, into flat files that are read as they are needed.

A cache folder has `tokens` (the ids), `learnt` (a byte for each: whether it counts in the loss),
`documents` (where each ends, as int64), `kinds` (for each, as int32: twice its file's number, plus 1 if it
is packed whole) and `cache.json`. Its name is a hash of all that decides them.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyper_parallel.train.data.cache_folder import build_once, list_files, read_mapped
from hyper_parallel.train.data.chats import USUAL_ROLES, Chat
from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.data.documents import PIECE_SIZE, built_in_text, read_documents
from hyper_parallel.train.data.sources import Sources
from hyper_parallel.train.data.tokenizer import Tokenizer, encode
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.versions import Rules


def _files(version: int) -> tuple[str, ...]:
    return ("tokens", "learnt", "documents", *["kinds"] * Rules(version).packs_whole_rows)


@dataclass
class CacheFacts:
    version: int
    dtype: str
    tokens: int = 0
    documents: int = 0
    fingerprint: str = ""
    """A hash of the content: the same wherever the files lie and however they were saved."""
    whole_documents: int = 0
    chats: int = 0
    largest_token: int = 0
    notes: list[str] = field(default_factory=list)
    """What the user should know of this data, at each start."""


class Document(NamedTuple):
    start: int
    end: int
    file: int
    is_whole: bool


@dataclass(frozen=True)
class TokenCache:
    folder: Path
    facts: CacheFacts = field(compare=False)

    def read(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens in a range, and whether each counts in the loss."""
        tokens = read_mapped(self.folder / "tokens", self.facts.dtype, start, end)
        return tokens.astype(np.int64), self.learnt(start, end)

    def learnt(self, start: int, end: int) -> np.ndarray:
        return read_mapped(self.folder / "learnt", "?", start, end)

    def documents(self) -> Iterator[Document]:
        start = 0
        for first in range(0, self.facts.documents, PIECE_SIZE):
            last = min(first + PIECE_SIZE, self.facts.documents)
            ends = read_mapped(self.folder / "documents", "<i8", first, last).tolist()
            has_kinds = Rules(self.facts.version).packs_whole_rows
            kinds = read_mapped(self.folder / "kinds", "<i4", first, last).tolist() if has_kinds else None
            for end, kind in zip(ends, kinds or [0] * len(ends), strict=True):
                yield Document(start, end, kind // 2, kind % 2 == 1)
                start = end


def open_cache(
    sources: Sources,
    config: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    rules: Rules,
    say: Callable[[str], None],
) -> TokenCache:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    root = Path(config.cache_dir or home / "hyper_parallel" / "tokens")
    folder = root / _key(sources, config, tokenizer, vocab_size, rules)

    def build(partial: Path) -> None:
        say("Tokenising the data, once.")
        facts = _write(partial, sources, config, tokenizer, vocab_size, rules)
        (partial / "cache.json").write_text(json.dumps(asdict(facts)))

    if not rules.packs_whole_rows:
        _adopt_first_version(folder)
    build_once(folder, build)
    return TokenCache(folder, CacheFacts(**json.loads((folder / "cache.json").read_bytes())))


def _key(sources: Sources, config: DataConfig, tokenizer: Tokenizer, vocab_size: int, rules: Rules) -> str:
    stats = [(str(file.resolve()), file.stat()) for file in sources.files]
    files = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    reading = config.model_dump(include={"text_field", "messages_field", "encoding", "token_dtype"})
    facts: list[object] = [
        rules.version,
        files or built_in_text(),
        reading,
        tokenizer.fingerprint,
        vocab_size,
    ]
    facts += [tokenizer.known_stop_tokens] * rules.reads_all_row_forms
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]


def _write(
    folder: Path, sources: Sources, config: DataConfig, tokenizer: Tokenizer, vocab_size: int, rules: Rules
) -> CacheFacts:
    facts = CacheFacts(rules.version, "<u2" if vocab_size <= 2**16 else "<u4")
    dropped, example, empty, odd_role = 0, "", [], ""
    with ExitStack() as stack:
        outputs = [stack.enter_context(open(folder / name, "wb")) for name in _files(rules.version)]
        for number, file in enumerate(sources.files or [None]):
            before = facts.tokens
            for piece, encoded in encode(read_documents(file, config, rules), tokenizer, rules):
                tokens = encoded.tokens
                if len(outside := tokens[(tokens < 0) | (tokens >= vocab_size)]):
                    raise TrainError(
                        f"{piece.place}: the token {outside[0]} is outside the model's vocabulary of "
                        f"{vocab_size}. Use the tokenizer that made it, or a model with a larger vocabulary."
                    )
                is_whole = rules.packs_whole_rows and not isinstance(piece.content, str | np.ndarray)
                facts.tokens, facts.documents = facts.tokens + len(tokens), facts.documents + piece.last
                facts.whole_documents += is_whole
                if isinstance(piece.content, Chat):
                    facts.chats += 1
                    odd_role = odd_role or _describe_odd_role(piece.content, piece.place)
                facts.largest_token = max(facts.largest_token, int(tokens.max(initial=0)))
                if encoded.dropped:
                    dropped, example = dropped + 1, example or f"{encoded.dropped[0][:60]!r} at {piece.place}"
                ends = facts.tokens.to_bytes(8, "little"), (2 * number + is_whole).to_bytes(4, "little")
                parts = [tokens.astype(facts.dtype).tobytes(), encoded.learnt.tobytes(), *ends * piece.last]
                for output, part in zip(outputs, parts, strict=False):
                    output.write(part)
            empty += [str(file)] * (facts.tokens == before)
    if dropped:
        facts.notes.append(
            f"Warning: the chat template drops text that was to be learnt from {dropped:,} chat(s), "
            f"such as {example}."
        )
    if odd_role:
        facts.notes.append(odd_role)
    if empty:
        facts.notes.append(
            f"{len(empty)} file(s) are empty: {', '.join(empty[:3])}{', …' * (len(empty) > 3)}."
        )
    facts.fingerprint = _fingerprint(folder, rules.version)
    return facts


def _describe_odd_role(chat: Chat, place: str) -> str:
    for message in chat.messages:
        if message["role"] not in USUAL_ROLES:
            return (
                f"Warning: messages of an unusual role, such as {message['role']!r} at {place}, are not "
                "learnt, and a chat template may drop them. Answers need the role `assistant`."
            )
    return ""


def _fingerprint(folder: Path, version: int) -> str:
    digests = [hashlib.sha256() for _ in _files(version)]
    for name, digest in zip(_files(version), digests, strict=True):
        with open(folder / name, "rb") as file:
            while block := file.read(PIECE_SIZE):
                digest.update(block)
    return hashlib.sha256(b"".join(digest.digest() for digest in digests)).hexdigest()


def _adopt_first_version(folder: Path) -> None:
    """Its caches have no checksums but their fingerprint."""
    with suppress(OSError, ValueError, KeyError):
        stated = json.loads((folder / "cache.json").read_bytes())["fingerprint"]
        if not (folder / "files.json").exists() and stated == _fingerprint(folder, 1):
            list_files(folder)
