"""Show a run's progress: as a bar on a terminal, and as plain lines in a log."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from hyper_parallel.train.watch.metrics import StepMetrics

# A model's sample or a file's name must not be able to steer the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Display:
    """A display prints messages and progress on rank 0. On other ranks it does nothing."""

    def __init__(self) -> None:
        self._speaks = os.environ.get("RANK", "0") == "0"
        self._bar: Progress | None = None

    def say(self, text: str) -> None:
        text = _CONTROL.sub("\ufffd", text)
        if self._bar is not None:
            self._bar.console.print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)
        elif self._speaks:
            try:
                print(text, flush=True)
            except OSError:
                # Ctrl-C also ends the `tee` behind a pipe, and the run must still be saved.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    @contextmanager
    def progress(self, done: int, steps: int) -> Iterator[None]:
        console = Console()
        if not (self._speaks and sys.stdout.isatty() and console.is_interactive):
            yield
            return
        status = TextColumn("{task.description}", markup=False)
        columns = BarColumn(bar_width=20), MofNCompleteColumn(), TimeRemainingColumn(), status
        with Progress(*columns, console=console, refresh_per_second=4) as bar:
            bar.add_task("", total=steps, completed=done)
            self._bar = bar
            try:
                yield
            finally:
                self._bar = None

    def show(self, metrics: StepMetrics, steps: int, line_due: bool) -> None:
        if self._bar is not None:
            status = f"loss {metrics.loss:.4f}  {metrics.tokens_per_s:,.0f} tokens/s"
            self._bar.update(self._bar.task_ids[0], completed=metrics.step, description=status)
        if metrics.val_loss is not None or (line_due and self._bar is None):
            self.say(_line(metrics, steps))


def _line(metrics: StepMetrics, steps: int) -> str:
    parts = [
        f"step {metrics.step:>{len(str(steps))}}/{steps}",
        f"loss {metrics.loss:.4f}",
        f"grad norm {metrics.grad_norm:.3f}",
        None if metrics.expert_imbalance is None else f"imbalance {metrics.expert_imbalance:.2f}",
        f"lr {metrics.lr:.2e}",
        f"{metrics.tokens_per_s:,.0f} tokens/s",
        None if metrics.mfu is None else f"MFU {metrics.mfu:.1%}",
        f"peak {metrics.peak_memory_bytes / 2**30:.2f} GiB",
        None if metrics.val_loss is None else f"val loss {metrics.val_loss:.4f}",
    ]
    return "  ".join(filter(None, parts))
