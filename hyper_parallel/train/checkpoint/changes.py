"""Which settings may change between a checkpoint and the command that resumes it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hyper_parallel.train.checkpoint.manifest import RunFacts

_FREE: tuple[str, ...] = ("model.trust_remote_code", "model.blocks", "optimizer.pipeline.")
_FREE += ("train.micro_batch_size", "train.stop_at")
_FIXED: tuple[str, ...] = ("seed", "model.", "optimizer.name", "checkpoint.init_from")
_FIXED += ("data.seq_len", "data.packing", "data.shuffle", "data.isolate_documents")
_OF_A_STAGE = ("model.lora", "model.freeze", "model.tokenizer", "model.args", "model.rope_theta")
_NOTED = ("optimizer.", "schedule.", "train.", "precision.", "moe.")
_WHOLE = ("model.args", "model.lora", "optimizer.views", "optimizer.dion2")
_PATHS = ("model.hf", "model.tokenizer", "model.factory", "checkpoint.init_from")


@dataclass(frozen=True)
class Changes:
    refused: list[str]
    """These make it another run."""
    noted: dict[str, str]
    """These apply from the next step on. All others, such as the layout, leave the result as it is."""


def compare(saved: RunFacts, now: RunFacts, defaults: dict[str, Any]) -> Changes:
    changed = _changed(saved.config, now.config, defaults)
    refused = list(refused_changes(saved.config, now.config, defaults).values())
    if saved.data != now.data and not refused:
        causes = [text for key, text in changed.items() if key.startswith("data.")] or ["a file was edited"]
        refused.append(f"the training data differs ({'; '.join(causes)})")
    return Changes(refused, {key: text for key, text in changed.items() if key.startswith(_NOTED)})


def refused_changes(saved: dict[str, Any], now: dict[str, Any], defaults: dict[str, Any]) -> dict[str, str]:
    """Describe, by key, each changed setting that makes `now` the config of another run."""
    return {key: text for key, text in _changed(saved, now, defaults).items() if key.startswith(_FIXED)}


def other_model(saved: RunFacts, config: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """The changes that keep a new stage from taking over a run's weights."""
    changed = _changed(saved.config, config, defaults)
    return [text for key, text in changed.items() if key.startswith("model.") and key not in _OF_A_STAGE]


def _changed(saved: dict[str, Any], now: dict[str, Any], defaults: dict[str, Any]) -> dict[str, str]:
    # A key that an earlier release did not have was at its default.
    before = dict(_flatten(defaults)) | dict(_flatten(saved))
    return {
        key: f"{key} was {json.dumps(before[key])} and is now {json.dumps(value)}"
        for key, value in _flatten(now)
        if before.get(key, value) != value
        and not key.startswith(_FREE)
        and not _moved(key, before[key], value)
    }


def _moved(key: str, before: Any, after: Any) -> bool:
    """A model that is no longer where it was may have moved, as with a run copied to another machine."""
    paths = [str(path).split(".py:")[0] for path in (before, after)]
    if key not in _PATHS or not all(map(os.path.isabs, paths)):
        return False
    return not os.path.exists(paths[0]) and not os.path.exists(paths[0] + ".py")


def _flatten(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, dict) and prefix + name not in _WHOLE:
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
