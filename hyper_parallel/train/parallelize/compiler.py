"""Compile a run's blocks and loss, and warn if nothing is compiled or if compiling never ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from hyper_parallel._torch_compat import compiled_graphs, joint_graph_pass, many_recompiles
from hyper_parallel.train.parallelize.recompute import mark_for_recomputation

_SETTLING_STEPS = 2
"""Compiling is expected in this many steps: a size that changes in the second is recompiled as dynamic."""


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled functions in eager mode. Validation and sampling are too brief to repay compiling."""
    with torch.compiler.set_stance("force_eager"):
        yield


class Compiler:
    def __init__(self) -> None:
        # Graphs of an earlier run in this process may follow another rule of recomputation.
        torch.compiler.reset()
        self._graphs, self._steps, self._announced = Counter[str](), 0, 0
        self._late_steps = 0

    def compile(self, function: Callable[..., Any], part: str, selective: bool = False) -> Callable[..., Any]:
        """Compile `function`, and count its graphs as those of `part`. Equal blocks share their graphs."""
        compiled = torch.compile(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            before = compiled_graphs()
            try:
                with (
                    many_recompiles(),
                    joint_graph_pass(mark_for_recomputation) if selective else nullcontext(),
                ):
                    return compiled(*args, **kwargs)
            finally:
                self._graphs[part] += compiled_graphs() - before

        return call

    def finish_step(self) -> str | None:
        """Count a finished step, and return a message about the graphs compiled in it, if one is due."""
        new, self._announced = self._graphs.total() - self._announced, self._graphs.total()
        self._steps += 1
        if self._steps == 1 and not self._graphs["blocks"]:
            return (
                "Warning: parallel.compile compiled nothing in the blocks, so they run in eager mode. "
                "TORCH_LOGS=graph_breaks shows why."
            )
        if self._steps == 1:
            counts = (f"{count} graph(s) for the {part}" for part, count in self._graphs.items() if count)
            return f"Compiled {' and '.join(counts)}."
        if new and self._steps > _SETTLING_STEPS:
            self._late_steps += 1
            # Only the 1st, 2nd, 4th and so on of these steps warn, so that the warnings do not fill the log.
            if self._late_steps.bit_count() == 1:
                return (
                    f"Warning: parallel.compile has compiled again in {self._late_steps} step(s) after the "
                    "second, which is slow. TORCH_LOGS=recompiles shows why."
                )
        return None
