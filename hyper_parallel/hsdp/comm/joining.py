"""The all-gathers that turn any DTensor into its whole value."""

from __future__ import annotations

from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from hyper_parallel import _torch_compat as compat
from hyper_parallel.hsdp.comm.working_copy import Pairs
from hyper_parallel.hsdp.pack_plan import build_rs_plan, shard_in_row, unpack_from_all_gather
from hyper_parallel.layout import Layout, Split


class _Join:
    """One all-gather, which undoes the cut of one mesh axis."""

    def __init__(
        self, group: dist.ProcessGroup, split: Split, shape: tuple[int, ...], like: torch.Tensor
    ) -> None:
        self.group, self.shape, dim = group, shape, split.dim
        if split.factor > 1:
            # A strided cut is a plain one within each of `factor` equal parts.
            shape, dim = (
                tuple(torch.empty(shape, device="meta").unflatten(dim, (split.factor, -1)).shape),
                dim + 1,
            )
        self.plan = build_rs_plan(shape, group.size(), dim)
        self.rows = like.new_empty(self.plan.packed_shape)

    def put(self, part: torch.Tensor) -> None:
        own = shard_in_row(self.rows[self.group.rank()], self.plan, self.group.rank())
        own.copy_(part if part.shape == own.shape else part.reshape(own.shape))

    def joined(self) -> torch.Tensor:
        return unpack_from_all_gather(self.rows, self.plan).view(self.shape)


class Joining:
    """Gathers one DTensor into a full tensor, with an all-gather for each mesh axis that shards it.

    With `to_rank`, a rank stops once its part has been passed on towards that rank.
    """

    def __init__(
        self, tensor: torch.Tensor, dtype: torch.dtype, device: torch.device, to_rank: int | None
    ) -> None:
        local, like = compat.local_tensor(tensor).detach(), torch.empty(0, dtype=dtype, device=device)
        self.joins: list[_Join | None] = []
        if isinstance(tensor, DTensor):
            mesh, here = tensor.device_mesh, tuple(tensor.device_mesh.get_coordinate() or ())
            cuts = [cut for cut in Layout.of(tensor).cuts_to_undo(here) if mesh.size(cut[0]) > 1]
            targets = [list(here)] if to_rank is None else (mesh.mesh == to_rank).nonzero().tolist()
            for at, (axis, split, shape) in enumerate(cuts):
                # The receiver's other axes say which of the equal groups serves it.
                fixed = set(range(mesh.ndim)) - {axis for axis, _, _ in cuts[at:]}
                serves = any(all(target[each] == here[each] for each in fixed) for target in targets)
                self.joins.append(_Join(mesh.get_group(axis), split, shape, like) if serves else None)
        if self.joins and self.joins[0]:
            self.joins[0].put(local)
        self._copy = None if self.joins else like.new_empty(local.shape).copy_(local)

    def add_gather(self, left: int, by_group: dict[dist.ProcessGroup, Pairs]) -> None:
        """Add to `by_group` the first of this tensor's last `left` all-gathers.

        The earlier ones must have finished.
        """
        at = len(self.joins) - left
        if at < 0 or (join := self.joins[at]) is None:
            return
        if at and (before := self.joins[at - 1]):
            join.put(before.joined())
            self.joins[at - 1] = None
        if join.rows.numel():
            by_group[join.group][0].append(join.rows.view(-1))
            by_group[join.group][1].append(join.rows[join.group.rank()])

    def finish(self) -> torch.Tensor:
        last = self.joins.pop() if self.joins else None
        return last.joined() if last else cast(torch.Tensor, self._copy)
