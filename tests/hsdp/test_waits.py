"""Each wait in HSDP is needed: without it the simulator finds a race."""

import torch

from hyper_parallel import CPUOffloadPolicy, get_platform
from tests.hsdp.comms import CountingComm
from tests.hsdp.reference import Net, batch, mesh_of, pair, sgd, shard_blocks
from tests.platform.dropped_waits import assert_every_wait_is_needed
from tests.ranks import run_ranks


def _train(shape, dtype=torch.float32, offload=False, on_side_streams=False):
    platform = get_platform()
    options = {"offload_policy": CPUOffloadPolicy()} if offload else {}
    model = shard_blocks(pair(lambda: Net(depth=2).to(dtype))[0], mesh_of(shape), **options)
    optimizer, side = sgd(model), platform.new_stream()
    if on_side_streams:
        model.blocks[1].set_all_reduce_hook(lambda flat: flat.mul_(2), stream=side)
        model.blocks[0].set_custom_all_gather(CountingComm(returns_work=True))
    for step in range(2):
        model(batch(step, dtype=dtype)).sum().backward()
        if offload:
            with torch.no_grad():
                model(batch("eval"))
        if on_side_streams:
            side.wait_stream(platform.current_stream())
            with platform.stream(side):
                optimizer.step()
                model.set_post_optim_event(side.record_event())
        else:
            optimizer.step()
    platform.synchronize()


def _step_with_gathers_in_flight():
    with get_platform("sim").checking():
        model = shard_blocks(pair()[0], mesh_of((2,)))
        model.set_reshard_after_backward(False)
        model.blocks[0].set_modules_to_backward_prefetch([model.blocks[2]])
        model.blocks[0](batch()).sum().backward()
        with torch.no_grad():
            model.blocks[2].up.weight.add_(1)
        model.blocks[0].reshard()
        model.blocks[0].unshard(async_op=True)
        sgd(model).step()


def _first_gathers_of_a_tied_weight():
    with get_platform("sim").checking():
        model = pair()[0]
        model.blocks[1].up.weight = model.blocks[0].up.weight
        shard_blocks(model, mesh_of((2, 2)), offload_policy=CPUOffloadPolicy())
        model.set_modules_to_forward_prefetch(list(model.blocks))
        model(batch()).sum().backward()


def test_replicas_are_not_made_equal_while_a_gather_reads_them():
    run_ranks(4, _first_gathers_of_a_tied_weight)


def test_no_gather_is_still_reading_when_the_shards_change():
    run_ranks(2, _step_with_gathers_in_flight)


def test_every_wait_is_needed():
    scenarios = [
        (2, _train, (2,)),
        (2, _train, (2, 1)),
        (2, _train, (2,), torch.float64),
        (2, _train, (2,), torch.float32, True),
        (2, _train, (2,), torch.float32, False, True),
    ]
    assert_every_wait_is_needed("hyper_parallel.hsdp", scenarios)
