"""A stand-in for a model: its own code and all its layers, unsharded, on random weights that cost little."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from hyper_parallel.parallel.sequence_split import SequenceSplit
from hyper_parallel.train.models.abilities import TensorSplit
from hyper_parallel.train.models.weights import build_on_meta

_SHIFT = 24
"""Weights of one shape lie in one buffer, each this many elements after the one before."""


def build_stand_in(construct: Callable[[], nn.Module], device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Build the model for start-up tests, on frozen random weights that similar layers share in memory.

    Its own initialisation is not used, since a zero weight could hide a leak between tokens or documents.
    """
    model = build_on_meta(construct)
    slots = [
        (module, name, weight, (weight.shape, _spread(module, name, weight)))
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    left, generator = Counter(kind for *_, kind in slots), torch.Generator().manual_seed(0)
    buffers: dict[Any, Tensor] = {}
    for module, name, weight, kind in slots:
        if kind not in buffers:
            buffers[kind] = _drawn(weight.numel() + _SHIFT * left[kind], *kind[1], generator, device, dtype)
        left[kind] -= 1
        values = buffers[kind][_SHIFT * left[kind] :][: weight.numel()].view(weight.shape)
        if not weight.is_floating_point():
            values = torch.ones_like(weight, device=device)
        setattr(module, name, nn.Parameter(values, requires_grad=False))
    return model.to(device)


def _spread(module: nn.Module, name: str, weight: Tensor) -> tuple[float, float]:
    """Choose the mean and the standard deviation of a weight's random values."""
    if weight.dim() < 2 or "bias" in name:
        return float("bias" not in name), 0.1
    return 0.0, 1.0 if isinstance(module, nn.Embedding) else max(1, weight.size(-1)) ** -0.5


def _drawn(
    size: int, mean: float, deviation: float, generator: torch.Generator, device: torch.device, dtype: Any
) -> Tensor:
    """Draw normal values that are the same on every device. They repeat periodically, as drawing is slow."""
    period = torch.empty(min(size, 1_000_003), device="cpu").normal_(mean, deviation, generator=generator)
    return period.to(device, dtype).repeat(-(-size // len(period)))


@contextmanager
def nudging_embeddings(model: nn.Module) -> Iterator[None]:
    """Perturb the output of each embedding by about as much as fp32 rounds it."""

    def nudge(module: nn.Module, args: Any, output: Any) -> Tensor | None:
        return output * (1 + 2e-7 * (output * 1e3).sin()) if isinstance(output, Tensor) else None

    with ExitStack() as hooks:
        for table in (module for module in model.modules() if isinstance(module, nn.Embedding)):
            hooks.enter_context(table.register_forward_hook(nudge))
        yield


def used_within_split(model: nn.Module, split: TensorSplit, forward: Callable[[], Any]) -> list[str]:
    """Name the whole parameters that reach a row-parallel layer other than through a column-parallel one.

    Each tensor rank would compute only its part of their gradients.
    """
    named = dict(model.named_parameters(remove_duplicate=False))
    whole = {name: named[name].requires_grad_() for name in split.whole_parameters if name in named}
    sums: list[Tensor] = []
    with ExitStack() as stack, torch.enable_grad():
        stack.callback(model.requires_grad_, False)
        for name, layer in model.named_modules():
            if name in split.entries:
                stack.enter_context(layer.register_forward_hook(lambda _, __, output: output.detach()))
            elif name in split.exits:
                stack.enter_context(
                    layer.register_forward_pre_hook(lambda _, args: sums.append(args[0].sum()))
                )
        forward()
        if not (reached := [each for each in sums if each.requires_grad]):
            return []
        gradients = torch.autograd.grad(reached, list(whole.values()), allow_unused=True)
    return [name for name, gradient in zip(whole, gradients, strict=True) if gradient is not None]


def lower_gains(model: nn.Module) -> None:
    """Scale down the norms' gains and other vectors, since at about 1 some deep models amplify rounding."""
    for weight in model.parameters():
        if weight.dim() < 2 and weight.is_floating_point():
            weight.data = weight.data / 4


class SplitInTurn:
    """Simulates two context-parallel ranks in one process, in turn, in place of a `SequenceSplit`."""

    size = 2

    def __init__(self) -> None:
        self._rank = 0
        self._first: list[tuple[Tensor, ...]] = []

    def as_split(self) -> SequenceSplit:
        return cast(SequenceSplit, self)

    def joined(self, forward: Callable[[], Tensor]) -> Tensor:
        """Run `forward` as each of the two ranks, and join their logits along the sequence."""
        self._first.clear()
        return torch.cat([forward() for self._rank in range(self.size)], 1)

    def stretch(self, tensor: Tensor, dim: int = 1) -> Tensor:
        return tensor.chunk(self.size, dim)[self._rank]

    def around(self, attend: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if self._rank == 0:
            # The model has been found causal, so anything may stand in for the second stretch.
            self._first.append(inputs)
        first = self._first.pop(0) if self._rank else inputs
        whole = (torch.cat(pair, 2) for pair in zip(first, inputs, strict=True))
        return self.stretch(attend(*whole), 2)


@contextmanager
def tracing_embeddings(model: nn.Module, tokens: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yield a function that takes logits, and returns the tokens whose embeddings get gradient from them."""
    lookups: list[tuple[Tensor, Tensor]] = []

    def trace(module: nn.Module, args: Any, output: Any) -> Tensor | None:
        ids = args[0] if args else None
        is_lookup = isinstance(ids, Tensor) and isinstance(output, Tensor) and output.shape[:-1] == ids.shape
        # A table of positions or of segments is looked up with other ids.
        if ids is None or not is_lookup or not torch.isin(tokens.cpu(), ids.cpu()).all():
            return None
        lookups.append((ids, torch.zeros_like(output, requires_grad=True)))
        return output + lookups[-1][1]

    def sources_of(logits: Tensor) -> Tensor:
        found = [tokens.new_empty(0, device="cpu")]
        if lookups and logits.requires_grad:
            weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)
            grads = torch.autograd.grad(
                logits, [leaf for _, leaf in lookups], weights, materialize_grads=True
            )
            for (ids, _), grad in zip(lookups, grads, strict=True):
                found.append(ids.cpu()[(grad.cpu().abs() > 0).any(-1)])
        return torch.cat(found)

    hooks = [m.register_forward_hook(trace) for m in model.modules() if isinstance(m, nn.Embedding)]
    try:
        with torch.enable_grad():
            yield sources_of
    finally:
        for hook in hooks:
            hook.remove()
