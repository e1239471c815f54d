"""Where a plain parameter lies on a mesh, read from the annotations of the package spmd_types.

torchtitan marks its tensor- and expert-parallel blocks so, and computes with plain tensors.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

Placements = tuple[Placement, ...]


def annotated_placements(
    param: torch.Tensor, mesh: DeviceMesh, data_axes: tuple[int, ...]
) -> tuple[Placements, Placements]:
    """Of `param` and of its gradient. Data-parallel axes and those of one rank need no annotation."""
    # Whoever has annotated a parameter has imported it.
    spmd = sys.modules.get("spmd_types")
    types = dict(spmd.get_local_type(param)) if spmd else {}
    cuts = _cuts(spmd.get_partition_spec(param)) if spmd else {}
    pairs: list[tuple[Placement, Placement]] = []
    for at, name in enumerate(mesh.mesh_dim_names or ()):
        if at in data_axes or mesh.size(at) == 1:
            pairs.append((Replicate(), Replicate()))
            continue
        axis = spmd and spmd.MeshAxis.of(mesh.get_group(at))
        kind = types.pop(axis, None)
        dim = next((dim for dim, axes in cuts.items() if axes[:1] == [axis]), None)
        if dim is not None:
            cuts[dim].pop(0)
            pairs.append((Shard(dim), Shard(dim)))
        elif spmd and kind in (spmd.R, spmd.I):
            pairs.append((Replicate(), Partial() if kind is spmd.R else Replicate()))
        else:
            raise ValueError(
                f"with dp_mesh_dims it must be a DTensor on {mesh}, or have the spmd_types annotation R, I "
                f"or S(dim) on the axis {name!r}. Or leave out dp_mesh_dims, and pass those axes as `mesh`."
            )
    if spmd and (other := {axis: kind for axis, kind in types.items() if kind is not spmd.R}):
        raise ValueError(f"its spmd_types annotation must be R on data-parallel axes, but has {other}.")
    return tuple(own for own, _ in pairs), tuple(of_grad for _, of_grad in pairs)


def _cuts(partition_spec: Any) -> dict[int, list[Any]]:
    """For each dim, the axes that cut it, in order."""
    entries = enumerate(partition_spec or ())
    return {
        dim: list(each) if isinstance(each, tuple) else [each] for dim, each in entries if each is not None
    }
