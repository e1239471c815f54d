"""The tensors of an export, from those of a checkpoint: merged with their adapters, cut and cast."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from hyper_parallel._torch_compat import dtype_name
from hyper_parallel.train.checkpoint.manifest import RunFacts
from hyper_parallel.train.checkpoint.tensors import TensorReader
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.models.export_layout import FOLDER, PASSED_THROUGH, TRANSPOSED, Entry, read_layout
from hyper_parallel.train.models.hub import import_transformers
from hyper_parallel.train.models.tuning import is_adapter

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class ExportedTensors:
    """Reads an export's tensors one at a time, as the mean over `checkpoints`, which are newest first."""

    def __init__(
        self, checkpoints: list[Path], model_files: Path, facts: RunFacts, dtype: torch.dtype | None
    ) -> None:
        self._readers = [TensorReader(checkpoint) for checkpoint in checkpoints]
        self._reader, self._files = self._readers[0], model_files
        self._names = {exported: name for name, exported in facts.exported_names.items()}
        stepped = {
            key.removeprefix("optimizer.").rpartition(".")[0] for key in self._reader.shapes if key[0] == "o"
        }
        self.trained = [key for key, name in self._names.items() if name in stepped or is_adapter(name)]
        self._learnt = self._rounded_away = 0.0
        """The squared norms of what the adapters add to the weights read so far, and of the rounding."""
        self._reverted: dict[str, Tensor] = {}
        if (layout := read_layout(model_files)) is None:
            self.dtype: torch.dtype | None = dtype or _DTYPES.get(facts.export_dtype, torch.float32)
            self.entries = {key: self._own_entry(key) for key in self._names if not is_adapter(key)}
        else:
            wanted = dtype or (torch.bfloat16 if facts.config["precision"]["param"] == "bf16" else None)
            self.entries, self.dtype = self._cast(layout, wanted)
        self._widen(facts)

    @property
    def lost_share(self) -> float:
        """The error from rounding the LoRA-merged weights read so far, relative to what the adapters add."""
        return (self._rounded_away / self._learnt) ** 0.5 if self._learnt else 0.0

    def unrounded(self, name: str, merges: bool) -> Tensor | None:
        """Return a tensor's values before any cast, or None if it is unknown. `merges` adds LoRA's part."""
        if name not in self._names:
            return None
        weight, change = self.of_model(name), self._change(name) if merges else None
        return weight if change is None else weight.float() + change

    def name_in_adapter(self, name: str) -> str:
        """Return a tensor's key in an adapter's file. peft calls a layer with an adapter its `base_layer`."""
        if not is_adapter(name) and self._factors(name.rpartition(".")[0] + ".weight"):
            name = ".base_layer.".join(name.rsplit(".", 1))
        return f"base_model.model.{name.replace('.default.', '.')}"

    def read(self, key: str) -> Tensor:
        """Return the tensor that the export stores under `key`, merged, converted and cast."""
        entry = self.entries[key]
        if not entry.sources:
            with safe_open(self._files / FOLDER / PASSED_THROUGH, "pt") as file:
                return file.get_tensor(key)
        if entry.reverted is None:
            return self._merged(entry.sources[0], entry).to(getattr(torch, entry.dtype))
        if entry.reverted not in self._reverted:
            from transformers.core_model_loading import revert_weight_conversion

            self._reverted = revert_weight_conversion(
                self._model, {s: self._merged(s, entry) for s in entry.sources}
            )
        if entry.reverted not in self._reverted or list(self._reverted[entry.reverted].shape) != entry.shape:
            raise TrainError(
                f"This transformers stores {key} in another layout than the run's version did. Install that "
                "version of transformers, and export again."
            )
        tensor = self._reverted.pop(entry.reverted)
        return tensor.to(getattr(torch, entry.dtype), memory_format=torch.contiguous_format, copy=True)

    def of_model(self, name: str) -> Tensor:
        """Return the mean of the model's tensor of that name. An integer tensor is the newest checkpoint's.

        The product of mean LoRA factors is not the mean of their products. So the factors are joined into an
        adapter of N times the rank, whose scale of alpha / rank then divides by N.
        """
        tensors = (_read(reader, f"model.{self._names[name]}") for reader in self._readers)
        if is_adapter(name):
            return torch.cat(list(tensors), dim=int(".lora_B." in name))
        newest = next(tensors)
        if len(self._readers) == 1 or not newest.is_floating_point():
            return newest
        total, is_constant = newest.to(torch.promote_types(newest.dtype, torch.float32), copy=True), True
        for tensor in tensors:
            total += tensor
            is_constant = is_constant and torch.equal(tensor, newest)
        # A frozen weight keeps its bits, which a sum and a division might round.
        return newest if is_constant else total.div_(len(self._readers))

    def _merged(self, name: str, entry: Entry) -> Tensor:
        weight, change = self.of_model(name), self._change(name)
        if change is None:
            return weight
        merged = weight.float() + change
        self._learnt += float(change.norm()) ** 2
        self._rounded_away += float((merged.to(getattr(torch, entry.dtype)) - merged).norm()) ** 2
        return merged

    def _change(self, name: str) -> Tensor | None:
        """Return what the weight's LoRA adapter adds to it, or None if it has none."""
        if not (factors := self._factors(name)):
            return None
        config = json.loads((self._files / FOLDER / "adapter_config.json").read_bytes())
        down, up = map(self.of_model, factors)
        change = up @ down * (config["lora_alpha"] / len(down))
        if (listed := self._files / FOLDER / TRANSPOSED).exists():
            return change.T if name.removesuffix(".weight") in json.loads(listed.read_bytes()) else change
        shape = self._reader.shapes[f"model.{self._names[name]}"]
        return change.T if config["fan_in_fan_out"] and change.T.shape == shape else change

    def _widen(self, facts: RunFacts) -> None:
        """Switch to fp32 the entries that must not be rounded, unless half precision is exact."""
        kept = set(facts.kept_in_fp32)
        if self.dtype == torch.float32 and facts.config["checkpoint"].get("init_from"):
            # An earlier stage may have trained what this one has frozen.
            kept |= self._names.keys()
        if facts.config.get("moe", {}).get("bias_rate"):
            kept |= {name for name in self._names if name.endswith("_bias") and name not in self.trained}
        for key, entry in self.entries.items():
            if entry.dtype in ("bfloat16", "float16"):
                for name in kept.intersection(entry.sources) & self._names.keys():
                    tensor = self.of_model(name)
                    if self._factors(name) or (tensor.to(getattr(torch, entry.dtype)) != tensor).any():
                        self.entries[key] = replace(entry, dtype="float32")

    def _factors(self, name: str) -> list[str]:
        factors = [f"{name.removesuffix('.weight')}.lora_{which}.default.weight" for which in "AB"]
        return factors if factors[0] in self._names else []

    def _own_entry(self, name: str) -> Entry:
        key = f"model.{self._names[name]}"
        stored = self._reader.dtypes[key]
        dtype = self.dtype if self.dtype and stored.is_floating_point else stored
        return Entry(list(self._reader.shapes[key]), dtype_name(dtype), [name])

    def _cast(self, layout: dict[str, Entry], dtype: torch.dtype | None) -> tuple[dict[str, Entry], Any]:
        """Set the trained entries to `dtype`, unless the base model is mostly in that half precision."""
        sizes, trained = Counter[str](), set(self.trained)
        for entry in layout.values():
            sizes[entry.dtype] += prod(entry.shape)
        if dtype is None or (dtype_name(dtype) == sizes.most_common(1)[0][0] and dtype != torch.float32):
            return layout, None
        for key, entry in layout.items():
            if any(source in trained or self._factors(source) for source in entry.sources):
                layout[key] = replace(entry, dtype=dtype_name(dtype))
        return layout, dtype

    @cached_property
    def _model(self) -> Any:
        """The model on the meta device, for transformers' conversions. No code of the folder is run."""
        transformers = import_transformers()
        config = transformers.AutoConfig.from_pretrained(self._files, trust_remote_code=False)
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def _read(reader: TensorReader, key: str) -> Tensor:
    tensor = torch.empty(reader.shapes[key], dtype=reader.dtypes[key])
    reader.load({key: tensor})
    return tensor
