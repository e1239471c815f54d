"""Bringing a trainer to where its run stands: the newest whole checkpoint, or else the initial weights."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from hyper_parallel._torch_compat import dtype_name
from hyper_parallel.train.checkpoint.base_changes import base_changes, base_changes_of_config
from hyper_parallel.train.checkpoint.changes import LENGTHS, compare
from hyper_parallel.train.checkpoint.manifest import Manifest, RunFacts, list_checkpoints
from hyper_parallel.train.checkpoint.run_folder import RunFolder, run_and_checkpoints
from hyper_parallel.train.checkpoint.saver import Saver
from hyper_parallel.train.checkpoint.store import Checkpoints
from hyper_parallel.train.checkpoint.tensors import Damaged
from hyper_parallel.train.checkpoint.upload import Uploader
from hyper_parallel.train.config.load import dump_config
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.data.corpus import Corpus
from hyper_parallel.train.errors import ConfigError, TrainError
from hyper_parallel.train.files.writing import write_atomically, writing
from hyper_parallel.train.models.initial import depends_on_seed
from hyper_parallel.train.models.source import ModelSource
from hyper_parallel.train.models.tuning import base_name, with_adapters
from hyper_parallel.train.models.weights import fill
from hyper_parallel.train.run.fallbacks import corrections
from hyper_parallel.train.run.init_from import load_earlier_stage
from hyper_parallel.train.run.model_files import write_model_files
from hyper_parallel.train.run.summary import data_table
from hyper_parallel.train.run.trainer import Trainer
from hyper_parallel.train.settings.by_step import phases
from hyper_parallel.train.watch.metrics import read_metrics, rewind_metrics


def fit_vocabulary(source: ModelSource, corpus: Corpus, config: Config, say: Callable[[str], None]) -> None:
    """Grow the embedding if the data uses tokens that it lacks, or if an earlier stage has grown it."""
    is_short = max(store.facts.largest_token for store in corpus.stores) >= source.vocab_size
    size = source.tokenizer.vocab_size * is_short
    earlier = list_checkpoints(RunFolder(Path(config.output_dir or "")).checkpoints)
    if config.checkpoint.init_from:
        for checkpoint in earlier or run_and_checkpoints(Path(config.checkpoint.init_from))[1]:
            with suppress(Damaged):
                size = max(size, Manifest.read(checkpoint).run.vocab_size * bool(config.model.hf))
    if size > (before := source.vocab_size):
        source.grow_vocabulary(size)
        say(f"The tokenizer has tokens that the model lacks, so its embedding grows from {before} to {size}.")


def check_same_data(trainer: Trainer) -> None:
    weights = [list(phases(source.weight).items()) for source in trainer.corpus.training]
    if trainer.job.agreement.two_that_differ("the check of the data", [trainer.corpus.fingerprint, weights]):
        raise TrainError("The ranks read different training data. Give every host the same files and mix.")


def last_step(trainer: Trainer) -> int:
    """Return the step after which this command stops: `train.stop_at`, or else the run's last."""
    if (stop_at := trainer.config.train.stop_at or 0) > trainer.steps:
        raise ConfigError(
            f"train.stop_at={stop_at} is after the last step, {trainer.steps}. "
            "Unset it, or raise train.epochs."
        )
    return stop_at or trainer.steps


def start_or_resume(
    trainer: Trainer, folder: RunFolder, say: Callable[[str], None], uploader: Uploader | None = None
) -> Saver:
    """Load the newest whole checkpoint, or else the initial weights, and return the run's saver.

    Nothing in the folder changes until every check has passed and the state is loaded.
    """
    config, source, job = trainer.config, trainer.source, trainer.job
    job.on_every_rank(folder.check_shared)
    check_same_data(trainer)
    checkpoints = Checkpoints(folder.checkpoints, job)
    newest = checkpoints.newest(say)
    manifest = Manifest.read(newest) if newest else None
    if manifest is not None:
        trainer.keep_groups(manifest.run.groups_version)
    facts = _run_facts(trainer, job.on_main(partial(_base_changes, trainer, manifest)))
    facts = replace(facts, groups_version=trainer.groups_version)
    saver = Saver(
        folder.checkpoints, config.checkpoint.keep, facts, job, config.checkpoint.keep_every, uploader
    )
    trainer.progress = manifest.progress if manifest else trainer.progress
    end = last_step(trainer)
    if newest is None or manifest is None:
        _start(trainer, folder, say)
    else:
        notes = job.on_main(partial(_check_changes, manifest, facts, trainer, folder))
        checkpoints.load(newest, trainer.state())
        if manifest.progress.step >= end:
            say(
                f"This run is already at step {manifest.progress.step}, so there is nothing to train. "
                f"Raise {_limit(trainer)} to go on, or choose another output_dir to start again."
            )
            return saver
        say(f"Resuming from step {manifest.progress.step}." + "".join(f" {note}." for note in notes))
        if new := [each for each in facts.corrections if each not in manifest.run.corrections]:
            say(
                f"Unlike the steps so far, the run now {' and '.join(new)}. That corrects its results, "
                "so its losses may differ from those before. Its place in the data stays."
            )
    say(data_table(trainer))

    def prepare_folder() -> None:
        with writing(folder.path):
            folder.mark(source.rules.version)
            if newest is None:
                # A run that starts again must not pass for the earlier one in that one's store.
                folder.claim.unlink(missing_ok=True)
            checkpoints.set_aside_after(newest)
            rewind_metrics(folder.metrics, trainer.progress.step)
            write_atomically(folder.config, dump_config(config))
            if newest is None or not folder.model_files.exists():
                folder.write_model_files(partial(write_model_files, trainer))

    job.on_main(prepare_folder)
    return saver


def _limit(trainer: Trainer) -> str:
    """Return the key of the setting that keeps the run from training another step."""
    is_paused = trainer.progress.step < trainer.steps
    return "train.stop_at" if is_paused else LENGTHS[bool(trainer.config.train.epochs)]


def _start(trainer: Trainer, folder: RunFolder, say: Callable[[str], None]) -> None:
    config, source, job = trainer.config, trainer.source, trainer.job
    if job.is_main and (steps := sum(1 for _ in read_metrics(folder.metrics))):
        say(f"{folder.path} has the metrics of {steps} step(s) but no checkpoint, so the run starts again.")
    if config.checkpoint.init_from:
        return load_earlier_stage(trainer, say)
    weights = with_adapters(source.weights(config.seed, job, say), trainer.model, config.seed)
    job.on_every_rank(lambda: fill(trainer.model, weights, source.name))


def _base_changes(trainer: Trainer, resumed: Manifest | None) -> list[str]:
    """List how a LoRA run's base model differs from the published one, which an adapter cannot carry.

    A change stays listed after a resume, even if its setting is undone.
    """
    config, source = trainer.config, trainer.source
    if not config.model.lora:
        return []
    changes = base_changes_of_config(config.model_dump(mode="json"), reads_earlier_stage=resumed is None)
    if resumed:
        changes += base_changes(resumed.run)
    elif config.model.factory and depends_on_seed(source.construct):
        changes.append("model.factory draws them at random")
    if not all(table.requires_grad for table in source.grown_tables(trainer.model)):
        changes.append("the embedding has grown, and model.freeze keeps it out of the adapter")
    return list(dict.fromkeys(changes))


def _run_facts(trainer: Trainer, changes_to_base: list[str]) -> RunFacts:
    config, source = trainer.config, trainer.source
    return RunFacts(
        config=config.model_dump(mode="json"),
        data=trainer.corpus.fingerprint,
        exported_names={name: source.exported_name(base_name(name)) for name in trainer.model_state()},
        export_dtype="bfloat16" if config.precision.param == "bf16" else source.stored_dtype,
        vocab_size=source.vocab_size,
        kept_in_fp32=sorted(source.kept_in_fp32(torch.bfloat16)),
        compute_dtype=dtype_name(trainer.policy.param_dtype),
        base_changes=changes_to_base,
        corrections=corrections(trainer),
        file_stamps=trainer.corpus.file_stamps,
        config_digest=source.config_digest,
    )


def _check_changes(manifest: Manifest, facts: RunFacts, trainer: Trainer, folder: RunFolder) -> list[str]:
    """Raise if the config cannot resume the checkpoint. Returns the changes to tell the user of."""
    config = trainer.config
    step = manifest.progress.step
    changes = compare(manifest.run, facts, Config().model_dump(mode="json"), step)
    if changes.refused:
        raise TrainError(
            f"{config.output_dir} holds another run, at step {step}: {'; '.join(changes.refused)}. "
            "Undo the change to resume it, or choose another output_dir."
        )
    unapplied = [text for key, text in changes.noted.items() if key not in LENGTHS]
    if unapplied and step >= last_step(trainer):
        raise TrainError(
            f"{config.output_dir} holds a run that is already at step {step}, but {'; '.join(unapplied)}. "
            f"Choose another output_dir to start again, or raise {_limit(trainer)} to go on with the change."
        )
    notes = list(changes.noted.values())
    last = (
        next((row["lr"] for row in read_metrics(folder.metrics) if row["step"] == step), None)
        if notes
        else None
    )
    if last is not None and step < trainer.steps:
        rate = config.optimizer.lr * config.schedule.factor(step + 1, trainer.steps)
        notes += [f"The learning rate goes from {last:.3g} to {rate:.3g}"] * (rate != last)
    return notes
