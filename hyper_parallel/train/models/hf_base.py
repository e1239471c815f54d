"""What a run keeps of a Hugging Face checkpoint, so that its export is that checkpoint with other weights."""

from __future__ import annotations

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from hyper_parallel._huggingface import Stored
from hyper_parallel._torch_compat import dtype_name
from hyper_parallel.train.files.writing import save_safetensors
from hyper_parallel.train.models.config import ModelConfig
from hyper_parallel.train.models.export_layout import FOLDER, PASSED_THROUGH, Entry, write_layout
from hyper_parallel.train.models.hf_weights import Naming
from hyper_parallel.train.models.hub import list_files

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|h5|msgpack|ot|onnx|onnx_data|gguf|tflite|ckpt)(\.index\.json)?"
)
_OF_TOKENIZERS = re.compile(
    r"(tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|spiece).*"
)


def copy_other_files(config: ModelConfig, folder: Path) -> None:
    """Copy the files of `model.hf` except its weights, and except its tokenizer if the run has another."""

    def is_wanted(name: str) -> bool:
        is_replaced = config.tokenizer is not None and _OF_TOKENIZERS.fullmatch(name)
        is_top = "/" not in name or name.startswith("additional_chat_templates/")
        return is_top and not (name.startswith(".") or _WEIGHTS.fullmatch(name) or is_replaced)

    for name, file in list_files(config.hf or "", config.revision, is_wanted).items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / name)


def as_if_saved(model: nn.Module, dtype: Any) -> dict[str, Stored]:
    """List the tensors that `save_pretrained` would write for `model`, which is on the meta device."""
    from transformers.core_model_loading import revert_weight_conversion

    once = dict(model.named_parameters()).keys() | dict(model.named_buffers()).keys()
    state = {
        name: tensor.to("meta", dtype if isinstance(tensor, nn.Parameter) else tensor.dtype)
        for name, tensor in model.state_dict(keep_vars=True).items()
        if name in once
    }
    return {key: Stored(None, t, t.detach) for key, t in revert_weight_conversion(model, state).items()}


def keep_layout(stored: Mapping[str, Stored], model: nn.Module, folder: Path) -> None:
    """Record in `folder` how the checkpoint stores each tensor of `model`, the base model on meta."""
    from transformers.core_model_loading import revert_weight_conversion

    naming, state = Naming.of(stored, model), model.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}
    entries: dict[str, Entry] = {}

    def add(key: str, shape: Any, sources: list[str], reverted: str | None = None, like: str = "") -> None:
        file, dtype = stored[like or key].file, stored[like or key].outline.dtype
        entries[key] = Entry(list(shape), dtype_name(dtype), sources, reverted, file.name if file else None)

    for key, name in naming.renamed.items():
        add(key, state[name].shape, [first_names[id(state[name])]])
    for name, merge in naming.merges.items():
        sources = list(merge.run(name, lambda key: stored[key].outline, model))
        reverted = revert_weight_conversion(model, {source: state[source].detach() for source in sources})
        # The reverted keys may have another prefix than the stored ones, but match the same patterns.
        again = Naming.of(reverted, model).merges.get(name)
        if again and list(again.patterns.values()) == list(merge.patterns.values()):
            for key, its_key in zip(merge.patterns, again.patterns, strict=True):
                add(key, reverted[its_key].shape, sources, its_key)
        else:
            for key, tensor in reverted.items():
                add(key, tensor.shape, sources, key, like=next(iter(merge.patterns)))
    for key in naming.unused:
        add(key, stored[key].outline.shape, [])
    write_layout(folder, entries)
    if naming.unused:
        save_safetensors(
            {key: stored[key].read().clone() for key in naming.unused}, folder / FOLDER / PASSED_THROUGH
        )
