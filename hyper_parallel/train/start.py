"""Bringing a trainer to where its run stands: the newest whole checkpoint, or else the initial weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from hyper_parallel.train.checkpoint.changes import compare
from hyper_parallel.train.checkpoint.manifest import Manifest, RunFacts
from hyper_parallel.train.checkpoint.saver import Saver
from hyper_parallel.train.checkpoint.store import Checkpoints
from hyper_parallel.train.config.load import dump_config
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.files import write_atomically, writing
from hyper_parallel.train.models.weights import fill
from hyper_parallel.train.run_folder import RunFolder
from hyper_parallel.train.trainer import Trainer
from hyper_parallel.train.watch.metrics import rewind_metrics


def start_or_resume(trainer: Trainer, folder: RunFolder, say: Callable[[str], None]) -> Saver:
    """Nothing in the folder changes until every check has passed and the state is loaded."""
    config, source, job = trainer.config, trainer.source, trainer.job
    job.on_every_rank(partial(_check_shared, folder))
    facts = _run_facts(trainer)
    if job.agreement.two_that_differ("the check of the data", facts.data):
        raise TrainError("The ranks read different training data. Give every host the same files.")
    checkpoints = Checkpoints(folder.checkpoints, job)
    saver = Saver(folder.checkpoints, config.checkpoint.keep, facts, job)
    newest = checkpoints.newest(say)
    if newest is None:
        job.on_every_rank(
            lambda: fill(trainer.model, source.weights(trainer.model, config.seed, job, say), source.name)
        )
    else:
        manifest = Manifest.read(newest)
        notes = job.on_main(partial(_check_changes, manifest, facts, config))
        checkpoints.load(newest, trainer.state())
        trainer.progress = manifest.progress
        if manifest.progress.step >= config.train.steps:
            say(
                f"This run is already at step {manifest.progress.step}, so there is nothing to train. "
                "Raise train.steps to go on, or choose another output_dir to start again."
            )
            return saver
        say(f"Resuming from step {manifest.progress.step}." + "".join(f" {note}." for note in notes))

    def prepare_folder() -> None:
        with writing(folder.path):
            folder.mark(trainer.version)
            checkpoints.set_aside_after(newest)
            rewind_metrics(folder.metrics, trainer.progress.step)
            write_atomically(folder.config, dump_config(config))
            if newest is None or not folder.model_files.exists():
                folder.write_model_files(partial(source.describe, trainer.model, config.data.seq_len))

    job.on_main(prepare_folder)
    return saver


def _run_facts(trainer: Trainer) -> RunFacts:
    config, source, training = trainer.config, trainer.source, trainer.corpus.training
    return RunFacts(
        config=config.model_dump(mode="json"),
        data=f"{training.cache.facts.fingerprint}:{len(training)}",
        exported_names={name: source.exported_name(name) for name in trainer.model_state()},
        export_dtype="bfloat16" if config.precision.param == "bf16" else source.stored_dtype,
    )


def _check_shared(folder: RunFolder) -> None:
    if not folder.marker.exists():
        raise TrainError(
            f"{folder.path} is not the folder that rank 0 sees. Put output_dir on a shared disk."
        )


def _check_changes(manifest: Manifest, facts: RunFacts, config: Config) -> list[str]:
    changes, step = compare(manifest.run, facts, Config().model_dump(mode="json")), manifest.progress.step
    if changes.refused:
        raise TrainError(
            f"{config.output_dir} holds another run, at step {step}: {'; '.join(changes.refused)}. "
            "Undo the change to resume it, or choose another output_dir."
        )
    unapplied = [text for key, text in changes.noted.items() if key != "train.steps"]
    if unapplied and step >= config.train.steps:
        raise TrainError(
            f"{config.output_dir} holds a run that is already at step {step}, but {'; '.join(unapplied)}. "
            "Choose another output_dir to start again, or raise train.steps to go on with the change."
        )
    return list(changes.noted.values())
