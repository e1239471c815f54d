"""Ranks meet on the host before each collective, so that none ever receives another unit's bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import torch.distributed as dist

from hyper_parallel.distributed.host import HostChannel, PeerLost


class Peers:
    """The ranks of one mesh, as this rank sees them."""

    def __init__(self, groups: Sequence[dist.ProcessGroup]) -> None:
        self.meetings = 0
        """A clock that reads the same on every rank."""
        self._rank = dist.get_rank()
        self._unannounced: list[str] = []
        self._failure: str | None = None
        self.use(groups)

    def use(self, groups: Sequence[dist.ProcessGroup]) -> None:
        """Meet over `groups` from now on, and with their timeout."""
        self._channel = HostChannel(groups, "hsdp")

    def meet(
        self, place: str, facts: Any = None, combine: Callable[[Any, Any], Any] = max, doing: str = ""
    ) -> Any:
        """Wait until all ranks are at `place`, and return their JSON `facts`, combined.

        If some are elsewhere, all raise. Nothing was sent yet, so they can go on afterwards.
        `doing` may tell this rank's purpose more exactly, for the error if it waits in vain.
        """

        def fold(ours: list[Any], theirs: list[Any]) -> list[Any]:
            if len(ours[0]) == 1 and ours[0].keys() == theirs[0].keys():
                merged = None if ours[1] is None else combine(ours[1], theirs[1])
                return [{key: min(rank, theirs[0][key]) for key, rank in ours[0].items()}, merged]
            ranks = sorted([*ours[0].items(), *theirs[0].items()], key=lambda item: -item[1])
            return [dict(ranks), None]

        key = "\n".join([place, *self._unannounced])
        self._unannounced.clear()
        with self.in_step(doing or place):
            places, facts = self._channel.merge([{key: self._rank}, facts], fold)
        self.meetings += 1
        if len(places) > 1:
            raise self._parted(places)
        return facts

    @contextmanager
    def checking_input(self, place: str) -> Iterator[None]:
        """Around checks that each rank makes alone. If they raise on any rank, all ranks raise."""
        try:
            yield
        except Exception as error:
            self.meet(place, f"rank {self._rank}: {error}")
            raise
        if complaint := self.meet(place, ""):
            raise ValueError(f"{place} failed on {complaint}")

    @property
    def has_unchecked(self) -> bool:
        return bool(self._unannounced)

    def check_later(self, collective: str) -> None:
        """Note a collective that was started without meeting. The next meeting compares the notes."""
        self._unannounced.append(collective)

    def require_same(self, subject: str, lines: list[str]) -> None:
        """Raise on every rank, with the first line that differs, unless all have the same `lines`."""
        with self.in_step(f"the comparison of {subject}"):
            if len(set(map(str, self._channel.gather(lines).values()))) == 1:
                return
            by_rank = self._channel.gather(lines)
        for row in zip_longest(*by_rank.values(), fillvalue="nothing more"):
            if len(set(row)) > 1:
                holders = {line: rank for rank, line in reversed(list(zip(by_rank, row, strict=True)))}
                found = "; ".join(f"rank {rank} has {line}" for line, rank in reversed(holders.items()))
                raise ValueError(f"Ranks disagree on {subject}: {found}. Make them the same on every rank.")

    @contextmanager
    def in_step(self, doing: str) -> Iterator[None]:
        """Around communication. After a failure here, nobody can tell which collectives the others ran."""
        if self._failure:
            raise RuntimeError(
                f"This sharded model is no longer usable, since its ranks fell out of step: {self._failure} "
                "Restart the job from a checkpoint."
            )
        try:
            yield
        except BaseException as error:
            if self._failure:
                raise
            self._failure = f"{type(error).__name__} in {doing}."
            if isinstance(error, PeerLost):
                raise PeerLost(f"Gave up at {doing}: {error}.") from error.__cause__
            if type(error) is RuntimeError or isinstance(error, dist.DistError):
                raise type(error)(f"Failed in {doing}: {error}") from error
            raise

    def _parted(self, places: dict[str, int]) -> RuntimeError:
        found = "; ".join(
            f"rank {rank} is at {key}".replace("\n", ", after starting ")
            for key, rank in sorted(places.items(), key=lambda item: item[1])
        )
        if len({key.partition("\n")[2] for key in places}) > 1:
            self._failure = f"{found}."
        return RuntimeError(
            f"Ranks are running different units: {found}. Every rank must run the same units in the same "
            "order. If a module runs on some ranks only, leave it to the unit that encloses it."
        )
