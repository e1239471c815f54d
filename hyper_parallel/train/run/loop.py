"""A run, from its config to its last checkpoint."""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from hyper_parallel.platform import Platform
from hyper_parallel.train.checkpoint.retention import is_due
from hyper_parallel.train.checkpoint.run_folder import RunFolder
from hyper_parallel.train.checkpoint.saver import Saver
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.errors import BadData, Diverged
from hyper_parallel.train.ranks.signals import StopRequest
from hyper_parallel.train.run.evaluate import validation_loss
from hyper_parallel.train.run.fallbacks import corpus_begun_with, fall_back
from hyper_parallel.train.run.init_from import check_earlier_stage
from hyper_parallel.train.run.setup import joined, open_model_and_data
from hyper_parallel.train.run.start import fit_vocabulary, last_step, start_or_resume
from hyper_parallel.train.run.summary import summary
from hyper_parallel.train.run.trainer import Trainer
from hyper_parallel.train.watch.display import Display
from hyper_parallel.train.watch.metrics import StepMetrics
from hyper_parallel.train.watch.monitor import Monitor
from hyper_parallel.train.watch.sample import generate_sample


def train(config: Config, platform: Platform) -> int | None:
    """Every rank calls this, with a config fitted to the job. Returns the signal that stopped it, if any."""
    display, folder = Display(), RunFolder(Path(config.output_dir or ""))
    config.parallel.check_fits(platform)
    check_earlier_stage(config)
    source, read_data = open_model_and_data(config, folder, display.say)
    # Before joining the job, whose timeout a large corpus would outlast.
    corpus = corpus_begun_with(folder, read_data, display.say)
    fit_vocabulary(source, corpus, config, display.say)
    with joined(config, platform) as job, ExitStack() as lock:
        trainer = Trainer(config, source, corpus, job)
        fall_back(trainer, folder, read_data, display.say)
        job.on_main(lambda: lock.enter_context(folder.claimed()))
        display.say(summary(trainer))
        saver = start_or_resume(trainer, folder, display.say)
        monitor = Monitor(config.log, folder, display, job, trainer.steps)
        with closing(saver), closing(monitor):
            stop_signal = _run_steps(trainer, saver, monitor)
        monitor.show_curve()
        if stop_signal:
            display.say(f"Stopped and saved at step {trainer.progress.step}. The same command resumes.")
        elif trainer.progress.step < trainer.steps:
            display.say(
                f"Stopped and saved at step {trainer.progress.step} of {trainer.steps}. "
                "Raise or unset train.stop_at to go on."
            )
        else:
            with trainer.evaluating():
                text = generate_sample(
                    config.sample, trainer.predict, source.tokenizer, trainer.corpus, config.seed
                )
            if text:
                display.say(f"Sample:\n{text}")
        # No rank leaves, and has the launcher end the others, before rank 0 has had its say.
        job.on_main(lock.close)
    return stop_signal


def _run_steps(trainer: Trainer, saver: Saver, monitor: Monitor) -> int | None:
    config, steps, begun_at = trainer.config, last_step(trainer), trainer.progress.step
    if trainer.progress.step >= steps:
        return None
    with (
        StopRequest(trainer.job) as stop,
        monitor.watching(trainer.progress.step, config.model_dump(mode="json")),
    ):
        for step in range(trainer.progress.step + 1, steps + 1):
            try:
                monitor.record(_step_and_validate(trainer, monitor, step))
            except Diverged:
                saver.finish()
                raise
            except BadData:
                _save_what_is_done(trainer, saver, monitor, begun_at)
                raise
            saver.advance()
            is_last = bool(stop.agreed()) or step == steps
            if is_last or config.checkpoint.saves_after(step):
                monitor.flush()
                in_background = config.checkpoint.background and not is_last
                saver.save(trainer.state(), trainer.progress, in_background, trainer.probe())
                if is_last:
                    break
                monitor.redraw()
        return stop.signal or stop.agreed()


def _save_what_is_done(trainer: Trainer, saver: Saver, monitor: Monitor, begun_at: int) -> None:
    """A fault in the data leaves the state whole, so no step need be trained again."""
    saver.finish()
    if (done := trainer.progress.step) > begun_at and not trainer.config.checkpoint.saves_after(done):
        monitor.flush()
        saver.save(trainer.state(), trainer.progress)


def _step_and_validate(trainer: Trainer, monitor: Monitor, step: int) -> StepMetrics:
    with monitor.profiling(step):
        metrics = trainer.step()
    if trainer.compiler and (note := trainer.compiler.finish_step()):
        monitor.say(note)
    every, is_last = trainer.config.validation.every, step == trainer.steps
    if not (every and trainer.corpus.validation and (is_last or is_due(step, every))):
        return metrics
    mean, by_source = validation_loss(trainer)
    return replace(metrics, val_loss=mean, val_loss_by_source=by_source if len(by_source) > 1 else None)
