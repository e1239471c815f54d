"""Data sets as they are published: a folder with a card, subsets and splits, here or on the hub."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from hyper_parallel.train.data.config import Origin
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.versions import Rules

_SPLITS = {"train": "train(ing)?", "validation": "val(id(ation)?)?|dev", "test": "test(ing)?|eval(uation)?"}
_CARD = re.compile(
    r"(readme|licen[cs]e|changelog|notice)\b.*|(dataset_infos?|dataset_dict|state)\.json", re.I
)


def is_about_the_data(file: Path) -> bool:
    """Whether a file of a data set's folder is its card, its licence or metadata, and so not data."""
    return bool(_CARD.fullmatch(file.name))


def declares_its_files(folder: Path) -> bool:
    """Whether the header of the data set's README.md lists subsets, each with the files of its splits."""
    card = folder / "README.md"
    return card.is_file() and bool(re.match(rb"\W*---(?:(?!\n---).)*\nconfigs:", card.read_bytes(), re.S))


def declared_files(origin: Origin) -> list[Path]:
    """List the files of a subset and split as `datasets` resolves them. Files on the hub are downloaded."""
    name = origin.hf or origin.path or ""
    try:
        import datasets
        from huggingface_hub import HfFileSystem, hf_hub_download
    except ImportError:
        raise ConfigError(f"The data set {name} needs: pip install datasets") from None
    try:
        splits = datasets.load_dataset_builder(name, origin.subset).config.data_files or {}
        split = choose_split(origin, [str(split) for split in splits])
        files = [str(file) for file in splits[split]]
        remote = (HfFileSystem().resolve_path(file) for file in files if origin.hf)
        fetched = [
            hf_hub_download(at.repo_id, at.path_in_repo, repo_type="dataset", revision=at.revision)
            for at in remote
        ]
    except ConfigError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise ConfigError(f"Cannot open the data set {name}: {cause}.") from error
    return [Path(file) for file in fetched or files]


def files_of_split(origin: Origin, files: Sequence[Path], rules: Rules) -> list[Path]:
    """Select the `files` of a split by the words in their paths. Those that name none belong to `train`."""
    root = Path(origin.path or "", origin.subset or "")
    files = [file for file in files if file.is_relative_to(root)]
    if origin.subset and not files:
        raise ConfigError(f"{origin.path} has no subset `{origin.subset}`: there is no such folder in it.")

    paths = {file: os.path.relpath(file, root) for file in files}
    labels = (
        {file: _outermost_split(path) for file, path in paths.items()} if rules.keeps_splits_apart else paths
    )
    splits = {name: found for name, pattern in _SPLITS.items() if (found := _having_word(pattern, labels))}
    wants_train = origin.split == "train" or (origin.has_validation_split and not origin.split)
    if rules.keeps_splits_apart and wants_train and set(files).difference(*splits.values()):
        splits.setdefault("train", [])
    if origin.split and origin.split not in _SPLITS:
        splits |= {origin.split: found} if (found := _having_word(re.escape(origin.split), paths)) else {}
    elif not origin.split and "train" not in splits:
        return files
    split = choose_split(origin, list(splits))
    others = {file for name in splits if name != split for file in splits[name]}
    return [file for file in files if file not in others] if split == "train" else splits[split]


def _has_word(pattern: str, text: str) -> bool:
    return bool(re.search(rf"(^|[\W_])({pattern})([\W\d_]|$)", text, re.I))


def _having_word(pattern: str, labels: dict[Path, str]) -> list[Path]:
    return [file for file, label in labels.items() if _has_word(pattern, label)]


def _outermost_split(path: str) -> str:
    """Return the first part of `path` that names a split, so that `train/unit_test.jsonl` is for training."""
    return next((part for part in Path(path).parts if _has_word("|".join(_SPLITS.values()), part)), "")


def choose_split(origin: Origin, splits: list[str]) -> str:
    wanted = [origin.split] if origin.split else ["validation", "test"] * origin.validates + ["train"]
    if chosen := next((name for name in wanted if name in splits), None):
        return chosen
    raise ConfigError(
        f"{origin.hf or origin.path} has no split `{wanted[-1]}`. "
        f"Its splits are: {', '.join(splits) or 'none'}. Name one with data.split."
    )
