"""Experts on sorted rows and grouped products, beside transformers' own loop in fp64."""

import copy
import warnings
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers.integrations.moe import use_experts_implementation

from hyper_parallel import fully_shard, get_platform
from hyper_parallel._torch_compat import local_tensor
from hyper_parallel.cli.check_kernels import expert_checks
from hyper_parallel.parallel import RouterBalance, parallelize_experts
from hyper_parallel.parallel.expert import find_experts, group_experts
from hyper_parallel.parallel.grouped import Groups
from hyper_parallel.parallel.hf_experts import can_run_sorted
from hyper_parallel.platform import Kernels
from tests.legs import leg_platform
from tests.parallel.test_exchange import groups_of_all_to_alls
from tests.ranks import cached_mesh, run_ranks
from tests.train.tiny_hf import tiny_model

WIDTH, EXPERTS, TOP_K, TOKENS = 16, 8, 3, 11
# Plain gated experts; transposed ones with biases and a clamped gate; and ones without a gate.
FAMILIES = {
    "qwen3_moe": ("Qwen3MoeExperts", {"num_experts": EXPERTS, "moe_intermediate_size": 24}),
    "gpt_oss": ("GptOssExperts", {"num_local_experts": EXPERTS, "intermediate_size": 24}),
    "nemotron_h": ("NemotronHExperts", {"n_routed_experts": EXPERTS, "moe_intermediate_size": 24}),
}


def experts_of(family):
    """With weights that bf16 holds exactly, and with the family's own loop as their forward."""
    name, sizes = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, hidden_size=WIDTH, **sizes)
    config._experts_implementation = "eager"
    module = getattr(getattr(getattr(transformers.models, family), f"modeling_{family}"), name)(config)
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.detach().copy_(torch.randn(weight.shape).mul(0.3).bfloat16())
    return module


def routed_tokens(ranks=1, choices=range(EXPERTS)):
    """For each rank: the tokens, their choices, the weights of those, and the gradient of the output."""
    hidden, grad = torch.randn(2, ranks, TOKENS, WIDTH).bfloat16().float()
    chosen = torch.tensor(choices)[torch.rand(ranks, TOKENS, len(choices)).topk(TOP_K).indices]
    return hidden, chosen, torch.rand(ranks, TOKENS, TOP_K).bfloat16().float(), grad


def results(forward, module, hidden, chosen, weights, grad):
    like = local_tensor(next(module.parameters()))
    hidden, weights, grad = (each.to(like, copy=True) for each in (hidden, weights, grad))
    output = forward(hidden.requires_grad_(), chosen.to(like.device), weights.requires_grad_())
    grads = torch.autograd.grad(output, [hidden, weights, *module.parameters()], grad)
    return [local_tensor(each).detach().cpu() for each in (output, *grads)]


def assert_near(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        error = (ours.double() - theirs).norm()
        assert error <= {torch.float32: 1e-5, torch.bfloat16: 2e-2}[ours.dtype] * theirs.norm()


def _beside_fp64(family, is_divided):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if is_divided else (0, 1)
    for dtype, choices in (
        (torch.float32, range(8)),
        (torch.bfloat16, range(8)),
        (torch.bfloat16, [0, 2, 3]),
    ):
        whole, inputs = experts_of(family), routed_tokens(ranks, choices)
        module = copy.deepcopy(whole).to(leg_platform().device, dtype)
        expected = results(whole, whole.double(), *(each.flatten(0, 1) for each in inputs))
        expected = [each.chunk(ranks)[rank] / (ranks if at > 2 else 1) for at, each in enumerate(expected)]
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*grouped product")
            parallelize_experts(module, cached_mesh()["shard"]) if is_divided else group_experts(module)
            with mock.patch.object(module, "config", None):  # Its own forward would now raise.
                found, again = (results(module, module, *(each[rank] for each in inputs)) for _ in range(2))
        assert_near(found, expected)
        assert all(map(torch.equal, found, again))


@pytest.mark.every_platform
@pytest.mark.parametrize("family", FAMILIES)
def test_undivided_experts_give_their_own_results_and_gradients(family):
    _beside_fp64(family, False)


@pytest.mark.every_platform
@pytest.mark.parametrize(("family", "ranks"), [("qwen3_moe", 4), ("gpt_oss", 2), ("nemotron_h", 2)])
def test_divided_experts_do_so_too_even_on_a_rank_without_tokens(family, ranks):
    run_ranks(ranks, _beside_fp64, family, True)


def _products(device, dtype, width=32):
    torch.manual_seed(0)
    sizes, rows, weights = [0, 5, 0, 130, 2], torch.randn(137, width), torch.randn(5, 40, width)
    rows, weights = (each.to(dtype).double().requires_grad_() for each in (rows, weights))
    expected = torch.cat([part @ matrix.T for part, matrix in zip(rows.split(sizes), weights, strict=True)])
    expected = [expected, *torch.autograd.grad(expected.square().sum(), [rows, weights])]
    rows, weights = (each.detach().to(device, dtype).requires_grad_() for each in (rows, weights))
    found = Groups(torch.tensor(sizes).cumsum(0).to(device)).product(rows, weights.mT)
    found = [found, *torch.autograd.grad(found.square().sum(), [rows, weights])]
    assert found[2].is_contiguous()
    assert_near([each.cpu() for each in found], expected)


@pytest.mark.parametrize(
    ("name", "dtype", "width", "is_used"),
    [
        ("sim-cuda", torch.bfloat16, 32, True),
        ("sim-cuda", torch.bfloat16, 30, False),
        ("sim-cuda", torch.float32, 32, False),
        ("sim-ascend", torch.bfloat16, 30, True),
        ("sim-ascend", torch.float32, 32, False),
    ],
)
def test_a_backends_kernels_run_where_they_apply(name, dtype, width, is_used):
    platform = get_platform(name)
    spies = {
        key: mock.Mock(wraps=getattr(platform.kernels, key))
        for key in ("grouped_product", "grouped_outer_product")
    }
    with platform.checking():
        _products("cpu", dtype, width)
        with mock.patch.multiple(platform.kernels, **spies), Operators() as seen:
            _products("cpu", dtype, width)
    assert seen.calls["hyper_parallel::read_counts"] == (not is_used)
    assert [spy.call_count for spy in spies.values()] == [2 * is_used, is_used]


@pytest.mark.every_platform
@pytest.mark.filterwarnings("error:.*grouped product")
@pytest.mark.parametrize("width", [32, 30])
def test_this_platforms_grouped_products(width):
    for dtype in (torch.bfloat16, torch.float32):
        _products(leg_platform().device, dtype, width)


class Claiming(Kernels):
    def has_grouped_kernel(self, dtype, groups, inner, outer):
        return True


class Raising(Claiming):
    def grouped_product(self, rows, weights, ends):
        raise NotImplementedError("no kernel image")


class IgnoringStrides(Claiming):
    def grouped_product(self, rows, weights, ends):
        stored = weights if weights.is_contiguous() else weights.mT
        return super().grouped_product(rows, stored.view(weights.shape), ends)


class SkippingEmptyGroups(Claiming):
    def grouped_outer_product(self, left, right, ends):
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        return super().grouped_outer_product(left, right, ends) + is_empty[:, None, None]


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (Raising, "no kernel image"),
        (IgnoringStrides, "other results"),
        (SkippingEmptyGroups, "other results"),
    ],
)
def test_a_faulty_kernel_is_named_once_and_not_used(kind, words):
    with mock.patch.object(leg_platform(), "kernels", kind()), pytest.warns(match=words) as seen:
        _products("cpu", torch.float32)
    assert len(seen) == 1


def test_the_check_command_tries_a_backends_kernels():
    platform = get_platform("sim-ascend")
    (check,) = expert_checks(platform).values()
    check()
    with mock.patch.object(platform, "kernels", Raising()), pytest.raises(Exception, match="no kernel image"):
        next(iter(expert_checks(platform).values()))()
    assert not expert_checks(get_platform("cpu"))


def test_gradients_of_gradients():
    rows, weights = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((5, 2), (3, 2, 3)))
    assert torch.autograd.gradgradcheck(Groups(torch.tensor([2, 2, 5])).product, (rows, weights))


@use_experts_implementation
class Unusual(nn.Module):
    """It declares the usual layout, and then does something else to its output."""

    def __init__(self, config, change):
        super().__init__()
        self.num_experts, self.act_fn, self.change = EXPERTS, F.silu, change
        self.gate_up_proj = nn.Parameter(torch.randn(EXPERTS, 8, WIDTH))
        self.down_proj = nn.Parameter(torch.randn(EXPERTS, WIDTH, 4))

    def forward(self, hidden, chosen, weights):
        inner = self._apply_gate(torch.einsum("tkij,tj->tki", self.gate_up_proj[chosen], hidden))
        return self.change(torch.einsum("tk,tkij,tkj->ti", weights, self.down_proj[chosen], inner))


@pytest.mark.parametrize("change", [torch.tanh, lambda x: 2 * x - x.detach()], ids=["result", "gradient"])
def test_experts_that_compute_something_else_keep_their_forward(change):
    config = experts_of("qwen3_moe").config
    assert can_run_sorted(Unusual(config, lambda x: x))
    module, inputs = Unusual(config, change), [each[0] for each in routed_tokens()]
    before, state = results(module, module, *inputs), torch.get_rng_state()
    with pytest.warns(match="Unusual keeps its own forward"):
        group_experts(module)
    assert all(map(torch.equal, results(module, module, *inputs), before))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_kernel_that_the_user_has_asked_transformers_for_is_kept():
    module = experts_of("qwen3_moe")
    module.config._experts_implementation = "sonicmoe"
    group_experts(module)
    assert "forward" not in vars(module)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.name()] += 1
        return func(*args, **(kwargs or {}))


def selectively(forward):
    def policy(context, operator, *args, **kwargs):
        is_kept = operator.namespace == "hyper_parallel"
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return partial(checkpoint, forward, use_reentrant=False, context_fn=contexts)


def _count_operators(is_divided):
    module, inputs = experts_of("gpt_oss"), [each[dist.get_rank()] for each in routed_tokens(2)]
    parallelize_experts(module, cached_mesh()["shard"]) if is_divided else group_experts(module)
    expected = results(module, module, *inputs)
    for forward in (module, selectively(module)):
        with Operators() as seen:
            assert all(map(torch.equal, results(forward, module, *inputs), expected))
        own = {name.partition("::")[2]: n for name, n in seen.calls.items() if "hyper_parallel" in name}
        assert own.pop("all_to_all", 0) == 5 * is_divided
        assert own == {"sort_choices": 1, "read_counts": 1, "grouped_product": 4, "grouped_outer_product": 2}
        unwanted = ("aten::sort", "aten::index_add", "aten::index_put", "aten::_local_scalar_dense")
        assert not [name for name in seen.calls if name.startswith(unwanted)]


@pytest.mark.parametrize("is_divided", [False, True])
def test_a_layer_sorts_once_adds_without_atomics_and_selective_recomputation_repeats_no_work(is_divided):
    run_ranks(2, _count_operators, is_divided)


def _compile_steps(is_divided, is_recomputed):
    torch.compiler.reset()
    whole, counter = tiny_model("qwen3_moe"), CompileCounterWithBackend("aot_eager")
    model, graphs, sizes = copy.deepcopy(whole), [], set()
    routers = RouterBalance(model)
    if is_divided:
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("rest", "expert"))
        for experts in parallelize_experts(model, mesh["expert"]):
            fully_shard(experts, mesh=mesh["rest"])
    else:
        group_experts(model)
    for block in model.model.layers:
        # Attention would double the test's time.
        block.mlp.forward = torch.compile(block.mlp.forward, backend=counter)
        if is_recomputed:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        fully_shard(block, mesh=cached_mesh())
        block.mlp.gate.register_forward_hook(
            torch.compiler.disable(lambda _, __, output: sizes.add(int((output[2] < 2).sum())))
        )
    fully_shard(model, mesh=cached_mesh())
    for tokens in torch.randint(320, (4, 2, 1, 12)):
        with routers.recording(torch.ones(1, 12)), groups_of_all_to_alls() as groups:
            loss = model(tokens[dist.get_rank()], use_cache=False).logits.square().mean()
        loss.backward()
        whole(tokens[:, 0]).logits.square().mean().backward()
        graphs.append(counter.frame_count)
        assert dist.group.WORLD not in groups
    assert 0 < graphs[0] == graphs[-1] and len(sizes) > 2, (graphs, sizes)
    for ours, expected in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), expected.grad)


@pytest.mark.parametrize(("is_divided", "is_recomputed"), [(True, False), (True, True), (False, True)])
def test_nothing_is_compiled_after_the_first_step_though_the_counts_change(is_divided, is_recomputed):
    run_ranks(2, _compile_steps, is_divided, is_recomputed)


def test_undivided_experts_are_one_graph_that_all_layers_share():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda module, *args: module(*args), backend=counter, fullgraph=True)
    for choices in (range(EXPERTS), [1, 2, 7]):
        module, inputs = experts_of("gpt_oss"), [each[0] for each in routed_tokens(1, choices)]
        whole = copy.deepcopy(module).double()
        group_experts(module)
        assert_near(results(partial(compiled, module), module, *inputs), results(whole, whole, *inputs))
    assert counter.frame_count == 1


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_the_trial_needs_no_weights(family):
    with torch.device("meta"):
        stacks = find_experts(tiny_model(family)).values()
        assert stacks and all(map(can_run_sorted, stacks))
