"""Reading a sharded model's full tensors, and loading full tensors into it, one unit at a time."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.joining import Joining
from hyper_parallel.hsdp.comm.working_copy import Pairs
from hyper_parallel.hsdp.module import FSDPModule, unit_of
from hyper_parallel.hsdp.param_group import UNSHARDED, ParamGroup
from hyper_parallel.hsdp.registry import Scope
from hyper_parallel.layout import own_part, sharded_like
from hyper_parallel.platform import Handle

Named = tuple[str, torch.Tensor]
Stream = Generator[Named, None, None]


def whole_weights(
    model: nn.Module, *, dtype: torch.dtype | None = None, to_rank: int | None = None
) -> Generator[tuple[str, torch.Tensor], None, None]:
    """Yield the name and a whole copy of each entry of `model.state_dict()`. Every rank calls this.

    A rank that leaves the loop early serves the others until they have left too.

    Args:
        dtype: Floating tensors are cast to this. By default each has its shard's dtype.
        to_rank: Only this global rank gets the tensors. The others run an empty loop.
    """
    return whole_tensors(model, by_unit(model, model.state_dict(keep_vars=True)), dtype, to_rank)


def load_whole_weights(
    model: nn.Module,
    pairs: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor],
    *,
    strict: bool = True,
) -> None:
    """Copy whole tensors, named as in `state_dict()`, into the shards of `model`. Every rank calls this.

    Args:
        pairs: The same names and values on every rank, in one order. Ranks that give none are sent them.
            A mapping or list is checked before any weight changes, and a stream as it goes.
        strict: Raise unless every entry is given. A tied weight needs only one of its names.
    """
    scope, state = _scope_of(model), model.state_dict(keep_vars=True)
    pairs = list(pairs.items()) if isinstance(pairs, Mapping) else pairs
    with scope.agreement.all_or_none("load_whole_weights", ValueError):
        for group in _idle_groups(model):
            group.expire_working_copy()
            group.reshard()
        if isinstance(pairs, Sequence) and pairs:
            for name, tensor in pairs:
                _check_fit(name, tensor, state)
            _check_complete([name for name, _ in pairs], state if strict else {})
    # A stream may still read a tied weight under its other name. And hooks may have made an entry a copy.
    uses = Counter(map(id, state.values()))
    at_once = {id(tensor) for tensor in chain(model.parameters(), model.buffers()) if uses[id(tensor)] == 1}
    loaded, at_the_end = [], {}
    for name, tensor in _on_every_rank(scope, iter(pairs), state):
        loaded.append(name)
        if id(own := state[name]) in at_once:
            with torch.no_grad():
                compat.local_tensor(own).copy_(own_part(own, tensor))
        else:
            at_the_end[name] = sharded_like(own, tensor)
    if at_the_end:
        model.load_state_dict(at_the_end, strict=False)
    _check_complete(loaded, state if strict else {})


def by_unit(model: nn.Module, state: Mapping[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    """Split `state` into batches, starting a new one wherever a parameter belongs to another unit."""
    units = {id(param.sharded): group.id for group in _groups(model) for param in group.params}
    unit = None

    def unit_of_entry(entry: Named) -> int | None:
        nonlocal unit
        return (unit := units.get(id(entry[1]), unit))

    return [dict(entries) for _, entries in groupby(state.items(), unit_of_entry)]


def whole_tensors(
    model: nn.Module,
    batches: Sequence[Mapping[str, torch.Tensor]],
    dtype: torch.dtype | None = None,
    to_rank: int | None = None,
) -> Stream:
    """Do as `whole_weights` for any `batches` of tensors on the model's ranks.

    At most two are in memory at once.
    """
    stream = _stream(model, batches, dtype, to_rank)
    # Only a generator that has started cleans up when it is dropped.
    next(stream)
    return cast(Stream, stream)


def _stream(
    model: nn.Module, batches: Sequence[Mapping[str, Any]], dtype: torch.dtype | None, to_rank: int | None
) -> Generator[Named | None, None, None]:
    scope = _scope_of(model)
    with scope.agreement.all_or_none("whole_weights", ValueError):
        _idle_groups(model)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ValueError(f"dtype must be None or a floating dtype like torch.bfloat16, not {dtype!r}.")
    lines = [f"dtype={dtype}, to_rank={to_rank!r}", *(" ".join(batch) for batch in batches)]
    scope.agreement.require_same("whole_weights", lines)
    is_receiver = to_rank is None or (type(to_rank) is int and to_rank == dist.get_rank())
    if not scope.agreement.meet("whole_weights", is_receiver):
        raise ValueError(f"to_rank must be None or a rank that holds a part of the model, not {to_rank!r}.")
    gathers = _Gathers(scope, batches, dtype, to_rank)
    try:
        yield None
        while is_receiver and gathers.advance(is_wanted=True):
            while gathers.landed:
                name, tensor = gathers.landed.popleft()
                yield name, tensor.finish() if isinstance(tensor, Joining) else tensor
    finally:
        while dist.is_initialized() and not scope.agreement.failure and gathers.advance(is_wanted=False):
            pass


class _Gathers:
    """Gathers batches of tensors in turn. Before each, the ranks agree on whether any still wants it."""

    def __init__(
        self,
        scope: Scope,
        batches: Sequence[Mapping[str, Any]],
        dtype: torch.dtype | None,
        to_rank: int | None,
    ) -> None:
        self.landed: deque[tuple[str, Any]] = deque()
        self._scope, self._batches, self._dtype, self._to_rank = scope, deque(batches), dtype, to_rank
        self._coming: deque[tuple[str, Any]] = deque()
        self._in_flight: list[Handle] = []

    def advance(self, is_wanted: bool) -> bool:
        """Wait for the batch in flight, and launch the next. Return False once nothing is left."""
        with self._scope.agreement.in_step("whole_weights"):
            self._wait()
        self.landed, self._coming = self._coming if is_wanted else deque(), deque()
        if self._batches:
            # After an error, no rank launches any more.
            batches, self._batches = self._batches, deque()
            if self._launch(batches.popleft(), is_wanted):
                self._batches = batches
        return bool(self.landed or self._coming)

    @torch.no_grad()
    def _launch(self, batch: Mapping[str, Any], is_wanted: bool) -> bool:
        scope = self._scope
        # The buffers come before the meeting, so that it also reports a rank that ran out of memory. If no
        # rank wants the batch they were in vain, but the batch in flight has been dropped to make room.
        with scope.agreement.all_or_none("whole_weights") as meeting:
            coming = [(name, self._prepare(name, tensor)) for name, tensor in batch.items()]
            meeting.facts = is_wanted
        if not meeting.facts:
            return False
        joinings = [each for _, each in coming if isinstance(each, Joining)]
        with scope.agreement.in_step("whole_weights"):
            # The last all-gathers are the largest, and stay in flight.
            for left in range(max((len(each.joins) for each in joinings), default=0), 0, -1):
                self._wait()
                by_group: dict[dist.ProcessGroup, Pairs] = defaultdict(lambda: ([], []))
                for each in joinings:
                    each.add_gather(left, by_group)
                with scope.context.launch_lock:
                    launch = scope.context.platform.collectives.all_gather_coalesced
                    self._in_flight += [launch(*pairs, group) for group, pairs in by_group.items()]
        self._coming.extend(coming)
        return True

    def _prepare(self, name: str, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device. Call to_empty, and initialise or load it.")
        dtype = self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype
        return Joining(tensor, dtype, self._scope.context.device, self._to_rank)

    def _wait(self) -> None:
        while self._in_flight:
            self._in_flight.pop(0).wait()


def _on_every_rank(scope: Scope, pairs: Iterator[Named], state: Mapping[str, Any]) -> Iterator[Named]:
    """Yield each pair once all ranks have checked it.

    The lowest rank that has it sends it to those that do not.
    """
    while True:
        with scope.agreement.all_or_none("load_whole_weights", ValueError, combine=_lowest_rank) as meeting:
            tensor, meeting.facts = None, {"": None}
            if pair := next(pairs, None):
                _check_fit(*pair, state)
                name, tensor = pair
                meeting.facts = {name: [dist.get_rank(), compat.dtype_name(tensor.dtype)]}
        told = meeting.facts
        is_lacking = told.pop("", False) is None
        if not told:
            return
        if len(told) > 1:
            found = "; ".join(f"rank {rank} gives {name}" for name, (rank, _) in told.items())
            raise ValueError(
                f"Ranks disagree on load_whole_weights: {found}. Give them one order. Every rank that gives "
                "tensors must give the same names in the same order."
            )
        ((name, (source, dtype)),) = told.items()
        if is_lacking:
            tensor = _from_rank(scope, source, tensor, state[name].shape, getattr(torch, dtype))
        yield name, cast(torch.Tensor, tensor)


def _lowest_rank(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    return ours | {name: told and min(told, ours.get(name, told)) for name, told in theirs.items()}


def _from_rank(
    scope: Scope, source: int, tensor: torch.Tensor | None, shape: torch.Size, dtype: torch.dtype
) -> torch.Tensor:
    if not any(len(ranks) == dist.get_world_size() for ranks in scope.ranks):
        raise ValueError(
            "This model lies on some of the job's ranks, so each of them must give every tensor. "
            "load_whole_weights can send a missing tensor from another rank only if the model spans all "
            "ranks."
        )
    context, world = scope.context, cast(dist.ProcessGroup, dist.group.WORLD)
    whole = torch.empty(shape, dtype=dtype, device=context.device)
    if tensor is not None:
        whole.copy_(tensor.detach())
    with scope.agreement.in_step("load_whole_weights"):
        with context.launch_lock:
            handle = context.platform.collectives.broadcast(whole.view(-1), source, world)
        handle.wait()
    return whole


def _check_fit(name: str, tensor: torch.Tensor, state: Mapping[str, Any]) -> None:
    if not isinstance(state.get(name), torch.Tensor):
        raise ValueError(f"The model's state_dict has no tensor named {name}. Leave it out, or rename it.")
    if not isinstance(tensor, torch.Tensor) or isinstance(tensor, DTensor) or tensor.is_meta:
        raise ValueError(f"{name} must be a plain tensor with values. For shards, use load_state_dict.")
    if tensor.shape != state[name].shape:
        raise ValueError(
            f"{name} has the shape {tuple(tensor.shape)}, not {tuple(state[name].shape)}. Give the whole "
            "tensor, in the shape that the model has."
        )
    if state[name].is_meta:
        raise ValueError(f"The model's {name} is on the meta device. Call to_empty first.")


def _check_complete(names: list[str], state: Mapping[str, Any]) -> None:
    given = {id(state[name]) for name in names if name in state}
    if missing := [name for name, own in state.items() if torch.is_tensor(own) and id(own) not in given]:
        raise ValueError(
            f"load_whole_weights was not given {missing[0]}, the first of {len(missing)} that are missing. "
            "Give them too, or pass strict=False."
        )


def _groups(model: nn.Module) -> list[ParamGroup]:
    return list(
        dict.fromkeys(unit_of(each).group for each in model.modules() if isinstance(each, FSDPModule))
    )


def _idle_groups(model: nn.Module) -> list[ParamGroup]:
    """List the units of `model`, and raise if one is in a forward or backward.

    Call `state_dict()` first, which registers the shards of all the others.
    """
    for group in (groups := _groups(model)):
        if group.state >= UNSHARDED:
            raise RuntimeError(f"{group} is in a forward or backward. Move whole weights before or after it.")
    return groups


def _scope_of(model: nn.Module) -> Scope:
    """Return the `Scope` that spans all ranks of `model`.

    Forward and backward synchronise in it too, so a rank that is in one of those is noticed.
    """
    if not (groups := _groups(model)):
        raise ValueError(
            f"This {type(model).__name__} has no unit. Call fully_shard on it, or use state_dict()."
        )
    registry = groups[0].registry
    meshes = dict.fromkeys(param.sharding.mesh for group in groups for param in group.params)
    return registry.scope_over([*(group.scope for group in groups), *map(registry.scope_of, meshes)])
