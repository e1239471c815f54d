"""Ranks that step together first agree, on the host, that they can. If not, all of them raise."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from hyper_parallel.distributed.agreement import Agreement, same_or_none
from hyper_parallel.distributed.host import either_mask
from hyper_parallel.distributed.mesh import meeting_order
from hyper_parallel.optim.hyperparameters import Hyperparameters
from hyper_parallel.optim.params import UNNAMED, Param, Ranks

Facts = dict[str, str]
_PLACE = "the optimizer's step"


class _News(NamedTuple):
    """The errors that ranks have found and who has heard of them, passed from mesh to mesh before a step.

    Sets of ranks are bit masks in hex.
    """

    problem: list[Any]
    """The lowest rank that has found a problem, and its message. Empty if there is none."""
    linked: bool
    """Whether some rank is in several meshes, so that news may need several sweeps to spread."""
    heard: str
    """The ranks whose news this includes."""
    named: str
    """The ranks that share a mesh with one in `heard`."""
    informed: str
    """The ranks that have the news of all others."""
    sweeps: int
    """The most sweeps over the meshes that any rank needed to become informed."""
    lacks_kernel: bool

    @staticmethod
    def combine(ours: Sequence[Any], theirs: Sequence[Any]) -> _News:
        heard, named, informed = (either_mask(ours[at], theirs[at]) for at in (2, 3, 4))
        problem, linked = _first(ours[0], theirs[0]), ours[1] or theirs[1]
        return _News(problem, linked, heard, named, informed, max(ours[5], theirs[5]), ours[6] or theirs[6])


class StepCheck:
    """Checks on the host that all ranks are about to take the same optimizer step, and that none has failed.

    It covers the ranks that share one of the optimizer's meshes with this rank, directly or through others.
    """

    def __init__(self, params: Sequence[Param], settings: Callable[[torch.device], Facts]) -> None:
        self._settings = settings
        self._params: dict[Ranks, list[Param]] = {}
        for param in params:
            self._params.setdefault(param.ranks, []).append(param)
        self.meshes = sorted(self._params, key=lambda ranks: (meeting_order(ranks.members), ranks.shape))
        self._agreements = {ranks: Agreement(ranks.groups, "optim") for ranks in self.meshes if ranks.groups}
        self._named = hex(sum(1 << rank for rank in {r for ranks in self._agreements for r in ranks.members}))
        self._fixed_digests: dict[Ranks, str] = {}
        self._sweeps = 1
        self.any_lacks_kernel = False
        """Whether any rank lacked an optional kernel at the latest `confirm`."""

    def confirm(
        self,
        hypers: Sequence[Hyperparameters],
        arguments: Mapping[Ranks, list[str]],
        problem: str | None,
        lacks_kernel: bool,
    ) -> None:
        """Raise on every rank if any has a `problem`, or if two are about to take different steps."""
        self.any_lacks_kernel = lacks_kernel
        if self._agreements:
            problem = self._spread(hypers, arguments, problem)
        if problem is not None:
            raise RuntimeError(problem)

    def anywhere(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank that steps with this one. All of them must call this."""
        return self._sweep(flag, max)

    def first_message(self, message: str | None) -> str | None:
        """Return this rank's message, or else that of the lowest rank that has one, or else None."""
        first = self._sweep([dist.get_rank(), message] if message and self._agreements else [], _first)
        return message or (f"On rank {first[0]}: {first[1]}" if first else None)

    def _spread(
        self, hypers: Sequence[Hyperparameters], arguments: Mapping[Ranks, list[str]], problem: str | None
    ) -> str | None:
        """Compare the step and exchange errors on each mesh in turn. Return a rank's error, or None.

        Ranks repeat this until each knows that all have heard from all, and then stop together.
        """
        rank = dist.get_rank()
        own = [] if problem is None else [rank, f"On rank {rank}: {problem}"]
        news = _News(
            own, len(self._agreements) > 1, hex(1 << rank), self._named, "0x0", 0, self.any_lacks_kernel
        )
        for sweep in count(1):
            for ranks, agreement in self._agreements.items():
                digest = self._digest(ranks, hypers, arguments.get(ranks)) if sweep == 1 else ""
                common, told = agreement.meet(_PLACE, [digest, news], _combine)
                news = _News(*told)
                if common is None and not news.problem:
                    facts = self._fixed_facts(ranks) | self._step_facts(ranks, hypers, arguments.get(ranks))
                    news = news._replace(problem=[rank, _difference(agreement, facts)])
            if news.heard == news.named and not (informed := int(news.informed, 16)) >> rank & 1:
                news = news._replace(informed=hex(informed | 1 << rank), sweeps=max(news.sweeps, sweep))
            if not news.linked or (news.informed == news.named and sweep >= 2 * news.sweeps):
                break
        self._sweeps, self.any_lacks_kernel = news.sweeps, news.lacks_kernel
        return problem or (news.problem[1] if news.problem else None)

    def _sweep(self, facts: Any, combine: Callable[[Any, Any], Any]) -> Any:
        for agreement in [*self._agreements.values()] * self._sweeps:
            facts = agreement.meet(_PLACE, facts, combine)
        return facts

    def _digest(self, ranks: Ranks, hypers: Sequence[Hyperparameters], arguments: list[str] | None) -> str:
        if ranks not in self._fixed_digests:
            self._fixed_digests[ranks] = _hash(self._fixed_facts(ranks))
        groups: dict[int, int] = {}
        each = [(groups.setdefault(p.group, len(groups)), _gradient_kind(p)) for p in self._params[ranks]]
        return _hash(
            (self._fixed_digests[ranks], each, [hypers[group] for group in groups if hypers], arguments)
        )

    def _fixed_facts(self, ranks: Ranks) -> Facts:
        params = self._params[ranks]
        device = next((p.work_device for p in params if p.device.type != "meta"), torch.device("cpu"))
        facts = {f"the setting {name}": value for name, value in self._settings(device).items()}
        for at, param in enumerate(params):
            name = f"number {at}" if param.name.startswith(UNNAMED) else repr(param.name)
            facts[f"parameter {name}"] = f"{param.dtype}, {param.layout}, {param.view}"
        return facts

    def _step_facts(
        self, ranks: Ranks, hypers: Sequence[Hyperparameters], arguments: list[str] | None
    ) -> Facts:
        facts = {"the layers in qk_logits": str(arguments)}
        for param in self._params[ranks]:
            facts[f"the gradient of {param.name!r}"] = _gradient_kind(param)
            facts[f"the group of {param.name!r}"] = repr(hypers[param.group]) if hypers else "invalid"
        return facts


def _first(ours: list[Any], theirs: list[Any]) -> list[Any]:
    return min(ours or theirs, theirs or ours)


def _combine(ours: list[Any], theirs: list[Any]) -> list[Any]:
    return [same_or_none(ours[0], theirs[0]), _News.combine(ours[1], theirs[1])]


def _difference(agreement: Agreement, facts: Facts) -> str:
    told = agreement.two_that_differ(_PLACE, list(facts.items()))
    if not told:
        return "Ranks give their optimizers the parameters in different groups."
    (first, ours), (second, theirs) = ((rank, dict(items)) for rank, items in told.items())
    what = next((key for key in ours | theirs if ours.get(key) != theirs.get(key)), None)
    if what is None:
        return (
            f"Ranks {first} and {second} give their optimizers the parameters in different orders or groups."
        )
    return (
        f"Ranks differ in {what}: {ours.get(what, 'absent')} on rank {first}, but "
        f"{theirs.get(what, 'absent')} on rank {second}. Ranks that share a mesh need the same parameters, "
        "settings and set of gradients (zeros, where a rank has none)."
    )


def _gradient_kind(param: Param) -> str:
    grad = param.tensor.grad
    if grad is None:
        return "None"
    if isinstance(grad, DTensor) and grad.placements != param.placements:
        return str(grad.placements)
    return "a tensor"


def _hash(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
