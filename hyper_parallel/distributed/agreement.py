"""A meeting is a barrier on the host that also merges a few JSON facts and reports any rank's error.

Mismatched collectives hang, or deliver the wrong bytes. So HSDP, the optimizers and the trainer first check
in a meeting that all ranks are about to do the same thing. No meeting reads the device, or waits for it.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import zip_longest
from typing import Any

import torch.distributed as dist

from hyper_parallel.distributed.host import HostChannel, PeerLost
from hyper_parallel.distributed.lifetime import owned_by

_LONGEST_MESSAGE = 4000


class RankFailed(RuntimeError):
    """Some rank brought an error to a meeting. This names the lowest such rank, and its error."""

    def __init__(self, place: str, rank: int, kind: str, message: str) -> None:
        super().__init__(place, rank, kind, message)
        self.place, self.rank, self.kind, self.message = place, rank, kind, message

    def __str__(self) -> str:
        return f"Rank {self.rank} failed in {self.place}, with {self.kind}: {self.message}"


@dataclass
class Meeting:
    """Holds the JSON `facts` of an `all_or_none` block: this rank's within it, and all ranks' after it."""

    facts: Any = None


class Agreement:
    """Lets the ranks that `groups` span check that they agree, in "meetings": barriers on the host.

    A meeting also merges JSON values and spreads errors. All ranks must make the same calls in the same
    order.
    """

    def __init__(self, groups: Sequence[dist.ProcessGroup], topic: str) -> None:
        self.channel = HostChannel(groups, topic)
        self.meetings = 0
        """The number of meetings so far. It is equal on all ranks, so it serves as a shared clock."""
        self.advice = ""
        """A hint that is appended to the error message if a wait fails."""
        self._unchecked: list[str] = []
        self.failure: str | None = None
        """Why the ranks' collectives can no longer be trusted to match. None while they can."""

    def meet(
        self,
        place: str,
        facts: Any = None,
        combine: Callable[[Any, Any], Any] = max,
        *,
        error: BaseException | None = None,
        doing: str = "",
    ) -> Any:
        """Wait until all ranks call this with the same `place`, and return their JSON `facts`, merged.

        Every rank raises `RuntimeError` if the places differ, and `RankFailed` if any rank brings an `error`.
        They can meet again after either. The result of `combine` must not depend on order or repeats, as with
        `max`. If any rank's facts are None, so is the result. `doing` replaces `place` in the message of a
        timeout.
        """

        def fold(ours: list[Any], theirs: list[Any]) -> list[Any]:
            places = {key: min(at, ours[0].get(key, at)) for key, at in theirs[0].items()}
            places = ours[0] | places
            failure = min(ours[1] or theirs[1], theirs[1] or ours[1])
            if len(places) > 1 or failure or ours[2] is None or theirs[2] is None:
                return [places, failure, None]
            return [places, failure, combine(ours[2], theirs[2])]

        rank = dist.get_rank() if dist.is_initialized() else 0
        for finish in list(before_any_meeting()) if dist.is_initialized() else ():
            finish()
        key = "\n".join([place, *self._unchecked])
        self._unchecked.clear()
        with self.in_step(doing or place):
            places, failure, facts = self.channel.merge([{key: rank}, _told(rank, error), facts], fold)
        self.meetings += 1
        if len(places) > 1:
            raise self._parted(places)
        if failure:
            raise RankFailed(place, *failure)
        return facts

    @contextmanager
    def all_or_none(
        self,
        place: str,
        others_raise: type[Exception] | None = None,
        *,
        combine: Callable[[Any, Any], Any] = max,
        catching: type[Exception] = Exception,
        all_raise: Callable[[RankFailed], Exception] | None = None,
    ) -> Iterator[Meeting]:
        """Run a block on each rank, then meet once. If the block raised on any rank, all ranks raise.

        By default a rank that failed raises its own error, and the others raise `RankFailed`. The block may
        set the `facts` of the `Meeting` that it is given. After the block they are those of all ranks.

        Args:
            others_raise: The ranks that did not fail raise this type instead, with the same message.
            combine: Merges the facts of two ranks, as in `meet`.
            catching: Other errors leave the block without a meeting.
            all_raise: Builds one error for every rank, failed or not, from the lowest rank's failure.
        """
        meeting = Meeting()
        try:
            yield meeting
        except catching as error:
            try:
                self.meet(place, error=error)
            except RankFailed as first:
                if all_raise:
                    raise all_raise(first) from error
                raise error from error.__cause__
        try:
            meeting.facts = self.meet(place, meeting.facts, combine)
        except RankFailed as first:
            if all_raise:
                raise all_raise(first) from None
            if others_raise:
                raise others_raise(str(first)) from None
            raise

    def gather(self, place: str, value: Any) -> dict[int, Any]:
        """Return every rank's JSON `value`, by global rank.

        Its cost grows with the job, so avoid it in steps.
        """
        self.meet(place)
        with self.in_step(place):
            return self.channel.gather(value)

    def two_that_differ(self, place: str, value: Any) -> dict[int, Any]:
        """Return two ranks' differing values, by rank, or {} if all ranks hold the same JSON `value`.

        Ranks compare digests first, so only those two values are sent.
        """
        rank, own = dist.get_rank() if dist.is_initialized() else 0, digest(value)
        first_holders = self.meet(place, {own: rank}, _lowest_two)
        if len(first_holders) == 1:
            return {}
        told = self.meet(place, {str(rank): value} if rank in first_holders.values() else {}, dict.__or__)
        return {int(key): told[key] for key in sorted(told, key=int)}

    def require_same(self, subject: str, lines: list[str], error: type[Exception] = ValueError) -> None:
        """Raise on every rank, with the first line that differs, unless all have the same `lines`."""
        by_rank = self.two_that_differ(f"the comparison of {subject}", lines)
        for row in zip_longest(*by_rank.values(), fillvalue="nothing more"):
            if row[0] != row[1]:
                found = "; ".join(f"rank {rank} has {line}" for rank, line in zip(by_rank, row, strict=True))
                raise error(f"Ranks disagree on {subject}: {found}. Make them the same on every rank.")

    @property
    def has_unchecked(self) -> bool:
        """Whether `check_later` has noted a collective that no meeting has compared yet."""
        return bool(self._unchecked)

    def check_later(self, collective: str) -> None:
        """Record a collective that was launched unchecked. The next `meet` checks that all ranks did so."""
        self._unchecked.append(collective)

    def in_step(self, doing: str) -> _InStep:
        """Return a context to put around collectives. An error within it makes all later communication raise.

        After such an error, nobody can tell which collectives the other ranks have run.
        """
        if self.failure:
            raise RuntimeError(
                f"These ranks are no longer usable together, since they fell out of step: {self.failure} "
                "Restart the job from a checkpoint."
            )
        return _InStep(self, doing)

    def fall_out_of_step(self, error: BaseException, doing: str) -> None:
        """Make all later communication raise. If `error` came from a wait, raise one that names `doing`."""
        if self.failure:
            return
        self.failure = f"{type(error).__name__} in {doing}."
        if isinstance(error, PeerLost):
            raise PeerLost(f"Gave up at {doing}: {error}.{self.advice}") from error.__cause__
        if type(error) is RuntimeError or isinstance(error, dist.DistError):
            raise type(error)(f"Failed in {doing}: {error}{self.advice}") from error

    @contextmanager
    def waiting_at_most(self, timeout: timedelta) -> Iterator[None]:
        """Within this context, wait at most `timeout` for the other ranks at each barrier (see `meet`)."""
        before = self.channel.timeout
        self.channel.timeout = min(before, timeout)
        try:
            yield
        finally:
            self.channel.timeout = before

    def _parted(self, places: dict[str, int]) -> RuntimeError:
        found = "; ".join(
            f"rank {rank} is at {key}".replace("\n", ", after starting ")
            for key, rank in sorted(places.items(), key=lambda item: item[1])
        )
        if len({key.partition("\n")[2] for key in places}) > 1:
            self.failure = f"{found}."
        return RuntimeError(
            f"Ranks are at different places: {found}. Every rank must make the same calls in the same order, "
            "each forward and backward among them. A unit that only some ranks run must lie within one that "
            "all of them run."
        )


class _InStep:
    """The context of `Agreement.in_step`. It surrounds every launch, where a generator would be slow."""

    def __init__(self, agreement: Agreement, doing: str) -> None:
        self._agreement, self._doing = agreement, doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._agreement.fall_out_of_step(error, self._doing)


def before_any_meeting() -> list[Callable[[], None]]:
    """Return the list of callbacks that this rank runs before every `Agreement.meet`.

    A running backward adds one. If that backward has raised, it launches the collectives that others wait
    for.
    """
    return owned_by(None, before_any_meeting, list)


def digest(value: Any) -> str:
    """Return a short hash of a JSON value, which is the same in every process."""
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=8).hexdigest()


def same_or_none(ours: Any, theirs: Any) -> Any:
    """Merge two ranks' facts for `meet`, so that the result is None unless all ranks agree."""
    return ours if ours == theirs else None


def _told(rank: int, error: BaseException | None) -> list[Any]:
    if isinstance(error, RankFailed):
        return [error.rank, error.kind, error.message]
    return [] if error is None else [rank, type(error).__name__, str(error)[:_LONGEST_MESSAGE]]


def _lowest_two(ours: dict[str, int], theirs: dict[str, int]) -> dict[str, int]:
    holders = ours | {key: min(rank, ours.get(key, rank)) for key, rank in theirs.items()}
    return dict(sorted(holders.items(), key=lambda item: item[1])[:2])
