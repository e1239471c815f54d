"""Writing an export. Without its check, it needs no base model or network, and runs no model's code."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory

from hyper_parallel._torch_compat import dtype_name
from hyper_parallel.train.checkpoint.base_changes import base_changes
from hyper_parallel.train.checkpoint.manifest import (
    Manifest,
    RunFacts,
    find_damage,
    list_checkpoints,
    step_of,
)
from hyper_parallel.train.checkpoint.run_folder import run_and_checkpoints
from hyper_parallel.train.checkpoint.store import is_whole, newest_whole
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.export.check import WrittenExport, check_export
from hyper_parallel.train.export.tensors import ExportedTensors
from hyper_parallel.train.files.writing import edit_json, save_safetensors, writing
from hyper_parallel.train.models.export_layout import FOLDER, Entry
from hyper_parallel.train.models.tuning import is_adapter

FILE_BYTES = 2**31
"""The size of a weights file, where no base checkpoint decides it. An export holds one file in memory."""
_HARMFUL_SHARE = 0.1
"""A merge is announced if its rounding error is more than this share of what the adapters add."""


def export(
    run_dir: Path,
    out_dir: Path,
    dtype: torch.dtype | None,
    say: Callable[[str], None],
    adapter: bool = False,
    check: bool = False,
    average: int = 1,
) -> None:
    """Export the newest whole checkpoint of the run at `run_dir`, or the checkpoint that `run_dir` is.

    With an `average` of N, the weights are the mean of that checkpoint's and those of the N - 1 before it.
    """
    run, checkpoints = run_and_checkpoints(run_dir)
    if out_dir.exists() and (not out_dir.is_dir() or any(out_dir.iterdir())):
        raise TrainError(f"{out_dir} exists and is not an empty folder. Remove it, or choose another.")
    if (checkpoint := newest_whole(checkpoints, find_damage, say)) is None:
        raise TrainError(f"{run_dir} has no checkpoint yet.")
    if not run.model_files.is_dir():
        raise TrainError(f"{run.model_files} is missing. Resuming the run for one more step restores it.")
    manifest = Manifest.read(checkpoint)
    if adapter:
        _check_adapter(run_dir, manifest.run)
    averaged = _with_earlier(checkpoint, average, say)
    tensors = ExportedTensors(averaged, run.model_files, manifest.run, dtype)
    with _filling(out_dir) as folder:
        left_out = shutil.ignore_patterns(FOLDER, *["config.json", "*.py"] * adapter)
        shutil.copytree(run.model_files, folder, ignore=left_out, copy_function=shutil.copyfile)
        if adapter:
            shutil.copyfile(run.model_files / FOLDER / "adapter_config.json", folder / "adapter_config.json")
            edit_json(folder / "adapter_config.json", lambda config: config.update(r=config["r"] * average))
            _write_adapter(tensors, dtype, folder)
        else:
            _write_weights(tensors, folder)
    kind = " as an adapter" if adapter else f", in {dtype_name(tensors.dtype)}" if tensors.dtype else ""
    steps = ", ".join(str(Manifest.read(each).progress.step) for each in reversed(averaged))
    say(f"Exported {'the mean of steps' if average > 1 else 'step'} {steps} to {out_dir}{kind}.")
    has_grown = adapter and not all(map(is_adapter, tensors.trained))
    if has_grown:
        say(
            f"The vocabulary has grown. Call model.resize_token_embeddings({manifest.run.vocab_size}) on the "
            "base model before PeftModel.from_pretrained."
        )
    if tensors.lost_share > _HARMFUL_SHARE:
        cure = "" if base_changes(manifest.run) else ", or with --adapter"
        say(
            f"Warning: rounding the merged weights has changed what the adapters learnt by "
            f"{tensors.lost_share:.0%}. Export with --dtype fp32 and load that in fp32{cure}."
        )
    if check:
        newest = None
        if average > 1:
            newest = ExportedTensors([checkpoint] * average, run.model_files, manifest.run, dtype)
        check_export(WrittenExport(out_dir, manifest, adapter, has_grown, tensors, newest), say)


def _with_earlier(newest: Path, count: int, say: Callable[[str], None]) -> list[Path]:
    """Return `newest` and the whole checkpoints before it, `count` in all."""
    step = Manifest.read(newest).progress.step
    earlier = (each for each in list_checkpoints(newest.resolve().parent) if step_of(each.name) < step)
    found = [newest, *islice((each for each in earlier if is_whole(each, find_damage, say)), count - 1)]
    if len(found) < count:
        raise TrainError(
            f"--average {count} needs {count} whole checkpoints, and up to {newest} there are {len(found)}. "
            "Lower it. A run keeps more with checkpoint.keep or checkpoint.keep_every."
        )
    return found


def _check_adapter(run_dir: Path, facts: RunFacts) -> None:
    if not facts.config["model"].get("lora"):
        raise TrainError(
            f"{run_dir} was trained without model.lora, so it has no adapter. Leave out --adapter."
        )
    if changes := base_changes(facts):
        raise TrainError(
            f"An adapter would not give the model that {run_dir} trained, since the weights under it are not "
            f"the base model's: {'; '.join(changes)}. Leave out --adapter to export the merged model, with "
            "--dtype fp32 to keep all of it. For an adapter, start from a model.hf with those changes."
        )


@contextmanager
def _filling(out_dir: Path) -> Iterator[Path]:
    """Yield the path of a temporary folder to create. Its files move to `out_dir` once all are written."""
    with writing(out_dir, "Make room there, or choose another folder."):
        target = out_dir.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        # An existing folder may be a mount point, or the current one, so it is filled and not replaced.
        with tempfile.TemporaryDirectory(
            ".partial", ".", target if target.exists() else target.parent
        ) as scratch:
            yield (partial := Path(scratch, "export"))
            if target.exists():
                for file in list(partial.iterdir()):
                    file.rename(target / file.name)
            else:
                partial.rename(target)


def _write_adapter(tensors: ExportedTensors, dtype: torch.dtype | None, folder: Path) -> None:
    named = {tensors.name_in_adapter(name): name for name in tensors.trained}
    weights = {key: tensors.of_model(name).to(dtype or torch.float32) for key, name in named.items()}
    save_safetensors(weights, folder / "adapter_model.safetensors")


def _write_weights(tensors: ExportedTensors, folder: Path) -> None:
    files = _files_of(tensors.entries)
    for file, keys in files.items():
        save_safetensors({key: tensors.read(key) for key in keys}, folder / file)
    if list(files) != ["model.safetensors"]:
        weight_map = {key: file for file, keys in files.items() for key in keys}
        index = {
            "metadata": {"total_size": sum(map(_bytes, tensors.entries.values()))},
            "weight_map": weight_map,
        }
        (folder / "model.safetensors.index.json").write_text(
            json.dumps(index, indent=2, sort_keys=True) + "\n"
        )
    if tensors.dtype and (folder / "config.json").exists():
        edit_json(folder / "config.json", lambda config: _set_dtype(config, dtype_name(tensors.dtype)))


def _files_of(entries: dict[str, Entry]) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {}
    for key, entry in entries.items():
        if entry.file:
            files.setdefault(entry.file, []).append(key)
    split = split_state_dict_into_shards_factory(
        {key: entry for key, entry in entries.items() if not entry.file},
        get_storage_size=_bytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=FILE_BYTES,
    )
    return files | {file: keys for file, keys in split.filename_to_tensors.items() if keys}


def _bytes(entry: Entry) -> int:
    return prod(entry.shape) * getattr(torch, entry.dtype).itemsize


def _set_dtype(config: dict[str, Any], name: str) -> None:
    """Set the dtype in a config under the key that it has, since transformers 4 knows only `torch_dtype`."""
    keys = {"dtype", "torch_dtype"}
    for section in (config, *config.values()):
        if isinstance(section, dict):
            section |= dict.fromkeys(keys & section.keys() or ["dtype"] * (section is config), name)
