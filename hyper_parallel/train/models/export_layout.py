"""How an export stores its tensors: under which keys, in which dtypes and files."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

FOLDER = ".export"
"""The folder in a run's `model_files` with the layout, the tensors that pass through, and LoRA's config."""
PASSED_THROUGH = "passed_through.safetensors"
TRANSPOSED = "transposed.json"
"""It lists the adapted layers that store their weight as (in, out). peft's config has one flag for all."""


@dataclass(frozen=True)
class Entry:
    """How an export stores one tensor."""

    shape: list[int]
    dtype: str
    sources: list[str] = field(default_factory=list)
    """The names of the model's tensors that make it up. With none, it is copied from the base checkpoint."""
    reverted: str | None = None
    """The tensor's key once transformers has split `sources` for saving. None if it is its one source."""
    file: str | None = None
    """The name of the file that holds the tensor. None leaves the choice to the export."""


def write_layout(model_files: Path, entries: dict[str, Entry]) -> None:
    (model_files / FOLDER).mkdir(exist_ok=True)
    text = json.dumps({key: asdict(entry) for key, entry in entries.items()})
    (model_files / FOLDER / "layout.json").write_text(text)


def read_layout(model_files: Path) -> dict[str, Entry] | None:
    """Read how an export stores each tensor, by key. None means as the model itself holds them."""
    path = model_files / FOLDER / "layout.json"
    return (
        {k: Entry(**entry) for k, entry in json.loads(path.read_bytes()).items()} if path.exists() else None
    )
