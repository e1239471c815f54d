"""Send each step's metrics to the destinations that the `log` section names."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any

from pydantic import BeforeValidator, model_validator

from hyper_parallel.train.checkpoint.run_folder import RunFolder
from hyper_parallel.train.files.writing import sync, write_atomically, writing
from hyper_parallel.train.ranks.job import Job
from hyper_parallel.train.settings.section import Conflict, Items, Positive, Section, Size
from hyper_parallel.train.watch.display import Display
from hyper_parallel.train.watch.loss_curve import Curves, as_svg, curves_of, sparkline
from hyper_parallel.train.watch.metrics import StepMetrics, append_metrics, read_metrics
from hyper_parallel.train.watch.wandb_log import open_wandb


def _flag_or_name(value: Any) -> Any:
    return {"true": True, "false": False, "none": False}.get(str(value).lower(), value)


class LogConfig(Section):
    every: Size = 10
    """Steps between progress lines, when the output is not a terminal. `metrics.jsonl` gets every step."""
    tensorboard: bool = False
    """Also write the metrics to `tensorboard/` in `output_dir`."""
    wandb: Annotated[bool | str, BeforeValidator(_flag_or_name)] = False
    """Also send the metrics to Weights & Biases: `true`, or the project's name."""
    profile_steps: Items[Size] = ()
    """Steps of which each rank writes a profiler trace to `traces/` in `output_dir`."""
    peak_flops: Positive | None = None
    """One device's FLOP/s, for MFU. By default the platform's figure; without either, MFU is null."""

    @model_validator(mode="after")
    def _check(self) -> LogConfig:
        if self.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise Conflict("tensorboard", "log.tensorboard needs TensorBoard: pip install tensorboard")
        if self.wandb and importlib.util.find_spec("wandb") is None:
            raise Conflict("wandb", "log.wandb needs its client: pip install wandb")
        return self


class Monitor:
    def __init__(self, config: LogConfig, folder: RunFolder, display: Display, job: Job, steps: int) -> None:
        self._config, self._folder, self._display = config, folder, display
        self._job, self._steps = job, steps
        self._painter = ThreadPoolExecutor(1, "curves")
        self._drawing: Future[Curves] | None = None
        self._tensorboard: Any = None
        self._wandb: Any = None

    def say(self, text: str) -> None:
        self._display.say(text)

    @contextmanager
    def watching(self, done: int, settings: dict[str, Any]) -> Iterator[None]:
        with ExitStack() as stack:
            if self._config.tensorboard and self._job.is_main:
                from torch.utils.tensorboard import SummaryWriter

                writer = SummaryWriter(self._folder.path / "tensorboard", purge_step=done + 1)
                self._tensorboard = stack.enter_context(writer)
            if wanted := self._config.wandb:

                def start() -> None:
                    project = wanted if isinstance(wanted, str) else None
                    self._wandb = stack.enter_context(open_wandb(project, self._folder, settings, done > 0))

                self._job.on_main(start)
            stack.enter_context(self._display.progress(done, self._steps))
            yield

    @contextmanager
    def profiling(self, step: int) -> Iterator[None]:
        if step not in self._config.profile_steps:
            yield
            return
        with self._job.platform.profiler() as profiler:
            yield
        trace = self._folder.path / "traces" / f"step-{step}-rank-{self._job.rank}.json"
        with writing(trace):
            trace.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(trace))

    def record(self, metrics: StepMetrics) -> None:
        if not self._job.is_main:
            return
        append_metrics(self._folder.metrics, metrics)
        line_due = metrics.step in (1, self._steps) or metrics.step % self._config.every == 0
        self._display.show(metrics, self._steps, line_due)
        if self._tensorboard is not None:
            for name, value in metrics.scalars().items():
                if name != "step":
                    self._tensorboard.add_scalar(name, value, metrics.step)
        if self._wandb is not None:
            self._wandb.log(metrics.scalars())

    def flush(self) -> None:
        """Sync the metrics to disk before a checkpoint, since a resumed run does not repeat its steps."""
        if self._job.is_main:
            with writing(self._folder.metrics):
                sync(self._folder.metrics)
        if self._tensorboard is not None:
            self._tensorboard.flush()

    def redraw(self) -> None:
        """Redraw the curves on a background thread, unless the previous drawing is still running."""
        if self._job.is_main and (self._drawing is None or self._drawing.done()):
            if self._drawing is not None:
                self._drawing.result()
            self._drawing = self._painter.submit(self._draw)

    def show_curve(self) -> None:
        """Draw the final curves and print the loss as a sparkline, at the end of the run."""
        self.close()
        if self._job.is_main and (loss := self._draw().get("loss")) is not None:
            self._display.say(
                f"Loss {loss[0, 1]:.3f} {sparkline(loss)} {loss[-1, 1]:.3f}  {self._folder.loss_curve}"
            )

    def close(self) -> None:
        self._painter.shutdown()

    def _draw(self) -> Curves:
        if curves := curves_of(read_metrics(self._folder.metrics)):
            with writing(self._folder.loss_curve):
                write_atomically(self._folder.loss_curve, as_svg(curves))
        return curves
