"""The simulator against two independent oracles: torch's CUDA sanitizer, and sets of bytes."""

from collections import defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hyper_parallel import get_platform
from hyper_parallel_sim import StreamRace
from hyper_parallel_sim.regions import Region

sim = get_platform("sim")
index = st.integers(0, 2)
programs = st.lists(
    st.tuples(
        st.sampled_from(
            ["read", "write", "copy"] * 2
            + ["record", "wait_event", "wait_stream"] * 3
            + ["event.synchronize", "stream.synchronize", "synchronize"]
        ),
        index,
        index,
        index,
    ),
    min_size=4,
    max_size=30,
)


def races_by_sanitizer(program):
    """The steps that race. All streams are synchronised after each, as the simulator does."""
    from torch.cuda._sanitizer import EventHandler

    handler, races = EventHandler(), []
    for step, (action, stream, a, b) in enumerate(program):
        match action:
            case "read" | "write" | "copy":
                reads, writes = {"read": ({a}, set()), "write": (set(), {a}), "copy": ({b} - {a}, {a})}[
                    action
                ]
                if handler._handle_kernel_launch(stream, reads, writes, set(), action, defaultdict(list)):
                    races.append(step)
                    handler._handle_device_synchronization()
            case "record":
                handler._handle_event_record(a, stream)
            case "wait_event":
                handler._handle_event_wait(a, stream)
            case "wait_stream":
                handler._handle_event_record(99, a)
                handler._handle_event_wait(99, stream)
            case "event.synchronize":
                handler._handle_event_synchronization(a)
            case "stream.synchronize":
                handler._handle_stream_synchronization(stream)
            case "synchronize":
                handler._handle_device_synchronization()
    return races


def races_by_simulator(program, buffers):
    streams = [sim.current_stream(), sim.new_stream(), sim.new_stream()]
    events, races = [sim.new_event() for _ in range(3)], []
    actions = {
        "read": lambda stream, a, b: buffers[a].sum(),
        "write": lambda stream, a, b: buffers[a].zero_(),
        "copy": lambda stream, a, b: buffers[a].add_(buffers[b]),
        "record": lambda stream, a, b: events[a].record(),
        "wait_event": lambda stream, a, b: stream.wait_event(events[a]),
        "wait_stream": lambda stream, a, b: stream.wait_stream(streams[a]),
        "event.synchronize": lambda stream, a, b: events[a].synchronize(),
        "stream.synchronize": lambda stream, a, b: stream.synchronize(),
        "synchronize": lambda stream, a, b: sim.synchronize(),
    }
    with sim.checking():
        for step, (action, stream, a, b) in enumerate(program):
            try:
                with sim.stream(streams[stream]):
                    actions[action](streams[stream], a, b)
            except StreamRace:
                races.append(step)
    return races


@pytest.mark.parametrize(
    "buffers",
    [lambda: [torch.zeros(4) for _ in range(3)], lambda: torch.zeros(4, 3).unbind(1)],
    ids=["separate buffers", "columns of one buffer"],
)
@settings(max_examples=200, deadline=None, derandomize=True)
@given(program=programs)
def test_the_same_steps_race_as_under_torchs_sanitizer(buffers, program):
    assert races_by_simulator(program, buffers()) == races_by_sanitizer(program)


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(1, 4), max_size=3))
    strides = [draw(st.integers(0, 9)) for _ in shape]
    return (
        draw(st.sampled_from([torch.uint8, torch.int16, torch.int32])),
        shape,
        strides,
        draw(st.integers(0, 12)),
    )


@settings(max_examples=300, deadline=None, derandomize=True)
@given(views(), views())
def test_regions_overlap_when_writing_one_changes_the_other(first, second):
    memory = torch.zeros(512, dtype=torch.uint8)
    a, b = (memory.view(dtype).as_strided(*layout) for dtype, *layout in (first, second))
    a.fill_(-1 if a.dtype.is_signed else 255)
    assert Region.of(a).overlaps(Region.of(b)) == bool(b.any())
