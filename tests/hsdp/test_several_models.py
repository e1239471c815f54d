"""Several models on the same ranks, as in GANs, DPO and distillation. What befalls one spares the others."""

import gc
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from hyper_parallel import fully_shard
from tests.hsdp.reference import (
    Block,
    Net,
    assert_same_grads,
    backward_both,
    batch,
    failing_backward,
    mesh_of,
    pair,
    shard_blocks,
    square_loss,
    train_both,
)
from tests.legs import leg_platform
from tests.ranks import run_ranks


@cache
def _own_mesh():
    """All ranks, in a process group that no other mesh has."""
    return DeviceMesh.from_group(dist.new_group(), leg_platform().device.type)


def _sharded(mesh, make=Net):
    model, reference = pair(make)
    return shard_blocks(model, mesh), reference


def _headless():
    model = Net()
    model.head = nn.Identity()
    return model


def _fail(model, layer, ranks, loss=square_loss):
    with failing_backward(layer, ranks), pytest.raises((ZeroDivisionError, RuntimeError)):
        loss(model, batch("bad"), None).backward()


def _held_through_anothers_failure(setter, ranks, is_due, steps_before):
    (first, reference), (second, its_reference) = (_sharded(mesh_of((2, 2))) for _ in range(2))
    for step in range(steps_before + 1):
        getattr(first, setter)(False)
        backward_both(first, reference, (step, 0))
        # Once they are due, the other model's backward reduces them, and its schedule learns that.
        getattr(first, setter)(is_due)
        if step < steps_before:
            backward_both(second, its_reference, step)
        else:
            _fail(second, second.blocks[0].up, ranks)
        getattr(first, setter)(True)
        backward_both(first, reference, (step, 1))
        assert_same_grads(first, reference)
        for model in (first, reference, second, its_reference):
            model.zero_grad()
    train_both(second, its_reference, steps=1)


@pytest.mark.parametrize("setter", ["set_requires_gradient_sync", "set_requires_all_reduce"])
@pytest.mark.parametrize(
    ("ranks", "is_due", "steps_before"), [(range(4), False, 0), ([1], True, 0), ([2], True, 2)], ids=str
)
def test_held_gradients_outlive_another_models_failure(setter, ranks, is_due, steps_before):
    run_ranks(4, _held_through_anothers_failure, setter, ranks, is_due, steps_before)


@pytest.mark.every_platform
def test_held_gradients_outlive_another_models_failure_on_every_platform():
    run_ranks(4, _held_through_anothers_failure, "set_requires_all_reduce", [1], True, 1)


def _generator_fails():
    (generator, reference), (critic, its_reference) = (
        _sharded(mesh_of((2,)), _headless),
        _sharded(_own_mesh()),
    )
    for model, plain in ((generator, reference), (critic, its_reference)):
        model.set_requires_gradient_sync(False)
        backward_both(model, plain)
    critic.requires_grad_(False)
    _fail(generator, generator.stem, [1], lambda model, x, _: critic(model(x)).sum())
    critic.requires_grad_(True)
    reference.zero_grad()
    for model, plain in ((generator, reference), (critic, its_reference)):
        model.set_requires_gradient_sync(True)
        backward_both(model, plain, 1)
        assert_same_grads(model, plain)


def test_a_frozen_model_keeps_its_held_gradients_when_a_backward_through_it_fails():
    run_ranks(2, _generator_fails)


def _one_rank_never_reaches_the_second_model():
    (generator, reference), (critic, _) = _sharded(mesh_of((2,)), _headless), _sharded(mesh_of((2,)))
    generator.set_requires_gradient_sync(False)
    critic(generator(batch())).sum().backward()
    # Rank 1 raises within the critic, while rank 0 replays its way into the generator.
    _fail(generator, critic.stem, [1], lambda model, x, _: critic(model(x)).sum())
    generator.set_requires_gradient_sync(True)
    train_both(generator, reference, steps=1)


@pytest.mark.every_platform
def test_all_ranks_drop_the_held_gradients_of_a_model_that_any_rank_had_reached():
    run_ranks(2, _one_rank_never_reaches_the_second_model)


def _blocks_without_a_root():
    model, reference = pair()
    units = [fully_shard(each, mesh=mesh_of((2,))) for each in (model.stem, *model.blocks, model.head)]
    for unit in units:
        unit.set_requires_gradient_sync(False)
    model(batch()).sum().backward()
    _fail(model, model.blocks[2].up, range(2))
    for unit in units:
        unit.set_requires_gradient_sync(True)
    train_both(model, reference, steps=1)


def test_blocks_without_a_root_drop_their_held_gradients_together():
    run_ranks(2, _blocks_without_a_root)


def _accumulated_together():
    both, references = pair(lambda: nn.ModuleList([Net(), Net()]))
    for model in both:
        shard_blocks(model, mesh_of((2,))).set_requires_gradient_sync(False)
    backward_both(both, references, 0, lambda models, x, _: sum(each(x).square().mean() for each in models))
    with pytest.warns(UserWarning, match="was not in it, and keeps those that it accumulated with them"):
        _fail(both[1], both[1].stem, range(2))
    both[0].set_requires_gradient_sync(True)
    backward_both(both[0], references[0], 1)
    assert_same_grads(both[0], references[0])


def test_a_model_that_keeps_half_of_a_joint_accumulation_says_so():
    run_ranks(2, _accumulated_together)


def _backwards_from_roots_on_different_groups():
    model, reference = pair(lambda: nn.ModuleList([Net(), Net()]))
    for each, mesh in zip(model, (mesh_of((2,)), _own_mesh()), strict=True):
        shard_blocks(each, mesh)
    train_both(model, reference, lambda both, x, rank: [each(x) for each in both][rank].square().mean())


def test_ranks_may_start_backward_from_models_with_different_process_groups():
    run_ranks(2, _backwards_from_roots_on_different_groups)


def _threads(count):
    """Each thread has a current device of its own, which starts as the host's first."""
    return ThreadPoolExecutor(count, initializer=leg_platform().set_device, initargs=(dist.get_rank(), 2))


def _evaluate(model, reference):
    with torch.no_grad():
        torch.testing.assert_close(model(batch("eval")), reference(batch("eval")))


def _thread_within_a_pass(where, shares_group):
    model, reference = _sharded(mesh_of((2,)))
    other, its_reference = _sharded(mesh_of((2,)) if shares_group else _own_mesh())
    errors, layer = [], model.blocks[1].up
    with _threads(1) as thread:
        register = layer.register_forward_hook if where == "forward" else layer.register_full_backward_hook
        register(lambda *_: errors.append(thread.submit(_evaluate, other, its_reference).exception(60)))
        train_both(model, reference)
    train_both(other, its_reference, steps=1)
    return [error and str(error) for error in errors]


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_thread_evaluates_a_model_with_its_own_process_group(where):
    assert run_ranks(2, _thread_within_a_pass, where, False) == [[None] * 3] * 2


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_thread_that_shares_the_process_group_is_refused_and_training_goes_on(where):
    for errors in run_ranks(2, _thread_within_a_pass, where, True):
        assert len(errors) == 3 and all("process groups of its own" in error for error in errors)


def _two_threads_train():
    pairs = [_sharded(mesh) for mesh in (mesh_of((2,)), _own_mesh())]
    with _threads(2) as threads:
        for run in [threads.submit(train_both, *each, steps=15) for each in pairs]:
            run.result(100)


def test_two_threads_train_their_models_at_once():
    run_ranks(2, _two_threads_train)


def _deleted(how):
    model, _ = _sharded(mesh_of((2, 2)))
    model.set_is_last_backward(False)
    model.set_requires_gradient_sync(how == "sharded")
    model.set_requires_all_reduce(False)
    model(batch()).sum().backward()
    if how == "after a failure":
        _fail(model, model.blocks[1].up, [1])
    alive = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model
    deadline = time.monotonic() + 30
    gc.collect()
    while any(each() is not None for each in alive):
        # Autograd's own thread, where it has one, lets go of a backward a moment after that has returned.
        assert time.monotonic() < deadline, "the model is never freed"
        time.sleep(0.01)
        gc.collect()


@pytest.mark.parametrize("how", ["whole", "sharded", "after a failure"])
def test_a_deleted_model_that_held_gradients_back_is_freed(how):
    run_ranks(4, _deleted, how)


def _collected_on_one_rank():
    (gone, _), (model, reference) = _sharded(mesh_of((2,))), _sharded(mesh_of((2,)))
    train_both(model, reference, steps=1)
    gone.set_requires_gradient_sync(False)
    gone(batch()).sum().backward()
    gone.set_requires_gradient_sync(True)
    if dist.get_rank() == 1:
        del gone
        gc.collect()
    train_both(model, reference)


def test_a_model_that_only_some_ranks_have_collected_holds_nobody_up():
    run_ranks(2, _collected_on_one_rank)


def _one_model_within_anothers_checkpoint():
    class Judged(Block):
        def forward(self, x, critic):
            return checkpoint(
                lambda y: super(Judged, self).forward(y) * critic(y).mean(), x, use_reentrant=False
            )

    both, references = pair(lambda: nn.ModuleList([Judged(), Net()]))
    fully_shard(both[0], mesh=mesh_of((2,)))
    shard_blocks(both[1], _own_mesh())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train_both(both, references, lambda models, x, _: models[0](x, models[1]).square().mean())


def test_a_model_runs_within_another_models_forward_and_recomputation():
    run_ranks(2, _one_model_within_anothers_checkpoint)
