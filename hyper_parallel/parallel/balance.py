"""Keeping the experts equally busy, as in DeepSeek-V3 (arXiv:2412.19437, section 2.1.2).

For each layer and sequence the loss is Σᵢ fᵢ Pᵢ: fᵢ is expert i's share of the choices times the number of
experts, and Pᵢ its mean probability. Taken by sequence, it depends on neither the mesh nor the micro-batch.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyper_parallel._torch_compat import backward_id, disable_compiler, local_tensor
from hyper_parallel.layout import own_part
from hyper_parallel.parallel.expert import find_experts
from hyper_parallel.platform.lookup import platform_for


class RouterBalance:
    """Records the routers' choices in `model`, for a load-balancing loss and to update their biases.

    Under context parallelism, give the `context_group` of ranks that share the same sequences.
    """

    def __init__(self, model: nn.Module, context_group: dist.ProcessGroup | None = None) -> None:
        found = find_experts(model).items()
        self._layers = [_Layer(name, model.get_submodule(name.rpartition(".")[0]), e) for name, e in found]
        if not self._layers or len({layer.experts for layer in self._layers}) > 1:
            raise ValueError("Balancing needs layers of stacked experts, with equally many in each layer.")
        self._group = context_group
        self._loads: Tensor | None = None

    @property
    def layers(self) -> int:
        return len(self._layers)

    @property
    def has_biases(self) -> bool:
        """Whether any router has an untrained bias that it adds to its scores when it chooses."""
        return any(layer.bias is not None for layer in self._layers)

    @contextmanager
    def recording(self, is_real: Tensor) -> Iterator[None]:
        """Record the forward passes that run in this context, in training mode.

        `is_real` is (sequences, length), and false for padding. A recording replaces the one before, so call
        `loss()` after each.
        """
        real = is_real.to(torch.float32, copy=True)[..., None]
        for layer in self._layers:
            layer.real, layer.recorded, layer.ran_without_autograd = real, [], False
        try:
            yield
        finally:
            for layer in self._layers:
                layer.real = None

    def loss(self) -> Tensor:
        """Return the balance loss of what was recorded: the mean over layers, summed over sequences.

        Uniform routing gives 1 for each sequence. With a context group, this is the rank's share of the sum.
        """
        recorded = [layer.take() for layer in self._layers]
        counts, probabilities = (torch.stack(each) for each in zip(*recorded, strict=True))
        self._loads = counts.sum(1) if self._loads is None else self._loads + counts.sum(1)
        if self._group is not None:
            platform_for(counts.device).collectives.all_reduce(counts.view(-1), self._group).wait()
        choices = counts.sum(2, keepdim=True).clamp_(min=1)
        tokens = choices / torch.stack([layer.top_k for layer in self._layers]).view(-1, 1, 1)
        loss = (counts.size(2) * counts / choices * probabilities / tokens).sum() / len(counts)
        if torch.is_grad_enabled() and (cut := [one for one in self._layers if one.ran_without_autograd]):
            # Only a backward is refused, since the value and the loads are right.
            loss.requires_grad_().register_hook(partial(_refuse_backward, cut[0].name))
        return loss

    def take_loads(self) -> Tensor:
        """Return this rank's token counts since the last call, shaped (layers, experts)."""
        loads, self._loads = self._loads, None
        if loads is None:
            raise RuntimeError("No forward has been recorded. Use recording(), and then loss().")
        return loads

    @torch.no_grad()
    def move_biases(self, loads: Tensor, rate: float) -> None:
        """Lower busy experts' biases by `rate`, and raise idle ones'. Sum `loads` over all ranks first."""
        if not self.has_biases:
            raise ValueError(
                "The model's routers have no bias to move. Check has_biases before move_biases(), or "
                "balance with loss() instead."
            )
        for layer, step in zip(
            self._layers, rate * (loads.mean(1, keepdim=True) - loads).sign(), strict=True
        ):
            if (bias := layer.bias) is None:
                continue  # Some layers choose by the token's id.
            local = local_tensor(bias)
            local.add_(own_part(bias, step.view(bias.shape)).to(local.device))


def _refuse_backward(name: str, grad: Tensor) -> None:
    if grad.any():
        raise RuntimeError(
            f"{name} ran without autograd, as in a reentrant checkpoint, so the balance loss cannot reach "
            "its router. Checkpoint with use_reentrant=False."
        )


class _SumOfReal(torch.autograd.Function):
    """Sums each sequence's scores over its real tokens.

    The mask is no saved tensor, since a checkpoint would recompute that from a later forward's mask.
    """

    @staticmethod
    def forward(ctx: Any, scores: Tensor, real: Tensor) -> Tensor:
        ctx.real = real
        return (scores * real).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.unsqueeze(1) * ctx.real, None


def _find_bias(block: nn.Module, router: nn.Module, experts: int) -> tuple[nn.Module, str] | None:
    """Find the owner and name of a router's balancing bias, which is a buffer or a frozen parameter.

    A linear layer's own `bias` does not count, since it is part of the scores.
    """
    for owner in (*router.modules(), block):
        frozen = [
            (n, p) for n, p in owner.named_parameters(recurse=False) if not p.requires_grad and n != "bias"
        ]
        for name, tensor in (*owner.named_buffers(recurse=False), *frozen):
            if "bias" in name and tensor.numel() == experts:
                return owner, name
    return None


class _Layer:
    """Records the routing of one MoE layer.

    Its router is the experts' sibling with a weight row for each expert.
    """

    def __init__(self, name: str, block: nn.Module, experts: Any) -> None:
        self.name, self.experts = name, experts.num_experts
        routers = [
            child
            for child in block.children()
            if child is not experts
            and any(p.dim() == 2 and len(p) == self.experts for p in child.parameters())
        ]
        routers = [router for router in routers if not list(router.children())] or routers
        if len(routers) != 1:
            raise ValueError(
                f"Balancing cannot tell which module beside {name} is its router. It needs exactly one "
                f"sibling module with a 2-D weight of {self.experts} rows, one for each expert."
            )
        self._router = routers[0]
        self._bias_at = _find_bias(block, self._router, self.experts)
        self._scores_alone = self.bias is not None and not isinstance(self.bias, nn.Parameter)
        self._chosen_keyword = list(inspect.signature(type(experts).forward).parameters)[2]
        self.real: Tensor | None = None
        """While recording, a (sequences, length, 1) tensor that is 1 for tokens and 0 for padding."""
        self.recorded: list[tuple[Tensor, Tensor]] = []
        self.ran_without_autograd = False
        self._logits: Tensor | None = None
        self._gives_probabilities: bool | None = None
        self._router.register_forward_hook(self._after_router)
        experts.register_forward_pre_hook(self._before_experts, with_kwargs=True)

    @property
    def bias(self) -> Any:
        # Sharding replaces a parameter, so it is looked up each time.
        return getattr(*self._bias_at) if self._bias_at else None

    def take(self) -> tuple[Tensor, Tensor]:
        """Return how often each expert was chosen and its summed probability, as (sequences, experts)."""
        recorded, self.recorded = self.recorded, []
        if not recorded:
            raise RuntimeError(
                f"{self.name} has not run within recording(). Run the model's forward in training mode "
                "within that context, before each call of loss()."
            )
        counts, probabilities = zip(*recorded, strict=True)
        return recorded[0] if len(recorded) == 1 else (torch.cat(counts), torch.cat(probabilities))

    @disable_compiler
    def _after_router(self, module: nn.Module, args: Any, output: Any) -> None:
        self._logits = output[0] if isinstance(output, tuple) else output

    @disable_compiler
    def _before_experts(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        logits, self._logits = self._logits, None
        if not module.training:
            return
        real, scores = self.real, self._scores(logits)
        # A recomputation must save the tensors that its forward saved, so every pass computes the scores.
        if real is None or backward_id() != -1:
            return
        if scores is None or len(scores) != real.numel():
            raise RuntimeError(
                f"The router of {self.name} does not return each token's logits first. Balancing needs a "
                f"router that runs before the experts, and whose first output has {self.experts} logits for "
                "each token of the `is_real` given to recording()."
            )
        chosen = args[1] if len(args) > 1 else kwargs[self._chosen_keyword]
        chosen = chosen.long().view(*real.shape[:2], -1)
        counts = real.new_zeros(len(real), self.experts)
        counts.scatter_add_(1, chosen.flatten(1), real.expand_as(chosen).flatten(1))
        self.top_k = counts.new_full((), chosen.size(2))
        self.recorded.append((counts, _SumOfReal.apply(scores.view(*real.shape[:2], -1), real)))
        self.ran_without_autograd |= not torch.is_grad_enabled()

    def _scores(self, logits: Tensor | None) -> Tensor | None:
        """Return each token's probabilities, as (tokens, experts), or None if these are not the logits."""
        if not isinstance(logits, Tensor) or logits.numel() % self.experts:
            return None
        logits = logits.float().reshape(-1, self.experts)
        if self._gives_probabilities is None and len(logits):
            # Some routers, such as Gemma 4's, return their softmax. The host waits for this only once.
            given = logits.detach()
            self._gives_probabilities = bool((given >= 0).all() & ((given.sum(1) - 1).abs() < 0.02).all())
        if self._gives_probabilities:
            return logits
        # Routers whose bias is a buffer score each expert on its own.
        return nn.functional.normalize(logits.sigmoid(), 1, 1) if self._scores_alone else logits.softmax(1)
