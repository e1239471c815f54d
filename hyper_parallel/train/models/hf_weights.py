"""Reading a Hugging Face checkpoint one tensor at a time, under the names that the model has today."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hyper_parallel._huggingface import Stored, stored_tensors
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.models.config import ModelConfig
from hyper_parallel.train.models.hub import find_file, loading

# Older versions of transformers saved these buffers, which models now compute.
_OBSOLETE = ("attn.bias", "attention.bias", "masked_bias", "inv_freq", "position_ids")


@dataclass(frozen=True)
class Merge:
    """A conversion of several stored tensors into the model's own, as when experts are stacked."""

    converter: Any
    patterns: dict[str, str]
    """Maps each stored key, in order, to the converter's pattern that it matches."""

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
    """Which tensor of the model each stored key goes to, by the tables that `from_pretrained` uses."""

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


def checkpoint_tensors(config: ModelConfig) -> dict[str, Stored]:
    """List the tensors of `model.hf`. Files on the hub are downloaded."""
    name = config.hf or ""
    with loading("weights", name):
        if stored := stored_tensors(partial(find_file, name, config.revision)):
            return stored
    doubt = "" if Path(name).is_dir() else ", or could not reach the hub"
    raise TrainError(f"Found no weights in {name}{doubt}. To train from scratch, set model.pretrained=false.")
