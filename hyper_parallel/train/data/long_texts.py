"""Tokenising a text of any length with a fast tokenizer of Hugging Face's, in little memory.

The tokenizers library needs over 100 bytes for each character of a text that it is given. So a long text
goes through it in overlapping windows, which are joined where both give the same tokens.
"""

from __future__ import annotations

from typing import Any

import numpy as np

WINDOW = 65_537
"""The characters by which each window goes further. It is a prime, so that two windows disagree where the
tokens of a repetitive run depend on where that run ends."""
_OVERLAP = 4096


def tokens_with_offsets(tokenizer: Any, text: str) -> np.ndarray:
    """Return three rows: the tokens of `text`, and the characters at which each starts and ends."""

    def window(begin: int, end: int) -> np.ndarray:
        encoded = tokenizer(
            text[begin:end], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        offsets = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T + begin
        return np.vstack([np.array(encoded["input_ids"], np.int64), offsets])

    def first_from(tokens: np.ndarray, at: int) -> int:
        return int(np.append(tokens[1] >= at, True).argmax())

    # `held` has the tokens of text[begin:end]. Those that start before `joined` are in `done` already.
    done: list[np.ndarray] = []
    begin, joined, end = 0, 0, WINDOW
    held = window(begin, end)
    while end < len(text):
        # Near its edges a window has tokens that the whole text has not, so the overlap's middle is compared.
        low, high = end - _OVERLAP * 3 // 4, end - _OVERLAP // 4
        restart = int(held[1, held[1] <= end - _OVERLAP].max(initial=begin))
        following = window(restart, end + WINDOW)
        ours, theirs = (each[:, first_from(each, low) : first_from(each, high)] for each in (held, following))
        # How a run of white space is split may depend on what ends it, which neither window need have seen.
        if ours.size and np.array_equal(ours, theirs) and not text[high:end].isspace():
            done.append(held[:, first_from(held, joined) : first_from(held, low)])
            held, begin, joined, end = following, restart, low, end + WINDOW
        else:
            end += end - begin
            held = window(begin, end)
    return np.hstack([*done, held[:, first_from(held, joined) :]])
