"""Turns the race checks on and off."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hyper_parallel_sim.clocks import timeline
from hyper_parallel_sim.collectives import release_abandoned
from hyper_parallel_sim.memory import findings
from hyper_parallel_sim.operators import HostReadWatch, OperatorWatch, Refusal

_watch = OperatorWatch()


def is_checking() -> bool:
    return findings.checking_since is not None


@contextmanager
def checked(refusal: Refusal | None = None) -> Iterator[None]:
    """Raise `StreamRace` for any race within the context. `refusal` may reject operators as a device would.

    Contexts nest. Work that is unfinished when one ends is still unfinished in the next.
    """
    before = _watch.refusals
    _watch.refusals = [*before, refusal] if refusal else before
    try:
        if is_checking():
            yield
        else:
            with _outermost():
                yield
        findings.raise_deferred()
    finally:
        _watch.refusals = before


@contextmanager
def _outermost() -> Iterator[None]:
    findings.checking_since = timeline.now
    try:
        # A generated kernel would hide its reads and writes, so compiled functions run as written.
        with torch.compiler.set_stance("force_eager"), HostReadWatch(), _watch:
            yield
        release_abandoned()
    except BaseException:
        findings.forget()
        findings.deferred = None
        release_abandoned()
        raise
    finally:
        findings.checking_since = None
