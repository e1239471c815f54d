"""Selective activation checkpointing keeps the results of expensive operators, and recomputes the rest."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

from hyper_parallel._torch_compat import (
    Operator,
    TorchDispatchMode,
    schema,
    storage_address,
    tree_leaves,
    tree_map_only,
)

_PRODUCTS_AND_CHOICES = {"mm", "addmm", "_grouped_mm", "_scaled_mm", "topk"}
_WITHOUT_DROPOUT = {"dropout_p": 0.0, "keep_prob": 1.0}


def is_kept(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call's result is saved: a matmul, attention, a top-k, or a `hyper_parallel` operator.

    Batched matmuls are not kept, since in a hand-written attention they give the scores. Nor is attention
    with dropout: if it were skipped, later dropouts would draw other numbers than in the forward pass.
    """
    if not _is_expensive(operator):
        return False
    given = dict(zip((argument.name for argument in schema(operator).arguments), args, strict=False)) | kwargs
    return all(given.get(name, neutral) == neutral for name, neutral in _WITHOUT_DROPOUT.items())


@cache
def _is_expensive(operator: Operator) -> bool:
    namespace, _, name = schema(operator).name.partition("::")
    is_listed = namespace == "hyper_parallel" or name in _PRODUCTS_AND_CHOICES or "attention" in name
    return is_listed and not schema(operator).is_mutable


def selective_checkpoint(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward`, which is not compiled, with selective recomputation."""

    def modes() -> tuple[_Keeping, _Replaying]:
        results: _Results = defaultdict(deque)
        return _Keeping(results), _Replaying(results)

    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, context_fn=modes, **kwargs)


def mark_for_recomputation(joint: fx.GraphModule, _: Any) -> fx.GraphModule:
    """Mark each node of a compiled block's joint graph as saved or recomputed, by the rule of `is_kept`.

    A checkpoint within the compiled function would do that too, but only in a block without graph breaks.
    """
    for node in joint.graph.nodes:
        operator = node.target
        if node.meta.get("partitioner_tag") != "is_forward" or not isinstance(operator, Operator):
            continue
        is_repeatable = (
            torch.Tag.nondeterministic_seeded not in operator.tags and not schema(operator).is_mutable
        )
        if is_kept(operator, node.args, node.kwargs):
            node.meta.update(recompute=CheckpointPolicy.MUST_SAVE, ac_graph_id=0)
        elif is_repeatable and operator.namespace in ("aten", "prims"):
            node.meta.update(recompute=CheckpointPolicy.PREFER_RECOMPUTE, ac_graph_id=0)
    return joint


class _Result:
    def __init__(self, value: Any) -> None:
        self.value = tree_map_only(Tensor, Tensor.detach, value)


_Results = dict[tuple[Any, ...], deque[_Result]]


def _call_key(operator: Operator, args: Sequence[Any]) -> tuple[Any, ...]:
    return operator, *(argument.shape for argument in args if isinstance(argument, Tensor))


class _Keeping(TorchDispatchMode):
    """This mode saves the kept results of a forward pass, and copies any that the model changes in place.

    torch's own selective checkpoint refuses such a model, or misses the change behind a linear layer's view.
    """

    def __init__(self, results: _Results) -> None:
        super().__init__()
        self._results = results
        self._by_storage: dict[int, _Result] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if schema(func).is_mutable:
            for address in _storages((args, kwargs), func):
                if changed := self._by_storage.pop(address, None):
                    changed.value = tree_map_only(Tensor, Tensor.clone, changed.value)
        value = func(*args, **kwargs)
        if is_kept(func, args, kwargs):
            self._results[_call_key(func, args)].append(result := _Result(value))
            self._by_storage |= {
                storage_address(t): result for t in tree_leaves(value) if isinstance(t, Tensor)
            }
        return value

    def __exit__(self, *error: Any) -> None:
        self._by_storage.clear()
        super().__exit__(*error)


def _storages(call: tuple[Sequence[Any], dict[str, Any]], operator: Operator) -> list[int]:
    """List the addresses of the storages that the call writes to."""
    arguments = schema(operator).arguments
    given = dict(zip((argument.name for argument in arguments), call[0], strict=False)) | call[1]
    written = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    return [storage_address(tensor) for tensor in tree_leaves(written) if isinstance(tensor, Tensor)]


class _Replaying(TorchDispatchMode):
    """During recomputation, this mode returns the results that `_Keeping` saved, and runs all else."""

    def __init__(self, results: _Results) -> None:
        super().__init__()
        self._results = results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_kept(func, args, kwargs) and (waiting := self._results[_call_key(func, args)]):
            return waiting.popleft().value
        return func(*args, **kwargs)
