import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from hyper_parallel import get_platform
from tests.backends.test_sim_streams import both_ways, checked, join, side_stream
from tests.ranks import cached_mesh, run_ranks

sim = get_platform("sim")


def _start(collective, output, input):
    group, collectives = dist.group.WORLD, sim.collectives
    match collective:
        case "all_gather":
            return collectives.all_gather(output, input[:2], group)
        case "reduce_scatter":
            return collectives.reduce_scatter(output[:2], input, group)
        case "all_to_all":
            return collectives.all_to_all(output, input, [2, 2], [2, 2], group)
        case "all_reduce":
            return collectives.all_reduce(output, group)
        case "broadcast":
            return collectives.broadcast(output, 0, group)
        case "torch's own":
            return dist.all_gather(list(output.chunk(2)), input[:2], async_op=True)


def _touch_in_flight(collective, touch, ordered):
    output, input = torch.zeros(4), torch.ones(4)
    with checked(ordered, "until wait"):
        handle = _start(collective, output, input)
        input.sum()
        sim.synchronize()
        if ordered:
            handle.wait()
        match touch:
            case "read":
                output.sum()
            case "overwrite the input":
                input.zero_()
            case "free":
                output.untyped_storage().resize_(0)
    if not ordered:
        handle.wait()


@both_ways
@pytest.mark.parametrize(
    ("collective", "touch"),
    [
        *((name, touch) for name in ("all_reduce", "broadcast") for touch in ("read", "free")),
        *(
            (name, touch)
            for name in ("all_gather", "reduce_scatter", "all_to_all", "torch's own")
            for touch in ("read", "overwrite the input", "free")
        ),
    ],
)
def test_buffers_belong_to_a_collective_until_its_wait(collective, touch, ordered):
    run_ranks(2, _touch_in_flight, collective, touch, ordered)


def _start_too_early(ordered):
    x = torch.zeros(4)
    with checked(ordered):
        with side_stream() as side:
            x.add_(1)
        join(side, ordered)
        sim.collectives.all_reduce(x, dist.group.WORLD).wait()
        assert x.tolist() == [2.0] * 4


def _wait_on_another_stream(ordered):
    x = torch.ones(4)
    with checked(ordered):
        handle = sim.collectives.all_reduce(x, dist.group.WORLD)
        with side_stream() as side:
            handle.wait()
        join(side, ordered)
        assert x.tolist() == [2.0] * 4


def _drop_handle_and_buffer(ordered):
    with checked(ordered, "until wait"):
        handle = sim.collectives.all_reduce(torch.ones(4), dist.group.WORLD)
        if ordered:
            handle.wait()
        del handle


def _wait_between_contexts(ordered):
    x = torch.ones(4)
    with sim.checking():
        handle = sim.collectives.all_reduce(x, dist.group.WORLD)
    if ordered:
        handle.wait()
    with checked(ordered):
        assert x.tolist() == [2.0] * 4
    if not ordered:
        handle.wait()


def _reduce_on_the_host(ordered):
    with checked(ordered, "the host"):
        pinned = torch.zeros(4, pin_memory=True).copy_(torch.ones(4), non_blocking=True)
        if ordered:
            sim.synchronize()
        dist.all_reduce(pinned)
        assert pinned.tolist() == [2.0] * 4


def _redistribute(ordered):
    whole = torch.arange(16.0).view(4, 4)
    with checked(ordered):
        x = distribute_tensor(whole.clone(), cached_mesh()["shard"], [Shard(0)])
        with side_stream() as side:
            x.mul_(2)
        join(side, ordered)
        gathered = x.redistribute(placements=[Replicate()], async_op=True).to_local()
        assert torch.equal(gathered, whole * 2)
        x.mul_(2)


@both_ways
@pytest.mark.parametrize(
    "scenario",
    [
        _start_too_early,
        _wait_on_another_stream,
        _drop_handle_and_buffer,
        _wait_between_contexts,
        _reduce_on_the_host,
        _redistribute,
    ],
)
def test_collectives_and_streams(scenario, ordered):
    run_ranks(2, scenario, ordered)


def _use_the_rest_of_torch_distributed():
    with sim.checking():
        names = [None, None]
        dist.all_gather_object(names, f"rank {dist.get_rank()}")
        dist.barrier()
        message = torch.tensor([float(dist.get_rank())])
        (dist.recv if dist.get_rank() else dist.send)(message, 1 - dist.get_rank())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.full((1, 1), 2.0 * dist.get_rank())).sum().backward()
        return names, message.item(), model.module.weight.grad.item()


def test_the_rest_of_torch_distributed_works_while_checking():
    assert run_ranks(2, _use_the_rest_of_torch_distributed) == [(["rank 0", "rank 1"], 0.0, 1.0)] * 2
