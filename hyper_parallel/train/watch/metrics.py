"""Write and read `metrics.jsonl`, which has one row for each step of the run."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hyper_parallel.train.files.writing import sync, writing


@dataclass(frozen=True)
class StepMetrics:
    step: int
    loss: float
    grad_norm: float
    """The gradient's norm before clipping."""
    lr: float
    tokens_per_s: float
    tokens: int
    """The tokens trained on since the run began."""
    mfu: float | None
    peak_memory_bytes: int
    router_loss: float | None = None
    expert_imbalance: float | None = None
    val_loss: float | None = None
    val_loss_by_source: dict[str, float] | None = None

    def row(self) -> dict[str, Any]:
        """Return the step's row of `metrics.jsonl`. Metrics that are None are left out, except `mfu`."""
        return {key: value for key, value in asdict(self).items() if value is not None or key == "mfu"}

    def scalars(self) -> dict[str, float]:
        row = self.row()
        by_source = {f"val_loss/{name}": loss for name, loss in row.pop("val_loss_by_source", {}).items()}
        return {name: value for name, value in row.items() if value is not None} | by_source


def append_metrics(path: Path, metrics: StepMetrics) -> None:
    with writing(path), open(path, "a") as file:
        file.write(json.dumps(metrics.row()) + "\n")


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with open(path, "rb") as file:
            yield from filter(None, map(_parse, file))


def rewind_metrics(path: Path, step: int) -> None:
    """Move the rows after `step`, which are about to be trained again, to a file of their own."""
    path.touch()
    with open(path, "r+b") as file:
        end = 0
        for line in iter(file.readline, b""):
            if (row := _parse(line)) is not None and row["step"] <= step:
                end = file.tell()
        file.seek(end)
        if rest := file.read().strip():
            with open(path.with_suffix(".discarded"), "ab") as discarded:
                discarded.write(rest + b"\n")
        file.truncate(end)
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            os.pwrite(file.fileno(), b"\n", end)
    sync(path)


def _parse(line: bytes) -> dict[str, Any] | None:
    """Parse one line of `metrics.jsonl`. Return None if a kill or a full disk cut it off."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) and "loss" in row else None
