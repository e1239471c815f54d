"""The safetensors files of `save_pretrained`, written and read a unit at a time."""

from __future__ import annotations

import inspect
import json
import struct
from collections.abc import Iterator, Mapping
from itertools import accumulate, islice
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from hyper_parallel._huggingface import Stored
from hyper_parallel.hsdp.whole import Named, by_unit

_LENGTH = struct.Struct("<Q")
Tensors = dict[str, torch.Tensor]


class WeightFiles:
    """Writes and reads a model's files as transformers does, which renames weights and splits experts."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, state = model, model.state_dict(keep_vars=True)
        unsaved = model._keys_to_ignore_on_save or ()
        outline = _outline({name: tensor for name, tensor in state.items() if name not in unsaved})
        outline = remove_tied_weights_from_state_dict(outline, model)
        self.units = by_unit(model, {name: state[name] for name in outline})
        """The model's tensors that are stored, by their names in the model, in one dict for each unit."""
        self.stored = _outline(self._as_stored(outline))
        """The files' tensors on the meta device, by their keys in the files."""

    @property
    def go_unit_by_unit(self) -> bool:
        """Whether weights can be converted one FSDP unit at a time: no stored tensor spans several units."""
        try:
            parts = [part for unit in self.units for part in self._as_stored(_outline(unit)).items()]
        except Exception:
            return False
        return sorted((name, part.shape) for name, part in parts) == sorted(
            (name, tensor.shape) for name, tensor in self.stored.items()
        )

    def write(self, folder: Path, wholes: Iterator[Named]) -> None:
        """Write the full tensors that `wholes` yields, unit by unit. Files are renamed once all are done."""
        limit = inspect.signature(PreTrainedModel.save_pretrained).parameters["max_shard_size"].default
        split = split_torch_state_dict_into_shards(self.stored, max_shard_size=limit)
        partial = {name: folder / f"{name}.partial" for name in split.filename_to_tensors}
        try:
            offsets: dict[str, int] = {}
            for name, keys in split.filename_to_tensors.items():
                offsets |= _write_header(partial[name], {key: self.stored[key] for key in keys})
            for unit in self.units:
                stored = self._as_stored(dict(islice(wholes, len(unit))))
                while stored:
                    key = next(iter(stored))
                    with partial[split.tensor_to_filename[key]].open("r+b") as file:
                        file.seek(offsets[key])
                        file.write(as_bytes(stored.pop(key)))
            for name, path in partial.items():
                path.replace(folder / name)
        finally:
            for path in partial.values():
                path.unlink(missing_ok=True)
        if split.is_sharded:
            metadata = {"total_parameters": self._model.num_parameters(), **split.metadata}
            index = {"metadata": metadata, "weight_map": split.tensor_to_filename}
            (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")

    def fit(self, saved: Tensors) -> bool:
        """Whether `saved` are the tensors that this model would store."""
        shapes = [{name: tensor.shape for name, tensor in each.items()} for each in (saved, self.stored)]
        return shapes[0] == shapes[1] and self.go_unit_by_unit

    def read(self, saved: Mapping[str, Stored]) -> Iterator[Named]:
        """Yield the model's tensors, whole, converted from the `saved` ones a unit at a time."""
        for unit in self.units:
            outline = _outline(unit)
            keys = {id(tensor): key for key, tensor in self._as_stored(outline).items()}
            renamed = {name: keys[id(tensor)] for name, tensor in outline.items() if id(tensor) in keys}
            yield from ((name, saved[key].read()) for name, key in renamed.items())
            if converted := {name: tensor for name, tensor in outline.items() if name not in renamed}:
                yield from self._put_together(converted, saved).items()

    def _put_together(self, outline: Tensors, saved: Mapping[str, Stored]) -> Tensors:
        """Rebuild the tensors of `outline` from the `saved` pieces that transformers split them into.

        Running the conversion on the elements' indices shows where each element is stored.
        """
        sizes = [tensor.numel() for tensor in outline.values()]

        def as_weights(flat: torch.Tensor) -> Tensors:
            parts = zip(outline.items(), flat.split(sizes), strict=True)
            return {name: part.view(like.shape) for (name, like), part in parts}

        narrowest = torch.int32 if sum(sizes) < 2**31 else torch.int64
        positions = self._as_stored(as_weights(torch.arange(sum(sizes), dtype=narrowest)))
        dtype = max((saved[key].outline.dtype for key in positions), key=lambda dtype: dtype.itemsize)
        values = torch.zeros(sum(sizes), dtype=dtype)
        while positions:
            key, at = positions.popitem()
            values[at] = saved[key].read().to(dtype)
        for key, tensor in self._as_stored(as_weights(values)).items():
            if not torch.allclose(tensor, saved[key].read().to(dtype), rtol=0, atol=0, equal_nan=True):
                raise ValueError(
                    f"transformers does more than rearrange weights to store {key}, so it cannot be read a "
                    "unit at a time. Start a new run from the checkpoint's model."
                )
        return as_weights(values)

    def _as_stored(self, tensors: Tensors) -> Tensors:
        return revert_weight_conversion(self._model, dict(tensors))


def saves_only_adapters(model: nn.Module) -> bool:
    """Whether peft saves the model. One whose layers got adapters by injection saves all its weights."""
    is_injected = isinstance(model, PreTrainedModel) and not getattr(model, "_hf_peft_config_loaded", False)
    return hasattr(model, "peft_config") and not is_injected


def saves_plainly(model: nn.Module) -> bool:
    """Whether the model's `save_pretrained` is transformers' own, and writes all its weights."""
    is_own = getattr(type(model), "save_pretrained", None) is PreTrainedModel.save_pretrained
    return (
        is_own and not saves_only_adapters(model) and all(map(torch.is_tensor, model.state_dict().values()))
    )


def as_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _outline(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors.items()}


def _write_header(path: Path, outline: Tensors) -> dict[str, int]:
    """Begin a safetensors file, and return where each tensor belongs. The widest go first, to be aligned."""
    names = sorted(outline, key=lambda name: (-outline[name].itemsize, name))
    starts = dict(zip(names, accumulate((outline[name].nbytes for name in names), initial=0), strict=False))
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for name, start in starts.items():
        tensor = outline[name]
        # The library has no public table of its names for dtypes.
        dtype = json.loads(save({"": torch.empty(0, dtype=tensor.dtype)})[_LENGTH.size :])[""]["dtype"]
        entries[name] = {
            "dtype": dtype,
            "shape": tensor.shape,
            "data_offsets": [start, start + tensor.nbytes],
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(_LENGTH.pack(len(header)) + header)
    return {name: _LENGTH.size + len(header) + start for name, start in starts.items()}
