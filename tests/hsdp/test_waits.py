"""Each wait in HSDP is needed: without it the simulator finds a race."""

import pytest
import torch
from torch import nn

from hyper_parallel import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    fully_shard,
    get_platform,
    load_whole_weights,
    whole_weights,
)
from tests.hsdp.comms import CountingComm
from tests.hsdp.reference import Net, batch, mesh_of, pair, sgd, shard_blocks
from tests.platform.dropped_waits import assert_every_wait_is_needed
from tests.ranks import run_ranks


def _train(shape, dtype=torch.float32, offload=False, on_side_streams=False, two_levels=False):
    platform = get_platform()
    options = {"offload_policy": CPUOffloadPolicy()} if offload else {}
    model = shard_blocks(
        pair(lambda: Net(depth=2).to(dtype))[0], mesh_of(shape), shard_over_replicas=two_levels, **options
    )
    optimizer, side = sgd(model), platform.new_stream()
    if on_side_streams:
        model.blocks[1].set_all_reduce_hook(lambda flat: flat.mul_(2), stream=side)
        model.blocks[0].set_custom_all_gather(CountingComm(returns_work=True))
    for step in range(2):
        model(batch(step, dtype=dtype)).sum().backward()
        if offload:
            with torch.no_grad():
                model(batch("eval", dtype=dtype))
        if on_side_streams:
            side.wait_stream(platform.current_stream())
            with platform.stream(side):
                optimizer.step()
                model.set_post_optim_event(side.record_event())
        else:
            optimizer.step()
    platform.synchronize()


def _change_weights_whose_fills_are_in_flight():
    policy = MixedPrecisionPolicy(torch.float32)
    model = pair(lambda: Net(lambda: nn.Linear(10, 10)))[0]
    shard_blocks(model, mesh_of((2, 1)), shard_over_replicas=True, mp_policy=policy)
    model.blocks[0].set_modules_to_forward_prefetch([model.blocks[2]])

    def evaluate(change):
        with torch.no_grad(), model.stem.register_forward_hook(lambda *_: change() and None):
            model(batch())

    model.set_requires_all_reduce(False)
    model(batch()).sum().backward()
    # The first evaluation records a second fill, which the next launches beside the first.
    for _ in range(2):
        evaluate(lambda: [block.weight.mul_(2) for block in model.blocks])
        model.zero_grad()
    evaluate(lambda: model.blocks[2].double() and fully_shard.state(model.blocks[2]).group.refresh())
    model.set_requires_all_reduce(True)
    optimizer = sgd(model)
    for unit in (model, *model.blocks):
        unit.unshard()
    optimizer.step()
    model(batch()).sum().backward()
    get_platform().synchronize()


def _move_whole_weights():
    model = shard_blocks(pair()[0], mesh_of((2,)))
    load_whole_weights(model, [(name, whole * 2) for name, whole in whole_weights(model, to_rank=0)])
    get_platform().synchronize()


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


def _change_after_a_look_at_offloaded_weights():
    with get_platform("sim").checking():
        model = fully_shard(nn.Linear(8, 8), mesh=mesh_of((2,)), offload_policy=CPUOffloadPolicy())
        model.unshard()
        model.weight.detach().clone()
        model.reshard()
        model.weight.detach().mul_(2)


def _first_gathers_of_a_tied_weight():
    with get_platform("sim").checking():
        model = pair()[0]
        model.blocks[1].up.weight = model.blocks[0].up.weight
        shard_blocks(model, mesh_of((2, 2)), offload_policy=CPUOffloadPolicy())
        model.set_modules_to_forward_prefetch(list(model.blocks))
        model(batch()).sum().backward()


def test_replicas_are_not_made_equal_while_a_gather_reads_them():
    run_ranks(4, _first_gathers_of_a_tied_weight)


@pytest.mark.parametrize(
    "scenario", [_step_with_gathers_in_flight, _change_after_a_look_at_offloaded_weights]
)
def test_no_gather_is_still_reading_when_the_shards_change(scenario):
    run_ranks(2, scenario)


def _two_levels_of_two(*options):
    with get_platform("sim").checking():
        _train((2, 2), *options, two_levels=True)


@pytest.mark.parametrize("options", [(torch.float32, True, False), (torch.float64, False, True)], ids=str)
def test_two_levels_have_no_race(options):
    run_ranks(4, _two_levels_of_two, *options)


def test_every_wait_is_needed():
    scenarios = [
        (2, _train, (2,)),
        (2, _train, (2, 1)),
        (2, _train, (2,), torch.float64),
        (2, _train, (2,), torch.float32, True),
        (2, _train, (2,), torch.float32, False, True),
        (2, _train, (2, 1), torch.float32, False, False, True),
        (2, _train, (2, 1), torch.float64, True, False, True),
        (2, _change_weights_whose_fills_are_in_flight),
        (2, _move_whole_weights),
    ]
    assert_every_wait_is_needed("hyper_parallel.hsdp", scenarios)
