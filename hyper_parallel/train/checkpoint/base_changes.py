"""How the weights under a run's adapters differ from those that the adapter's user would load."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from hyper_parallel.train.checkpoint.manifest import Manifest, RunFacts
from hyper_parallel.train.checkpoint.run_folder import run_and_checkpoints
from hyper_parallel.train.errors import TrainError

_OF_TRAINING_ALONE = re.compile(r".*(drop|aux_loss|_implementation|use_cache|jitter|initializer_range).*")


def base_changes(facts: RunFacts) -> list[str]:
    """Return why a LoRA run's base differs from the published model, from the manifest or else the config."""
    return base_changes_of_config(facts.config) if facts.base_changes is None else facts.base_changes


def base_changes_of_config(config: dict[str, Any], reads_earlier_stage: bool = True) -> list[str]:
    """Return the reasons in `config` why a LoRA run's base is not the published model, as phrases.

    With `reads_earlier_stage`, those of the run that `checkpoint.init_from` names are included.
    """
    model, changes = config["model"], []
    if model.get("hf"):
        keys = [key for key in model.get("args", {}) if not _OF_TRAINING_ALONE.fullmatch(key)]
        changes += [f"model.args.{key} changes the model" for key in keys]
    if not model.get("factory") and not (model.get("hf") and model.get("pretrained", True)):
        changes.append("they were drawn at random")
    if config.get("moe", {}).get("bias_rate"):
        changes.append("moe.bias_rate has moved the routing biases")
    if reads_earlier_stage and (earlier := config["checkpoint"].get("init_from")):
        changes += _left_by(Path(earlier))
    return changes


def _left_by(earlier: Path) -> list[str]:
    """Return how the `init_from` run at `earlier` changed the base model. Training adapters does not."""
    try:
        facts = Manifest.read(run_and_checkpoints(earlier)[1][0]).run
    except (TrainError, IndexError):
        return [f"they come from checkpoint.init_from, and {earlier} is no longer there to compare"]
    if not facts.config["model"].get("lora"):
        return [f"checkpoint.init_from took them from {earlier}"]
    return base_changes(facts)
