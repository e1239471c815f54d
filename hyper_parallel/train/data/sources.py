"""Which files a path or a data set's name means, and the format of each."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hyper_parallel.train.data import published
from hyper_parallel.train.data.config import Origin
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.versions import Rules

Format = Literal["text", "json", "npy", "bin", "parquet", "arrow", "csv"]

_FIRST_FORMATS: dict[str, Format] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".npy": "npy",
    ".bin": "bin",
}
_TABLES: dict[str, Format] = {".parquet": "parquet", ".arrow": "arrow", ".csv": "csv", ".tsv": "csv"}
_UNSUPPORTED = (".pt", ".pkl", ".npz", ".zip", ".zst", ".tar", ".pdf", ".docx", ".xlsx", ".xz", ".bz2")


@dataclass(frozen=True)
class Sources:
    files: tuple[Path, ...]
    """The files in the order of their names. No file at all stands for the built-in text."""
    notes: tuple[str, ...] = ()
    """What the run says about the files that it passes over."""


def find_sources(origin: Origin, rules: Rules) -> Sources:
    path, key = origin.path, origin.key
    if origin.hf or (path and rules.reads_data_sets and published.declares_its_files(Path(path))):
        sources = Sources(tuple(published.declared_files(origin)))
    elif path is None:
        return Sources(())
    elif rules.reads_tokens_in_place and _is_prefix(path) and not (origin.subset or origin.split):
        sources = Sources((Path(f"{path}.bin"),))
    elif os.path.isdir(path):
        sources = _of_folder(origin, path, rules)
    elif origin.subset or origin.split:
        raise ConfigError(
            f"{key}: {path} is no data set's folder, so it has no subsets or splits. Remove `subset` and "
            "`split`, or give the data set's folder."
        )
    elif os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"{key}: {path} is a pipe or a device, which cannot be resumed. Save it to a file.")
    else:
        sources = Sources(tuple([Path(path)] if os.path.isfile(path) else _matching(Path(path), rules)))
    if not sources.files:
        raise ConfigError(f"{key}: no file matches {path}. A relative path starts at the current folder.")
    if rules.reads_tokens_in_place:
        sources = replace(sources, files=_data_of_indexes(key, sources.files))
    if repeats := len(sources.files) - len({os.path.realpath(file) for file in sources.files}):
        note = (
            f"Warning: {repeats} file(s) of {origin.name} are links to others of it, and so are read again."
        )
        sources = replace(sources, notes=(*sources.notes, note))
    for file in sources.files:
        is_packed = file.suffix == ".gz" and format_of(file, rules) not in ("text", "json", "csv")
        if _extension(file) in _UNSUPPORTED or is_packed:
            raise ConfigError(
                f"{key}: cannot read {file}. Convert it to one of {', '.join(_formats(rules))}."
            )
        if not os.access(file, os.R_OK):
            raise ConfigError(f"{key}: cannot read {file}: it is a broken link, or not yours to read.")
    return sources


def without_validation(origin: Origin, training: Sources, validation: Sources) -> Sources:
    """Take the files that are validated on out of a training source, unless it has no others."""
    held_out = {os.path.realpath(file) for file in validation.files}
    kept = tuple(file for file in training.files if os.path.realpath(file) not in held_out)
    if not (shared := [file.name for file in training.files if os.path.realpath(file) in held_out]):
        return training
    if kept:
        note = (
            f"Skipping {len(shared)} file(s) that are validated on in {origin.name}: {_first_three(shared)}."
        )
    else:
        note = f"Warning: {origin.name} is both trained and validated on, so val_loss is a training loss."
    return Sources(kept or training.files, (*training.notes, note))


def format_of(file: Path, rules: Rules) -> Format:
    return _formats(rules).get(_extension(file), "text")


def holds_ids(file: Path) -> bool:
    return _FIRST_FORMATS.get(_extension(file)) in ("npy", "bin")


def index_of(file: Path) -> Path | None:
    """Return the `.idx` that lies beside a `.bin`, as Megatron's does, if there is one."""
    index = file.with_suffix(".idx")
    return index if file.suffix == ".bin" and os.path.lexists(index) else None


def _is_prefix(path: str) -> bool:
    """Whether `path` is the prefix of a Megatron `.bin` and `.idx` pair.

    That holds even if it is also a folder, since Megatron keeps its shuffles in one of that name.
    """
    return not os.path.isfile(path) and os.path.lexists(f"{path}.idx")


def _data_of_indexes(key: str, files: Sequence[Path]) -> tuple[Path, ...]:
    """Replace each `.idx` among `files` by its `.bin`. Raise if one half of a Megatron pair is missing."""
    found = tuple(
        dict.fromkeys(file.with_suffix(".bin") if file.suffix == ".idx" else file for file in files)
    )
    if indexed := [file for file in found if index_of(file)]:
        for file in found:
            if file.suffix == ".bin" and not (os.path.lexists(file) and index_of(file)):
                lacking = file.with_suffix(".idx") if os.path.lexists(file) else file
                raise ConfigError(
                    f"{key}: {lacking} is missing, and Megatron's files, such as {indexed[0].stem}, come in "
                    "pairs. Copy it there. Raw tokens need a source of their own in data.mix."
                )
    return found


def _formats(rules: Rules) -> dict[str, Format]:
    return _FIRST_FORMATS | _TABLES if rules.reads_data_sets else _FIRST_FORMATS


def _of_folder(origin: Origin, path: str, rules: Rules) -> Sources:
    def refuse(error: OSError) -> None:
        raise ConfigError(f"{origin.key}: cannot list {error.filename}: {error.strerror}.")

    found, notes = [], []
    for folder, inner, names in os.walk(path, onerror=refuse, followlinks=True):
        inner[:] = [name for name in inner if not name.startswith(".")]
        found += [
            Path(folder, name)
            for name in names
            if rules.reads_data_sets or os.path.isfile(f"{folder}/{name}")
        ]

    def keep(kept: list[Path], others_are: str) -> list[Path]:
        if passed := sorted(set(found) - set(kept)):
            shown = _first_three([os.path.relpath(file, path) for file in passed])
            notes.append(f"Skipping {len(passed)} file(s) {others_are} in {path}: {shown}.")
        return sorted(kept)

    has_rows = any(format_of(file, rules) != "text" or _extension(file) in _UNSUPPORTED for file in found)
    found = [file for file in found if not file.name.startswith(".") or _extension(file) in _formats(rules)]
    if rules.reads_tokens_in_place and any(map(index_of, found)):
        # The texts that the tokens were made from, and Megatron's shuffles, often lie in the same folder.
        found = list(_data_of_indexes(origin.key, [file for file in found if not file.name.startswith(".")]))
        found = keep([file for file in found if file.suffix == ".bin"], "beside Megatron's")
    found = keep([file for file in found if _extension(file) in _formats(rules)], "of unknown format")
    found = keep([file for file in found if not file.name.startswith(".")], "with hidden names")
    names_a_split = origin.split or (origin.has_validation_split and rules.keeps_splits_apart)
    if rules.reads_data_sets and (has_rows or names_a_split or origin.subset):
        found = keep([file for file in found if not published.is_about_the_data(file)], "about the data")
        found = keep(published.files_of_split(origin, found, rules), "of other splits")
    if not found:
        raise ConfigError(
            f"{origin.key}: the folder {path} has no data file that ends in {', '.join(_formats(rules))}. "
            f"To read others as text, give a glob, such as '{path}/*'."
        )
    return Sources(tuple(found), tuple(notes))


def _first_three(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + ", …" * (len(names) > 3)


def _extension(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _matching(pattern: Path, rules: Rules) -> list[Path]:
    """List the files that match a glob. Brackets in the name of an existing folder are taken literally."""
    folder = next(parent for parent in pattern.parents if os.path.isdir(parent))
    found = glob.glob(os.path.join(glob.escape(str(folder)), pattern.relative_to(folder)), recursive=True)
    is_broken_link = lambda name: rules.reads_data_sets and not os.path.exists(name)  # noqa: E731
    return sorted(Path(name) for name in found if os.path.isfile(name) or is_broken_link(name))
