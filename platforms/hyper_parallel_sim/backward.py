"""Tracks the current stream through backward, where each node runs on the stream of its forward.

On an accelerator autograd also orders those streams. Each starts after the caller's, a node waits for
the nodes whose gradients it takes, and the caller's stream waits for all of them at the end.
"""

from __future__ import annotations

import bisect
import threading
from dataclasses import dataclass, field
from typing import Any

import torch

from hyper_parallel_sim.clocks import Clock, Queue, default_queue

_ACCUMULATE_GRAD = 2**64 - 1


@dataclass(eq=False)
class NodeRun:
    """One execution of an autograd node: its stream, its backward call, and the clock when it finished."""

    name: str
    queue: Queue
    task: int
    finished: Clock | None = None


@dataclass
class _Task:
    """One call of backward."""

    id: int
    caller: Queue
    started: Clock
    node: Any = None
    run: NodeRun | None = None
    queues: set[Queue] = field(default_factory=set)


class Position(threading.local):
    """This thread's current stream, and the autograd node and backward call that it is running."""

    def __init__(self) -> None:
        self._queue = default_queue
        self._tasks: list[_Task] = []
        # Autograd numbers its nodes as it makes them: those from _firsts[i] on belong to _owners[i].
        self._firsts, self._owners = [0], [default_queue]

    def queue(self) -> Queue:
        # Autograd tells nobody when it moves on, so catch up whenever the stream matters.
        node = torch._C._current_autograd_node()
        if node is not None or self._tasks:
            self._follow(node)
        return self._queue

    @property
    def run(self) -> NodeRun | None:
        return self._tasks[-1].run if self._tasks else None

    def switch_to(self, queue: Queue) -> None:
        self._queue = queue
        first = torch.autograd._get_sequence_nr()
        if self._firsts[-1] == first and len(self._firsts) > 1:
            del self._firsts[-1], self._owners[-1]
        if self._owners[-1] is not queue:
            self._firsts.append(first)
            self._owners.append(queue)

    def _follow(self, node: Any) -> None:
        task_id = torch._C._current_graph_task_id()
        self._finish_from(0 if node is None else task_id + 1)
        if node is None:
            return
        if not self._tasks or self._tasks[-1].id != task_id:
            self._tasks.append(_Task(task_id, self._queue, dict(self._queue.clock)))
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._finish_from(task_id))
        task = self._tasks[-1]
        if node is task.node:
            return
        number = node._sequence_nr()
        if number == _ACCUMULATE_GRAD:
            # It runs right after the backward of the leaf's first use, whose stream it has.
            queue = task.run.queue if task.run else task.caller
        else:
            queue = self._owners[bisect.bisect_right(self._firsts, number) - 1]
        if task.run is not None:
            task.run.finished = dict(task.run.queue.clock)
        task.node, task.run = node, NodeRun(node.name(), queue, task_id)
        if queue not in task.queues:
            task.queues.add(queue)
            queue.wait(task.started)
        self.switch_to(queue)

    def _finish_from(self, task_id: int) -> None:
        while self._tasks and self._tasks[-1].id >= task_id:
            task = self._tasks.pop()
            for queue in task.queues:
                task.caller.wait(queue.clock)
            self.switch_to(task.caller)


position = Position()
