"""What the planner is told."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from hyper_parallel.layout.blocks import Shape
from hyper_parallel.optim.elementwise import pass_elements
from hyper_parallel.optim.matrices import Matrices
from hyper_parallel.optim.redistribute.function import WorkOf
from hyper_parallel.optim.redistribute.options import Pipeline
from hyper_parallel.platform import Kernels


@dataclass(frozen=True)
class Settings:
    pipeline: Pipeline
    dtype: torch.dtype
    """On the wire, and of the whole matrices."""
    kernels: Kernels
    batched: bool = True

    @property
    def pass_elements(self) -> int:
        return pass_elements(self.pipeline.memory_budget_bytes, self.kernels)


@dataclass(frozen=True)
class Submesh:
    """The ranks that share the work on some matrices: those along `axes` of a mesh, through this rank."""

    mesh: int = 0
    split_axes: Shape = ()
    """Axes that cut the matrices, in the order in which pieces travel to their owner."""
    copy_axes: Shape = ()
    """Axes that replicate them."""

    @property
    def axes(self) -> Shape:
        return self.copy_axes + self.split_axes


@dataclass(frozen=True)
class ParamSpec:
    """One parameter, seen from one rank."""

    matrices: Matrices
    work: WorkOf
    coordinate: Shape = ()
    mesh: int = 0
    """Tells meshes apart. Every rank numbers the meshes that it shares with another in the same order."""
    group: int = 0
    """Parameters of one group share their hyperparameters, and so their foreach kernels."""

    @property
    def submesh(self) -> Submesh:
        layout = self.matrices.layout
        axes = [a for a, n in enumerate(layout.mesh_shape) if n > 1 and a not in self.matrices.local_axes]
        if not axes:
            return Submesh()
        # The last axis goes first: it is the one within a node.
        split_axes = tuple(axis for axis in reversed(axes) if layout.splits[axis])
        return Submesh(self.mesh, split_axes, tuple(axis for axis in axes if not layout.splits[axis]))
