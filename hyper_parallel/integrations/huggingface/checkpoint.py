"""Saving shards to Trainer's own files and loading them. The files hold whole tensors, for any mesh."""

from __future__ import annotations

import copy
import mmap
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from hyper_parallel._huggingface import stored_tensors
from hyper_parallel.hsdp.init import find_blocks
from hyper_parallel.hsdp.whole import Named, by_unit, whole_tensors
from hyper_parallel.integrations.huggingface.weight_files import (
    WeightFiles,
    as_bytes,
    saves_only_adapters,
    saves_plainly,
)
from hyper_parallel.layout import sharded_like

_ALIGNMENT = 64


def mapped_weights(model: nn.Module, folder: Path) -> dict[str, Any] | None:
    """Return the full weights on rank 0, memory-mapped from a file in `folder`. All ranks call this."""
    state = weights_to_save(model)
    # A tied weight stays one tensor, which is how save_pretrained knows it.
    first_names = {id(value): name for name, value in reversed(state.items()) if torch.is_tensor(value)}
    once = {name: value for name, value in state.items() if first_names.get(id(value)) == name}
    if (wholes := _mapped(model, by_unit(model, once), folder)) is None:
        return None
    return {name: wholes.get(first_names.get(id(value), name), value) for name, value in state.items()}


def mapped_optimizer_state(model: nn.Module, saved: dict[str, Any], folder: Path) -> dict[str, Any] | None:
    """Return the optimizer's full `state_dict()` on rank 0, memory-mapped. All ranks call this."""
    states = sorted(saved["state"].items())
    batches = [
        {f"{at}.{key}": value for key, value in own.items() if isinstance(value, DTensor)}
        for at, own in states
    ]
    if (wholes := _mapped(model, list(filter(None, batches)), folder)) is None:
        return None

    def on_the_host(name: str, value: Any) -> Any:
        return wholes[name] if name in wholes else value.cpu() if torch.is_tensor(value) else value

    state = {at: {key: on_the_host(f"{at}.{key}", value) for key, value in own.items()} for at, own in states}
    return saved | {"state": state}


def _mapped(model: nn.Module, batches: list[dict[str, Any]], folder: Path) -> dict[str, torch.Tensor] | None:
    """Gather tensors into a memory-mapped scratch file on rank 0, so that they need not fit in RAM."""
    with closing(whole_tensors(model, batches, to_rank=0)) as wholes:
        if torch.distributed.get_rank():
            return None
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as scratch:
            places = {}
            for name, whole in wholes:
                places[name] = scratch.tell(), whole.shape, whole.dtype
                scratch.write(as_bytes(whole))
                scratch.write(bytes(-scratch.tell() % _ALIGNMENT))
            # An empty file cannot be mapped.
            scratch.write(b"\0")
            scratch.flush()
            pages = mmap.mmap(scratch.fileno(), 0)
    return {
        name: torch.frombuffer(pages, dtype=dtype, count=shape.numel(), offset=offset).view(shape)
        if shape.numel()
        else torch.empty(shape, dtype=dtype)
        for name, (offset, shape, dtype) in places.items()
    }


def weights_to_save(model: nn.Module) -> dict[str, Any]:
    """Return the state dict. Under peft, leave out the blocks' frozen matrices, which it never saves."""
    state = model.state_dict(keep_vars=True)
    if not saves_only_adapters(model):
        return state
    adapters = set(getattr(model, "peft_config", ()))
    in_blocks = [param for block in find_blocks(model) for param in block.parameters()]
    unwanted = {id(param) for param in in_blocks if param.dim() > 1 and not param.requires_grad}
    return {
        name: value
        for name, value in state.items()
        if id(value) not in unwanted or adapters.intersection(name.split("."))
    }


def read_weights(model: nn.Module, folder: Path) -> Iterable[Named]:
    """Return the whole weights in `folder`, read as they are used. Raise unless they fit `model`."""
    saved = stored_tensors(lambda name: folder / name if (folder / name).is_file() else None)
    if not saved:
        raise ValueError(f"{folder} has no model.safetensors. Give a checkpoint of this trainer.")
    outline = {name: each.outline for name, each in saved.items()}
    if saves_plainly(model) and (files := WeightFiles(model)).fit(outline):
        return files.read(saved)
    if not (misfits := _misfits(model, outline)):
        return ((name, each.read()) for name, each in saved.items())
    if isinstance(model, PreTrainedModel):
        whole = _in_the_models_layout(model, folder)
        if not (misfits := _misfits(model, whole)):
            return list(whole.items())
    raise ValueError(f"{folder} is a checkpoint of another model: they differ in {min(misfits)}.")


@contextmanager
def sharding_what_is_loaded(model: nn.Module) -> Iterator[None]:
    """Make `model.load_state_dict` shard full tensors, since peft shards only one name of a tied weight."""

    def shard(_: nn.Module, given: dict[str, Any], *__: Any) -> None:
        for name, own in model.state_dict().items():
            if name in given and not isinstance(given[name], DTensor) and given[name].shape == own.shape:
                given[name] = sharded_like(own, given[name])

    with model.register_load_state_dict_pre_hook(shard):
        yield


def _misfits(model: nn.Module, saved: Mapping[str, torch.Tensor]) -> set[str]:
    own = model.state_dict(keep_vars=True)
    fitting = {name for name in own.keys() & saved.keys() if own[name].shape == saved[name].shape}
    # A tied weight is saved under one of its names.
    filled = {id(own[name]) for name in fitting}
    missing = {name for name, tensor in own.items() if id(tensor) not in filled}
    never_saved = set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    return (saved.keys() - fitting) | (missing - never_saved)


def _in_the_models_layout(model: PreTrainedModel, folder: Path) -> dict[str, torch.Tensor]:
    """Load the checkpoint whole by `from_pretrained`, which alone knows every layout that it may have."""
    whole, report = type(model).from_pretrained(
        folder, config=copy.deepcopy(model.config), output_loading_info=True, ignore_mismatched_sizes=True
    )
    misfits = {*report["missing_keys"], *report["unexpected_keys"]}
    if misfits := misfits | {name for name, *_ in report["mismatched_keys"]}:
        raise ValueError(f"{folder} is a checkpoint of another model: they differ in {min(misfits)}.")
    return whole.state_dict()


def read_groups(file: Path) -> list[dict[str, Any]]:
    """Read the parameter groups of the optimizer's state in `file`, or none if there is no such file."""
    if not file.is_file():
        return []
    return torch.load(file, map_location="cpu", weights_only=True, mmap=True)["param_groups"]


def read_optimizer_state(optimizer: torch.optim.Optimizer, file: Path) -> dict[str, Any]:
    """Read this rank's shards of the optimizer's state. `file` is mapped, so it is never in memory whole."""
    saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    own_groups, saved_groups = optimizer.param_groups, saved["param_groups"]
    if [len(g["params"]) for g in own_groups] != [len(g["params"]) for g in saved_groups] or any(
        any(own.get(key) != other.get(key) for key in ("use_muon", "sinkhorn"))
        for own, other in zip(own_groups, saved_groups, strict=True)
    ):
        raise ValueError(
            f"{file} is the state of another optimizer. Resume with the same `muon` and options, "
            "or start a new run from the checkpoint's model."
        )
    for own, other in zip(own_groups, saved_groups, strict=True):
        for param, index in zip(own["params"], other["params"], strict=True):
            state = saved["state"].get(index, {})
            for key, value in state.items():
                if isinstance(value, torch.Tensor):
                    is_elementwise = key != "step" and value.shape == param.shape
                    state[key] = sharded_like(param, value) if is_elementwise else value.clone()
    return saved
