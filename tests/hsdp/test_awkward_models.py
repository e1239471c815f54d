"""Models that break sharded training elsewhere. Each must equal one unsharded process."""

import abc
import dataclasses
import functools
import sys
import typing

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

from hyper_parallel import CPUOffloadPolicy, FSDPModule, fully_shard, register_fsdp_forward_method
from tests.hsdp.reference import (
    MESHES,
    Block,
    Fails,
    Net,
    assert_same_grads,
    assert_same_weights,
    backward_both,
    batch,
    mesh_of,
    pair,
    shard_blocks,
    square_loss,
    train_both,
)
from tests.legs import leg_platform
from tests.ranks import run_ranks

CASES = []


def case(function):
    CASES.append(function)
    return function


def _train(mesh, make=Net, loss=square_loss, **options):
    model, reference = pair(make)
    train_both(shard_blocks(model, mesh, **options), reference, loss)
    return model


@case
def plain(mesh):
    _train(mesh)


@case
def offloaded(mesh):
    _train(mesh, offload_policy=CPUOffloadPolicy())


@case
def scalar_short_empty_and_integer_parameters(mesh):
    class Odd(Block):
        def __init__(self):
            super().__init__()
            self.gain, self.row = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.randn(1, 10))
            self.nothing = nn.Parameter(torch.empty(0, 3))
            self.order = nn.Parameter(torch.randperm(10), requires_grad=False)
            self.strided = nn.Parameter(torch.randn(10, 10).t() / 4)

        def forward(self, x):
            return (
                super().forward(x[:, self.order] @ self.strided) * self.gain + self.row + self.nothing.sum()
            )

    _train(mesh, lambda: Net(Odd))
    _train(mesh, lambda: Net(Odd), bucket_bytes=0)


@case
def uneven_shards_of_dim_1(mesh):
    model = _train(mesh, shard_placement_fn=lambda p: Shard(-1))
    assert model.blocks[0].up.weight.placements[-1] == Shard(1)


@case
def weights_tied_within_and_across_units(mesh):
    def make():
        model = Net(depth=4)
        model.blocks[1].up.weight = model.blocks[0].up.weight
        model.blocks[3].down = model.blocks[2].down
        model.stem.bias = model.blocks[0].up.bias
        model.again = model.head
        return model

    model = _train(mesh, make)
    assert model.blocks[1].up.weight is model.blocks[0].up.weight


@case
def a_module_used_by_a_unit_and_by_its_parent(mesh):
    class Sharing(Net):
        def __init__(self):
            super().__init__()
            self.shared = self.blocks[0].down

        def forward(self, x):
            return super().forward(x) * self.shared(x).mean()

    _train(mesh, Sharing)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(10, 10) for _ in range(4))
        self.choice = 0

    def forward(self, x):
        return x if self.choice is None else torch.tanh(self.experts[self.choice](x))


def _choosing(choose):
    def loss(model, x, rank):
        for block in model.blocks:
            block.choice = choose(rank)
        return square_loss(model, x, rank)

    return loss


@case
def ranks_use_different_experts(mesh):
    for bucket_bytes in (None, 0):
        _train(mesh, lambda: Net(Experts), _choosing(lambda rank: rank % 3), bucket_bytes=bucket_bytes)


@case
def a_rank_uses_nothing_trainable(mesh):
    def make():
        model = Net(Experts)
        model.stem.requires_grad_(False)
        model.head.requires_grad_(False)
        return model

    _train(mesh, make, _choosing(lambda rank: None if rank == 1 else rank))


@case
def ranks_discard_different_units(mesh):
    class Choosy(Net):
        def forward(self, x, rank):
            return self.head([block(self.stem(x)) for block in self.blocks][rank % 2])

    _train(mesh, Choosy, lambda model, x, rank: model(x, rank).square().mean())


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor


class Own:
    def __init__(self, value):
        self.value = value


class Slotted:
    __slots__ = ("value",)
    __init__ = Own.__init__


@case
def outputs_in_any_container(mesh):
    kinds = [
        (Record, lambda out: out.value),
        (lambda y: {"a": [y, None]}, lambda out: out["a"][0]),
        (Own, lambda out: out.value),
        (Slotted, lambda out: out.value),
        (lambda y: lambda: y, lambda out: out()),
    ]

    class Wrapping(Block):
        def forward(self, x, wrap):
            return wrap(super().forward(x))

    class Unwrapping(Net):
        def forward(self, x):
            for block, (wrap, unwrap) in zip(self.blocks, kinds, strict=True):
                x = unwrap(block(x, wrap))
            return Own(self.head(x))

    _train(mesh, lambda: Unwrapping(Wrapping, len(kinds)), lambda model, x, _: model(x).value.square().mean())


@case
def in_place_change_of_an_output_that_is_a_view(mesh):
    class Viewing(Block):
        def forward(self, x):
            return super().forward(x).view(2, 2, 10)

    class Changing(Net):
        def forward(self, x):
            for block in self.blocks:
                x = block(x).mul_(0.5).view(4, 10)
            return self.head(x)

    _train(mesh, lambda: Changing(Viewing))


@case
def a_unit_returns_its_weight_or_a_view_of_it(mesh):
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Parameter(torch.randn(6, 10))

        def forward(self):
            return self.rows, Own(self.rows[1:5])

    class Reading(Net):
        def forward(self, x):
            for block in self.blocks:
                whole, part = block()
                x = x * part.value + whole.mean()
            return self.head(x)

    _train(mesh, lambda: Reading(Table))


@case
def the_loss_comes_from_a_side_channel_alone(mesh):
    class Stashing(Block):
        def forward(self, x):
            self.auxiliary = self.up(self.down(x)).square().mean()
            return super().forward(x)

    def loss(model, x, rank):
        model(x)
        return model.blocks[1 + rank % 2].auxiliary

    _train(mesh, lambda: Net(Stashing), loss)


def _within(context):
    def run(function, **inputs):
        with context():
            return function(**inputs)

    return run


HIDING = [
    lambda function, **inputs: checkpoint(function, use_reentrant=False, **inputs),
    _within(lambda: saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)),
    _within(save_on_cpu),
]
"""Ways to call a function under other people's saved-tensor hooks, which hide it from ours."""


@case
def a_side_loss_under_other_saved_tensor_hooks(mesh):
    for hide in HIDING:
        side = []

        class Listing(Block):
            def forward(self, x, hide=hide, side=side):
                y = super().forward(x)
                side.append(hide(lambda x: self.up(self.down(x)).square().mean(), x=x))
                return y

        class Keeping(Block):
            def forward(self, x, hide=hide):
                y = super().forward(x)
                self.auxiliary = hide(lambda x, w: (x @ w.t()).square().mean(), x=x, w=self.down.weight)
                return y

        def loss(model, x, rank, side=side):
            side.clear()
            output = model(x)
            losses = side or [block.auxiliary for block in model.blocks]
            return losses[rank] if rank < 3 else output.square().mean() + sum(losses)

        for block in (Listing, Keeping):
            side.clear()
            _train(mesh, functools.partial(Net, block), loss)


@case
def classes_whose_first_base_is_no_module(mesh):
    class Abstract(abc.ABC, Block):
        @abc.abstractmethod
        def scale(self): ...

    class Concrete(Abstract):
        def scale(self):
            return 0.5

        def forward(self, x):
            return super().forward(x) * self.scale()

    class Typed(typing.Generic[typing.AnyStr], Net):
        pass

    model = _train(mesh, lambda: Typed(Concrete))
    assert isinstance(model.blocks[0], Concrete) and type(model.blocks[0]).__name__ == "Concrete"


@case
def a_buffer_that_modules_share_stays_shared(mesh):
    model, table = Net(), torch.zeros(3)
    holders = [model.blocks[0].up, model.blocks[0].down, model.blocks[1], model]
    for holder in holders:
        holder.register_buffer("table", table)
    shard_blocks(model, mesh)
    assert model.table.device == leg_platform().device
    assert all(holder.table is model.table for holder in holders)


@case
def units_run_repeatedly_and_in_changing_order(mesh):
    orders = [[0, 1, 2], [2, 2, 0, 1, 0], [1]]

    class Shuffled(Net):
        step = 0

        def forward(self, x):
            for index in orders[self.step]:
                x = self.blocks[index](x)
            return self.head(x)

    model, reference = pair(Shuffled)
    train_both(
        shard_blocks(model, mesh), reference, before_step=lambda at: setattr(Shuffled, "step", (at + 1) % 3)
    )


@case
def several_forwards_and_backwards_in_any_order(mesh):
    def loss(model, x, rank):
        first, unused, second = model(x), model(x + 2), model(x * 2)
        scale = 1 if isinstance(model, FSDPModule) else dist.get_world_size()
        (first.mean() / scale).backward(retain_graph=True)
        (second.mean() / scale).backward()
        assert unused.requires_grad
        return first.square().mean() + model(x - 1).mean()

    _train(mesh, loss=loss)


def _slope(model, x, rank):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
    return slope.square().mean()


@case
def a_gradient_penalty(mesh):
    _train(mesh, loss=lambda model, x, rank: _slope(model, x, rank) + model(x).mean())


@case
def a_derivative_taken_inside_forward(mesh):
    class Forces(Net):
        def forward(self, x):
            energy = super().forward(x.requires_grad_()).square().sum()
            return torch.autograd.grad(energy, x, create_graph=True)[0]

    _train(mesh, Forces)


@case
def the_roots_weight_goes_into_a_fused_loss(mesh):
    class Headless(Net):
        def forward(self, x):
            return functools.reduce(lambda y, block: block(y), self.blocks, self.stem(x))

    _train(mesh, Headless, lambda model, x, _: (model(x) @ model.head.weight.t()).square().mean())


@case
def a_penalty_on_the_sharded_parameters(mesh):
    def loss(model, x, rank):
        fit = square_loss(model, x, rank)
        penalty = model.blocks[0].up.weight.square().sum()
        return fit + (penalty.full_tensor() if isinstance(penalty, DTensor) else penalty)

    _train(mesh, loss=loss)


@case
def freezing_and_unfreezing(mesh):
    model, reference = pair()

    def set_frozen(frozen, others):
        for each in (model, reference):
            each.blocks[1].requires_grad_(not frozen)
            each.head.weight.requires_grad_(not frozen)
            each.blocks[2].up.requires_grad_(not others)

    set_frozen(True, False)
    train_both(
        shard_blocks(model, mesh), reference, steps=4, before_step=lambda at: set_frozen(at < 1, at == 2)
    )


@case
def evaluation_before_the_optimizer_and_before_each_step(mesh):
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        for reshard in (None, False):
            model, reference = pair()
            shard_blocks(model, mesh, reshard_after_forward=reshard)

            def evaluate(step, mode=mode, model=model, reference=reference):
                with mode():
                    torch.testing.assert_close(model(batch("eval")), reference(batch("eval")))

            evaluate(0)
            train_both(model, reference, before_step=evaluate)


@case
def ranks_evaluate_unequally_on_kept_weights(mesh):
    model, reference = pair()
    shard_blocks(model, mesh)
    for _ in range(2):
        train_both(model, reference, steps=1)
        model.set_reshard_after_forward(False)
        with torch.no_grad():
            for at in range(1 + dist.get_rank()):
                torch.testing.assert_close(model(batch(at)), reference(batch(at)))
        model.set_reshard_after_forward(True)


@case
def updates_that_leave_no_trace(mesh):
    for reshard, loss in ((None, square_loss), (False, square_loss), (True, _slope)):
        model, reference = pair()
        shard_blocks(model, mesh, reshard_after_forward=reshard)
        for step in range(3):
            backward_both(model, reference, step, loss)
            assert_same_grads(model, reference)
            if loss is square_loss:
                model(batch("eval"))
            for param in [*model.parameters(), *reference.parameters()]:
                param.data.sub_(0.1 * param.grad)
                param.grad = None
        assert_same_weights(model, reference)


@case
def checkpoints_inside_and_around_units(mesh):
    for reentrant in (False, True):

        class Inside(Block):
            def forward(self, x, reentrant=reentrant):
                return checkpoint(super().forward, x, use_reentrant=reentrant)

        class Around(Net):
            def forward(self, x, reentrant=reentrant):
                a, b, c = self.blocks
                x = checkpoint(lambda y: b(self.stem(a(y))), self.stem(x), use_reentrant=reentrant)
                return self.head(checkpoint(c, x, use_reentrant=reentrant))

        for make in (lambda: Net(Inside), Around, lambda: Around(Inside)):
            _train(mesh, make)


@case
def checkpoints_within_checkpoints(mesh):
    for outer, inner in (True, True), (True, False), (False, True), (False, False):

        class Nested(Net):
            def forward(self, x, outer=outer, inner=inner):
                def segment(y):
                    y = self.stem(y)
                    for block in self.blocks:
                        y = checkpoint(block, y, use_reentrant=inner)
                    return y

                return self.head(checkpoint(segment, self.stem(x), use_reentrant=outer))

        _train(mesh, Nested)
        model, reference = pair(lambda: Net(lambda: nn.Sequential(Nested(depth=2), nn.Linear(3, 10)), 2))
        for block in model.blocks:
            shard_blocks(block[0], mesh)
        train_both(fully_shard(model, mesh=mesh), reference)


@case
def a_forward_gives_its_weight_other_storage(mesh):
    class Reassigning(Block):
        """As a max-norm layer does within its limit, and cuDNN's RNNs when they flatten their weights."""

        def forward(self, x):
            self.up.weight.data = self.up.weight.data.clone()
            return super().forward(x)

    for reshard in (True, False):
        _train(mesh, lambda: Net(Reassigning), reshard_after_forward=reshard)


@case
def channels_last_under_a_fused_optimizer(mesh):
    model, reference = pair(
        lambda: nn.Sequential(nn.Unflatten(0, (1, 4)), nn.Unflatten(2, (2, 5)), nn.Conv2d(4, 6, 2))
    )
    fully_shard(model, mesh=mesh)
    for each in (model, reference):
        each.to(memory_format=torch.channels_last)
    train_both(
        model, reference, optimizer=lambda net: torch.optim.AdamW(net.parameters(), eps=0.1, fused=True)
    )


@case
def no_unit_encloses_the_others(mesh):
    model, reference = pair()
    for module in (model.stem, *model.blocks, model.head):
        fully_shard(module, mesh=mesh)
    train_both(model, reference)


@case
def units_within_units_and_lists_of_modules(mesh):
    model, reference = pair()
    fully_shard([model.blocks[0].up, model.blocks[1].down], mesh=mesh)
    fully_shard([model.stem, model.head], mesh=mesh)
    train_both(shard_blocks(model, mesh), reference)


@case
def units_on_different_meshes(mesh):
    model, reference = pair()
    fully_shard(model.blocks[0], mesh=mesh_of((4, 1)))
    fully_shard(model.blocks[1], mesh=mesh_of((2, 2)))
    train_both(fully_shard(model, mesh=mesh), reference)


@case
def another_method_than_forward(mesh):
    class Encoder(Net):
        def encode(self, x):
            return self.blocks[0](self.stem(x))

    model, reference = pair(Encoder)
    register_fsdp_forward_method(shard_blocks(model, mesh), "encode")
    register_fsdp_forward_method(reference, "encode")
    train_both(model, reference, lambda model, x, _: model.encode(x).square().mean())


@case
def recurrent_sparse_and_parametrized_layers(mesh):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.table = nn.LSTM(10, 10), nn.Embedding(2, 10, sparse=True)
            self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(10, 10))

        def forward(self, x):
            return self.normed(self.lstm(x)[0] + self.table((x[:, 0] > 0).long()))

    model, reference = pair(lambda: Net(Mixed, 2))
    backward_both(shard_blocks(model, mesh), reference)
    assert_same_grads(model, reference)


@case
def ranks_start_from_different_seeds(mesh):
    def make():
        model = Net()
        model.gain = nn.Parameter(torch.randn(()))
        return model

    torch.manual_seed(dist.get_rank())
    model = shard_blocks(make(), mesh)
    reference, _ = pair(make)
    reference.load_state_dict({name: value.full_tensor() for name, value in model.state_dict().items()})
    train_both(model, reference)
    gains = [None] * 4
    dist.all_gather_object(gains, model.gain.to_local().item())
    assert len(set(gains)) == 1


@case
def an_exception_on_every_rank_then_the_next_batch(mesh):
    faults = [lambda x: 1 / 0, Fails.apply, lambda x: next(iter(())), lambda x: sys.exit()]
    model, reference = pair()
    shard_blocks(model, mesh)
    for fault in faults:
        hook = model.blocks[1].down.register_forward_hook(lambda module, args, out, fault=fault: fault(out))
        with pytest.raises((ZeroDivisionError, StopIteration, SystemExit)):
            model(batch("bad")).sum().backward()
        hook.remove()
        model.zero_grad()
        train_both(model, reference, steps=2)


def _run(name, shape):
    globals()[name](mesh_of(shape))


@pytest.mark.parametrize("shape", MESHES, ids=str)
@pytest.mark.parametrize("name", [function.__name__ for function in CASES])
def test_equals_one_process(name, shape):
    run_ranks(4, _run, name, shape)


@pytest.mark.every_platform
@pytest.mark.parametrize(
    "name",
    [
        "offloaded",
        "scalar_short_empty_and_integer_parameters",
        "uneven_shards_of_dim_1",
        "ranks_use_different_experts",
        "checkpoints_inside_and_around_units",
        "a_buffer_that_modules_share_stays_shared",
        "an_exception_on_every_rank_then_the_next_batch",
    ],
)
def test_equals_one_process_on_every_platform(name):
    run_ranks(4, _run, name, (2, 2))


def _in_double_precision(shape):
    model, reference = pair(lambda: Net().double())
    train_both(shard_blocks(model, mesh_of(shape)), reference, dtype=torch.float64)


@pytest.mark.parametrize("shape", [*MESHES, (4, 1), (1, 4)], ids=str)
def test_double_precision(shape):
    run_ranks(4, _in_double_precision, shape)
