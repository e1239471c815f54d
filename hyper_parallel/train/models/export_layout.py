"""How an export stores its tensors: under which keys, in which dtypes and files."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

FOLDER = ".export"
"""Within a run's `model_files`. It has the layout, the tensors that pass through, and LoRA's config."""
PASSED_THROUGH = "passed_through.safetensors"


@dataclass(frozen=True)
class Entry:
    shape: list[int]
    dtype: str
    sources: list[str] = field(default_factory=list)
    """The model's tensors that it is made of. With none, it passes through from the base checkpoint."""
    reverted: str | None = None
    """Its key after transformers has undone its merging of `sources`. None if it is the one source itself."""
    file: str | None = None
    """None leaves the choice to the export."""


def write_layout(model_files: Path, entries: dict[str, Entry]) -> None:
    (model_files / FOLDER).mkdir(exist_ok=True)
    text = json.dumps({key: asdict(entry) for key, entry in entries.items()})
    (model_files / FOLDER / "layout.json").write_text(text)


def read_layout(model_files: Path) -> dict[str, Entry] | None:
    """None for a run whose export has the model's own tensors."""
    path = model_files / FOLDER / "layout.json"
    return (
        {k: Entry(**entry) for k, entry in json.loads(path.read_bytes()).items()} if path.exists() else None
    )


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")
