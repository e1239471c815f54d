"""Reading a Hugging Face checkpoint one tensor at a time, under the names that the model has today."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.models.config import ModelConfig
from hyper_parallel.train.models.hub import find_file, loading

# Buffers that older versions of transformers saved, and today's compute.
_OBSOLETE = ("attn.bias", "attention.bias", "masked_bias", "inv_freq", "position_ids")


@dataclass(frozen=True)
class Stored:
    file: Path | None
    outline: Tensor
    """On the meta device."""
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class Merge:
    """Stored tensors that make up some of the model's, as experts make a stack."""

    converter: Any
    patterns: dict[str, str]
    """For each stored key, in order, the converter's pattern that it matches."""

    def run(self, name: str, read: Callable[[str], Tensor], model: nn.Module) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(name, key, pattern, partial(read, key))
        results = converter.convert(name, model=model, config=model.config)
        return {
            target: tensor[0] if isinstance(tensor, list) else tensor for target, tensor in results.items()
        }


@dataclass(frozen=True)
class Naming:
    """Where each stored key goes, as `from_pretrained` has it by transformers' own tables."""

    renamed: dict[str, str]
    merges: dict[str, Merge]
    unused: list[str]

    @staticmethod
    def of(keys: Iterable[str], model: nn.Module) -> Naming:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        state, naming = model.state_dict(), Naming({}, {}, [])
        transforms = get_model_conversion_mapping(model)
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name not in state:
                naming.unused.append(key)
            elif pattern is None:
                naming.renamed[key] = name
            else:
                naming.merges.setdefault(name, Merge(by_pattern[pattern], {})).patterns[key] = pattern
        return naming


def pretrained_weights(
    stored: Mapping[str, Stored], model: nn.Module, origin: str, say: Callable[[str], None]
) -> Iterator[tuple[str, Tensor]]:
    naming = Naming.of(stored, model)
    yield from ((name, stored[key].read()) for key, name in naming.renamed.items())
    for name, merge in naming.merges.items():
        yield from merge.run(name, lambda key: stored[key].read(), model).items()
    if unused := [key for key in naming.unused if not key.endswith(_OBSOLETE)]:
        say(f"The model has no use for {len(unused)} tensor(s) of {origin}, such as {unused[0]}.")


def stored_tensors(config: ModelConfig) -> dict[str, Stored]:
    with loading("weights", config.hf or ""):
        return {key: tensor for file in _weight_files(config) for key, tensor in _tensors_of(file)}


def _weight_files(config: ModelConfig) -> list[Path]:
    for single in ("model.safetensors", "pytorch_model.bin"):
        if file := find_file(config.hf or "", config.revision, single):
            return [file]
        if index := find_file(config.hf or "", config.revision, f"{single}.index.json"):
            names = sorted(set(json.loads(index.read_text())["weight_map"].values()))
            files = [find_file(config.hf or "", config.revision, name) for name in names]
            if None in files:
                raise TrainError(f"{config.hf} lacks {names[files.index(None)]}. Download it again.")
            return list(filter(None, files))
    doubt = "" if Path(config.hf or "").is_dir() else ", or could not reach the hub"
    raise TrainError(
        f"Found no weights in {config.hf}{doubt}. To train from scratch, set model.pretrained=false."
    )


def _tensors_of(file: Path) -> Iterator[tuple[str, Stored]]:
    """Tensors map their file, so only the part that a rank copies is read."""
    if file.suffix != ".safetensors":
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        yield from ((key, Stored(None, tensor.to("meta"), tensor.detach)) for key, tensor in tensors.items())
        return
    with safe_open(file, "pt") as opened:
        for key in opened.keys():  # noqa: SIM118
            yield key, Stored(file, opened.get_tensor(key).to("meta"), partial(_read_tensor, file, key))


def _read_tensor(file: Path, key: str) -> Tensor:
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(key)
