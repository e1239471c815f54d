"""Between shards and Trainer's own files, whose tensors are whole and so suit any number of ranks."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hyper_parallel.hsdp.init import find_blocks


@torch.no_grad()
def gathered(state: Any, keep: bool) -> Any:
    """The nested dict `state` with whole tensors on the host, for the ranks that `keep` it. All call this."""
    # A tied weight stays one tensor, which is how save_pretrained knows it.
    wholes: dict[int, torch.Tensor | None] = {}

    def gather(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: gather(item) for key, item in value.items()}
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in wholes:
            whole = value.full_tensor() if isinstance(value, DTensor) else value
            wholes[id(value)] = whole.detach().to("cpu", copy=True) if keep else None
        return wholes[id(value)]

    return gather(state)


def weights_to_save(model: nn.Module) -> dict[str, Any]:
    """Under peft, all but the blocks' frozen matrices. It may save biases, embeddings and frozen adapters."""
    state = model.state_dict(keep_vars=True)
    if not (adapters := set(getattr(model, "peft_config", ()))):
        return state
    in_blocks = [param for block in find_blocks(model) for param in block.parameters()]
    unwanted = {id(param) for param in in_blocks if param.dim() > 1 and not param.requires_grad}
    return {
        name: value
        for name, value in state.items()
        if id(value) not in unwanted or adapters.intersection(name.split("."))
    }


def read_weights(model: nn.Module, folder: Path) -> dict[str, torch.Tensor]:
    """This rank's shards of the weights in `folder`. It raises unless all of the model's are there."""
    index = folder / SAFE_WEIGHTS_INDEX_NAME
    if (folder / SAFE_WEIGHTS_NAME).is_file():
        files = {SAFE_WEIGHTS_NAME}
    elif index.is_file():
        files = set(json.loads(index.read_bytes())["weight_map"].values())
    else:
        raise ValueError(f"{folder} has no {SAFE_WEIGHTS_NAME}. Give a checkpoint of this trainer.")
    saved = {name: tensor for file in sorted(files) for name, tensor in load_file(folder / file).items()}
    if _misfits(model, saved) and isinstance(model, PreTrainedModel):
        saved = _in_the_models_layout(model, folder)
    if misfits := _misfits(model, saved):
        raise ValueError(f"{folder} is a checkpoint of another model: they differ in {min(misfits)}.")
    own = model.state_dict()
    return {name: _sharded_like(own[name], tensor) for name, tensor in saved.items()}


def _misfits(model: nn.Module, saved: Mapping[str, torch.Tensor]) -> set[str]:
    own = model.state_dict(keep_vars=True)
    fitting = {name for name in own.keys() & saved.keys() if own[name].shape == saved[name].shape}
    # A tied weight is saved under one of its names.
    filled = {id(own[name]) for name in fitting}
    missing = {name for name, tensor in own.items() if id(tensor) not in filled}
    never_saved = set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    return (saved.keys() - fitting) | (missing - never_saved)


def _in_the_models_layout(model: PreTrainedModel, folder: Path) -> dict[str, torch.Tensor]:
    """save_pretrained renames and splits some weights, such as experts. Only from_pretrained undoes that."""
    whole, report = type(model).from_pretrained(
        folder, config=copy.deepcopy(model.config), output_loading_info=True, ignore_mismatched_sizes=True
    )
    misfits = {*report["missing_keys"], *report["unexpected_keys"]}
    if misfits := misfits | {name for name, *_ in report["mismatched_keys"]}:
        raise ValueError(f"{folder} is a checkpoint of another model: they differ in {min(misfits)}.")
    return whole.state_dict()


def read_groups(file: Path) -> list[dict[str, Any]]:
    """The parameter groups of the optimizer's state in `file`, if there is such a file."""
    if not file.is_file():
        return []
    return torch.load(file, map_location="cpu", weights_only=True, mmap=True)["param_groups"]


def read_optimizer_state(optimizer: torch.optim.Optimizer, file: Path) -> dict[str, Any]:
    """This rank's shards of the state in `file`, which is mapped and so never in memory as a whole."""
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
                    state[key] = _sharded_like(param, value) if is_elementwise else value.clone()
    return saved


def _sharded_like(own: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    if not isinstance(own, DTensor):
        return whole
    # With no source rank, each takes its part of its own copy, and nothing is sent.
    return distribute_tensor(whole, own.device_mesh, own.placements, src_data_rank=None).clone()
