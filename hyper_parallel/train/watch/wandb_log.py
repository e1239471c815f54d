"""Log metrics to Weights & Biases. Its own environment variables choose the account and the mode."""

from __future__ import annotations

import secrets
from typing import Any

from hyper_parallel.train.checkpoint.run_folder import RunFolder
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files.writing import write_atomically, writing


def open_wandb(project: str | None, folder: RunFolder, config: dict[str, Any], resumes: bool) -> Any:
    """Start a W&B run. If training `resumes`, it continues the W&B run whose id is stored in `folder`."""
    import wandb

    marker = folder.path / "wandb" / "id"
    with writing(marker):
        if not (resumes and marker.exists()):
            marker.parent.mkdir(exist_ok=True)
            write_atomically(marker, secrets.token_hex(6))
    try:
        settings = wandb.Settings(console="off", quiet=True)
        naming: dict[str, Any] = {"project": project, "name": folder.path.name, "id": marker.read_text()}
        run = wandb.init(dir=folder.path, config=config, settings=settings, resume="allow", **naming)
    except wandb.Error as error:
        cause = str(error).rstrip(".")
        raise TrainError(f"log.wandb: {cause}. Run `wandb login`, or set WANDB_MODE=offline.") from error
    # W&B's own step counter may only rise, but a killed run trains some steps again.
    run.define_metric("*", step_metric="step")
    return run
