"""Which settings may change between a checkpoint and the command that resumes it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hyper_parallel.train.checkpoint.manifest import RunFacts
from hyper_parallel.train.settings.by_step import phases, value_after

LENGTHS = ("train.steps", "train.epochs")
_FREE: tuple[str, ...] = ("model.trust_remote_code", "model.blocks", "optimizer.pipeline.")
_FREE += ("train.micro_batch_size", "train.stop_at")
_FIXED: tuple[str, ...] = ("seed", "model.", "optimizer.name", "checkpoint.init_from")
_FIXED += ("data.seq_len", "data.packing", "data.shuffle", "data.isolate_documents")
_OF_A_STAGE = ("model.lora", "model.freeze", "model.tokenizer", "model.args", "model.rope_theta")
_NOTED = ("optimizer.", "schedule.", "train.", "precision.", "moe.")
_WHOLE = ("model.args", "model.lora", "optimizer.views", "optimizer.dion2", "train.global_batch_size")
_PATHS = ("model.hf", "model.tokenizer", "model.factory", "checkpoint.init_from")


@dataclass(frozen=True)
class Changes:
    refused: list[str]
    """The changes that would make it another run, as phrases for a message."""
    noted: dict[str, str]
    """The changes that apply from the next step on, by key. Others, such as the mesh, change no result."""


def compare(saved: RunFacts, now: RunFacts, defaults: dict[str, Any], step: int) -> Changes:
    """Compare a checkpoint at `step` with the run that would resume it: refuse or note each change."""
    changed = _changed(saved.config, now.config, defaults)
    refused = list(refused_changes(saved.config, now.config, defaults).values())
    refused = refused or other_base(saved, now.config["model"]["hf"], now.config_digest)
    if saved.data != now.data and not refused:
        causes = [text for key, text in changed.items() if key.startswith("data.")] or ["a file was edited"]
        refused.append(f"the training data differs ({'; '.join(causes)})")
    noted = {key: text for key, text in changed.items() if key.startswith(_NOTED)}
    if not refused:
        refused += _edited_files(saved, now)
        if (first := _first_change_of_weights(saved.config, now.config)) is not None:
            text = f"the weights of data.mix have changed from step {first + 1:,} on"
            refused += [f"{text}, which is done. Only those of the steps to come may change"] * (first < step)
            noted["data.mix"] = text[0].upper() + text[1:]
    return Changes(refused, noted)


def refused_changes(saved: dict[str, Any], now: dict[str, Any], defaults: dict[str, Any]) -> dict[str, str]:
    """Describe, by key, each changed setting that makes `now` the config of another run."""
    return {key: text for key, text in _changed(saved, now, defaults).items() if key.startswith(_FIXED)}


def other_base(saved: RunFacts, name: str | None, config_digest: str | None) -> list[str]:
    """Describe a changed `model.hf` that is not the run's model in a new place. Return nothing if it is."""
    before = saved.config["model"].get("hf")
    is_other = before != name and saved.config_digest not in (None, config_digest)
    return [f"model.hf was {before}, and {name} has another config.json"] * is_other


def other_experiment(saved: dict[str, Any], now: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """Describe each changed setting that would change the result of a step, other than the run's length."""
    changed = _changed(saved, now, defaults)
    found = [text for key, text in changed.items() if key.startswith(_FIXED + _NOTED) and key not in LENGTHS]
    return found + ["the weights of data.mix differ"] * (_weights(saved) != _weights(now))


def other_model(saved: RunFacts, config: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """Describe each changed setting that keeps a new stage from taking over a run's weights."""
    changed = _changed(saved.config, config, defaults)
    found = [text for key, text in changed.items() if key.startswith("model.") and key not in _OF_A_STAGE]
    adapters = filter(None, (saved.config["model"].get("lora"), config["model"]["lora"]))
    scales = [each["alpha"] / each["rank"] if each["alpha"] else 2 for each in adapters]
    if len(set(scales)) > 1:
        found.append(f"its model.lora.alpha was {scales[0]:g} times the rank, which its adapters still need")
    return found


def _edited_files(saved: RunFacts, now: RunFacts) -> list[str]:
    """Describe the token files that were edited in place, which the sampled fingerprint may miss."""
    return [
        f"{path} has been written to (if its tokens are the same, restore its time with "
        f"`touch -m -d @{then // 10**9}.{then % 10**9:09d} FILE`)"
        for path, (inode, then) in saved.file_stamps.items()
        if (stamp := now.file_stamps.get(path)) and stamp[0] == inode and stamp[1] != then
    ][:3]


def _weights(config: dict[str, Any]) -> list[Any]:
    return [source["weight"] for source in config["data"].get("mix", ())]


def _first_change_of_weights(saved: dict[str, Any], now: dict[str, Any]) -> int | None:
    """Return after how many steps two configs' mixes first have different weights, if they ever do."""
    mixes = [_weights(saved), _weights(now)]
    if len(mixes[1]) < 2:
        return None
    steps = sorted({done for mix in mixes for weight in mix for done in phases(weight)})
    pairs = list(zip(*mixes, strict=True))
    return next((at for at in steps if any(value_after(a, at) != value_after(b, at) for a, b in pairs)), None)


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
    """Whether a changed path may be the same model in a new place, since its old place no longer exists."""
    paths = [str(path).split(".py:")[0] for path in (before, after)]
    if key not in _PATHS or not all(map(os.path.isabs, paths)):
        return False
    if key == "checkpoint.init_from":
        # A checkpoint that its run has pruned is gone too, but it has not moved.
        (old, _, step), (_, _, new_step) = (path.partition("/checkpoints/step-") for path in paths)
        return step == new_step and not os.path.exists(old)
    return not os.path.exists(paths[0]) and not os.path.exists(paths[0] + ".py")


def _flatten(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, dict) and prefix + name not in _WHOLE:
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
