"""All-gather extensions, and collectives of the user's own."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils._pytree import tree_map_only

from hyper_parallel import CPUOffloadPolicy, fully_shard
from tests.hsdp.comms import CountingComm
from tests.hsdp.reference import (
    Block,
    Net,
    batch,
    count,
    is_gathered,
    mesh_of,
    pair,
    recorded_collectives,
    shard_blocks,
    train_both,
)
from tests.legs import leg_platform
from tests.ranks import run_ranks


class Opaque(torch.Tensor):
    """Wraps a tensor, and stays a wrapper through the operators that sharding uses."""

    _KEEPS = {"detach", "slice", "_to_copy", "view", "split", "new_zeros", "clone", "_pin_memory"}

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __tensor_unflatten__(cls, parts, *_):
        return cls(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        args, kwargs = tree_map_only(Opaque, lambda each: each.inner, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return (
            tree_map_only(torch.Tensor, cls, result) if func.overloadpacket.__name__ in cls._KEEPS else result
        )


class InTwoParts(Opaque):
    """Travels as its bfloat16 rounding and the remainder, whose sum is exact."""

    wholes = []

    def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
        assert mesh.ndim == 1 and outer_size == (module.out_features, module.in_features)
        high = self.inner.bfloat16()
        return (high, self.inner - high), "noted"

    def fsdp_post_all_gather(self, outputs, metadata, param_dtype, *, out=None):
        assert metadata == "noted"
        whole = (outputs[0] + outputs[1]).to(param_dtype)
        if out is None:
            self.wholes.append(whole)
            return whole, (whole,)
        out.copy_(whole[: out.size(0)])


def wrapped(model, kind=InTwoParts):
    for block in model.blocks:
        block.up.weight = nn.Parameter(kind(block.up.weight.detach()))
    return model


_OPTIONS = {
    "uneven": ((4,), {}),
    "kept": ((2, 2), {"reshard_after_forward": False}),
    "among neighbours": ((4,), {"reshard_after_forward": 2}),
    "offloaded": ((2, 2), {"offload_policy": CPUOffloadPolicy()}),
    "one shard": ((4, 1), {}),
    "dim 1": ((4,), {"shard_placement_fn": lambda param: Shard(1) if param.shape == (10, 8) else None}),
}


class Wider(Block):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(10, 8), nn.Linear(8, 10)


def _with_an_extension(variant):
    (shape, options), (model, reference) = _OPTIONS[variant], pair(lambda: Net(Wider))
    InTwoParts.wholes.clear()
    if shape == (2, 2) and dist.get_rank() > 1:
        nn.init.zeros_(model.blocks[0].up.weight)
    shard_blocks(wrapped(model), mesh_of(shape), **options)
    assert type(model.blocks[0].up.weight.to_local()) is InTwoParts
    train_both(model, reference)
    assert [whole.untyped_storage().nbytes() for whole in InTwoParts.wholes] == [0] * 3
    with recorded_collectives() as calls:
        model(batch())
    assert count(calls, "all_gather") == (0 if variant == "one shard" else 4)


@pytest.mark.every_platform
@pytest.mark.parametrize("variant", _OPTIONS)
def test_an_extension_gives_one_processs_gradients_in_one_launch_and_its_tensors_are_freed(variant):
    run_ranks(4, _with_an_extension, variant)


class Fleeting(InTwoParts):
    _KEEPS = {"detach"}


class Flattening(InTwoParts):
    def fsdp_pre_all_gather(self, mesh):
        return (self.inner.flatten(),), None


def _extensions_at_their_limits():
    model = shard_blocks(wrapped(pair()[0]), mesh_of((4,)))
    model.blocks[0].unshard(async_op=True)
    model.blocks[0].reshard()
    model.blocks[1].set_unshard_in_backward(False)
    train_both(model, pair()[0], steps=1)
    loss = model(batch()).sum()
    with torch.no_grad():
        model.blocks[2].up.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation: blocks.2.up.weight"):
        loss.backward()

    with pytest.raises(NotImplementedError, match="up.weight is neither .* fsdp_pre_all_gather"):
        shard_blocks(wrapped(Net(), Opaque), mesh_of((4,)))
    with pytest.raises(TypeError, match="up.weight stopped being a Fleeting"):
        shard_blocks(wrapped(Net(), Fleeting), mesh_of((4,)))
    with pytest.raises(ValueError, match="only its dim 0 may be sharded unevenly"):
        shard_blocks(wrapped(Net()), mesh_of((4,)), shard_placement_fn=lambda param: Shard(-1))
    model = shard_blocks(wrapped(Net(), Flattening), mesh_of((4,)))
    with pytest.raises(ValueError, match=r"must give \(3, 7\)"):
        model.blocks[0](batch())


def test_extensions_at_their_limits():
    run_ranks(4, _extensions_at_their_limits, fresh=True)


class Mixed(Block):
    """A large parameter, small ones, and a second dtype."""

    def __init__(self):
        super().__init__()
        width = leg_platform().capabilities.pack_below_bytes // 40 // 4 * 4 + 4
        self.down, self.up = nn.Linear(10, width), nn.Linear(width, 10)
        self.steps = nn.Parameter(torch.arange(5), requires_grad=False)

    def forward(self, x):
        # Unscaled, so wide a layer diverges in one step, and rounding then decides the gradients.
        hidden = torch.tanh(self.down(x)) / self.down.out_features**0.5
        return (x + self.up(hidden)) * self.steps.sum() / 10


def _with_custom_collectives(shape, returns_work):
    model, reference = pair(lambda: Net(Mixed, 2))
    shard_blocks(model, mesh_of(shape))
    gather, reduce = (CountingComm(returns_work, reuses=True) for _ in range(2))
    for unit in (model, *model.blocks):
        unit.set_custom_all_gather(gather)
        unit.set_custom_reduce_scatter(reduce)
    model.set_modules_to_forward_prefetch(list(model.blocks))
    with recorded_collectives() as calls:
        train_both(model, reference, steps=2)
    assert (gather.calls, reduce.calls) == (2 * 5, 2 * 3) and not is_gathered(model.blocks[0])
    assert count(calls, "all_gather") == count(calls, "reduce_scatter") == 0


@pytest.mark.every_platform
@pytest.mark.parametrize(("shape", "returns_work"), [((4,), False), ((2, 2), True)], ids=str)
def test_custom_collectives_are_called_once_for_a_unit_on_their_own_buffers(shape, returns_work):
    run_ranks(4, _with_custom_collectives, shape, returns_work)


def _custom_on_one_rank():
    for setter in ("set_custom_all_gather", "set_custom_reduce_scatter"):
        model = shard_blocks(pair()[0], mesh_of((4,)))
        model(batch()).sum().backward()
        if dist.get_rank() == 1:
            getattr(model.blocks[1], setter)(CountingComm())
        with pytest.raises((ValueError, RuntimeError), match=rf"rank 1 has {setter}\(CountingComm\)"):
            model(batch()).sum().backward()
    with pytest.raises(ValueError, match="Use True or False"):
        fully_shard(Block(), mesh=mesh_of((4,)), reshard_after_forward=2).set_custom_all_gather(
            CountingComm()
        )


def test_a_custom_collective_that_cannot_be_obeyed_is_refused():
    run_ranks(4, _custom_on_one_rank)


def _with_a_separate_group():
    class Noting(CountingComm):
        def __call__(self, output_tensor, input_tensor, group, **more):
            groups.append(group)
            return super().__call__(output_tensor, input_tensor, group, **more)

    mesh, (model, reference), groups = mesh_of((2, 2)), pair(), []
    shard_blocks(model, mesh).set_custom_reduce_scatter(Noting())
    for enable in (True, False):
        model.set_separate_reduce_scatter_group(enable)
        train_both(model, reference, steps=1)
    separate, shared = groups
    assert separate is not shared is mesh.get_group("shard")
    assert dist.get_process_group_ranks(separate) == dist.get_process_group_ranks(shared)


@pytest.mark.every_platform
def test_a_separate_group_for_reduce_scatters():
    run_ranks(4, _with_a_separate_group)
