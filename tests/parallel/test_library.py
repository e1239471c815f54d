"""Expert and context parallelism in a plain loop, beside one process."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from hyper_parallel import fully_shard
from hyper_parallel.optim import Muon, muon_param_groups
from hyper_parallel.parallel import ContextParallel, RouterBalance, parallelize_experts
from hyper_parallel.parallel.context import check_context
from tests.legs import leg_platform
from tests.ranks import cached_mesh, run_ranks
from tests.test_docs import ROOT
from tests.train.tiny_hf import tiny_model


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts, self.weight = 4, nn.Parameter(torch.randn(4, 6, 6))

    def forward(self, hidden, chosen, weights):
        return torch.einsum("tk,tkij,tj->ti", weights, self.weight[chosen], hidden)


class Routed(nn.Module):
    """The test chooses the experts."""

    def __init__(self):
        super().__init__()
        self.before, self.gate, self.experts = nn.Linear(6, 6), nn.Linear(6, 2), Experts()

    def forward(self, x, chosen):
        return self.experts(self.before(x), chosen, self.gate(x).softmax(1)).square().mean()


def _route(ranks, choices):
    device, world = leg_platform().device, dist.get_world_size()
    mesh = init_device_mesh(device.type, (world // ranks, ranks), mesh_dim_names=("rest", "expert"))
    torch.manual_seed(0)
    whole = Routed().to(device)
    model, inputs = copy.deepcopy(whole), torch.randn(world, 5, 6).to(device)
    chosen = torch.tensor(choices)[torch.randint(len(choices), (world, 5, 2))].to(device)
    for experts in parallelize_experts(model, mesh["expert"]):
        fully_shard(experts, mesh=mesh["rest"])
    fully_shard(model, mesh=cached_mesh())
    whole(inputs.flatten(0, 1), chosen.flatten(0, 1)).backward()
    model(inputs[dist.get_rank()], chosen[dist.get_rank()]).backward()
    for ours, expected in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), expected.grad)


@pytest.mark.every_platform
@pytest.mark.parametrize(("world", "ranks"), [(2, 2), (4, 2), (4, 4)])
@pytest.mark.parametrize("choices", [[0, 1, 2, 3], [3]], ids=["all", "a rank gets no token"])
def test_divided_experts_give_one_processs_gradients(world, ranks, choices):
    run_ranks(world, _route, ranks, choices)


def _attend(heads, key_heads, is_masked):
    device, context = leg_platform().device, ContextParallel(cached_mesh()["shard"])
    torch.manual_seed(0)
    whole = [
        torch.randn(2, count, 8, size).to(device)
        for count, size in ((heads, 6), (key_heads, 6), (key_heads, 3))
    ]
    mask = (torch.rand(2, 1, 8, 8) < 0.5).logical_or(torch.eye(8, dtype=torch.bool)).to(device)
    options = {"attn_mask": mask} if is_masked else {"is_causal": True}
    parts = [context.stretch(tensor, 2).clone().requires_grad_() for tensor in whole]
    expected = F.scaled_dot_product_attention(
        *(t.requires_grad_() for t in whole), enable_gqa=True, **options
    )
    found = context.attention(*parts, **options)
    for result in (expected, found):
        result.square().sum().backward()
    for ours, theirs in zip(
        (found, *(p.grad for p in parts)), (expected, *(t.grad for t in whole)), strict=True
    ):
        torch.testing.assert_close(ours, context.stretch(theirs, 2))


@pytest.mark.every_platform
@pytest.mark.parametrize(("ranks", "heads", "key_heads"), [(2, 4, 4), (4, 8, 2), (2, 6, 3), (4, 4, 1)])
def test_attention_over_stretches(ranks, heads, key_heads):
    for is_masked in (False, True):
        run_ranks(ranks, _attend, heads, key_heads, is_masked)


def _packed_by_position():
    whole, context = tiny_model("llama"), ContextParallel(cached_mesh()["shard"])
    model, tokens = copy.deepcopy(whole), torch.arange(8)[None]
    context.apply(model)
    expected = torch.cat([whole(document).logits for document in tokens.split([3, 5], 1)], 1)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    torch.testing.assert_close(model(tokens, None, positions).logits, context.stretch(expected))
    with pytest.raises(ValueError, match="takes no labels"):
        model(tokens, None, positions, None, None, tokens)


def _packed_under_dropout():
    whole, context = tiny_model("llama", attention_dropout=1e-12), ContextParallel(cached_mesh()["shard"])
    model, tokens = copy.deepcopy(whole), torch.arange(16).view(2, 8)
    context.apply(model)
    positions = torch.tensor([[2, 3, 4, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6, 0, 1]])
    expected = whole(tokens, position_ids=positions, use_cache=False).logits
    torch.testing.assert_close(model(tokens, position_ids=positions).logits, context.stretch(expected))


def test_a_dense_mask_keeps_apart_documents_whose_positions_start_above_0():
    run_ranks(2, _packed_under_dropout)


def test_arguments_that_are_given_by_position_are_obeyed_or_refused():
    run_ranks(2, _packed_by_position)


def _the_manuals_example():
    whole = tiny_model("qwen3_moe")
    model, tokens = (
        copy.deepcopy(whole),
        torch.randint(320, (2, 17), generator=torch.Generator().manual_seed(0)),
    )
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/parallelism.md").read_text(), re.DOTALL)
    names = {"model": model, "inputs": tokens[:, :-1], "targets": tokens[:, 1:]}
    exec(code, names)

    routers = RouterBalance(whole)
    with routers.recording(torch.ones(2, 16)):
        loss = F.cross_entropy(whole(tokens[:, :-1]).logits.mT, tokens[:, 1:])
    (loss + 0.01 * routers.loss() / 2).backward()
    for ours, expected in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), expected.grad)

    stacks = [
        group for group in muon_param_groups(model) if all("experts" in n for n in group["param_names"])
    ]
    with torch.profiler.profile() as profile, pytest.MonkeyPatch.context() as patch:
        for name in ("all_to_all", "all_gather", "broadcast", "all_reduce"):
            patch.setattr(
                leg_platform().collectives, f"start_{name}", lambda *_: pytest.fail("Muon has sent.")
            )
        Muon(stacks).step()
    assert any(event.name == "muon.orthogonalize" for event in profile.events())


def test_the_manuals_example_gives_one_processs_gradients_and_muon_sends_no_expert():
    run_ranks(2, _the_manuals_example, fresh=True)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "deepseek_v3"])
def test_the_balance_loss_against_its_formula(family):
    model, seen = tiny_model(family), []
    for name, module in model.named_modules():
        if name.endswith(".gate"):
            nn.init.normal_(module.weight)
            module.register_forward_hook(lambda _, __, output: seen.append(output))
    routers, lengths = RouterBalance(model), [9, 4, 0]
    with routers.recording(torch.arange(9) < torch.tensor(lengths)[:, None]):
        model(torch.randint(320, (3, 9)))
    expected, loads = 0, []
    for logits, _, chosen in seen:
        scores = logits.double().sigmoid() if family == "deepseek_v3" else logits.double().exp()
        experts, shares = scores.size(1), (scores / scores.sum(1, keepdim=True)).view(3, 9, -1)
        counts = [
            chosen.view(3, 9, -1)[at, :n].flatten().bincount(minlength=experts)
            for at, n in enumerate(lengths)
        ]
        expected += sum(
            (experts * counts[at] / (2 * n) * shares[at, :n].mean(0)).sum()
            for at, n in enumerate(lengths)
            if n
        )
        loads.append(sum(counts))
    assert routers.loss().item() == pytest.approx(expected.item() / len(seen), rel=1e-5)
    assert routers.take_loads().tolist() == torch.stack(loads).tolist()


class Gated(nn.Module):
    """It calls its experts by keyword, in another order than their signature's."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(6, 4), Experts()

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(1).topk(2)
        return self.experts(x, weights=weights, chosen=chosen).square().mean()

    def balance_loss(self, x):
        shares = self.gate(x).softmax(1)
        return (4 * shares.topk(2).indices.flatten().bincount(minlength=4) / (2 * len(x))) @ shares.mean(0)


def assert_same_gradients(model, found, expected):
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, model.parameters()) for each in (found, expected)))


@pytest.mark.parametrize("is_recomputed", [False, True])
@pytest.mark.parametrize("shapes", [[(8, 2), (8, 8)], [(8, 3), (5, 4)]], ids=["one length", "two lengths"])
def test_forwards_that_share_a_backward_keep_their_own_padding(is_recomputed, shapes):
    torch.manual_seed(0)
    model = Gated()
    routers, run = (
        RouterBalance(model),
        partial(checkpoint, model, use_reentrant=False) if is_recomputed else model,
    )
    before, after = torch.randn(3, 6), torch.randn(7, 6)
    found, expected = run(before), model(before)
    for length, real in shapes:
        x = torch.randn(length, 6)
        with routers.recording(torch.arange(length)[None] < real):
            found = found + run(x)
        found, expected = found + routers.loss(), expected + model(x) + model.balance_loss(x[:real])
    assert_same_gradients(model, found + run(after), expected + model(after))


def test_each_forward_within_one_recording_counts_and_no_recomputation_does():
    torch.manual_seed(0)
    model, inputs = Gated(), torch.randn(2, 8, 6)
    routers = RouterBalance(model)
    with routers.recording(torch.ones(1, 8)):
        loss = model(inputs[0]) + model(inputs[1])
    assert_same_gradients(model, loss + routers.loss(), sum(model(x) + model.balance_loss(x) for x in inputs))
    routers.take_loads()
    with routers.recording(torch.ones(1, 8)):
        checkpoint(model, inputs[0], use_reentrant=False).backward()
    torch.testing.assert_close(routers.loss(), model.balance_loss(inputs[0]))
    assert routers.take_loads().sum() == 16


def test_a_router_that_returns_probabilities_gets_the_same_loss():
    torch.manual_seed(0)
    model, x = Gated(), torch.randn(8, 6)
    normalising = model.gate.register_forward_hook(lambda _, __, logits: logits.softmax(1))
    routers = RouterBalance(model)
    with routers.recording(torch.ones(1, 8)):
        model(x)
    normalising.remove()
    found, expected = routers.loss(), model.balance_loss(x)
    torch.testing.assert_close(
        *((each, *torch.autograd.grad(each, model.gate.weight)) for each in (found, expected))
    )


def test_a_reentrant_checkpoint_gives_the_loads_but_refuses_the_balance_losss_backward():
    model, x = Gated(), torch.randn(8, 6, requires_grad=True)
    routers = RouterBalance(model)
    with routers.recording(torch.ones(1, 8)):
        loss = checkpoint(model, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        (loss + routers.loss()).backward()
    assert routers.take_loads().sum() == 16 and model.gate.weight.grad is None


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("mamba", {}, "mixes positions outside attention"),
        ("qwen3_next", {}, "outside attention, in linear_attention"),
        ("gpt_neo", {}, "an attention of its own"),
        ("opt", {"layerdrop": 0.3}, "skips layers at random"),
        ("gemma2", {}, "caps its attention"),
        ("llama", {"num_attention_heads": 6, "hidden_size": 48}, "These would: 1, 2, 3, 6"),
    ],
)
def test_a_model_whose_sequences_cannot_be_split_is_refused(family, settings, words):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    with pytest.raises(ValueError, match=words):
        check_context(model, 4)
