"""`checkpoint.init_from`: a new run takes over another's weights, optimizer state and place in the data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch

from hyper_parallel.train.checkpoint.changes import other_model
from hyper_parallel.train.checkpoint.manifest import Manifest, list_checkpoints
from hyper_parallel.train.checkpoint.run_folder import RunFolder, run_and_checkpoints
from hyper_parallel.train.checkpoint.store import Checkpoints
from hyper_parallel.train.checkpoint.tensors import TensorReader
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.data.config import DataConfig
from hyper_parallel.train.data.order import Cursor, Progress, cursors_by_weight, read_on
from hyper_parallel.train.errors import ConfigError, TrainError
from hyper_parallel.train.models.tuning import base_name, is_adapter, new_adapters
from hyper_parallel.train.models.weights import fill, grown
from hyper_parallel.train.run.trainer import Trainer
from hyper_parallel.train.settings.by_step import value_after

_OF_THE_HELD_OUT_SHARE = ("seq_len", "validation_fraction", "validation_path", "validation_split")


def check_earlier_stage(config: Config) -> None:
    """Raise if the run has no checkpoint and `checkpoint.init_from` has none either. It is no collective."""
    path, own = config.checkpoint.init_from, RunFolder(Path(config.output_dir or ""))
    if path is None or list_checkpoints(own.checkpoints):
        return
    run, checkpoints = run_and_checkpoints(Path(path))
    if not checkpoints or run.path.resolve() == own.path.resolve():
        raise ConfigError(f"checkpoint.init_from: {path} has no checkpoint. Give another run's output_dir.")


def load_earlier_stage(trainer: Trainer, say: Callable[[str], None]) -> None:
    """Load the weights, optimizer state and data position of the run that `checkpoint.init_from` names.

    A parameter that it did not train, or trained with another optimizer, gets fresh optimizer state.
    """
    config, job = trainer.config, trainer.job
    run, checkpoints = run_and_checkpoints(Path(config.checkpoint.init_from or ""))
    folder = Checkpoints(run.checkpoints, job).newest(say, among=checkpoints)
    assert folder is not None
    manifest = Manifest.read(folder)
    if differences := other_model(
        manifest.run, config.model_dump(mode="json"), Config().model_dump(mode="json")
    ):
        raise TrainError(f"checkpoint.init_from: {run.path} is of another model: {'; '.join(differences)}.")
    fresh = job.on_every_rank(lambda: _load(trainer, folder))
    without = f", but {len(fresh)} parameter(s), such as {fresh[0]}, have no state there" if fresh else ""
    say(f"Starting from the weights and optimizer state of {folder}{without}.")
    starts, earlier = trainer.corpus.cursors(Progress()), _cursors_of(manifest)
    # Rank 0 decides, since hosts may have the files under other names.
    cursors = job.on_main(lambda: [asdict(cursor) for cursor in read_on(starts, earlier, say)])
    trainer.progress = Progress(cursors=tuple(Cursor(**cursor) for cursor in cursors))
    read = {mark for cursor in earlier if cursor.taken for mark in (cursor.name, cursor.content)}
    is_recut = any(
        manifest.run.config["data"].get(key) != dict(config.data)[key] for key in _OF_THE_HELD_OUT_SHARE
    )
    for source in trainer.corpus.validation if is_recut and not config.data.validation_origin() else ():
        if read & {source.name, source.sequences.store.facts.fingerprint}:
            say(
                f"This stage holds out other sequences of {source.name} than the earlier one, which may have "
                "trained on some. For a val_loss that is free of them, set data.validation_path."
            )


def _cursors_of(manifest: Manifest) -> tuple[Cursor, ...]:
    """Return a checkpoint's position in each source. For an older one, derive it from its config."""
    if manifest.progress.cursors:
        return manifest.progress.cursors
    data = DataConfig.model_validate(manifest.run.config["data"])
    origins, marks = data.origins(), [mark.partition(":") for mark in manifest.run.data.split(",")]
    starts = [
        Cursor(origin.name, content, data.seq_len, int(sequences))
        for origin, (content, _, sequences) in zip(origins, marks, strict=False)
    ]
    weights = [value_after(origin.weight, 0) for origin in origins]
    seed = manifest.run.config["seed"] if data.shuffle else None
    return cursors_by_weight(starts, weights, seed, manifest.progress.sequences)


def _load(trainer: Trainer, folder: Path) -> list[str]:
    reader, state = TensorReader(folder), trainer.state()
    saved = {base_name(key): key for key in reader.shapes}
    ours = {base_name(key): key for key in state}
    if extra := [key for key in saved.keys() - ours.keys() if key.startswith("model.")]:
        fix = (
            "Keep its model.lora, or export it and train that."
            if is_adapter(extra[0])
            else "Undo the change."
        )
        raise TrainError(f"checkpoint.init_from: {folder} has {min(extra)}, and this model does not. {fix}")
    same = {key for key in ours if key in saved and reader.shapes[saved[key]] == state[ours[key]].shape}
    fresh = {key.rpartition(".")[0] for key in ours.keys() - same if key.startswith("optimizer.")}
    weights = {
        name: w
        for name, w in new_adapters(trainer.model, trainer.config.seed)
        if f"model.{name}" not in saved
    }
    for key in ours.keys() - same:
        name, shape = ours[key].removeprefix("model."), reader.shapes.get(saved.get(key, ""))
        if key.startswith("model.") and name not in weights:
            if shape is None or not trainer.source.has_grown(shape, state[ours[key]].shape):
                raise TrainError(
                    f"checkpoint.init_from: {name} is {tuple(shape or ()) or 'absent'} in {folder}. This "
                    "model needs that weight, in its own shape. Use the model settings of that run."
                )
            reader.load({saved[key]: (whole := torch.empty(shape))})
            weights[name] = grown(whole, len(state[ours[key]]))
    reader.load({saved[key]: state[ours[key]] for key in same if key.rpartition(".")[0] not in fresh})
    fill(trainer.model, weights.items(), str(folder), is_partial=True)
    return sorted(name.removeprefix("optimizer.") for name in fresh)
