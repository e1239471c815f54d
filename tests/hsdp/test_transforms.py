"""`torch.func` over a sharded model: the values, and the gradients of a loss on them."""

import pytest
import torch
from torch import func

from tests.hsdp.reference import Net, batch, is_gathered, mesh_of, pair, shard_blocks, train_both
from tests.ranks import run_ranks


def _total(model):
    return lambda x: model(x).sum()


_TRANSFORMS = {
    "vmap": lambda model, x: func.vmap(model)(x),
    "jvp": lambda model, x: torch.cat(func.jvp(model, (x,), (x.cos(),))),
    "the tangent of jvp": lambda model, x: func.jvp(model, (x,), (x.cos(),))[1],
    "jacfwd": lambda model, x: func.jacfwd(model)(x),
    "functionalize": lambda model, x: func.functionalize(model)(x),
}
_REVERSE_TRANSFORMS = {
    "grad": lambda model, x: func.grad(_total(model))(x),
    "vjp": lambda model, x: func.vjp(model, x)[1](x[:, :3])[0],
    "the output of vjp": lambda model, x: func.vjp(model, x)[0],
    "jacrev": lambda model, x: func.jacrev(model)(x),
    "hessian": lambda model, x: func.hessian(_total(model))(x),
    "jacrev of jacfwd": lambda model, x: func.jacrev(func.jacfwd(_total(model)))(x),
    "vmap of grad": lambda model, x: func.vmap(func.grad(_total(model)))(x),
}


def _transformed(name):
    transform, (model, reference) = (_TRANSFORMS | _REVERSE_TRANSFORMS)[name], pair(lambda: Net(depth=2))
    shard_blocks(model, mesh_of((2,)))
    train_both(model, reference, lambda model, x, rank: transform(model, x).square().mean(), steps=2)
    with torch.no_grad():
        torch.testing.assert_close(transform(model, batch()), transform(reference, batch()))
    assert is_gathered(model.blocks[0]) == (name in _REVERSE_TRANSFORMS)


@pytest.mark.parametrize("name", _TRANSFORMS | _REVERSE_TRANSFORMS)
def test_a_transform_of_the_inputs_gives_one_processs_result(name):
    run_ranks(2, _transformed, name)


def _what_raises():
    model = shard_blocks(pair()[0], mesh_of((2,)))
    doubled = {name: 2 * param for name, param in model.named_parameters()}
    with pytest.raises(RuntimeError, match="removed or replaced"):
        func.functional_call(model, doubled, batch())
    with pytest.raises(RuntimeError, match="storage"), pytest.warns(UserWarning):
        func.linearize(model, batch())[1](batch())


def test_other_parameters_and_linearize_raise():
    run_ranks(2, _what_raises)
