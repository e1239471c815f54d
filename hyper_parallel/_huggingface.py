"""What the trainer and `sharded_trainer` both read of transformers' checkpoints and models."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn


@dataclass(frozen=True)
class Stored:
    """A tensor of a checkpoint that has not been read yet."""

    file: Path | None
    """The safetensors file that holds it, if one does."""
    outline: Tensor
    """A tensor of the same shape and dtype on the meta device."""
    read: Callable[[], Tensor]
    """Map the tensor, so that only the part that a rank copies is read from the disk."""


def stored_tensors(find: Callable[[str], Path | None]) -> dict[str, Stored]:
    """List the tensors of a folder that `save_pretrained` wrote, or none if it has no weights file.

    `find` returns the path of the folder's file of a given name, or None if there is no such file.
    """
    for single in ("model.safetensors", "pytorch_model.bin"):
        if file := find(single):
            return dict(_tensors_of(file))
        if index := find(f"{single}.index.json"):
            tensors: dict[str, Stored] = {}
            for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
                if not (file := find(name)):
                    raise ValueError(f"{index} lists {name}, which is missing. Download or copy it again.")
                tensors.update(_tensors_of(file))
            return tensors
    return {}


def listed_for_fp32(model: nn.Module, names: Iterable[str]) -> set[str]:
    """Return those of the tensors' `names` that transformers keeps in fp32 when it loads `model` in bf16."""
    patterns = [re.compile(glob.replace("*", ".*")) for glob in _fp32_globs(model)]
    return {name for name in names if any(pattern.search(name) for pattern in patterns)}


def _fp32_globs(module: nn.Module) -> set[str]:
    """Return the patterns of modules that transformers keeps in fp32, from its outermost models."""
    if (globs := getattr(module, "_keep_in_fp32_modules_strict", None)) is not None:
        return set(globs)
    return {glob for child in module.children() for glob in _fp32_globs(child)}


def _tensors_of(file: Path) -> Iterator[tuple[str, Stored]]:
    if file.suffix != ".safetensors":
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        yield from ((key, Stored(None, tensor.to("meta"), tensor.detach)) for key, tensor in tensors.items())
        return
    with safe_open(file, "pt") as opened:
        for key in opened.keys():  # noqa: SIM118
            yield key, Stored(file, opened.get_tensor(key).to("meta"), partial(_read_tensor, file, key))


def _read_tensor(file: Path, key: str) -> Tensor:
    """Read one tensor through a memory map of its own, so that its pages are released with it."""
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(key)
