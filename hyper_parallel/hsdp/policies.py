"""A unit's precision, offloading and data-parallel axes. FSDP2's classes of these names are accepted too."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import nn

_UNCAST = "_hsdp_uncast"


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The dtypes in which a unit computes and reduces. Its sharded parameters keep their own."""

    param_dtype: torch.dtype | None = None
    """Floating parameters are gathered and used in this dtype. With None, each keeps its own."""
    reduce_dtype: torch.dtype | None = None
    """Gradients are accumulated and summed in this dtype.

    None means the compute dtype, or float32 for float16.
    """
    output_dtype: torch.dtype | None = None
    """The forward's floating outputs are cast to this dtype."""
    cast_forward_inputs: bool = True
    """Whether the forward's floating inputs are cast to `param_dtype`."""

    def __post_init__(self) -> None:
        for name, dtype in vars(self).items():
            is_floating = isinstance(dtype, torch.dtype) and dtype.is_floating_point
            if name.endswith("dtype") and dtype is not None and not is_floating:
                raise ValueError(
                    f"{name} must be None or a floating dtype like torch.bfloat16, not {dtype!r}."
                )


def leave_uncast(module: nn.Module, name: str) -> None:
    """Mark a parameter of `module` to be gathered and used in its own dtype, and not in `param_dtype`."""
    vars(module).setdefault(_UNCAST, set()).add(name)


def is_uncast(module: nn.Module, name: str) -> bool:
    return name in vars(module).get(_UNCAST, ())


def policy_for(slots: Iterable[tuple[nn.Module, str]], policy: MixedPrecisionPolicy) -> MixedPrecisionPolicy:
    """Return `policy`, without its `param_dtype` if `leave_uncast` marked any (module, name) in `slots`."""
    return replace(policy, param_dtype=None) if any(is_uncast(*slot) for slot in slots) else policy


@dataclass(frozen=True)
class OffloadPolicy:
    """The default policy, which keeps the shards on the device."""


@dataclass(frozen=True)
class CPUOffloadPolicy(OffloadPolicy):
    """Keep sharded parameters and gradients, and so the optimizer's state, in host memory."""

    pin_memory: bool = True
    """Whether to pin the host memory, where the platform can, so that copies overlap with computation."""


@dataclass(frozen=True)
class DataParallelMeshDims:
    """Names the data-parallel axes of the parameters' own mesh. Several in one role are flattened."""

    shard: str | tuple[str, ...] | None = None
    replicate: str | tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        names = self.shard_names + self.replicate_names
        if not names or len(set(names)) < len(names):
            raise ValueError(f"{self} must name at least one axis, and none twice.")

    @property
    def shard_names(self) -> tuple[str, ...]:
        """The names of the axes that shard, as a tuple."""
        return _as_names(self.shard)

    @property
    def replicate_names(self) -> tuple[str, ...]:
        """The names of the axes that replicate, as a tuple."""
        return _as_names(self.replicate)


def as_our_policy(argument: str, policy: Any, *kinds: type) -> Any:
    """Convert `policy`, which may be FSDP2's, to our class of the same name among `kinds`."""
    for kind in kinds:
        if any(base.__name__ == kind.__name__ for base in type(policy).__mro__):
            return kind(*(getattr(policy, field.name) for field in fields(kind)))
    raise TypeError(f"{argument} must be a {' or '.join(kind.__name__ for kind in kinds)}, not {policy!r}.")


def _as_names(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())
