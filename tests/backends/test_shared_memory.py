"""The CPU backend's shared memory under two threads."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from hyper_parallel_cpu import shared_memory


@pytest.mark.skipif(not shared_memory.AVAILABLE, reason="needs memfd_create")
def test_two_threads_that_send_at_once_keep_their_messages_apart(monkeypatch):
    notices, both, create = {}, threading.Barrier(2), os.memfd_create

    def create_when_both_have_chosen(name):
        with contextlib.suppress(threading.BrokenBarrierError):
            both.wait(0.3)
        return create(name)

    def note(peer, topic, body, timeout, file):
        notices[topic] = SimpleNamespace(body=body, file=os.dup(file))

    monkeypatch.setattr(os, "memfd_create", create_when_both_have_chosen)
    memory = shared_memory.SharedMemory(SimpleNamespace(send=note))
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda topic: memory.send([torch.full((4,), topic)], 32, 1, topic, None), (5, 6)))
    for topic, notice in notices.items():
        segment = memory.open(0, notice, 32)
        assert segment.like([torch.empty(4, dtype=torch.int64)])[0].tolist() == [topic] * 4
