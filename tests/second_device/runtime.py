"""`torch.second`, and the platform on it. Importing this loads the device type, for good.

The device is always as far behind as it may be: no event has happened, and no download has arrived, until
the host has waited for it. Each wait is noted, with the line that caused it.
"""

import contextlib
import importlib.metadata
import itertools
import os
import threading
import traceback
import types
from collections import deque

import torch

from hyper_parallel.platform import AcceleratorPlatform, Capabilities
from hyper_parallel.platform.coalesced import CoalescingCollectives
from hyper_parallel.platform.gloo_on_devices import register_functional_all_gather
from tests.second_device.build import LIBRARY

NAME = "second"
torch.utils.rename_privateuse1_backend(NAME)
torch.ops.load_library(importlib.metadata.distribution("second-device").locate_file(LIBRARY))
_native = torch.ops.second_device


class Queue:
    """All streams' work, in the order in which the host issued it."""

    def __init__(self):
        self.now, self.done = itertools.count(1).__next__, 0
        self.downloads = deque()
        self.waits = []

    def wait(self, cause, until=None):
        until = until or self.now()
        if until <= self.done:
            return
        frames = [f for f in traceback.extract_stack() if f"{os.sep}torch{os.sep}" not in f.filename]
        line = next((f for f in reversed(frames) if f.filename != __file__), None)
        self.waits.append(f"{cause} at {line.filename}:{line.lineno}" if line else cause)
        self.done = until
        while self.downloads and self.downloads[0][0] <= until:
            _, target, values = self.downloads.popleft()
            target.data.copy_(values)


queue = Queue()


@contextlib.contextmanager
def host_waits():
    """Yields a list that gets the waits within."""
    queue.waits = []
    yield queue.waits
    queue.waits = []


@torch.library.impl("aten::_copy_from", "PrivateUse1")
def _copy(source, target, non_blocking=False):
    here, there = (t if t.is_cpu else _native.on_host(t) for t in (source, target))
    on_host = source if source.is_cpu else target if target.is_cpu else None
    if on_host is not None and not (non_blocking and on_host.is_pinned()):
        queue.wait("upload" if source.is_cpu else "download")
    elif target.is_cpu:
        queue.downloads.append((queue.now(), target, here.clone()))
        here = torch.tensor(torch.nan if target.is_floating_point() else 1)
    there.data.copy_(here)
    return target


torch.library.impl("second_device::host_waits", "CompositeExplicitAutograd", lambda cause: queue.wait(cause))


class Event:
    def __init__(self, **options):
        self.time = 0

    def record(self, stream=None):
        self.time = queue.now()

    def wait(self, stream=None):
        pass

    def query(self):
        return self.time <= queue.done

    def synchronize(self):
        if self.time:
            queue.wait("event", self.time)


class Stream:
    """Work runs as it is issued, so streams have nothing to order. The simulator checks that."""

    def __init__(self, *arguments, **options):
        pass

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def synchronize(self):
        queue.wait("stream")


class Runtime(types.ModuleType):
    """The names of `torch.cuda` that torch and the platform ask for."""

    Event, Stream = Event, Stream

    def __init__(self):
        super().__init__(NAME)
        self._of_thread, self._default_stream = threading.local(), Stream()

    def current_stream(self, device=None):
        return getattr(self._of_thread, "stream", self._default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._of_thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._of_thread.stream = before

    def synchronize(self, device=None):
        queue.wait("device")

    def current_device(self):
        return _native.current_index()

    def set_device(self, device):
        _native.set_index(device if isinstance(device, int) else torch.device(device).index)

    def device(self, device):
        return contextlib.nullcontext()

    def device_count(self):
        return 8

    def is_available(self):
        return True

    is_initialized = init = is_available

    def _is_in_bad_fork(self):
        return False

    def get_device_properties(self, device):
        return types.SimpleNamespace(name="a second device type, on the CPU", total_memory=2**34)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def max_memory_allocated(self):
        return 2**30

    # The CPU's kernels draw from the CPU's generator.
    def manual_seed_all(self, seed):
        pass

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


torch._register_device_module(NAME, Runtime())
torch.utils.generate_methods_for_privateuse1_backend()


class SecondPlatform(AcceleratorPlatform):
    name = device_type = NAME
    process_group_backend = f"cpu:gloo,{NAME}:gloo"
    capabilities = Capabilities(foreach=True, pinned_memory=True, alignment_bytes=256, pack_below_bytes=2048)
    collectives = CoalescingCollectives(capabilities.wire_dtypes)

    def __init__(self):
        super().__init__(getattr(torch, NAME))
        register_functional_all_gather(NAME)
