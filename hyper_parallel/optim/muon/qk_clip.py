"""QK-clip: shrink the query and key rows of the heads whose attention logits have grown too large."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate

from hyper_parallel._torch_compat import local_tensor
from hyper_parallel.layout.blocks import Shape
from hyper_parallel.optim.checks import check_count
from hyper_parallel.optim.elementwise import updating
from hyper_parallel.optim.matrices import Matrices
from hyper_parallel.optim.params import Param, Ranks, layout_of
from hyper_parallel.optim.state import MASTER
from hyper_parallel.platform.lookup import platform_for

Logits = torch.Tensor | tuple[torch.Tensor, Sequence[int]]
"""Each head's largest logit: of all heads, or of those with the given indices."""


@dataclass(frozen=True, kw_only=True, eq=False)
class QKClip:
    """One attention layer for QK-clip (arXiv:2507.20534), which shrinks heads whose logits pass `threshold`.

    For a fused weight, give it as both `query` and `key`: its rows start with all of Q, then all of K.
    For latent attention (MLA), give the two up-projections, with `rotary` and `value`.
    """

    query: torch.Tensor = field(repr=False)
    key: torch.Tensor = field(repr=False)
    heads: int
    kv_heads: int | None = None
    """The number of key heads, if grouped-query attention makes it less than `heads`."""
    threshold: float = 100.0
    query_bias: torch.Tensor | None = field(default=None, repr=False)
    key_bias: torch.Tensor | None = field(default=None, repr=False)
    rotary: int = 0
    """The number of rotary rows at the end of each query head. Their key is shared, and is not scaled."""
    value: int = 0
    """The number of value rows at the end of each head in `key`. They are not scaled."""
    interleaved: bool = False
    """Whether a fused weight holds the queries, the key and the value of one key head after the other."""

    def __post_init__(self) -> None:
        check_count("QKClip.heads", self.heads, 1)
        if self.kv_heads is not None:
            check_count("QKClip.kv_heads", self.kv_heads, 1)
            if self.heads % self.kv_heads:
                raise ValueError(f"QKClip.kv_heads={self.kv_heads} must divide heads={self.heads}.")
        if not self.threshold > 0:
            raise ValueError(f"QKClip.threshold must be above 0, not {self.threshold!r}.")
        check_count("QKClip.rotary", self.rotary, 0)
        check_count("QKClip.value", self.value, 0)
        if self.interleaved if self.query is not self.key else self.rotary or self.value:
            raise ValueError(
                "QKClip's `interleaved` works only with a fused weight, given as both `query` and `key`. "
                "Its `rotary` and `value` work only with two separate weights."
            )


def with_replacements(layer: QKClip, replacements: Mapping[torch.Tensor, torch.Tensor]) -> QKClip:
    """Return a copy of `layer` that refers to the parameters which have replaced its own."""
    tensors = {name: value for name, value in vars(layer).items() if isinstance(value, torch.Tensor)}
    changes: dict[str, Any] = {name: replacements.get(old, old) for name, old in tensors.items()}
    return replace(layer, **changes)


@dataclass(frozen=True)
class _Rows:
    """The rows of a weight or bias that QK-clip scales, in one equally long run for each key head."""

    param: Param
    first: int
    count: int
    run: tuple[tuple[int, int], ...]
    """The parts of one run, as (rows, power). Those rows are multiplied by √(threshold / logit) to that
    power."""


class QKClipper:
    """Applies QK-clip after a step.

    The constructor raises `ValueError` if a layer does not fit its parameters.
    """

    def __init__(self, layers: Mapping[str, QKClip], params: Sequence[Param], replicas: Ranks) -> None:
        self._layers, self._replicas = layers, replicas
        by_id = {id(param.tensor): param for param in params}
        self._rows = {name: _rows_of(name, layer, by_id) for name, layer in layers.items()}

    def check(self, logits: Mapping[str, Logits]) -> dict[Ranks, list[str]]:
        """Validate `logits`, and return the layers that each mesh is about to clip, for ranks to compare."""
        if not isinstance(logits, Mapping):
            raise ValueError("qk_logits must be a dict, with the keys of Muon(qk_clip=...).")
        for name, given in logits.items():
            if name not in self._layers:
                raise ValueError(f"qk_logits has {name!r}, but Muon(qk_clip=...) has {list(self._layers)}.")
            (values, indices), heads = self._parse(name, given), self._layers[name].heads
            if not isinstance(values, torch.Tensor) or values.shape != (len(indices),):
                raise ValueError(
                    f"qk_logits[{name!r}] must be a 1-D tensor of {len(indices)} values, one for each head."
                )
            if len(set(indices)) < len(indices) or not all(
                isinstance(i, int) and 0 <= i < heads for i in indices
            ):
                raise ValueError(
                    f"qk_logits[{name!r}] needs distinct head indices below {heads}, not {indices}."
                )
            if isinstance(values, DTensor) and any(
                p.is_partial() and p != Partial("max") for p in values.placements
            ):
                raise ValueError(
                    f"qk_logits[{name!r}] is {values.placements}. Only Partial('max') can be reduced."
                )
        layers: dict[Ranks, list[str]] = {}
        for name, rows in self._rows.items():
            if name in logits:
                layers.setdefault(rows[0].param.ranks, []).append(f"{name}: {self._layers[name]}")
        return layers

    def clip(
        self,
        logits: Mapping[str, Logits],
        states: Mapping[torch.Tensor, dict[str, Any]],
        pass_elements: Callable[[torch.device], int],
    ) -> None:
        together: dict[tuple[tuple[dist.ProcessGroup, ...], torch.device], dict[str, torch.Tensor]] = {}
        for name, rows in sorted(self._rows.items(), key=lambda item: item[1][0].param.ranks.members):
            if name in logits and (query := rows[0].param).here:
                largest, groups = self._local_largest(name, logits[name], query.work_device)
                groups = tuple(dict.fromkeys(query.ranks.groups + self._replicas.groups + groups))
                together.setdefault((groups, query.work_device), {})[name] = largest
        for (groups, device), layers in together.items():
            # A logit that overflowed says nothing of how far to shrink, and would erase the head.
            joined = torch.cat(list(layers.values())).nan_to_num_(0.0, 0.0, 0.0)
            for group in groups:
                platform_for(device).collectives.all_reduce(joined, group, "max").wait()
            if any(part.param.device != device for name in layers for part in self._rows[name]):
                joined = joined.cpu()
            for name, largest in zip(layers, joined.split([len(v) for v in layers.values()]), strict=True):
                layer = self._layers[name]
                largest = largest.view(layer.kv_heads or layer.heads, -1).amax(dim=1)
                factors = torch.where(largest > layer.threshold, (layer.threshold / largest).sqrt(), 1.0)
                for part in self._rows[name]:
                    master = states.get(part.param.tensor, {}).get(MASTER)
                    _scale(part, factors, master, pass_elements(device))

    def _parse(self, name: str, given: Logits) -> tuple[torch.Tensor, list[int]]:
        if isinstance(given, tuple) and len(given) == 2:
            indices = given[1].tolist() if isinstance(given[1], torch.Tensor) else given[1]
            if not isinstance(indices, Iterable):
                raise ValueError(f"qk_logits[{name!r}] needs a list of head indices, not {indices!r}.")
            return given[0], list(indices)
        return given, list(range(self._layers[name].heads))

    def _local_largest(
        self, name: str, given: Logits, device: torch.device
    ) -> tuple[torch.Tensor, tuple[dist.ProcessGroup, ...]]:
        """Return this rank's largest logit for each head, and the process groups of a DTensor's mesh.

        Heads that this rank has not seen get zero.
        """
        (values, indices), ranks, heads = self._parse(name, given), Ranks(), self._layers[name].heads
        if isinstance(values, DTensor):
            ranks = Ranks.of_mesh(values.device_mesh)
            layout = layout_of(values, tuple(Replicate() if p.is_partial() else p for p in values.placements))
            indices = [i for start, n in layout.runs(0, ranks.coordinate) for i in indices[start : start + n]]
        local = local_tensor(values).detach().to(device, torch.float32)
        if indices == list(range(heads)):
            return local, ranks.groups
        largest = local.new_zeros(heads)
        # Indexing by a list would upload it, and wait for the device.
        for shift, run in groupby(range(len(indices)), key=lambda at: indices[at] - at):
            first, *rest = run
            largest.narrow(0, first + shift, 1 + len(rest)).copy_(local.narrow(0, first, 1 + len(rest)))
        return largest, ranks.groups


def _rows_of(name: str, layer: QKClip, by_id: Mapping[int, Param]) -> list[_Rows]:
    def find(tensor: torch.Tensor) -> Param:
        if id(tensor) not in by_id:
            raise ValueError(
                f"qk_clip[{name!r}] has a tensor that is not a parameter of this optimizer. Build each "
                "QKClip from the model's parameters after sharding, and give those to Muon too."
            )
        return by_id[id(tensor)]

    query, key, kv_heads = find(layer.query), find(layer.key), layer.kv_heads or layer.heads
    query_rows, key_rows, queries = _row_count(query), _row_count(key), layer.heads // kv_heads
    if query is key:
        head, rest = divmod(query_rows, layer.heads + 2 * kv_heads)
        fitting = (0, 0) if rest else (layer.heads * head, kv_heads * head)
        # Values may be of another size than keys, which only the view can tell.
        query_rows, key_rows = _fused_rows(query.view.split, layer.heads, kv_heads) or fitting
    head, rest = divmod(query_rows, layer.heads)
    plain = head - layer.rotary
    if rest or plain <= 0 or key_rows != kv_heads * (plain + layer.value):
        raise ValueError(
            f"qk_clip[{name!r}]: {layer.heads} query and {kv_heads} key heads of one size do not fit "
            f"{query.name!r} with {_row_count(query)} rows and {key.name!r} with {_row_count(key)}."
        )
    query_run, key_run = ((plain, 1), (layer.rotary, 2)) * queries, ((plain, 1), (layer.value, 0))
    rows = [
        _Rows(query, 0, query_rows, query_run),
        _Rows(key, query_rows * (query is key), key_rows, key_run),
    ]
    if layer.interleaved:
        runs = ((queries * head, 1), (2 * head, 0)), ((queries * head, 0), (head, 1), (head, 0))
        rows = [_Rows(query, 0, _row_count(query), run) for run in runs]
    for weight, bias in zip(rows[:2], (layer.query_bias, layer.key_bias), strict=True):
        if bias is not None:
            if bias.shape != (_row_count(weight.param),):
                raise ValueError(
                    f"qk_clip[{name!r}]: {find(bias).name!r} is not the bias of {weight.param.name!r}."
                )
            rows.append(replace(weight, param=find(bias)))
    return rows


def _fused_rows(split: tuple[int, ...], heads: int, kv_heads: int) -> tuple[int, int] | None:
    if len(split) == heads + 2 * kv_heads:
        return sum(split[:heads]), sum(split[heads : heads + kv_heads])
    return (split[0], split[1]) if len(split) in (2, 3) else None


def _row_count(param: Param) -> int:
    return Matrices(param.layout, param.view).rows


def _scale(rows: _Rows, factors: torch.Tensor, master: torch.Tensor | None, limit: int) -> None:
    param = rows.param
    factors = factors.to(param.device).unsqueeze(1)
    parts = [(factors if power == 1 else factors**power).expand(-1, n) for n, power in rows.run if n]
    by_row = torch.cat(parts, dim=1).flatten()
    box: tuple[Shape, Shape]
    if param.tensor.dim() == 1 and param.view.flat_shape is None:
        blocks, dim, box = param.layout.blocks(param.ranks.coordinate), 0, ((rows.first,), (rows.count,))
    else:
        matrices = Matrices(param.layout, param.view)
        blocks, dim = matrices.blocks(param.ranks.coordinate), matrices.row_dim
        box = matrices.box(0, matrices.shape[0], rows.first, rows.count)
    for held in filter(None, (block.within(*box) for block in blocks)):
        for block in held.cut(limit):
            factor = by_row.narrow(0, block.start[dim] - rows.first, block.size[dim])
            masters = [None if master is None else block.of(local_tensor(master))]
            with updating([block.of(local_tensor(param.tensor))], masters) as (weight,):
                weight.mul_(factor.view(-1, *[1] * (weight.dim() - dim - 1)))
