"""`manifest.json`: all of a checkpoint that is not a tensor, and a checksum of each of its files."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from hyper_parallel.train.checkpoint.tensors import Damaged, TensorReader
from hyper_parallel.train.data.order import Progress
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files.writing import checksum, write_atomically

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class RunFacts:
    """The part of the manifest that describes the run, and not one step of it."""

    config: dict[str, Any]
    data: str
    """A fingerprint of the training sequences."""
    exported_names: dict[str, str]
    """For each of the model's tensors, its name in an export."""
    export_dtype: str
    """The default dtype of an export that has no base checkpoint to follow."""
    vocab_size: int = 0
    """The size of the model's vocabulary, which may have grown. 0 if an earlier release did not note it."""
    groups_version: int = 2
    """The newest version of `muon_param_groups` that the run may go on in."""
    kept_in_fp32: list[str] = field(default_factory=list)
    """The exported names of the tensors that transformers does not round to half precision."""
    compute_dtype: str | None = None
    """The dtype of the forward pass. None if an earlier release did not note it."""
    base_changes: list[str] | None = None
    """How the weights under LoRA's adapters differ from the base model's. None if that was not noted."""
    corrections: list[str] = field(default_factory=list)
    """The corrections in force that some release lacked, so that a resumed run can announce new ones."""
    file_stamps: dict[str, list[int]] = field(default_factory=dict)
    """The inode and modification time of each token file of which `data` covers only samples."""
    config_digest: str | None = None
    """A hash of the config.json of `model.hf`, which tells a model that has moved from another model."""


@dataclass(frozen=True)
class Probe:
    """A few tokens and the trained model's log-probabilities on them, which `export --check` compares."""

    tokens: list[int]
    log_probabilities: list[float]
    """The log-probability of each token but the first."""


@dataclass(frozen=True)
class Manifest:
    progress: Progress
    run: RunFacts
    checksums: dict[str, str]
    probe: Probe | None = None

    def write(self, folder: Path) -> None:
        body = {"version": FORMAT_VERSION, **asdict(self)}
        write_atomically(folder / MANIFEST, json.dumps({**body, "checksum": _digest(body)}, indent=1))

    @staticmethod
    def read(folder: Path) -> Manifest:
        try:
            return Manifest.parse((folder / MANIFEST).read_bytes(), str(folder))
        except OSError as error:
            raise Damaged("manifest.json is missing or cannot be read") from error

    @staticmethod
    def parse(content: bytes, folder: str) -> Manifest:
        try:
            body = json.loads(content)
            if body["version"] > FORMAT_VERSION:
                raise TrainError(
                    f"{folder} has format version {body['version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade hyper-parallel."
                )
            if body.pop("checksum") != _digest(body):
                raise Damaged("manifest.json has changed since it was written")
            return TypeAdapter(Manifest).validate_python(body)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise Damaged("manifest.json cannot be read") from error


def find_damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """Return what is wrong with the checkpoint in `folder`, or None. Each rank checks a share of it."""
    try:
        checksums = Manifest.read(folder).checksums
        for name in share_of(checksums, rank, ranks):
            check_file(folder, name, checksums[name])
        if rank == 0 and not TensorReader(folder).files <= checksums.keys():
            raise Damaged("its .metadata names a file that is not its own")
    except (Damaged, OSError) as damage:
        return str(damage)
    return None


def share_of(files: Iterable[str], rank: int, ranks: int) -> list[str]:
    """Return the checkpoint files that `rank` handles. On the mesh that saved them, they include its own."""
    return sorted(files, key=lambda name: (not name.endswith(".distcp"), len(name), name))[rank::ranks]


def check_file(folder: Path, name: str, expected_checksum: str) -> None:
    if Path(name).name != name or not (folder / name).is_file():
        raise Damaged(f"{name} is missing")
    if checksum(folder / name) != expected_checksum:
        raise Damaged(f"{name} has changed since it was written")


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int:
    return int(name.removeprefix("step-"))


def newest_first(names: Iterable[str]) -> list[str]:
    """Return those of `names` that are the names of checkpoints, newest first."""
    return sorted((name for name in names if re.fullmatch(r"step-[0-9]+", name)), key=step_of, reverse=True)


def list_checkpoints(root: Path) -> list[Path]:
    """Return the finished checkpoints in `root`, newest first."""
    return [root / name for name in newest_first(path.name for path in root.glob("step-*"))]


def _digest(body: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(body, sort_keys=True).encode()):08x}"
