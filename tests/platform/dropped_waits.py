"""Prove that each wait of a package is needed: drop it under the simulator, and see a race."""

import ast
import contextlib
import importlib.util
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from hyper_parallel import get_platform
from hyper_parallel.distributed.host import HostChannel
from hyper_parallel_sim import streams
from hyper_parallel_sim.collectives import Flight
from hyper_parallel_sim.memory import findings
from tests.ranks import run_ranks

_WAITS = {"wait", "wait_event", "wait_stream", "synchronize"}
# Every wait comes down to one of these. A collective that does not land still delivers its result.
_PRIMITIVES = [
    (streams.SimEvent, "wait"),
    (streams.SimEvent, "synchronize"),
    (streams, "synchronize"),
    (Flight, "land"),
]


@dataclass(frozen=True)
class Wait:
    """One call of a wait in the source."""

    file: str
    lines: range
    name: str = field(compare=False)
    """Such as "state.py: HSDPState.unshard: self._stream.wait_event"."""

    def __str__(self):
        return f"{self.name} (line {self.lines.start})"


def assert_every_wait_is_needed(package, scenarios, not_stream_waits=()):
    """Fail for each wait in `package` that no scenario reaches, or whose removal shows no race.

    A scenario is `(world_size, function, *args)`, as for `run_ranks`. It builds all that it uses, on CPU
    tensors, and runs once whole and then once for each wait that it reaches and that is still unproven.
    `not_stream_waits` are parts of the names of calls that wait for something else, such as a thread.
    """
    waits = find_waits(package)
    for part in not_stream_waits:
        assert any(part in wait.name for wait in waits), f"{package} has no wait called {part!r}"
    unproven = [wait for wait in waits if not any(part in wait.name for part in not_stream_waits)]
    assert unproven, f"{package} has no waits"
    reached = set()
    for world_size, function, *args in scenarios:
        reaches, proves = run_ranks(world_size, _drop_each, unproven, function, args, timeout=540)[0]
        reached.update(reaches)
        unproven = [wait for wait in unproven if wait not in proves]
    assert not unproven, "\n".join(
        f"{wait}: {'dropping it shows no race' if wait in reached else 'no scenario reaches it'}"
        for wait in unproven
    )


def find_waits(package):
    """Every call of a method with a wait's name, in a package or module."""
    origin = Path(importlib.util.find_spec(package).origin)
    files = sorted(origin.parent.rglob("*.py")) if origin.name == "__init__.py" else [origin]
    return [wait for file in files for wait in _waits_in(ast.parse(file.read_text()), file, ())]


def _waits_in(node, file, scope):
    if isinstance(node, (ast.ClassDef, ast.FunctionDef)):
        scope = (*scope, node.name)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _WAITS:
        name = f"{file.name}: {'.'.join(scope)}: {ast.unparse(node.func)}"
        yield Wait(str(file), range(node.lineno, node.end_lineno + 1), name)
    for child in ast.iter_child_nodes(node):
        yield from _waits_in(child, file, scope)


def _drop_each(waits, function, args):
    ranks = HostChannel([dist.group.WORLD], "dropped waits")
    here, races = _run(function, args, waits, drop=False)
    if ranks.union(bool(races)):
        raise AssertionError(
            f"{function.__name__} has a race with every wait in place.\n{races[:1] and races[0]}"
        )
    anywhere = ranks.union(sum(1 << waits.index(wait) for wait in here))
    reached = [wait for index, wait in enumerate(waits) if anywhere >> index & 1]
    return reached, [wait for wait in reached if ranks.union(bool(_run(function, args, [wait], True)[1]))]


def _run(function, args, waits, drop):
    """Which of `waits` a scenario reaches, and its races. They are noted, not raised, so no rank is left."""
    reached, races = set(), []

    def intercepted(primitive):
        def wait(*args):
            callers = _on_stack(waits)
            reached.update(callers)
            if not (drop and callers):
                primitive(*args)

        return wait

    findings.forget()
    with contextlib.ExitStack() as stack:
        for owner, name in _PRIMITIVES:
            stack.enter_context(mock.patch.object(owner, name, intercepted(getattr(owner, name))))
        stack.enter_context(
            mock.patch.object(findings, "report", lambda race, defer=False: races.append(str(race)))
        )
        with get_platform("sim").checking():
            function(*args)
        findings.forget()
    return reached, races


def _on_stack(waits):
    found, frame = set(), sys._getframe(2)
    while frame is not None:
        file = frame.f_code.co_filename
        found.update(wait for wait in waits if wait.file == file and frame.f_lineno in wait.lines)
        frame = frame.f_back
    return found
