"""What a model or its user changes between and within passes must count as it does without sharding."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hyper_parallel import MixedPrecisionPolicy, fully_shard
from tests.hsdp.reference import (
    Block,
    Net,
    assert_same,
    assert_same_grads,
    batch,
    mesh_of,
    pair,
    shard_blocks,
    train_both,
)
from tests.ranks import run_ranks

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Recomputed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Headless(Net):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def _frozen_in_between(make, mode, reshard):
    def loss(model, x, rank):
        output = model(x)
        if make is Headless:
            output = output @ model.head.weight.t()
        model.requires_grad_(False)
        with mode():
            baseline = model(x + 1).mean()
        model.requires_grad_(True)
        return (output - baseline).square().mean()

    model, reference = pair(make)
    train_both(shard_blocks(model, mesh_of((2,)), reshard_after_forward=reshard), reference, loss)


def _recomputed_net():
    return Net(Recomputed)


@pytest.mark.parametrize("reshard", [None, False])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("make", [Net, _recomputed_net])
def test_a_frozen_forward_between_a_forward_and_its_backward(make, mode, reshard):
    run_ranks(2, _frozen_in_between, make, mode, reshard)


def test_likewise_for_a_weight_that_is_used_outside_its_unit():
    run_ranks(2, _frozen_in_between, Headless, torch.enable_grad, False)


def _frozen_after_forward():
    def loss(model, x, rank):
        model.requires_grad_(True)
        value = model(x).square().mean()
        model.blocks[1].requires_grad_(False)
        return value

    model, reference = pair()
    train_both(shard_blocks(model, mesh_of((2,))), reference, loss)


def test_a_parameter_that_is_frozen_before_backward_gets_no_gradient():
    run_ranks(2, _frozen_after_forward)


def _frozen_while_unsharded():
    model, reference = pair()
    shard_blocks(model, mesh_of((2,)))
    model.blocks[1].unshard()
    for each in (model, reference):
        each.blocks[1].up.requires_grad_(False)
    model.blocks[1].reshard()
    train_both(model, reference)


def test_freezing_a_unit_that_is_unsharded_lasts():
    run_ranks(2, _frozen_while_unsharded)


@dataclasses.dataclass
class Notes:
    first: torch.Tensor
    latest: torch.Tensor | None = None


class Noting(Block):
    def forward(self, x, penalties, named, notes):
        assert all(each.dtype == x.dtype for each in (*penalties, *named["inner"].values(), notes.first))
        penalty = self.up.weight.float().square().mean()
        penalties.append(penalty)
        named["inner"][len(penalties)] = notes.latest = penalty
        named.pop("spent", None)
        return super().forward(x), penalties


def _containers_under_bf16():
    blocks = [fully_shard(Noting(), mesh=mesh_of((2,)), mp_policy=BF16) for _ in range(3)]
    first = torch.tensor(1 + 2**-20)
    x, penalties, named, notes = batch(), [], {"inner": {0: first}, "spent": first}, Notes(first)
    inner = named["inner"]
    for block in blocks:
        x, returned = block(x, penalties, named=named, notes=notes)
        assert returned is penalties
    assert [each.dtype for each in penalties] == [torch.float32] * 3
    assert named.keys() == {"inner"} and named["inner"] is inner
    assert [id(each) for each in inner.values()] == [id(each) for each in (first, *penalties)]
    assert notes.first is first and notes.latest is penalties[-1]
    sum(penalties).backward()
    for block in blocks:
        whole = block.up.weight.full_tensor().detach().bfloat16().float()
        assert_same(block.up.weight.grad, (2 * whole / whole.numel()).bfloat16().float())


def test_what_a_unit_puts_into_its_arguments_reaches_the_caller_though_they_were_cast():
    run_ranks(2, _containers_under_bf16)


def _in_place_on_a_cast_copy():
    class Adding(Block):
        def forward(self, x, total):
            total += 1
            return super().forward(x)

    block = fully_shard(Adding(), mesh=mesh_of((2,)), mp_policy=BF16)
    with pytest.warns(UserWarning, match="changed an input in place"):
        block(batch(), torch.zeros(()))


def test_a_change_in_place_that_casting_loses_gets_a_warning():
    run_ranks(2, _in_place_on_a_cast_copy)


def _moving_average():
    model, reference = pair()
    shard_blocks(model, mesh_of((2,)), reshard_after_forward=False)
    with torch.no_grad():
        model(batch())
        for each in (model, reference):
            params = list(each.parameters())
            torch._foreach_lerp_(params, [torch.ones_like(param) for param in params], 0.5)
        for unit in (model, *model.blocks):
            unit.reshard()
        torch.testing.assert_close(model(batch()), reference(batch()))


def test_reshard_brings_in_what_foreach_operations_wrote():
    run_ranks(2, _moving_average)


class FusedHead(Net):
    def __init__(self, use):
        super().__init__()
        self.norm, self.use = nn.LayerNorm(10), use

    def forward(self, x):
        if self.use == "between the members' calls":
            x = self.norm(x)
            x = self.blocks[0](self.blocks[1](x * (x @ self.head.weight.t()).mean()))
            return self.head(self.blocks[2](x))
        x = self.norm(self.blocks[1](self.blocks[0](x)))
        if self.use == "in a checkpoint":
            return checkpoint(lambda y: y @ self.head.weight.t(), x, use_reentrant=False)
        if self.use == "by another unit":
            return self.blocks[2](x * 1) @ self.head.weight.t()
        return x if self.use == "after the forward" else x @ self.head.weight.t()


def _member_that_is_not_called(use):
    def loss(model, x, rank):
        output = model(x)
        return (output @ model.head.weight.t() if use == "after the forward" else output).square().mean()

    model, reference = pair(lambda: FusedHead(use))
    fully_shard([model.norm, model.head], mesh=mesh_of((2,)))
    train_both(shard_blocks(model, mesh_of((2,))), reference, loss)


@pytest.mark.every_platform
@pytest.mark.parametrize(
    "use",
    ["directly", "in a checkpoint", "by another unit", "after the forward", "between the members' calls"],
)
def test_the_weight_of_a_member_that_is_not_called(use):
    run_ranks(2, _member_that_is_not_called, use)


def _float16(shape, policy, master, value):
    class Constant(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.gain = nn.Parameter(torch.zeros(8, 2)), nn.Parameter(torch.zeros(()))

        def forward(self):
            return (self.rows.float().sum() + self.gain.float()) * value

    model, reference = pair(lambda: Constant().to(master))
    fully_shard(model, mesh=mesh_of(shape), mp_policy=policy)().backward()
    reference().backward()
    assert_same_grads(model, reference, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(4,), (2, 2), (4, 1)], ids=str)
@pytest.mark.parametrize(
    ("policy", "master", "values"),
    [
        (MixedPrecisionPolicy(torch.float16), torch.float32, [20000, 60000, 2**-24]),
        (MixedPrecisionPolicy(), torch.float16, [20000, 60000, 2**-24]),
        (MixedPrecisionPolicy(torch.float16, torch.float16), torch.float32, [20000, 2**-23]),
    ],
    ids=["float16 compute", "float16 parameters", "float16 sums"],
)
def test_float16_gradients_neither_overflow_nor_vanish_in_their_mean(shape, policy, master, values):
    for value in values:
        run_ranks(4, _float16, shape, policy, master, value)
