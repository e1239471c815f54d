"""The collectives and copies that move a bucket along one mesh axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from hyper_parallel.layout import StridedCopy, merge_copies

VECTORS, LINES = 2, 3
"""The regions for those. Matrices move between regions 0 and 1."""


class Span(NamedTuple):
    region: int
    offset: int
    length: int


@dataclass(frozen=True)
class Collective:
    kind: Literal["all_to_all", "all_gather", "broadcast", "all_reduce"]
    axis: int
    output: Span
    input: Span | None = None
    output_splits: tuple[int, ...] = ()
    input_splits: tuple[int, ...] = ()
    source: int = 0


@dataclass(frozen=True)
class Move:
    """Copies from region `source` to the other one."""

    source: int = 0
    copies: tuple[StridedCopy, ...] = ()

    @classmethod
    def merged(cls, source: int, copies: list[StridedCopy]) -> Move:
        return cls(source, tuple(merge_copies(copies)))

    def reversed(self) -> Move:
        return Move(1 - self.source, tuple(copy.reversed() for copy in self.copies))


@dataclass(frozen=True)
class Hop:
    """Copies, then collectives that run side by side, then copies."""

    before: Move
    calls: tuple[Collective, ...]
    after: tuple[Move, ...] = ()


IDLE = Hop(Move(), ())
"""Where nothing passes through a rank. Left out, its next hop would start earlier than its peers' do,
and overtake another bucket's collective on the same group."""


@dataclass(frozen=True)
class Exchange:
    """One axis of the way to the owners: each member hands each other the pieces that go its way."""

    axis: int
    member: int
    """This rank's place along the axis."""
    columns: dict[int, list[int]]
    """`columns[receiver][sender]` elements move. Receivers that this rank need not know of are left out."""
    sent: tuple[int, ...]
    """By receiver."""
    start: Span
    """Where the outgoing pieces lie, by receiver."""

    @property
    def received(self) -> tuple[int, ...]:
        return tuple(self.columns.get(self.member, [0] * len(self.sent)))


def by_all_to_all(exchange: Exchange, repack: Move) -> tuple[Hop, Hop, int]:
    """The hop there, the hop back, and the region in which the pieces arrive, by sender."""
    axis, start, sent, received = exchange.axis, exchange.start, exchange.sent, exchange.received
    end = Span(1 - start.region, 0, sum(received))
    there = Hop(repack, (Collective("all_to_all", axis, end, start, received, sent),))
    back = Hop(Move(), (Collective("all_to_all", axis, start, end, sent, received),), (repack.reversed(),))
    return there, back, end.region


def by_gather_broadcast(exchange: Exchange, repack: Move) -> tuple[Hop, Hop, int]:
    """The same exchange, in which every member gets everything and picks its own part."""
    axis, me, start, columns = exchange.axis, exchange.member, exchange.start, exchange.columns
    here, other, members = start.region, 1 - start.region, len(exchange.sent)

    stride = max(_total([columns[receiver] for receiver in columns], members))
    skipped = _total([columns[receiver] for receiver in columns if receiver < me], members)
    arrivals = zip(exchange.received, accumulate(exchange.received, initial=0), strict=False)
    picks = [StridedCopy.run(n, m * stride + skipped[m], at) for m, (n, at) in enumerate(arrivals) if n]
    gather = Collective(
        "all_gather", axis, Span(other, 0, members * stride), Span(here, start.offset, stride)
    )
    there = Hop(repack, (gather,), (Move.merged(other, picks),))

    calls, picks, own, offset, target = [], [], [], 0, start.offset
    for receiver in sorted(columns):
        length, mine = sum(columns[receiver]), columns[receiver][me]
        if receiver == me:
            own.append(StridedCopy.run(length, 0, offset))
        if length:
            calls.append(Collective("broadcast", axis, Span(other, offset, length), source=receiver))
        picks.append(StridedCopy.run(mine, offset + sum(columns[receiver][:me]), target))
        offset, target = offset + length, target + mine
    back = Hop(Move.merged(here, own), tuple(calls), (Move.merged(other, picks), repack.reversed()))
    return there, back, here


def _total(columns: Sequence[list[int]], members: int) -> list[int]:
    return list(map(sum, zip(*columns, strict=True))) if columns else [0] * members
