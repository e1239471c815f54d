"""`hyper-parallel eval`: the validation loss of a checkpoint, on any mesh. It only reads the run's folder."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from hyper_parallel.platform import Platform
from hyper_parallel.train.checkpoint.changes import compare, other_base, refused_changes
from hyper_parallel.train.checkpoint.manifest import Manifest
from hyper_parallel.train.checkpoint.run_folder import run_and_checkpoints
from hyper_parallel.train.checkpoint.store import Checkpoints
from hyper_parallel.train.checkpoint.tensors import Damaged
from hyper_parallel.train.config.load import config_with_overrides
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.data.config import DataConfig, Origin
from hyper_parallel.train.errors import ConfigError, TrainError
from hyper_parallel.train.run.fallbacks import corpus_begun_with, fall_back
from hyper_parallel.train.run.setup import joined, open_model_and_data
from hyper_parallel.train.run.start import check_same_data, fit_vocabulary
from hyper_parallel.train.run.trainer import Trainer
from hyper_parallel.train.versions import Rules

_OBEYED = ("data", "validation.sequences", "train.micro_batch_size", "parallel", "precision", "platform")
_OBEYED_IF_MOVED = ("model.hf", "model.tokenizer", "model.factory", "model.trust_remote_code")
_MESH = ("replicate", "shard", "shard_over_replicas", "tensor", "expert", "context", "compile")


@dataclass(frozen=True)
class Evaluation:
    checkpoint: str
    step: int
    val_loss: float
    val_loss_by_source: dict[str, float]


class _ValidationDataAlone(DataConfig):
    """A `data` section whose one source is the validation data, so that the training data is not opened."""

    def origins(self) -> list[Origin]:
        return list(filter(None, [self.validation_origin()]))


def evaluation_config(path: Path, overrides: Sequence[str], world_size: int) -> Config:
    """Return the config of the run or checkpoint at `path`, with `overrides`, on a mesh of `world_size`."""
    run, checkpoints = run_and_checkpoints(path)
    saved = _first_manifest(path, checkpoints).run.config
    # The other sections do not bear on a loss, and some of their settings need packages.
    values = {key: copy.deepcopy(value) for key, value in saved.items() if key not in ("log", "sample")}
    values["output_dir"] = str(run.path)
    values["checkpoint"] = {"init_from": saved["checkpoint"].get("init_from")}
    values["parallel"] = {key: value for key, value in saved["parallel"].items() if key not in _MESH}
    values["train"] = {"micro_batch_size": saved["train"]["micro_batch_size"] or 1}
    if Path(saved["data"]["cache_dir"] or "/").resolve().is_relative_to(run.path.resolve()):
        values["data"]["cache_dir"] = None
    obeyed = _OBEYED + _OBEYED_IF_MOVED
    micro_batch = config_with_overrides(values, str(path), overrides, obeyed).train.micro_batch_size
    # Only training has a global batch. This one fits every mesh.
    values["train"]["global_batch_size"] = (micro_batch or 1) * world_size
    config = config_with_overrides(values, str(path), overrides, obeyed, world_size)
    changes = refused_changes(saved, config.model_dump(mode="json"), Config().model_dump(mode="json"))
    if of_model := [text for key, text in changes.items() if key.startswith("model.")]:
        raise ConfigError(f"{path} is of another model: {'; '.join(of_model)}. Leave out that override.")
    keys = "validation_path", "validation_split"
    if config.data.validation_origin() and any(getattr(config.data, k) != saved["data"].get(k) for k in keys):
        config = config.model_copy(
            update={"data": _ValidationDataAlone.model_validate(dict(config.data, mix=()))}
        )
    return config


def evaluate(path: Path, config: Config, platform: Platform, say: Callable[[str], None]) -> Evaluation:
    """Every rank calls this with its `evaluation_config`, and gets the same result."""
    run, checkpoints = run_and_checkpoints(path)
    facts = _first_manifest(path, checkpoints).run
    config.parallel.check_fits(platform)
    source, read_data = open_model_and_data(config, run, say)
    if differences := other_base(facts, config.model.hf, source.config_digest):
        raise ConfigError(f"{path} is of another model: {differences[0]}. Give the model that it trained.")
    if isinstance(config.data, _ValidationDataAlone):
        # An earlier release's rules serve only to keep a run's own data as it was.
        read_data = partial(read_data, rules=Rules())
    if config.model.hf and facts.vocab_size > source.vocab_size:
        source.grow_vocabulary(facts.vocab_size)
    trained_vocabulary, corpus = source.vocab_size, corpus_begun_with(run, read_data, say)
    fit_vocabulary(source, corpus, config, lambda text: None)
    if source.vocab_size > trained_vocabulary:
        raise TrainError(
            f"The data has tokens beyond the {trained_vocabulary} that the model of {path} was trained with. "
            "Evaluate on data without the tokenizer's added tokens."
        )
    with joined(config, platform) as job:
        trainer = Trainer(config, source, corpus, job, only_evaluates=True)
        fall_back(trainer, run, read_data, say)
        check_same_data(trainer)
        if not trainer.corpus.validation:
            raise ConfigError(f"{path} has no validation data. Give some as data.validation_path=FILE.")
        has_its_data_settings = config.data == DataConfig(
            **facts.config["data"] | {"cache_dir": config.data.cache_dir}
        )
        is_held_out = has_its_data_settings and not config.data.validation_origin()
        now = replace(facts, data=trainer.corpus.fingerprint, file_stamps=trainer.corpus.file_stamps)
        if is_held_out and compare(facts, now, {}, 0).refused:
            raise TrainError(
                f"The data of {path} has changed since it was trained, so its held-out share is not the "
                "run's. Restore the files, or give data.validation_path=FILE."
            )
        store = Checkpoints(run.checkpoints, job)
        # A run that is still training may have pruned those that were there at the start.
        checkpoint = store.newest(say, among=run_and_checkpoints(path)[1])
        assert checkpoint is not None
        trainer.progress = job.on_every_rank(lambda: Manifest.read(checkpoint)).progress
        weights = {f"model.{name}": tensor for name, tensor in trainer.model_state().items()}
        store.load(checkpoint, weights, prefix="model.")
        for note in dict.fromkeys(trainer.corpus.notes):
            say(note)
        return Evaluation(str(checkpoint.absolute()), trainer.progress.step, *validation_loss(trainer))


def validation_loss(trainer: Trainer) -> tuple[float, dict[str, float]]:
    """Return the mean of the sources' validation losses, by their weights in the mix, and each of them."""
    losses = trainer.validation_losses()
    return trainer.corpus.mean_loss(losses, trainer.progress.step), losses


def _first_manifest(path: Path, checkpoints: list[Path]) -> Manifest:
    for checkpoint in checkpoints:
        with suppress(Damaged):
            return Manifest.read(checkpoint)
    raise TrainError(f"{path} has no whole checkpoint to evaluate.")
