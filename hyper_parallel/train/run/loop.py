"""The training loop, from a run's config to its last checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from hyper_parallel.platform import Platform
from hyper_parallel.train.checkpoint.download import Downloader
from hyper_parallel.train.checkpoint.remote import Remote
from hyper_parallel.train.checkpoint.retention import is_due
from hyper_parallel.train.checkpoint.run_folder import RunFolder
from hyper_parallel.train.checkpoint.saver import Saver
from hyper_parallel.train.checkpoint.upload import Uploader
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.errors import BadData, Diverged, TrainError
from hyper_parallel.train.ranks.signals import StopRequest
from hyper_parallel.train.run.evaluate import validation_loss
from hyper_parallel.train.run.fallbacks import corpus_begun_with, fall_back
from hyper_parallel.train.run.init_from import check_earlier_stage
from hyper_parallel.train.run.setup import joined, open_model_and_data
from hyper_parallel.train.run.start import fit_vocabulary, last_step, start_or_resume
from hyper_parallel.train.run.summary import summary
from hyper_parallel.train.run.trainer import Trainer
from hyper_parallel.train.watch.display import Display
from hyper_parallel.train.watch.monitor import Monitor
from hyper_parallel.train.watch.sample import generate_sample


def train(config: Config, platform: Platform) -> int | None:
    """Run or resume training, on every rank, with a config fitted to the job.

    Returns the number of the signal that stopped the run, if one did.
    """
    display, folder = Display(), RunFolder(Path(config.output_dir or ""))
    config.parallel.check_fits(platform)
    with ExitStack() as membership, ExitStack() as lock:
        job = uploader = None
        if config.checkpoint.remote:
            # How the data is read depends on the checkpoint, which all ranks download together.
            remote, job = Remote(config.checkpoint.remote), membership.enter_context(joined(config, platform))
            job.on_main(lambda: lock.enter_context(folder.claimed()))
            settings, defaults = config.model_dump(mode="json"), Config().model_dump(mode="json")
            Downloader(remote, folder, job, display.say).catch_up(settings, defaults)
            uploader = Uploader(remote, folder, config.checkpoint, job, display.say)
        check_earlier_stage(config)
        source, read_data = open_model_and_data(config, folder, display.say)
        # No rank waits for another meanwhile, so a large corpus cannot outlast the job's timeout.
        corpus = corpus_begun_with(folder, read_data, display.say)
        fit_vocabulary(source, corpus, config, display.say)
        job = job or membership.enter_context(joined(config, platform))
        trainer = Trainer(config, source, corpus, job)
        fall_back(trainer, folder, read_data, display.say)
        if uploader is None:
            job.on_main(lambda: lock.enter_context(folder.claimed()))
        display.say(summary(trainer))
        saver = start_or_resume(trainer, folder, display.say, uploader)
        monitor = Monitor(config.log, folder, display, job, trainer.steps)
        with closing(saver), closing(monitor):
            if uploader:
                uploader.claim(config.model_dump(mode="json"), trainer.progress.step)
            stop_signal = _run_steps(trainer, saver, monitor)
        monitor.show_curve()
        _say_how_it_ended(trainer, stop_signal, display.say)
        # No rank leaves, and has the launcher end the others, before rank 0 has had its say.
        job.on_main(lock.close)
    return stop_signal


def _say_how_it_ended(trainer: Trainer, stop_signal: int | None, say: Callable[[str], None]) -> None:
    config, step = trainer.config, trainer.progress.step
    if stop_signal:
        say(f"Stopped and saved at step {step}. The same command resumes.")
    elif step < trainer.steps:
        say(f"Stopped and saved at step {step} of {trainer.steps}. Raise or unset train.stop_at to go on.")
    else:
        tokenizer = trainer.source.tokenizer
        with trainer.evaluating():
            text = generate_sample(config.sample, trainer.predict, tokenizer, trainer.corpus, config.seed)
        if text:
            say(f"Sample:\n{text}")


def _run_steps(trainer: Trainer, saver: Saver, monitor: Monitor) -> int | None:
    config, end, saved_at = trainer.config, last_step(trainer), trainer.progress.step
    if saved_at >= end:
        saver.finish_uploads()
        return None
    with (
        StopRequest(trainer.job) as stop,
        monitor.watching(trainer.progress.step, config.model_dump(mode="json")),
    ):
        for step in range(trainer.progress.step + 1, end + 1):
            try:
                _step_and_validate(trainer, monitor, step)
            except (Diverged, BadData) as error:
                saver.finish()
                # A fault in the data leaves the state whole, so no step need be trained again.
                if isinstance(error, BadData) and trainer.progress.step > saved_at:
                    monitor.flush()
                    saver.save(trainer.state(), trainer.progress)
                # This is the error to show. Each failed upload has been reported.
                with suppress(TrainError):
                    saver.finish_uploads()
                raise
            saver.advance()
            is_last = bool(stop.agreed()) or step == end
            if is_last or config.checkpoint.saves_after(step):
                monitor.flush()
                in_background = config.checkpoint.background and not is_last
                saver.save(trainer.state(), trainer.progress, in_background, trainer.probe())
                if is_last:
                    break
                saved_at = step
                monitor.redraw()
        saver.finish_uploads()
        return stop.signal or stop.agreed()


def _step_and_validate(trainer: Trainer, monitor: Monitor, step: int) -> None:
    with monitor.profiling(step):
        metrics = trainer.step()
    if trainer.compiler and (note := trainer.compiler.finish_step()):
        monitor.say(note)
    every, is_last = trainer.config.validation.every, step == trainer.steps
    if every and trainer.corpus.validation and (is_last or is_due(step, every)):
        try:
            mean, by_source = validation_loss(trainer)
        except BadData:
            # The step is done and will be saved, so it needs its row.
            monitor.record(metrics)
            raise
        metrics = replace(
            metrics, val_loss=mean, val_loss_by_source=by_source if len(by_source) > 1 else None
        )
    monitor.record(metrics)
