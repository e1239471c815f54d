"""Per-parameter state: fp32 tensors laid out as their parameter, so that checkpoints can be resharded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from hyper_parallel._torch_compat import StridedShard, dtensor_spec, local_tensor, wrap_local
from hyper_parallel.layout import own_part
from hyper_parallel.optim.groups.roles import GROUPINGS, VERSION
from hyper_parallel.optim.groups.watch import ModelWatch
from hyper_parallel.optim.params import Param

FORMAT_VERSION = 1

MASTER = "master_weight"
ADAMW_KEYS = ("step", "exp_avg", "exp_avg_sq")
# These keys define a group and are no hyperparameters, so loading does not replace them.
_STRUCTURE = ("view", "param_names", "use_muon", "sinkhorn", "format_version")


def initial_state(param: Param, key: str, dtype: torch.dtype) -> torch.Tensor:
    if key == "step":
        return torch.zeros((), dtype=torch.float32, device="cpu")
    local = local_tensor(param.tensor).detach()
    local = local.to(dtype, copy=True) if key == MASTER else torch.zeros_like(local, dtype=dtype)
    if param.mesh is None:
        return local
    return wrap_local(local.contiguous(), dtensor_spec(param.mesh, param.placements, param.shape, dtype))


def merged_group(ours: dict[str, Any], saved: dict[str, Any], index: int) -> dict[str, Any]:
    """Return the parameter group `ours` with the hyperparameters of the checkpoint's group `saved`.

    Keys that `saved` lacks, as a group from torch's optimizers does, keep their values.
    """
    if saved.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(
            f"This optimizer state has format version {saved['format_version']}, but this release reads "
            f"version {FORMAT_VERSION}. Upgrade hyper-parallel."
        )
    if len(saved["params"]) != len(ours["params"]):
        raise ValueError(
            f"Group {index} has {len(ours['params'])} parameters, but {len(saved['params'])} were saved. "
            "Build the optimizer with the parameter groups that the checkpoint was saved with."
        )
    names, saved_names = ours.get("param_names", []), list(saved.get("param_names", []))
    if names != saved_names and sorted(names) == sorted(saved_names):
        raise ValueError(
            f"Parameter group {index} was saved with its parameters in another order: {saved_names}. List "
            "them in that order when you build the optimizer."
        )
    return ours | {key: value for key, value in saved.items() if key not in _STRUCTURE}


def earlier_groups(
    ours: list[dict[str, Any]], saved: list[dict[str, Any]], watches: Iterable[ModelWatch]
) -> list[dict[str, Any]] | None:
    """Regroup `ours` like `saved` if an earlier version of `muon_param_groups` made it, or return None."""
    roles, saved_roles = _roles(ours), _roles(saved)
    if roles == saved_roles or roles.keys() != saved_roles.keys():
        return None

    def groups_of(version: int) -> list[dict[str, Any]]:
        return [g for w in watches if (m := w.model()) is not None for g in w.groups_of(m, version=version)]

    if (version := version_of(saved, groups_of)) is None or version == VERSION:
        return None
    tensors = {name: p for g in ours for name, p in zip(g["param_names"], g["params"], strict=True)}
    views = {name: group.get("view") for group in groups_of(version) for name in group["param_names"]}
    return [
        group
        | {"params": [tensors[name] for name in group["param_names"]]}
        | ({"view": views[group["param_names"][0]]} if "view" in group else {})
        for group in saved
    ]


def version_of(
    saved: Sequence[dict[str, Any]], groups_of: Callable[[int], list[dict[str, Any]]]
) -> int | None:
    """Return the newest version of `muon_param_groups` that sorts each parameter as `saved` does, or None."""
    for version in reversed(GROUPINGS):
        # An earlier version may find no heads where today's does.
        with suppress(ValueError):
            if _roles(saved).items() <= _roles(groups_of(version)).items():
                return version
    return None


def _roles(groups: Sequence[dict[str, Any]]) -> dict[str, tuple[bool, bool, str]]:
    return {
        name: (group.get("use_muon", True), group.get("sinkhorn", False), str(group.get("view")))
        for group in groups
        for name in group.get("param_names", ())
    }


def carry_over(param: Param, state: dict[str, Any], ours: dict[str, torch.Tensor]) -> None:
    """Copy the state that was loaded for a parameter into the state of the parameter that replaced it."""
    for key, value in state.items():
        if key in ours and not (local := local_tensor(value)).is_meta and local.any():
            check_loadable(param, key, ours[key], value)
            load_into(ours[key], value)


def check_loadable(param: Param, key: str, ours: torch.Tensor, saved: Any) -> None:
    saved = saved if isinstance(saved, torch.Tensor) else torch.tensor(saved)
    if local_tensor(ours).is_meta and not local_tensor(saved).is_meta:
        raise ValueError(
            f"{param} is on the meta device, where its {key} would be lost. Give the model its weights "
            "before you load the optimizer's state."
        )
    if saved.shape != ours.shape:
        raise ValueError(
            f"{param} has a {key} of shape {tuple(ours.shape)}, but {tuple(saved.shape)} was saved."
        )
    if (
        isinstance(saved, DTensor)
        and not _is_whole(saved)
        and not (
            isinstance(ours, DTensor)
            and saved.placements == ours.placements
            and saved.device_mesh.shape == ours.device_mesh.shape
            and saved.device_mesh.get_coordinate() == ours.device_mesh.get_coordinate()
        )
    ):
        raise ValueError(
            f"{param} was saved with its {key} as {saved.placements} on {saved.device_mesh}. "
            "Load it through torch.distributed.checkpoint, or as a whole tensor."
        )


def load_into(ours: torch.Tensor, saved: Any) -> None:
    """Copy `saved` into `ours`. `saved` may be a number, a tensor sharded alike, or the unsharded tensor."""
    if not isinstance(saved, torch.Tensor):
        ours.fill_(saved)
    elif not isinstance(ours, DTensor) or (isinstance(saved, DTensor) and not _is_whole(saved)):
        local_tensor(ours).copy_(local_tensor(saved))
    elif ours.device_mesh.get_coordinate() is not None:
        local_tensor(ours).copy_(own_part(ours, local_tensor(saved)))


def row_zeros(param: Param) -> torch.Tensor:
    """Return zeros for a state with one number per matrix row. It is replicated where a matrix is sharded."""
    matrices = param.matrices
    local = torch.zeros(
        matrices.state_shape(param.ranks.coordinate), dtype=torch.float32, device=param.device
    )
    if param.mesh is None:
        return local
    cutting = [axis for axis, size in enumerate(param.mesh.shape) if size > 1]
    dims = {cutting[axis]: int(axis in matrices.row_axes) for axis in matrices.local_axes}
    placements = [
        Replicate()
        if axis not in dims
        else StridedShard(dims[axis], split_factor=p.split_factor)
        if isinstance(p, StridedShard)
        else Shard(dims[axis])
        for axis, p in enumerate(param.placements)
    ]
    shape = torch.Size((matrices.shape[0] if matrices.stacked else 1, matrices.rows))
    return wrap_local(local, dtensor_spec(param.mesh, placements, shape, local.dtype))


def _is_whole(tensor: DTensor) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)
