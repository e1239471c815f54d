"""Each race is shown beside its repair: the simulator has to tell the two apart."""

import contextlib
import copy
import gc
import io

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from hyper_parallel import get_platform
from hyper_parallel.platform.lookup import platform_for
from hyper_parallel_sim import StreamRace

sim = get_platform("sim")
both_ways = pytest.mark.parametrize("ordered", [False, True], ids=["racy", "ordered"])


@contextlib.contextmanager
def checked(ordered=True, match=None):
    with contextlib.nullcontext() if ordered else pytest.raises(StreamRace, match=match), sim.checking():
        yield


@contextlib.contextmanager
def side_stream():
    """A new stream that starts after the current one."""
    stream = sim.new_stream()
    stream.wait_stream(sim.current_stream())
    with sim.stream(stream):
        yield stream


def join(stream, really=True):
    if really:
        sim.current_stream().wait_stream(stream)


READS = {
    "operator": lambda x: x + 1,
    "in a list": lambda x: torch.cat([x, x]),
    "foreach": lambda x: torch._foreach_norm([torch.ones(1), x]),
    "copy source": lambda x: torch.empty(4, 4).copy_(x),
    "data": lambda x: x.data.sum(),
    "set_": lambda x: torch.empty(0).set_(x.untyped_storage(), 5, (2,)).sum(),
    "another dtype": lambda x: x.view(torch.uint8)[0, 3].clone(),
    "item": lambda x: x[1, 1].item(),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "cpu": lambda x: x.cpu(),
    "reshape that copies, in inference mode": torch.inference_mode()(lambda x: x.t().reshape(-1)),
    "compiled": lambda x: torch.compile(lambda x: x.sin().cos(), fullgraph=True)(x),
}
WRITES = {
    "in place": lambda x: x.mul_(2),
    "out=": lambda x: torch.mm(torch.ones(4, 4), torch.ones(4, 4), out=x),
    "foreach": lambda x: torch._foreach_add_([torch.ones(1), x], 1.0),
    "indexing": lambda x: x.__setitem__((1, 1), 3.0),
    "data": lambda x: x.data.zero_(),
}


@both_ways
@pytest.mark.parametrize("read", READS)
def test_read_after_write(read, ordered):
    x = torch.zeros(4, 4)
    with checked(ordered, "writes bytes 0..64"):
        with side_stream() as side:
            x.add_(1)
        join(side, ordered)
        READS[read](x)


@both_ways
@pytest.mark.parametrize("first", [READS["operator"], WRITES["in place"]], ids=["read", "write"])
@pytest.mark.parametrize("write", WRITES)
def test_write_after_any_access(write, first, ordered):
    x = torch.zeros(4, 4)
    with checked(ordered):
        with side_stream() as side:
            first(x)
        join(side, ordered)
        WRITES[write](x)


def test_the_error_names_both_streams_and_both_lines():
    x = torch.zeros(4)
    with pytest.raises(StreamRace) as race, sim.checking():
        with side_stream() as side:
            x.add_(1)
        torch.nn.functional.relu(x)
    first = test_the_error_names_both_streams_and_both_lines.__code__.co_firstlineno
    message = str(race.value)
    assert f"{side} and the default stream" in message
    assert f"{__file__}:{first + 4}: x.add_(1)" in message
    assert f"{__file__}:{first + 5}: torch.nn.functional.relu(x)" in message


def test_reads_views_and_shapes_do_not_race():
    x, y = torch.zeros(4, 4), torch.zeros(4, 4)
    with sim.checking():
        with side_stream():
            y.copy_(x)
        assert x.sum() == 0
        assert y.t()[1:].detach().unsqueeze_(0).shape == (1, 3, 4)
        assert torch.zeros_like(y).sum() == y.new_zeros(()) == y[:0].sum()


@pytest.mark.parametrize(
    ("mine", "theirs", "disjoint"),
    [
        (lambda x: x[:2], lambda x: x[2:], True),
        (lambda x: x[:3], lambda x: x[2:], False),
        (lambda x: x[:, :3], lambda x: x[:, 3:], True),
        (lambda x: x[:, :4], lambda x: x[:, 3:], False),
        (lambda x: x.view(-1)[::2], lambda x: x.view(-1)[1::2], True),
        (lambda x: x[:, 1], lambda x: x.diagonal(), False),
        (lambda x: x.view(torch.uint8)[:, :4], lambda x: x[:, 1:], True),
        (lambda x: x.view(torch.uint8)[:, :5], lambda x: x[:, 1:], False),
    ],
)
def test_slices_race_only_where_they_share_bytes(mine, theirs, disjoint):
    x = torch.zeros(4, 6)
    with checked(disjoint):
        with side_stream():
            theirs(x).fill_(1)
        mine(x).fill_(2)


ORDERINGS = {
    "wait_event": lambda side, x: sim.current_stream().wait_event(side.record_event()),
    "event.wait": lambda side, x: side.record_event().wait(),
    "event.synchronize": lambda side, x: side.record_event().synchronize(),
    "stream.synchronize": lambda side, x: side.synchronize(),
    "synchronize": lambda side, x: sim.synchronize(),
    "polling an event": lambda side, x: list(iter(side.record_event().query, True)),
    "polling a stream": lambda side, x: list(iter(side.query, True)),
}


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_each_way_to_order_streams(ordering):
    x = torch.zeros(4)
    with sim.checking():
        with side_stream() as side:
            x.add_(1)
        ORDERINGS[ordering](side, x)
        assert x.sum() == 4


@both_ways
def test_an_event_covers_only_the_work_before_it(ordered):
    x, y = torch.zeros(4), torch.zeros(4)
    with checked(ordered):
        with side_stream() as side:
            x.add_(1)
            event = side.record_event()
            y.add_(1)
        event.wait()
        (x if ordered else y).sum()


@both_ways
def test_reading_a_result_waits_for_its_stream_but_a_step_count_does_not(ordered):
    x, step = torch.zeros(4), torch.tensor(0.0)
    with checked(ordered):
        with side_stream():
            x.add_(1)
            (x.sum() if ordered else torch.stack([step.add_(1)] * 4)).tolist()
        x.add_(1)


@both_ways
@pytest.mark.parametrize(
    "make",
    [lambda: torch.empty(4), lambda: torch.tensor([1.0]), lambda: torch.ones(4, out=torch.empty(0))],
    ids=["empty", "tensor", "resized out="],
)
def test_allocating_is_a_write(make, ordered):
    with checked(ordered):
        with side_stream() as side:
            x = make()
        join(side, ordered)
        x.zero_()


@both_ways
@pytest.mark.parametrize("then", [lambda: None, lambda: torch.ones(1)], ids=["end", "next operator"])
def test_dropping_a_buffer_that_another_stream_reads(then, ordered):
    with checked(ordered, r"(?s)x\.sum\(\).*last reference.*del x"):
        x = torch.ones(4)
        with side_stream() as side:
            x.sum()
        join(side, ordered)
        del x
        join(side)
        then()


@both_ways
def test_it_is_the_allocating_stream_that_has_to_wait(ordered):
    with checked(ordered):
        with side_stream() as side:
            x = torch.ones(4)
        join(side)
        x.sum()
        if ordered:
            side.wait_stream(sim.current_stream())
        del x


def test_record_stream_makes_a_free_safe():
    with sim.checking():
        x = torch.ones(4)
        with side_stream() as side:
            assert x.sum().shape == ()
        x.record_stream(side)
        del x


@both_ways
@pytest.mark.parametrize(
    "resize",
    [
        lambda x: x.untyped_storage().resize_(0),
        lambda x: x.untyped_storage().resize_(64),
        lambda x: x.resize_(99),
    ],
    ids=["to nothing", "larger", "tensor"],
)
def test_resizing_a_buffer_that_another_stream_reads(resize, ordered):
    x = torch.ones(4)
    with checked(ordered, "resize_"):
        with side_stream() as side:
            x.sum()
        join(side, ordered)
        resize(x)


@both_ways
def test_refilled_storage_belongs_to_the_stream_that_refilled_it(ordered):
    with checked(ordered, r"resize_\(16\)"):
        x = torch.ones(4)
        x.untyped_storage().resize_(0)
        with side_stream() as side:
            x.untyped_storage().resize_(16)
        join(side, ordered)
        x.zero_()


def test_using_freed_storage_is_an_error_and_no_crash():
    with checked(False, "size back"):
        x = torch.ones(4)
        x.untyped_storage().resize_(0)
        x.sum()


@both_ways
@pytest.mark.parametrize(
    "pin",
    [lambda: torch.zeros(4, pin_memory=True), lambda: torch.zeros(4).pin_memory()],
    ids=["made", "copied"],
)
@pytest.mark.parametrize("to_host", [False, True])
def test_the_host_has_to_wait_for_a_non_blocking_copy(to_host, pin, ordered):
    with checked(ordered, "the host"):
        pinned, x = pin(), torch.ones(4)
        assert pinned.is_pinned() and not x.is_pinned()
        target, source = (pinned, x) if to_host else (x, pinned)
        target.copy_(source, non_blocking=True)
        if ordered:
            sim.current_stream().synchronize()
        pinned.add_(1)


def test_a_blocking_copy_needs_no_wait():
    with sim.checking():
        pinned = torch.zeros(4, pin_memory=True).copy_(torch.ones(4))
        assert pinned.sum() == 4


def test_backward_runs_on_the_stream_of_each_forward():
    seen = {}

    def note(name, tensor):
        tensor.register_hook(lambda grad: seen.update({name: sim.current_stream()}))
        return tensor

    x = torch.ones(4, requires_grad=True)
    with sim.checking():
        first = note("first", x * 2)
        with side_stream() as side:
            second = note("second", first * 3)
        join(side)
        note("third", second * 5).sum().backward()
        assert seen == {"first": sim.current_stream(), "second": side, "third": sim.current_stream()}
        assert side != sim.current_stream()
        assert x.grad.tolist() == [30.0] * 4


@both_ways
def test_backward_reads_a_weight_that_another_stream_overwrites(ordered):
    x, weight = torch.ones(4, requires_grad=True), torch.ones(4)
    with checked(ordered, "MulBackward0"):
        loss = (x * weight).sum()
        with side_stream() as side:
            weight.data.mul_(2)
        join(side, ordered)
        loss.backward()


@both_ways
def test_a_hook_that_hands_a_gradient_to_another_stream(ordered):
    x, total, side = torch.ones(4, requires_grad=True), torch.zeros(4), sim.new_stream()

    def reduce(param):
        if ordered:
            side.wait_stream(sim.current_stream())
        with sim.stream(side):
            total.add_(param.grad)

    x.register_post_accumulate_grad_hook(reduce)
    with checked(ordered, "total.add_"):
        (x * 2).sum().backward()


@both_ways
def test_the_end_of_backward_does_not_wait_for_the_stream_of_a_hook(ordered):
    x, total, sides = torch.ones(4, requires_grad=True), torch.zeros(4), []

    def reduce(param):
        with side_stream() as side:
            total.add_(param.grad)
        sides.append(side)

    x.register_post_accumulate_grad_hook(reduce)
    with checked(ordered):
        (x * 2).sum().backward()
        join(sides[0], ordered)
        total.sum()


def _selective():
    return create_selective_checkpoint_contexts(
        lambda context, op, *args, **kwargs: (
            CheckpointPolicy.MUST_SAVE
            if op is torch.ops.aten.mm.default
            else CheckpointPolicy.PREFER_RECOMPUTE
        )
    )


@both_ways
@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": _selective}],
    ids=["reentrant", "plain", "selective"],
)
def test_recomputation_is_checked(options, ordered):
    x, shift = torch.randn(4, 4, requires_grad=True), torch.ones(4)

    def block(x):
        return (x @ x + shift).sin()

    with checked(ordered, "shift"):
        with side_stream() as forward:
            loss = checkpoint(block, x, **options).sum()
        join(forward)
        with side_stream() as side:
            shift.data.fill_(1)
        join(side, ordered)
        loss.backward()
        torch.testing.assert_close(x.grad, torch.autograd.grad(block(x).sum(), x)[0])


def test_training_under_checking_gives_the_same_weights():
    def train(model):
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for _ in range(2):
            model(torch.ones(2, 3, 8).cumsum(2)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        saved = io.BytesIO()
        torch.save(copy.deepcopy(model).state_dict(), saved)
        return torch.load(io.BytesIO(saved.getvalue()))

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 2))
    expected = train(copy.deepcopy(model))
    with sim.checking():
        torch.testing.assert_close(train(model), expected)


def test_contexts_nest_and_choose_the_platform():
    x = torch.zeros(4)
    with checked(False):
        with sim.checking(), side_stream():
            x.add_(1)
        assert platform_for(x.device) is sim
        x.sum()


@both_ways
def test_work_stays_in_flight_between_contexts(ordered):
    x = torch.zeros(4)
    with sim.checking(), side_stream() as side:
        x.add_(1)
    join(side, ordered)
    with checked(ordered):
        x.sum()


def test_garbage_of_an_earlier_context_is_not_blamed_on_a_later_one():
    with sim.checking():
        cycle = [torch.zeros(4)]
        cycle.append(cycle)
        with side_stream():
            cycle[0].add_(1)
    with sim.checking():
        del cycle
        assert gc.collect()


def test_one_fault_is_reported_once():
    with sim.checking():
        x = torch.zeros(4)
        with side_stream():
            x.add_(1)
        with pytest.raises(StreamRace):
            x.sum()
        del x
