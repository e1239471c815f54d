"""The token cache: text and rows, tokenised once into flat files that are read as they are needed.

A cache folder has `tokens` (the ids), `learnt` (a byte for each: whether it counts in the loss),
`documents` (where each ends, as int64), `kinds` (for each, as int32: twice its file's number, plus 1 if it
is packed whole) and `cache.json`. Its name is a hash of all that decides them.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyper_parallel.train.data.cache_folder import build_once, list_files, read_mapped
from hyper_parallel.train.data.chats import USUAL_ROLES, Chat
from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.data.documents import PIECE_SIZE, Piece, built_in_text, read_documents
from hyper_parallel.train.data.sequences import Span, TokenFacts
from hyper_parallel.train.data.token_files import TokenFile
from hyper_parallel.train.data.tokenizer import Tokenizer, encode
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.versions import Rules


def _files(version: int) -> tuple[str, ...]:
    return ("tokens", "learnt", "documents", *["kinds"] * Rules(version).packs_whole_rows)


@dataclass(kw_only=True)
class CacheFacts(TokenFacts):
    version: int
    dtype: str
    documents: int = 0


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
        tokens = read_mapped(self.folder / "tokens", self.facts.dtype, start, end)
        return tokens.astype(np.int64), self.learnt(start, end)

    def documents_in(self, span: Span) -> list[Span]:
        """Return `span` as it is, since a cache's spans were cut at documents when they were indexed."""
        return [span]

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


@dataclass(frozen=True)
class _Reading:
    """The files and settings that determine a token cache's content."""

    paths: Sequence[Path]
    token_files: dict[Path, TokenFile]
    config: DataConfig
    tokenizer: Tokenizer
    vocab_size: int
    rules: Rules

    @property
    def needs_documents(self) -> bool:
        """Whether it matters where the documents of a token file end."""
        return self.config.isolate_documents is True or not self.config.packing

    def key(self) -> str:
        stats = [(path, path.stat()) for path in self.paths]
        if self.rules.reads_tokens_in_place:
            stats += [pair for file in self.token_files.values() for pair in file.stats.items()]
        files = [(str(path.resolve()), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]
        settings = self.config.model_dump(include={"text_field", "messages_field", "encoding", "token_dtype"})
        tokenizer, rules = self.tokenizer, self.rules
        facts: list[object] = [rules.version, files or built_in_text(), settings, tokenizer.fingerprint]
        facts += [self.vocab_size, *[tokenizer.known_stop_tokens] * rules.reads_all_row_forms]
        facts += [self.needs_documents] * (rules.reads_tokens_in_place and bool(self.token_files))
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]

    def pieces(self, path: Path | None) -> Iterator[Piece]:
        if path is None or path not in self.token_files:
            yield from read_documents(path, self.config, self.rules)
            return
        file = self.token_files[path]
        for start in range(0, len(file), PIECE_SIZE):
            end = min(start + PIECE_SIZE, len(file))
            ids, ends = file.read(start, end), {end} if end == len(file) else set()
            if file.lists_documents or self.needs_documents:
                ends.update(file.document_starts(start + 1, min(end + 1, len(file))).tolist())
            for first, after in pairwise(sorted({start, end, *ends})):
                yield Piece(ids[first - start : after - start], str(path), last=after in ends)


def open_cache(
    paths: Sequence[Path],
    token_files: Sequence[TokenFile],
    config: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    rules: Rules,
    say: Callable[[str], None],
) -> TokenCache:
    """Return the token cache of the files at `paths`, and build it if need be.

    `token_files` are those of the files that hold token ids, already opened.
    """
    reading = _Reading(paths, {file.path: file for file in token_files}, config, tokenizer, vocab_size, rules)
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(config.cache_dir or home / "hyper_parallel" / "tokens") / reading.key()

    def build(partial: Path) -> None:
        say("Tokenising the data, once.")
        (partial / "cache.json").write_text(json.dumps(asdict(_write(partial, reading))))

    if not rules.packs_whole_rows:
        _adopt_first_version(folder)
    build_once(folder, build)
    return TokenCache(folder, CacheFacts(**json.loads((folder / "cache.json").read_bytes())))


def _write(folder: Path, reading: _Reading) -> CacheFacts:
    rules, vocab_size = reading.rules, reading.vocab_size
    facts = CacheFacts(version=rules.version, dtype="<u2" if vocab_size <= 2**16 else "<u4")
    dropped, example, empty, odd_role = 0, "", [], ""
    with ExitStack() as stack:
        outputs = [stack.enter_context(open(folder / name, "wb")) for name in _files(rules.version)]
        for number, file in enumerate(reading.paths or [None]):
            before = facts.tokens
            for piece, encoded in encode(reading.pieces(file), reading.tokenizer, rules):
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
            f"Warning: the chat template drops text from {dropped:,} chat(s), such as {example}."
        )
    if odd_role:
        facts.notes.append(odd_role)
    facts.note_empty_files(empty)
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
    """Upgrade an intact cache of format version 1, by adding the list of checksums that it lacks."""
    with suppress(OSError, ValueError, KeyError):
        stated = json.loads((folder / "cache.json").read_bytes())["fingerprint"]
        if not (folder / "files.json").exists() and stated == _fingerprint(folder, 1):
            list_files(folder)
