"""Expert parallelism: each rank holds whole experts, and tokens travel to theirs and back.

It serves any module of the shape that transformers gives its families: weights stacked along dim 0, a
`num_experts`, and `forward(hidden_states, chosen_experts, their_weights)`.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from hyper_parallel._torch_compat import disable_compiler
from hyper_parallel.distributed.mesh import exchange_group
from hyper_parallel.layout import divisors
from hyper_parallel.parallel.exchange import all_to_all
from hyper_parallel.parallel.grouped import Groups, read_counts
from hyper_parallel.parallel.hf_experts import can_run_sorted, holding, run_sorted, run_unsorted
from hyper_parallel.parallel.routing import regroup_by_expert, sort_by_expert, weighted_sum


def parallelize_experts(model: nn.Module, mesh: DeviceMesh) -> list[nn.Module]:
    """Divide the experts of each layer among the ranks of the 1-D `mesh`, and return those modules.

    Make each a unit of `fully_shard` on the other data-parallel axes, before its block. Their gradients are
    then those of the mean loss over all ranks. Each rank keeps its part of its own weights' values.
    """
    if mesh.ndim != 1:
        raise ValueError(f"parallelize_experts takes a 1-D mesh, such as mesh['expert'], not {mesh.shape}.")
    modules = list(check_experts(model, mesh.size()).values())
    # A second group, if one is needed, is made now rather than in the first step.
    exchange_group(mesh.get_group())
    for module in modules:
        for name, weight in module.named_parameters():
            part = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
            module.register_parameter(name, nn.Parameter(part, weight.requires_grad))
        module.forward = _Dispatch(module, mesh).forward
    return modules


def group_experts(model: nn.Module) -> None:
    """Run undivided experts of transformers on the platform's grouped products. Others keep their forward."""
    for module in filter(can_run_sorted, find_experts(model).values()):
        module.forward = _Grouped(module).forward


def find_experts(model: nn.Module) -> dict[str, Any]:
    """Return the modules of `model` that hold stacked experts, by name."""

    def is_stack(module: nn.Module) -> bool:
        count, weights = getattr(module, "num_experts", None), list(module.parameters(recurse=False))
        is_stacked = any(weight.dim() == 3 and len(weight) == count for weight in weights)
        return is_stacked and len(inspect.signature(type(module).forward).parameters) == 4

    return {name: module for name, module in model.named_modules() if is_stack(module)}


def check_experts(model: nn.Module, ranks: int) -> dict[str, Any]:
    """Return the modules of stacked experts by name. Raise `ValueError` if `ranks` cannot divide them."""
    if not (found := find_experts(model)):
        raise ValueError(
            "Found no experts to divide: no module has stacked 3-D weights, a num_experts, and "
            "forward(hidden_states, chosen_experts, their_weights)."
        )
    for name, module in found.items():
        for key, tensor in (*module.named_parameters(), *module.named_buffers()):
            if (
                "." in key
                or tensor.shape[:1] != (module.num_experts,)
                or not isinstance(tensor, nn.Parameter)
            ):
                raise ValueError(
                    f"{name}.{key} is not a stack of one weight for each expert. Expert parallelism needs "
                    "the module to hold only its own parameters, each with a dim 0 of "
                    f"{module.num_experts}, and no buffers."
                )
            if isinstance(tensor, DTensor):
                raise ValueError(
                    f"{name} is sharded already. Divide its experts first: call parallelize_experts before "
                    "fully_shard."
                )
        if module.num_experts % ranks:
            fits = ", ".join(map(str, divisors(module.num_experts)))
            raise ValueError(
                f"{ranks} ranks do not divide the {module.num_experts} experts of {name}. "
                f"These would: {fits}."
            )
    return found


class _Grouped:
    """The forward of undivided experts. Its shapes are fixed, so the compiler traces it whole."""

    def __init__(self, module: Any) -> None:
        self._module, self._names = module, tuple(inspect.signature(module.forward).parameters)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return run_unsorted(self._module, *args, *[kwargs[name] for name in self._names[len(args) :]])


class _Dispatch:
    """The forward of experts that are divided among the ranks of `mesh`."""

    def __init__(self, module: Any, mesh: DeviceMesh) -> None:
        self._module, self._group, self._own_forward = module, mesh.get_group(), module.forward
        self._signature, self._runs_sorted = inspect.signature(module.forward), can_run_sorted(module)
        self._experts, self._held = module.num_experts, module.num_experts // mesh.size()

    # The numbers of rows change with each step.
    @disable_compiler
    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        hidden, chosen, weights = self._signature.bind(*args, **kwargs).args
        group, ranks = self._group, self._group.size()
        by_expert, sent = sort_by_expert(chosen, self._experts)
        received = all_to_all(sent, group).view(ranks, self._held)
        rows = by_expert.apply(hidden.flatten(0, -2), chosen.size(-1))
        # This is the layer's only wait for the device. The host needs the sizes of the all-to-all.
        on_host = read_counts(torch.stack([received, sent.view_as(received)]))
        incoming, outgoing = on_host.sum(2).tolist()
        # An expert gets gradients from all these ranks' losses. The scales here and below turn their sum into
        # a mean.
        rows = all_to_all(rows, group, incoming, outgoing, grad_scale=ranks)
        parts = {name: weight.to_local() for name, weight in self._module.named_parameters()}
        with holding(self._module, parts, self._held):
            rows = (
                self._run_sorted(rows, received, on_host[0])
                if self._runs_sorted
                else self._run_own(rows, received)
            )
        rows = all_to_all(rows, group, outgoing, incoming, grad_scale=1 / ranks)
        return weighted_sum(by_expert.undo(rows), weights.reshape(chosen.shape), hidden)

    def _run_sorted(self, rows: Tensor, counts: Tensor, on_host: Tensor) -> Tensor:
        groups = Groups(counts.sum(0).cumsum(0), on_host.sum(0).cumsum(0))
        if 1 in counts.shape:
            return run_sorted(self._module, rows, groups)
        by_expert = regroup_by_expert(counts, len(rows))
        return by_expert.undo(run_sorted(self._module, by_expert.apply(rows), groups))

    def _run_own(self, rows: Tensor, counts: Tensor) -> Tensor:
        experts, count = Groups(counts.flatten().cumsum(0)).experts_of(rows) % self._held, len(rows)
        if not count:
            # Autograd must reach both all-to-alls on every rank, so a rank without tokens computes a dummy
            # row.
            rows, experts = torch.cat([rows, rows.new_zeros(1, rows.size(1))]), experts.new_zeros(1)
        outputs = self._own_forward(rows, experts[:, None], rows.new_ones(len(rows), 1))
        return outputs if count else outputs[:0]
