"""Running the experts of transformers on rows that are sorted already, as grouped products."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyper_parallel._torch_compat import own_parameters
from hyper_parallel.parallel.grouped import Groups
from hyper_parallel.parallel.routing import sort_by_expert, weighted_sum

_DISPATCHER = "transformers.integrations.moe"
# Any other implementation is a kernel that the user has asked for.
_PLAIN_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")
_TRIAL_EXPERTS, _TRIAL_WIDTH, _TRIAL_TOKENS = 3, 8, 6


def run_sorted(module: Any, rows: Tensor, groups: Groups) -> Tensor:
    """Run each of the sorted `rows` through its expert. The router's weights are not applied."""
    inner = _linear(module, _first_layer(module), rows, groups)
    inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    outputs = _linear(module, "down_proj", inner, groups)
    if getattr(module, "has_post_expert_norm", False):
        return module._apply_post_expert_norm(outputs, groups.experts_of(rows))
    return outputs


def run_unsorted(module: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Compute what the module's own forward does, by sorting the tokens and using grouped products."""
    by_expert, counts = sort_by_expert(chosen, module.num_experts)
    rows = by_expert.apply(hidden.flatten(0, -2), chosen.size(-1))
    return weighted_sum(by_expert.undo(run_sorted(module, rows, Groups(counts.cumsum(0)))), weights, hidden)


def can_run_sorted(module: Any) -> bool:
    """Whether `run_sorted` gives this module's results and gradients, in a small trial on the host."""
    # transformers gives this forward to the classes that declare their layout.
    is_declared = getattr(type(module).forward, "__globals__", {}).get("__name__") == _DISPATCHER
    if not is_declared or "forward" in vars(module):
        return False
    if module.config._experts_implementation not in _PLAIN_IMPLEMENTATIONS:
        return False
    try:
        _compare_with_own_forward(module)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"{type(module).__name__} keeps its own forward, which grouped products do not match: {cause}",
            stacklevel=1,
        )
        return False
    return True


@contextmanager
def holding(module: Any, weights: Mapping[str, Tensor], experts: int) -> Iterator[None]:
    """Temporarily give `module` this number of `experts`, and `weights` in place of its parameters."""
    places = [name.rpartition(".") for name in weights]
    tables = [(own_parameters(module.get_submodule(owner)), key) for owner, _, key in places]
    before, count = [table[key] for table, key in tables], module.num_experts
    try:
        for (table, key), weight in zip(tables, weights.values(), strict=True):
            table[key] = weight
        module.num_experts = experts
        yield
    finally:
        for (table, key), weight in zip(tables, before, strict=True):
            table[key] = weight
        module.num_experts = count


def _first_layer(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _linear(module: Any, name: str, rows: Tensor, groups: Groups) -> Tensor:
    weights = getattr(module, name)
    outputs = groups.product(rows.to(weights.dtype), weights if module.is_transposed else weights.mT)
    if not module.has_bias:
        return outputs
    return _AddBias.apply(outputs, getattr(module, f"{name}_bias"), groups.experts_of(rows))


class _AddBias(torch.autograd.Function):
    """Adds each row's expert bias. Backward uses a matrix product, since indexing would add with atomics."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, biases: Tensor, experts: Tensor) -> Tensor:
        ctx.save_for_backward(experts)
        ctx.count = biases.size(0)
        # The cast must not come last: compiled by torch 2.11, a result that has an alias gets no gradient.
        return rows + biases.to(rows.dtype).index_select(0, experts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.needs_input_grad[1]:
            return grad, None, None
        is_member = torch.arange(ctx.count, device=grad.device)[:, None] == ctx.saved_tensors[0]
        return grad, is_member.to(grad.dtype) @ grad, None


def _compare_with_own_forward(module: Any) -> None:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    def results(forward: Callable[..., Tensor]) -> list[Tensor]:
        output, inputs = forward(hidden, chosen, shares), [hidden, shares, *weights.values()]
        return [output.detach(), *torch.autograd.grad(output, inputs, grad)]

    with torch.device("cpu"), torch.inference_mode(False), torch.enable_grad():
        weights = {name: draw(*shape).requires_grad_() for name, shape in _trial_shapes(module).items()}
        width = module.down_proj.size(2 if module.is_transposed else 1)
        # The first layer's outputs are then large enough to reach a gate's limits, and no larger.
        hidden = (draw(_TRIAL_TOKENS, width) * 5 * width**-0.5).requires_grad_()
        shares, grad = draw(_TRIAL_TOKENS, 2).requires_grad_(), draw(_TRIAL_TOKENS, width)
        chosen = draw(_TRIAL_TOKENS, _TRIAL_EXPERTS).topk(2).indices
        with holding(module, weights, _TRIAL_EXPERTS), torch.random.fork_rng([]):
            pairs = zip(results(module.forward), results(partial(run_unsorted, module)), strict=True)
    # A gate may compute in bf16 within, and the user may have lowered the precision of fp32 products.
    if not all((ours - own).norm() <= 1e-3 * own.norm() for own, ours in pairs):
        raise ValueError("Its results or gradients differ.")


def _trial_shapes(module: Any) -> dict[str, list[int]]:
    """Return the parameters' shapes for a trial with few, narrow experts.

    The model's width stays, for its norms.
    """
    shapes = {name: list(weight.shape) for name, weight in module.named_parameters()}
    for shape in shapes.values():
        if len(shape) > 1 and shape[0] == module.num_experts:
            shape[0] = _TRIAL_EXPERTS
    first, outputs = _first_layer(module), _TRIAL_WIDTH * (1 + module.has_gate)
    shapes[first][2 if module.is_transposed else 1] = outputs
    shapes["down_proj"][1 if module.is_transposed else 2] = _TRIAL_WIDTH
    if module.has_bias:
        shapes[f"{first}_bias"][1] = outputs
    return shapes
