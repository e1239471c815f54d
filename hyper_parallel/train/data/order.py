"""The order in which a run meets its sequences: which source has the turn, and which of its sequences.

Nothing is stored for each sequence. A step's batch follows from the config and the `Progress` before it.
"""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction


@dataclass(frozen=True)
class Cursor:
    """A run's position in one data source, including what its earlier stages (`init_from`) have read."""

    name: str
    content: str
    """The fingerprint of the source's tokens."""
    seq_len: int
    sequences: int
    """The length of a pass over the source."""
    is_in_place: bool = False
    """Whether the sequences are consecutive windows of token files, rather than rows of a cache."""
    taken: int = 0
    inherited: int = 0
    """How many of the taken sequences the earlier stages took."""
    shuffle_key: str | None = None
    """The key of the permutation of the pass under way, or None if that pass is not shuffled."""


@dataclass(frozen=True)
class Progress:
    """How far a run has come. With the config, it decides the next learning rate, batch and random state."""

    step: int = 0
    sequences: int = 0
    tokens: int = 0
    cursors: tuple[Cursor, ...] = ()
    """One for each of the run's sources, and then for those that only earlier stages read.

    Without any, the sources have had constant weights, and were read from their starts.
    """


class Turns:
    """Assigns each sequence of a run, by its position, to a source of the mix, for one set of weights.

    The first source takes its share of the positions, evenly spaced, and the others divide the rest likewise.
    So every stretch of positions has the right shares, wherever it starts.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        rests = [sum(exact[number:]) or 1 for number in range(len(exact))]
        self._shares = [(weight / rest).as_integer_ratio() for weight, rest in zip(exact, rests, strict=True)]

    def source_at(self, position: int) -> int:
        for number, share in enumerate(self._shares):
            taken = _rounded(position, *share)
            if _rounded(position + 1, *share) > taken:
                return number
            position -= taken
        raise ValueError(
            "All weights are 0. No source of data.mix can be drawn from, so give one of them a weight "
            "above 0."
        )

    def counts_before(self, position: int) -> list[int]:
        """Return how many of the run's first `position` sequences come from each source."""
        counts = []
        for share in self._shares:
            counts.append(_rounded(position, *share))
            position -= counts[-1]
        return counts


def shuffle_key(seed: int | None, source: int, epoch: int) -> str | None:
    return None if seed is None else f"{seed}/{epoch}" + f"/{source}" * bool(source)


def shuffled(index: int, size: int, key: str) -> int:
    """Return where `index` lands in the permutation of range(size) that `key` picks, without a table of it.

    A Feistel network permutes the next power of four; results out of range go through it again.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for step in range(4):
            noise = hashlib.blake2b(f"{key}/{step}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        index = left << half | right
        if index < size:
            return index


def cursors_by_weight(
    starts: Sequence[Cursor], weights: Sequence[float], seed: int | None, position: int
) -> tuple[Cursor, ...]:
    """Return each source's cursor after `position` sequences of a run whose weights never change."""
    counts = Turns(weights).counts_before(position)
    return tuple(
        replace(start, taken=taken, shuffle_key=shuffle_key(seed, number, taken // start.sequences))
        for number, (start, taken) in enumerate(zip(starts, counts, strict=True))
    )


def read_on(
    starts: Sequence[Cursor], earlier: Sequence[Cursor], say: Callable[[str], None]
) -> tuple[Cursor, ...]:
    """Return the cursors with which a new stage continues each source where the `earlier` stages stopped.

    `starts` are its cursors at the sources' starts. A source is matched by its content, or else by its name.
    The cursors of sources that the stage does not use are kept, at the end.
    """
    unmatched, matches = [cursor for cursor in earlier if cursor.taken], {}
    for is_same in _LIKENESSES:
        for number, start in enumerate(starts):
            if number not in matches and (found := [each for each in unmatched if is_same(each, start)]):
                matches[number] = found[0]
                unmatched.remove(found[0])
    cursors = [_after(matches.get(number), start, say) for number, start in enumerate(starts)]
    # A source that seems new may share files with one that is no longer used, so it needs another order.
    for number in set(range(len(starts))) - matches.keys() if unmatched else ():
        cursors[number] = replace(starts[number], shuffle_key=_anew(starts[number], unmatched[0]))
    return (*cursors, *unmatched)


def _was_copied(earlier: Cursor, now: Cursor) -> bool:
    """Whether the earlier stage may have copied these token files to the cache, with another fingerprint."""
    return now.is_in_place and not earlier.is_in_place and earlier.sequences == now.sequences


def _has_moved(earlier: Cursor, now: Cursor) -> bool:
    """Whether `now` is the copied source of `earlier` at a new path, judged by its file name and length."""
    is_gone = not any(os.path.exists(earlier.name + suffix) for suffix in ("", ".bin"))
    return (
        _was_copied(earlier, now) and os.path.basename(earlier.name) == os.path.basename(now.name) and is_gone
    )


_LIKENESSES: tuple[Callable[[Cursor, Cursor], bool], ...] = (
    lambda earlier, now: (earlier.content, earlier.name) == (now.content, now.name),
    lambda earlier, now: earlier.content == now.content,
    lambda earlier, now: earlier.name == now.name,
    _has_moved,
)


def _after(earlier: Cursor | None, start: Cursor, say: Callable[[str], None]) -> Cursor:
    if earlier is None:
        say(f"{start.name} is new to this stage, and is read from its start.")
        return start
    passes, at = divmod(earlier.taken, earlier.sequences)
    so_far = f"{earlier.taken / earlier.sequences:.3g} pass(es)"
    is_same = earlier.content == start.content or _was_copied(earlier, start)
    if is_same and (earlier.sequences, earlier.seq_len) == (start.sequences, start.seq_len):
        key = earlier.shuffle_key if at else _anew(start, earlier)
    elif is_same and (not at or _are_in_token_order(earlier, start)):
        at, key = min(start.sequences, math.ceil(at * earlier.seq_len / start.seq_len)), _anew(start, earlier)
    else:
        recut = (
            f"it now has {start.sequences:,} sequences of {start.seq_len} tokens, "
            f"not {earlier.sequences:,} of {earlier.seq_len}"
        )
        say(
            f"Warning: {start.name} cannot read on after the earlier {so_far}, since "
            f"{recut if is_same else 'its tokens have changed'}. It starts a new pass, in which "
            "tokens that were read may come again."
        )
        return replace(start, shuffle_key=_anew(start, earlier))
    say(f"{start.name} reads on where the earlier stage stopped, after {so_far}.")
    taken = passes * start.sequences + at
    return replace(start, taken=taken, inherited=taken, shuffle_key=key)


def _are_in_token_order(earlier: Cursor, now: Cursor) -> bool:
    """Whether both cursors read about the same range of token files, in order and unshuffled.

    The position of `earlier` can then be converted to the `seq_len` of `now` by counting tokens.
    """
    ends = [cursor.sequences * cursor.seq_len for cursor in (earlier, now)]
    holds_out_the_same = abs(ends[0] - ends[1]) <= 2 * max(earlier.seq_len, now.seq_len)
    return holds_out_the_same and all(each.is_in_place and not each.shuffle_key for each in (earlier, now))


def _anew(start: Cursor, earlier: Cursor) -> str | None:
    """Return a shuffle key that no earlier stage has used, even if all stages have the same seed."""
    return start.shuffle_key and f"{start.shuffle_key}/after {earlier.taken}"


def _rounded(count: int, numerator: int, denominator: int) -> int:
    return (2 * count * numerator + denominator) // (2 * denominator)
