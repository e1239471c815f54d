"""torchao's float8 and NF4 weights, gathered as such. float8's products are emulated, and its casts real."""

import copy

import pytest
import torch
import torch.distributed.fsdp as fsdp2
from torch import nn

import hyper_parallel
from hyper_parallel.optim import Muon, NewtonSchulz, muon_param_groups
from tests.hsdp.reference import (
    Block,
    Net,
    assert_same_grads,
    backward_both,
    batch,
    mesh_of,
    pair,
    recorded_collectives,
    sgd,
    shard_blocks,
    train_both,
)
from tests.ranks import preload, run_ranks

preload("torchao.float8")


class Padded(nn.Module):
    """torchao takes sizes that 16 divides. 3 ranks do not divide them."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 32, bias=False), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.second(torch.tanh(self.first(nn.functional.pad(x, (0, 6)))))[:, :10]


def _in_float8(model, gathers):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=gathers)
    convert_to_float8_training(model.blocks, config=config)
    return model


def _pair():
    model, reference = pair(lambda: Net(Padded, 2))
    return _in_float8(model, True), _in_float8(reference, False)


def _muon(model):
    return Muon(muon_param_groups(model), lr=0.01, newton_schulz=NewtonSchulz(dtype=torch.float32))


def _training(shape, precomputes, optimizer):
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    def make(each):
        made = optimizer(each)
        if precomputes and each is model:
            made.register_step_post_hook(lambda *_: precompute_float8_dynamic_scale_for_fsdp(model))
        return made

    model, reference = _pair()
    train_both(shard_blocks(model, mesh_of(shape)), reference, optimizer=make)


@pytest.mark.parametrize(
    ("shape", "precomputes", "optimizer"),
    [((2,), False, sgd), ((2,), True, sgd), ((2, 2), True, sgd), ((3,), False, sgd), ((2,), True, _muon)],
)
def test_float8_trains_as_one_process(shape, precomputes, optimizer):
    run_ranks(torch.Size(shape).numel(), _training, shape, precomputes, optimizer)


def _beside_fsdp2_under_bf16():
    source = pair(lambda: Net(Padded, 2))[0]
    policy, results = fsdp2.MixedPrecisionPolicy(torch.bfloat16, torch.float32), []
    for api in (hyper_parallel, fsdp2):
        model = shard_blocks(
            _in_float8(copy.deepcopy(source), True), mesh_of((2,)), api.fully_shard, mp_policy=policy
        )
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for step in range(3):
            optimizer.zero_grad()
            model(batch(step)).float().square().mean().backward()
            optimizer.step()
        results.append([param.grad.to_local() for param in model.parameters()])
    torch.testing.assert_close(*results)


def test_under_bf16_the_gradients_are_fsdp2s():
    run_ranks(2, _beside_fsdp2_under_bf16)


def _from_meta_and_what_is_sent():
    source, reference = _pair()
    with torch.device("meta"):
        model = _in_float8(Net(Padded, 2), True)
    shard_blocks(model, mesh_of((2,))).to_empty(device="cpu")
    model.load_state_dict(shard_blocks(source, mesh_of((2,))).state_dict())
    train_both(model, reference, steps=1)
    with recorded_collectives() as calls:
        model.blocks[0].unshard()
    # One byte for each element of the matrices, and four for the bias.
    assert calls == [("all_gather", 2 * 16 * 32 + 4 * 16)]


def test_a_model_built_on_the_meta_device_sends_one_byte_an_element():
    run_ranks(2, _from_meta_and_what_is_sent)


class Quantised(Block):
    """A frozen NF4 matrix beside trainable ones, as in QLoRA."""

    def __init__(self):
        from torchao.quantization import to_nf4

        super().__init__()
        self.base = nn.Parameter(to_nf4(torch.randn(64, 64) / 8, 16, 16), requires_grad=False)

    def forward(self, x):
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

        return super().forward(x) + linear_nf4(nn.functional.pad(x, (0, 54)), self.base)[:, :10]


def _with_nf4(shape):
    # NF4 tensors cannot be copied.
    model, reference = (torch.manual_seed(0) and Net(Quantised, 2) for _ in range(2))
    shard_blocks(model, mesh_of(shape))
    for step in range(2):
        backward_both(model, reference, step)
        assert_same_grads(model, reference)


@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=str)
def test_frozen_nf4_weights_give_one_processs_gradients(shape):
    run_ranks(torch.Size(shape).numel(), _with_nf4, shape)
