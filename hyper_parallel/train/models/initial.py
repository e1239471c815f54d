"""Initialising a new model by its own constructor. One rank draws each weight, and sends it to the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from hyper_parallel._torch_compat import dtype_name
from hyper_parallel.train.models.weights import Weights, real_parameters
from hyper_parallel.train.ranks.job import Job
from hyper_parallel.train.ranks.seeds import seed_generators

_PASS_ELEMENTS = 2**26
_MOST_PASSES = 32


def initial_weights(construct: Callable[[], nn.Module], seed: int, job: Job | None = None) -> Weights:
    """Yield the model's initial weights on every rank of `job`, without building the whole model.

    The constructor runs once for each share of the parameters, with all others on the meta device, where
    initialising them costs nothing. The shares depend on the model alone, and so do the weights.
    """
    shares, given = list_shares(construct), set()
    ranks, rank = (job.size, job.rank) if job else (1, 0)
    for first in range(0, len(shares), ranks):
        numbers = range(first, min(first + ranks, len(shares)))
        # The ranks that draw are spread over the hosts, so that each host needs memory for few shares.
        number = dict(zip(range(0, ranks, ranks // len(numbers)), numbers, strict=False)).get(rank)
        drawn = {} if number is None else draw_share(construct, seed, number, shares[number])
        for name, weight in _from_all_ranks(drawn, job) if job and ranks > 1 else drawn.items():
            if name not in given:
                given.add(name)
                yield name, weight
        del drawn


def list_shares(construct: Callable[[], nn.Module]) -> list[range]:
    """Split the parameters into shares to initialise one at a time, as ranges in registration order."""
    with real_parameters(range(0)) as sizes:
        construct()
    limit = max(_PASS_ELEMENTS, sum(sizes) // _MOST_PASSES)
    shares, start, elements = [], 0, 0
    for index, size in enumerate(sizes):
        if elements and elements + size > limit:
            shares.append(range(start, index))
            start, elements = index, 0
        elements += size
    return [*shares, range(start, len(sizes))]


def draw_share(construct: Callable[[], nn.Module], seed: int, number: int, share: range) -> dict[str, Tensor]:
    seed_generators(seed, *(("weights", number) if number else ()))
    with real_parameters(share):
        model = construct()
    return {name: weight.detach() for name, weight in model.named_parameters() if not weight.is_meta}


def depends_on_seed(construct: Callable[[], nn.Module]) -> bool:
    """Whether the constructor's weights are random, not loaded. Only the first and last ones are compared."""
    shares = list_shares(construct)
    for number in {0, len(shares) - 1}:
        first, second = (draw_share(construct, seed, number, shares[number]) for seed in range(2))
        if not all(torch.equal(weight, second[name]) for name, weight in first.items()):
            return True
    return False


def _from_all_ranks(drawn: dict[str, Tensor], job: Job) -> Iterator[tuple[str, Tensor]]:
    listing = [(name, weight.shape, dtype_name(weight.dtype)) for name, weight in drawn.items()]
    for rank, weights in job.agreement.gather("the drawing of weights", listing).items():
        for name, shape, dtype in weights:
            weight = torch.empty(shape, dtype=getattr(torch, dtype), device=job.platform.device)
            if rank == job.rank:
                weight.copy_(drawn[name])
            job.broadcast(weight.view(-1), rank)
            yield name, weight
