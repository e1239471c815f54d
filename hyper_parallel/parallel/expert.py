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

from hyper_parallel._torch_compat import disable_compiler, own_parameters
from hyper_parallel.layout import divisors
from hyper_parallel.parallel.exchange import all_to_all


def parallelize_experts(model: nn.Module, mesh: DeviceMesh) -> list[nn.Module]:
    """Divide the experts of each layer among the ranks of the 1-D `mesh`, and return those modules.

    Make each a unit of `fully_shard` on the other data-parallel axes, before its block. Their gradients are
    then those of the mean loss over all ranks. Each rank keeps its part of its own weights' values.
    """
    if mesh.ndim != 1:
        raise ValueError(f"parallelize_experts takes a 1-D mesh, such as mesh['expert'], not {mesh.shape}.")
    modules = list(check_experts(model, mesh.size()).values())
    for module in modules:
        for name, weight in module.named_parameters():
            part = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
            module.register_parameter(name, nn.Parameter(part, weight.requires_grad))
        module.forward = _Dispatch(module, mesh).forward
    return modules


def find_experts(model: nn.Module) -> dict[str, Any]:
    def is_stack(module: nn.Module) -> bool:
        count, weights = getattr(module, "num_experts", None), list(module.parameters(recurse=False))
        is_stacked = any(weight.dim() == 3 and len(weight) == count for weight in weights)
        return is_stacked and len(inspect.signature(type(module).forward).parameters) == 4

    return {name: module for name, module in model.named_modules() if is_stack(module)}


def check_experts(model: nn.Module, ranks: int) -> dict[str, Any]:
    """The modules of experts, or a `ValueError` if they cannot be divided."""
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
                raise ValueError(f"{name}.{key} is not a stack of one weight for each expert.")
            if isinstance(tensor, DTensor):
                raise ValueError(f"{name} is sharded already. Divide its experts first.")
        if module.num_experts % ranks:
            fits = ", ".join(map(str, divisors(module.num_experts)))
            raise ValueError(
                f"{ranks} ranks do not divide the {module.num_experts} experts of {name}. "
                f"These would: {fits}."
            )
    return found


def count_tokens(chosen: Tensor, experts: int) -> Tensor:
    """`bincount`, without its read of the device."""
    counts = chosen.new_zeros(experts, dtype=torch.int32)
    return counts.scatter_add_(0, chosen.flatten(), torch.ones_like(chosen.flatten(), dtype=torch.int32))


class _Dispatch:
    def __init__(self, module: Any, mesh: DeviceMesh) -> None:
        self._module, self._group, self._own_forward = module, mesh.get_group(), module.forward
        self._signature = inspect.signature(module.forward)
        self._experts, self._held = module.num_experts, module.num_experts // mesh.size()

    @disable_compiler
    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        hidden, chosen, weights = self._signature.bind(*args, **kwargs).args
        group, ranks, top_k = self._group, self._group.size(), chosen.size(-1)
        tokens, chosen = hidden.flatten(0, -2), chosen.flatten().long()
        order = chosen.argsort(stable=True)
        sent = count_tokens(chosen, self._experts)
        received = all_to_all(sent, group)
        # The layer's one read of the device: the host must know the sizes.
        incoming, outgoing = torch.stack([received, sent]).view(2, ranks, -1).sum(2).tolist()
        # An expert would sum the gradients of these ranks' losses, where all else takes their mean.
        inputs = all_to_all(
            tokens.index_select(0, order // top_k), group, incoming, outgoing, grad_scale=ranks
        )
        places = torch.arange(len(inputs), device=inputs.device)
        own_experts = torch.searchsorted(received.cumsum(0), places, right=True) % self._held
        outputs = all_to_all(
            self._run_own(inputs, own_experts), group, outgoing, incoming, grad_scale=1 / ranks
        )
        outputs = outputs.index_select(0, order.argsort()).view(len(tokens), top_k, -1)
        return (outputs * weights.reshape(-1, top_k, 1)).sum(1).to(hidden.dtype).view_as(hidden)

    def _run_own(self, inputs: Tensor, experts: Tensor) -> Tensor:
        """By the module's own forward, and so as one grouped product where it has one for this device."""
        count = len(inputs)
        if not count:
            # Autograd must reach both all-to-alls on every rank, so one without tokens computes one in vain.
            inputs, experts = torch.cat([inputs, inputs.new_zeros(1, inputs.size(1))]), experts.new_zeros(1)
        table = own_parameters(self._module)
        whole = dict(table)
        table |= {name: weight.to_local() for name, weight in whole.items() if weight is not None}
        self._module.num_experts = self._held
        try:
            outputs = self._own_forward(inputs, experts[:, None], inputs.new_ones(len(inputs), 1))
        finally:
            table |= whole
            self._module.num_experts = self._experts
        return outputs if count else outputs[:0]
