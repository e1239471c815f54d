"""A run, from its config to its last checkpoint."""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from hyper_parallel.distributed.lifeline import Lifeline
from hyper_parallel.platform import Platform
from hyper_parallel.train.checkpoint.saver import Saver
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.data.corpus import open_corpus
from hyper_parallel.train.errors import Diverged, TrainError
from hyper_parallel.train.job import Job
from hyper_parallel.train.models.build import open_model
from hyper_parallel.train.run_folder import RunFolder
from hyper_parallel.train.sample import generate_sample
from hyper_parallel.train.signals import StopRequest
from hyper_parallel.train.start import start_or_resume
from hyper_parallel.train.trainer import Trainer
from hyper_parallel.train.watch.display import Display
from hyper_parallel.train.watch.metrics import StepMetrics
from hyper_parallel.train.watch.monitor import Monitor


def train(config: Config, platform: Platform) -> int | None:
    """Every rank calls this, with a config fitted to the job. Returns the signal that stopped it, if any."""
    display, folder, parallel = Display(), RunFolder(Path(config.output_dir or "")), config.parallel
    parallel.check_fits(platform)
    version, source = folder.version_begun_with(), open_model(config.model)
    for note in source.check_config(config.data.seq_len):
        display.say(note)
    # Before joining the job, whose timeout a large corpus would outlast.
    corpus = open_corpus(config.data, source.tokenizer, source.vocab_size, config.seed, display.say)
    mesh = platform.init_mesh(parallel.replicate, parallel.shard, parallel.tensor, timeout=parallel.timeout)
    job = Job(platform, mesh)
    _check_same_config(config, job)
    with Lifeline(timedelta(seconds=parallel.timeout)), platform.checking(), ExitStack() as lock:
        trainer = Trainer(config, source, corpus, job, version)
        job.on_main(lambda: lock.enter_context(folder.claimed()))
        display.say(_summary(trainer))
        saver = start_or_resume(trainer, folder, display.say)
        monitor = Monitor(config.log, folder, display, job, config.train.steps)
        with closing(saver):
            stop_signal = _run_steps(trainer, saver, monitor)
        monitor.draw_curve()
        if stop_signal:
            display.say(f"Stopped and saved at step {trainer.progress.step}. The same command resumes.")
        elif text := generate_sample(
            config.sample, trainer.predict, source.tokenizer, corpus.training, config.seed
        ):
            display.say(f"Sample:\n{text}")
        # No rank leaves, and has the launcher end the others, before rank 0 has had its say.
        job.on_main(lock.close)
    return stop_signal


def _run_steps(trainer: Trainer, saver: Saver, monitor: Monitor) -> int | None:
    config, steps = trainer.config, trainer.config.train.steps
    if trainer.progress.step >= steps:
        return None
    with StopRequest(trainer.job) as stop, monitor.watching(trainer.progress.step):
        for step in range(trainer.progress.step + 1, steps + 1):
            try:
                monitor.record(_step_and_validate(trainer, monitor, step))
            except Diverged:
                saver.finish()
                raise
            saver.advance()
            is_last = bool(stop.agreed()) or step == steps
            if is_last or _due(step, config.checkpoint.every):
                monitor.flush()
                saver.save(trainer.state(), trainer.progress, config.checkpoint.background and not is_last)
            if is_last:
                break
        return stop.signal or stop.agreed()


def _step_and_validate(trainer: Trainer, monitor: Monitor, step: int) -> StepMetrics:
    with monitor.profiling(step):
        metrics = trainer.step()
    every, is_last = trainer.config.validation.every, step == trainer.config.train.steps
    if every and len(trainer.corpus.validation) and (is_last or _due(step, every)):
        return replace(metrics, val_loss=trainer.validation_loss())
    return metrics


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _check_same_config(config: Config, job: Job) -> None:
    """Each host has its own command line, and ranks that differ would hang or mix their updates."""
    local = {"data": {"path", "validation_path", "cache_dir"}, "model": {"hf", "tokenizer", "factory"}}
    settings = config.model_dump(mode="json", exclude=local)
    if differing := job.agreement.two_that_differ("the check of the config", settings):
        (first, ours), (second, theirs) = differing.items()
        key = next(key for key in settings if ours[key] != theirs[key])
        raise TrainError(f"Rank {second} differs from rank {first} in `{key}`. Give every host one config.")


def _summary(trainer: Trainer) -> str:
    config, corpus, parallel = trainer.config, trainer.corpus, trainer.config.parallel
    parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
    dtype = str(trainer.policy.param_dtype).removeprefix("torch.")
    return (
        f"Model   {trainer.source.name}, {parameters:,} parameters, {dtype}, {config.optimizer.name}\n"
        f"Data    {config.data.path or 'the help topics of Python'}, {corpus.training.cache.facts.tokens:,} "
        f"tokens, {len(corpus.training):,} + {len(corpus.validation):,} held-out sequences\n"
        f"Ranks   {trainer.job.size} on {trainer.job.platform.name}: replicate {parallel.replicate}, "
        f"shard {parallel.shard}, tensor {parallel.tensor}\n"
        f"Output  {config.output_dir}"
    )
