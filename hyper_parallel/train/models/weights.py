"""Building a model without its weights, and then giving each rank its part of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from hyper_parallel.train.errors import TrainError

Weights = Iterable[tuple[str, Tensor]]


def build_on_meta(construct: Callable[[], nn.Module]) -> nn.Module:
    """The model with fp32 parameters on the meta device, and buffers as its constructor computes them."""
    with real_parameters(range(0)):
        model = construct()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.float()
    return model


def allocate(model: nn.Module, parameter_device: torch.device, device: torch.device) -> None:
    """Give the sharded parameters memory, without values. Buffers keep theirs, and move to `device`."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=parameter_device)
    moved = {id(buffer): buffer for buffer in buffers.values()}
    for name, buffer in buffers.items():
        if buffer.is_meta:
            raise TrainError(f"The buffer {name} is computed from weights. Compute it in forward instead.")
        owner, _, attribute = name.rpartition(".")
        moved[id(buffer)] = moved[id(buffer)].to(device)
        setattr(model.get_submodule(owner), attribute, moved[id(buffer)])


@torch.no_grad()
def fill(model: nn.Module, weights: Weights, origin: str) -> None:
    """Copy this rank's part of each whole tensor into the model. Every parameter must get one."""
    targets = model.state_dict(keep_vars=True)
    filled: dict[int, str] = {}
    for name, whole in weights:
        target = targets[name]
        if whole.shape != target.shape:
            raise TrainError(
                f"{name} has the shape {tuple(whole.shape)} in {origin}, but {tuple(target.shape)} in the "
                "model. Undo the change in model.args, or train from scratch with model.pretrained=false."
            )
        local, part = _local_part(target, whole)
        if id(target) in filled and not torch.equal(local, part.to(local)):
            raise TrainError(
                f"The model ties {name} to {filled[id(target)]}, but they differ in {origin}. "
                "Set model.args.tie_word_embeddings=false."
            )
        local.copy_(part)
        filled[id(target)] = name
    if missing := [name for name, parameter in model.named_parameters() if id(parameter) not in filled]:
        raise TrainError(f"{origin} gives no values for {len(missing)} parameter(s), such as {missing[0]}.")


def _local_part(target: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(target, DTensor):
        return target, whole
    local = target.to_local()
    if not local.numel():
        return local, local
    (chunk,) = target.__create_chunk_list__()
    index = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
    return local, whole[index]


@contextmanager
def real_parameters(share: range) -> Iterator[list[int]]:
    """Of the parameters that modules register, in order, all but `share` go to meta. Yields their sizes."""
    sizes: list[int] = []
    replaced, kept = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def place(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        # A tied parameter is registered twice, and must stay one.
        if parameter.is_meta or parameter in kept:
            return parameter
        if parameter not in replaced:
            sizes.append(parameter.numel())
            if len(sizes) - 1 in share:
                kept[parameter] = True
                return parameter
            replaced[parameter] = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        return replaced[parameter]

    with register_module_parameter_registration_hook(place):  # type: ignore[arg-type]
        yield sizes
