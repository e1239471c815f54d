"""Building a model without its weights, and then giving each rank its part of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from hyper_parallel._torch_compat import local_tensor
from hyper_parallel.layout import own_part
from hyper_parallel.train.errors import TrainError

Weights = Iterable[tuple[str, Tensor]]


def build_on_meta(construct: Callable[[], nn.Module]) -> nn.Module:
    """Build the model with fp32 parameters on the meta device. Buffers keep the constructor's values."""
    with real_parameters(range(0)):
        model = construct()
    loaded: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if not parameter.is_meta:
                setattr(module, name, loaded.setdefault(parameter, _on_meta(parameter)))
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.float()
    return model


def allocate(model: nn.Module, parameter_device: torch.device, device: torch.device) -> None:
    """Give the sharded parameters memory, without values. Buffers keep theirs, and move to `device`."""
    needed = sum(local_tensor(parameter).nbytes for parameter in model.parameters())
    if parameter_device.type == "cpu" and needed > (
        held := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    ):
        raise TrainError(
            f"A rank needs {needed / 2**30:,.0f} GiB for its shard of the weights, and this host has "
            f"{held / 2**30:,.0f}. Choose a smaller model, or more hosts."
        )
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=parameter_device)
    moved = {id(buffer): buffer for buffer in buffers.values()}
    for name, buffer in buffers.items():
        if buffer.is_meta:
            raise TrainError(
                f"The buffer {name} is computed from weights. It has no values, since the model is built "
                "with its weights on the meta device. Compute it in forward instead."
            )
        owner, _, attribute = name.rpartition(".")
        moved[id(buffer)] = moved[id(buffer)].to(device)
        setattr(model.get_submodule(owner), attribute, moved[id(buffer)])


@torch.no_grad()
def fill(model: nn.Module, weights: Weights, origin: str, is_partial: bool = False) -> None:
    """Copy this rank's shard of each full tensor into the model. Unless `is_partial`, all must be given."""
    targets = model.state_dict(keep_vars=True)
    filled: dict[int, str] = {}
    for name, whole in weights:
        target = targets[name]
        if whole.shape != target.shape:
            raise TrainError(
                f"{name} has the shape {tuple(whole.shape)} in {origin}, but {tuple(target.shape)} in the "
                "model. Undo the change in model.args, or train from scratch with model.pretrained=false."
            )
        local, part = local_tensor(target), own_part(target, whole)
        if id(target) in filled and not torch.equal(local, part.to(local)):
            raise TrainError(
                f"The model ties {name} to {filled[id(target)]}, but they differ in {origin}. "
                "Set model.args.tie_word_embeddings=false."
            )
        local.copy_(part)
        filled[id(target)] = name
    missing = [name for name, parameter in model.named_parameters() if id(parameter) not in filled]
    if missing and not is_partial:
        raise TrainError(f"{origin} gives no values for {len(missing)} parameter(s), such as {missing[0]}.")


def grown(table: Tensor, rows: int) -> Tensor:
    """Extend an embedding or a head to `rows` with its mean row, which barely changes the predictions."""
    mean = table.mean(0, keepdim=True, dtype=torch.float32).to(table.dtype)
    return torch.cat([table, mean.expand(rows - len(table), *table.shape[1:])])


def _on_meta(parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)


@contextmanager
def real_parameters(share: range) -> Iterator[list[int]]:
    """Put new parameters on the meta device, except those whose index of registration is in `share`.

    It yields a list, to which each parameter's number of elements is appended.
    """
    sizes: list[int] = []
    replaced, kept, ours = WeakIdKeyDictionary(), WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def place(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        # A tied parameter is registered twice, and must stay one.
        if parameter.is_meta or parameter in kept:
            return parameter
        before = getattr(module, name, None)
        if isinstance(before, nn.Parameter) and before.is_meta and before not in ours:
            # The constructor itself loads into a skeleton, as `from_pretrained` does, and goes on to use it.
            kept[parameter] = True
            return parameter
        if parameter not in replaced:
            sizes.append(parameter.numel())
            if len(sizes) - 1 in share:
                kept[parameter] = True
                return parameter
            replaced[parameter] = _on_meta(parameter)
            ours[replaced[parameter]] = True
        return replaced[parameter]

    with register_module_parameter_registration_hook(place):  # type: ignore[arg-type]
        try:
            yield sizes
        except RuntimeError as error:
            if "can't allocate memory" not in str(error):
                raise
            raise TrainError(
                "One weight of the model is larger than this host's memory. Make it smaller."
            ) from error
