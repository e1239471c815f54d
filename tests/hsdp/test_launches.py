"""How many launches and operators a step takes, and where its waits fall among them."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hyper_parallel import MixedPrecisionPolicy, fully_shard, get_platform
from hyper_parallel.hsdp.comm import reduce
from hyper_parallel.platform import Collectives, Handle
from tests.hsdp.reference import (
    Block,
    Net,
    assert_same_grads,
    backward_both,
    batch,
    count,
    mesh_of,
    pair,
    recorded_collectives,
    shard_blocks,
    train_both,
)
from tests.legs import leg_platform
from tests.ranks import run_ranks


class Wide(nn.Sequential):
    """Two parameters that are large on every platform, and two small ones."""

    def __init__(self):
        width = leg_platform().capabilities.pack_below_bytes // 40 // 2 * 2 + 2
        super().__init__(nn.Linear(10, width), nn.Tanh(), nn.Linear(width, 10))


def _one_launch_each():
    model, reference = pair(lambda: Net(Wide, 2))
    train_both(shard_blocks(model, mesh_of((2,))), reference, steps=1)
    collectives, inputs = leg_platform().collectives, set()

    def noting(start):
        return lambda outputs, sent, group: (
            inputs.update(t.data_ptr() for t in sent) or start(outputs, sent, group)
        )

    def note_gradient(module, _):
        module.weight.register_hook(lambda grad: gradients.add(grad.data_ptr()))

    gradients = set()
    for block in model.blocks:
        block[0].register_forward_pre_hook(note_gradient)
    names = ["start_all_gather_coalesced", "start_reduce_scatter_coalesced"]
    spies = {name: noting(getattr(collectives, name)) for name in names}
    with mock.patch.multiple(collectives, **spies), recorded_collectives() as calls:
        backward_both(model, reference)
    assert_same_grads(model, reference)
    assert (count(calls, "all_gather"), count(calls, "reduce_scatter")) == (5, 3)
    assert {block[at].weight.to_local().data_ptr() for block in model.blocks for at in (0, 2)} <= inputs
    return len(gradients & inputs)


@pytest.mark.every_platform
def test_a_gather_and_a_bucket_are_one_launch_each_and_large_shards_are_sent_from_where_they_lie():
    run_ranks(2, _one_launch_each)


def test_large_gradients_are_sent_from_where_they_lie():
    assert all(run_ranks(2, _one_launch_each))


def _operators_for_a_unit(layers):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    model, names = pair(lambda: nn.Sequential(*(nn.Linear(10, 10) for _ in range(layers))))[0], []
    fully_shard(model, mesh=mesh_of((2,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model(batch()).sum().backward()
    model.zero_grad()
    loss = model(batch()).sum()
    with Counting():
        loss.backward()
    return [names.count(name) for name in ("_chunk_cat", "copy_", "_to_copy", "div_")]


def test_one_operator_packs_and_casts_a_bucket_of_any_size():
    few, many = (run_ranks(2, _operators_for_a_unit, layers)[0] for layers in (2, 12))
    assert few == many and few[0] == 1


def _with_a_backend_of_the_first_release(base):
    platform, sizes = leg_platform(), []

    class Old(Collectives if base == "Collectives" else type(platform.collectives)):
        def start_all_gather(self, output, input, group):
            sizes.append(output.numel())
            return super().start_all_gather(output, input, group)

        def start_reduce_scatter(self, output, input, group):
            sizes.append(input.numel())
            return super().start_reduce_scatter(output, input, group)

    model, reference = pair(lambda: Net(Wide, 1))
    with mock.patch.object(platform, "collectives", Old(platform.capabilities.wire_dtypes)):
        train_both(shard_blocks(model, mesh_of((2,))), reference, steps=1)
    return sizes.count(reference.blocks[0][0].weight.numel())


@pytest.mark.every_platform
@pytest.mark.parametrize("base", ["Collectives", "the platform's"])
def test_a_backend_that_knows_no_coalesced_calls_gets_every_buffer(base):
    # Two large parameters, each gathered twice and reduced once.
    assert run_ranks(2, _with_a_backend_of_the_first_release, base) == [6, 6]


@contextlib.contextmanager
def timeline(model, prefixes=None):
    """Launches, waits and compute, in the host's order. A launch is known by its kind and its number.

    The kind starts with the prefix of its process group.
    """
    platform, events = get_platform(), []
    caller, collectives = platform.current_stream(), platform.collectives

    def recording(name):
        start = getattr(collectives, name)

        def launch(*args):
            kind = (prefixes or {}).get(args[-1], "") + name.removeprefix("start_").removesuffix("_coalesced")
            number, handle = len(events), start(*args)
            events.append(("launch", kind, number))

            def wait():
                events.append(("wait" if platform.current_stream() == caller else "side wait", kind, number))
                handle.wait()

            return Handle(wait)

        return launch

    def note(at):
        def after_forward(module, args, output):
            events.append(("forward", at, None))
            args[0].register_hook(lambda _: events.append(("backward", at, None)))

        return after_forward

    with contextlib.ExitStack() as stack:
        for at, block in enumerate(model.blocks):
            stack.enter_context(block.down.register_forward_hook(note(at)))
        names = [name for name in dir(collectives) if name.startswith("start_")]
        stack.enter_context(mock.patch.multiple(collectives, **{name: recording(name) for name in names}))
        yield events


class Isolated(Block):
    """The gradient of `down`'s input is the last that the block computes."""

    def forward(self, x):
        return self.extra(self.up(torch.tanh(self.down(x + 0))))

    def extra(self, x):
        return x


class WithScalar(Isolated):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.5))

    def extra(self, x):
        return x * self.gain


class WithTwoDtypes(Isolated):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.ones(10, dtype=torch.bfloat16))

    def extra(self, x):
        return x + self.shift


_VARIANTS = {
    "plain": (Isolated, {}),
    "several buckets": (Isolated, {"bucket_bytes": 0}),
    "a scalar": (WithScalar, {}),
    "two dtypes": (WithTwoDtypes, {}),
    "bf16 sums": (Isolated, {"mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)}),
}


def _step_on_the_simulator(variant, accumulates, other_mesh=False):
    block, options = _VARIANTS[variant]
    with get_platform("sim").checking():
        mesh, model = mesh_of((2, 2)), pair(lambda: Net(block, 5))[0]
        for at, each in enumerate(model.blocks):
            fully_shard(each, mesh=mesh["shard"] if other_mesh and at % 2 else mesh, **options)
        fully_shard(model, mesh=mesh, **options)
        model(batch()).sum().backward()
        if not accumulates:
            model.zero_grad()
        with timeline(model) as events:
            model(batch()).sum().backward()
    return events


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("variant", _VARIANTS)
def test_the_caller_waits_for_reductions_late(variant, accumulates):
    events = run_ranks(4, _step_on_the_simulator, variant, accumulates)[0]
    ends = {at: events.index(("backward", at, None)) for at in range(5)}
    waits = [(at, kind, number) for at, (what, kind, number) in enumerate(events) if what == "wait"]
    scatters = [(at, number) for at, kind, number in waits if kind == "reduce_scatter"]
    assert len(scatters) >= 6
    # Each block has equally many. With several buckets, the two of the root's head go before them all.
    each = {"several buckets": 4, "two dtypes": 2}.get(variant, 1)
    for order, (_, waited) in enumerate(sorted((launched, at) for at, launched in scatters)):
        block = 4 - (order - 2 * (variant == "several buckets")) // each
        assert block > 4 or waited > ends[max(block - 1, 0)]
    assert ("launch", "all_reduce") in [event[:2] for event in events[: ends[1]]]
    assert not [at for at, kind, _ in waits if kind == "all_reduce" and at < ends[0]]


@pytest.mark.parametrize("other_mesh", [False, True])
def test_a_prefetch_is_launched_before_the_compute_that_hides_it(other_mesh):
    events = run_ranks(4, _step_on_the_simulator, "plain", False, other_mesh)[0]
    order = [what for what, kind, _ in events if kind == "all_gather" or what in ("forward", "backward")]
    ahead = ["wait", "launch"]
    forward = ["launch", *ahead, *[*ahead, "forward"] * 4, "wait", "forward"]
    assert order == [*forward, "launch", *[*ahead, "backward"] * 4, "wait", "backward"]


def _buckets_in_flight(slack):
    model = pair(lambda: nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(8))))[0]
    fully_shard(model, mesh=mesh_of((2,)), bucket_bytes=0).blocks = ()
    with mock.patch.object(reduce, "SLACK_BYTES", slack), timeline(model) as events:
        model(batch()).sum().backward()
    steps = [1 if what == "launch" else -1 for what, kind, _ in events if kind == "reduce_scatter"]
    return max(sum(steps[:at]) for at in range(len(steps)))


def test_a_large_unit_does_not_keep_all_its_buckets_in_flight():
    assert run_ranks(2, _buckets_in_flight, 2**20) == [8, 8]
    assert run_ranks(2, _buckets_in_flight, 0) == [3, 3]


def _profiled_stages():
    model = shard_blocks(pair()[0], mesh_of((2, 2)))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(batch()).sum().backward()
    return {event.name for event in profile.events() if event.name.startswith("HSDP::")}


def test_each_stage_has_a_profiler_range():
    names = run_ranks(4, _profiled_stages)[0]
    stages = "pre_forward post_forward pre_backward all_gather wait_for_all_gather reshard reduce_scatter"
    for stage in [*stages.split(), "wait_for_reduce_scatter", "all_reduce"]:
        assert any(name.startswith(f"HSDP::{stage} (") and "blocks.1" in name for name in names), stage
    assert "HSDP::meeting (Net)" in names
