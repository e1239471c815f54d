"""What other libraries look for in a unit of FSDP2, they find in ours."""

import warnings

import pytest
import torch
import torch.distributed.fsdp as fsdp2
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.tensor import DTensor

from hyper_parallel import fully_shard
from tests.hsdp.reference import (
    Block,
    Net,
    assert_same_grads,
    backward_both,
    batch,
    is_gathered,
    mesh_of,
    pair,
    sgd,
    shard_blocks,
    train_both,
)
from tests.ranks import run_ranks


def _found_by_torchs_class():
    model, reference = pair()
    shard_blocks(model, mesh_of((2,)))
    units = [module for module in model.modules() if isinstance(module, fsdp2.FSDPModule)]
    assert units == [model, *model.blocks] and type(model).__name__ == "Net"
    assert isinstance(model.unshard(async_op=True), fsdp2.UnshardHandle)
    for unit in units:
        unit.set_gradient_divide_factor(1.0)
    backward_both(model, reference)
    for param in reference.parameters():
        param.grad *= 2
    assert_same_grads(model, reference)


def test_units_are_found_by_torchs_class():
    run_ranks(2, _found_by_torchs_class)


def _wrapping_twice():
    mesh = mesh_of((2,))
    with pytest.raises(RuntimeError, match="already managed by `fully_shard`"):
        replicate(fully_shard(Net(), mesh=mesh))
    with pytest.raises(AssertionError, match="already been applied"):
        fsdp2.fully_shard(fully_shard(Net(), mesh=mesh), mesh=mesh)
    with pytest.raises(ValueError, match="already a unit"):
        fully_shard(fsdp2.fully_shard(Net(), mesh=mesh), mesh=mesh)
    model = Net()
    fsdp2.fully_shard(model.blocks[1], mesh=mesh)
    with pytest.raises(ValueError, match="torch's fully_shard already reduces .* Net.blocks.1"):
        fully_shard(model, mesh=mesh)
    model = Net()
    fully_shard(model.blocks[1], mesh=mesh)
    with pytest.raises(NotImplementedError, match="take fully_shard from hyper_parallel"):
        fsdp2.fully_shard(model, mesh=mesh)(batch())


def test_nothing_is_wrapped_twice_or_by_both_libraries():
    run_ranks(2, _wrapping_twice)


def _within_replicate():
    model, reference = pair()
    for block in model.blocks:
        fully_shard(block, mesh=mesh_of((2,)))
    train_both(replicate(model), reference, steps=2)


def test_replicate_leaves_the_units_within_it_alone():
    run_ranks(2, _within_replicate)


def _private_state():
    model, reference = pair()
    state = fsdp2.fully_shard.state(shard_blocks(model, mesh_of((2,))))
    assert state is model._get_fsdp_state()
    (group,) = state._fsdp_param_groups
    for finish in (group.post_backward, state._root_post_backward_final_callback):
        model.set_requires_gradient_sync(False)
        backward_both(model, reference)
        model.set_requires_gradient_sync(True)
        finish()
        assert_same_grads(model, reference)
    for use in (
        lambda: getattr(state, "_is_root", None),
        lambda: state._lazy_init(),
        lambda: group.fsdp_params,
        lambda: setattr(group, "_all_reduce_hook_stream", None),
        lambda: setattr(state._state_ctx, "is_last_backward", False),
        lambda: model._set_unshard_async_op(True),
    ):
        with pytest.raises(NotImplementedError, match="private to torch's FSDP2"):
            use()


@pytest.mark.every_platform
def test_torchs_private_state_is_served_or_raises():
    run_ranks(2, _private_state)


def _managed_flag():
    net = pair()[0]
    model = nn.Sequential(net)
    for module in (*net.blocks, model):
        fully_shard(module, mesh=mesh_of((2,)), reshard_after_forward=False)

    def flags():
        return [bool(module._is_fsdp_managed_module) for module in (model, net)]

    assert flags() == [True, True]
    model.unshard()
    assert flags() == [True, True]
    with torch.no_grad():
        model(batch())
    assert flags() == [False, False]
    net.blocks[1].reshard()
    assert flags() == [True, True]


def test_a_model_counts_as_managed_unless_it_can_run_alone():
    run_ranks(2, _managed_flag)


def _unsharded_by_hand():
    model, reference = pair()
    shard_blocks(model, mesh_of((2,)))
    for unit in (model, *model.blocks):
        unit.unshard()
    loss = model(batch()).sum()
    grads = torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close(grads, torch.autograd.grad(reference(batch()).sum(), reference.parameters()))
    assert all(isinstance(param, DTensor) for param in model.parameters())

    for units, mode in (
        ([model, model.blocks[0]], torch.enable_grad),
        ([model, *model.blocks], torch.no_grad),
    ):
        for unit in units:
            unit.unshard()
        with mode():
            model(batch())
        assert not is_gathered(model.blocks[0]) and all(isinstance(p, DTensor) for p in model.parameters())


@pytest.mark.every_platform
def test_a_model_that_is_wholly_unsharded_by_hand_stays_so_until_its_backward():
    run_ranks(2, _unsharded_by_hand)


class Featured(Net):
    def features(self, x):
        return self.blocks[0](self.stem(x))


def _registered_by_torch():
    model, reference = pair(Featured)
    fsdp2.register_fsdp_forward_method(shard_blocks(model, mesh_of((2,))), "features")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model.features(batch()[:, :3])
    train_both(model, reference, lambda model, x, rank: model.features(x).square().mean(), steps=2)


def test_torchs_register_fsdp_forward_method_serves_and_survives_an_exception():
    run_ranks(2, _registered_by_torch)


class Noting(Block):
    def forward(self, x):
        self.note = x.square().mean()
        return super().forward(x)


def _compiled_with_a_side_effect():
    model, reference = pair(lambda: Net(Noting, 1))
    shard_blocks(model, mesh_of((2,))).blocks[0].compile(backend="eager", fullgraph=True)
    train_both(model, reference, lambda model, x, rank: model(x).mean() + model.blocks[0].note, steps=2)


def test_a_compiled_unit_may_still_set_its_attributes():
    run_ranks(2, _compiled_with_a_side_effect)


def _writing_to_whole_weights():
    model = shard_blocks(pair()[0], mesh_of((2,)))
    model.unshard()
    optimizer = sgd(model)
    model(batch()).sum().backward()
    with pytest.raises(RuntimeError, match="holds the whole copy of .*stem.weight"):
        optimizer.step()

    model(batch())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.state_dict()
    model.head.weight.data += 1
    with pytest.warns(UserWarning, match="head.weight differs from the whole copy"):
        model.head.state_dict()


def test_a_change_that_would_miss_the_shards_is_reported():
    run_ranks(2, _writing_to_whole_weights)
