"""Documents to tokens, and which of those count in the loss."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from os.path import commonprefix

import numpy as np

from hyper_parallel.train.data.chat import Chat
from hyper_parallel.train.data.chat_template import Encoded
from hyper_parallel.train.data.documents import PIECE_SIZE, Piece
from hyper_parallel.train.data.forms import Completion
from hyper_parallel.train.data.tokenizer import Tokenizer
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.versions import Rules

_BATCH_PIECES, _BATCH_SIZE = 512, 8 * PIECE_SIZE


def encode(pieces: Iterable[Piece], tokenizer: Tokenizer, rules: Rules) -> Iterator[tuple[Piece, Encoded]]:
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
    """With the tokens that start and end a document, unless its text has them already."""
    start = tokenizer.document_start if piece.first else []
    end = tokenizer.document_end(text) if piece.last else []
    if rules.frames_documents_once:
        start = [] if tokens[:1].tolist() == start else start
        if end and end == tokenizer.end_of_text and text.rstrip().endswith(tokenizer.decode(end)):
            (ends,) = np.nonzero(tokens == end[0])
            tokens, end = (tokens[: ends[-1] + 1], []) if len(ends) else (tokens, end)
    return np.concatenate([np.array(start, np.int64), tokens, np.array(end, np.int64)])


def _completion(row: Completion, piece: Piece, tokenizer: Tokenizer, rules: Rules) -> Encoded:
    """A token that holds the prompt's end and the completion's start is learnt."""
    text = row.prompt + row.completion
    prompt, whole = tokenizer.encode([row.prompt, text])
    tokens = _framed(whole, text, piece, tokenizer, rules)
    added = len(tokenizer.document_start) * (whole[:1].tolist() != tokenizer.document_start)
    given = added + len(commonprefix([prompt.tolist(), whole.tolist()]))
    return Encoded(tokens, np.arange(len(tokens)) >= given)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """A tokenizer spreads a batch of texts over all cores."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.content) if isinstance(piece.content, str | np.ndarray) else _BATCH_SIZE
        if size >= _BATCH_SIZE or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    yield batch
