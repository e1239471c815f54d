"""Muon's update rule, which the others vary (kellerjordan.github.io/posts/muon).

    m <- lerp(m, g, 1 - μ);  u = lerp(g, m, μ) with Nesterov, else m;  w <- w (1 - ηλ) - η s NS(u)

Cautious decay (arXiv:2510.12402) leaves out the λ of each weight that the update would make larger.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from math import prod, sqrt
from typing import Any, ClassVar

import torch

from hyper_parallel import _torch_compat as compat
from hyper_parallel.optim.elementwise import converted, copy_all, updating
from hyper_parallel.optim.hyperparameters import Hyperparameters, common, number
from hyper_parallel.optim.matrices import padded
from hyper_parallel.optim.muon.coefficients import Iteration
from hyper_parallel.optim.muon.hooks import HookCalls
from hyper_parallel.optim.muon.newton_schulz import Method, NewtonSchulz, Orthogonalizer
from hyper_parallel.optim.params import Param
from hyper_parallel.optim.redistribute.function import Batch, Parts, Task, Work
from hyper_parallel.platform.lookup import platform_for

SCALINGS = (None, "original", "match_rms_adamw", "spectral")
MOMENTUM = "momentum_buffer"
# The Newton-Schulz settings of the running step, for a user's rule that calls `super().orthogonalize`.
_NEWTON_SCHULZ: ContextVar[tuple[Orthogonalizer, Iteration] | None] = ContextVar("iteration", default=None)


@dataclass(frozen=True)
class MuonHyperparameters(Hyperparameters):
    momentum: float
    nesterov: bool
    adjust_lr_fn: str | None
    iteration: Iteration

    @classmethod
    def of(cls, group: dict[str, Any]) -> MuonHyperparameters:
        scaling = group["adjust_lr_fn"]
        if scaling not in SCALINGS:
            raise ValueError(
                f"adjust_lr_fn must be one of {', '.join(map(repr, SCALINGS))}, not {scaling!r}."
            )
        iteration = Iteration.parse(group["ns_coefficients"], group["ns_steps"], number("eps", group["eps"]))
        momentum = number("momentum", group["momentum"])
        return cls(*common(group), momentum, bool(group["nesterov"]), scaling, iteration)

    def scale(self, rows: int, columns: int) -> float:
        """Return the factor of the learning rate for a matrix of this unpadded (out, in) shape."""
        if self.adjust_lr_fn == "match_rms_adamw":
            return 0.2 * sqrt(max(rows, columns))
        return sqrt(rows / columns if self.adjust_lr_fn == "spectral" else max(1, rows / columns))


@dataclass(slots=True)
class Shards:
    """This rank's shards of one parameter's weight, gradient and state, during one step."""

    param: Param
    hyper: MuonHyperparameters
    group: dict[str, Any]
    state: dict[str, Any]
    weight: torch.Tensor
    grad: torch.Tensor | None
    momentum: torch.Tensor
    master: torch.Tensor | None


@dataclass(frozen=True)
class Step:
    """The tensors and settings that a rule needs during one step."""

    shards: Mapping[int, Shards]
    orthogonalizer: Orthogonalizer
    hooks: HookCalls
    cautious_decay: bool
    frees_gradients: bool
    own_rule: Rule | None
    """The user's rule, if one replaces Newton-Schulz."""

    def orthogonalize(
        self, batch: Batch, matrices: torch.Tensor, spare: torch.Tensor, rows: int, columns: int
    ) -> None:
        """Orthogonalise `matrices` in place. `rows` and `columns` are their shape without the padding."""
        task = batch.tasks[0]
        if self.own_rule is None:
            assert isinstance(task.work.method, Method)
            return self.orthogonalizer.run(matrices, spare, task.work.method)
        # On a CPU the rule gets one matrix a call: rounding there depends on the batch, and calls are cheap.
        size, owners = 1 if matrices.is_cpu else len(matrices), self.owners(batch)
        token = _NEWTON_SCHULZ.set((self.orthogonalizer, self.shards[task.param].hyper.iteration))
        try:
            for at in range(0, len(matrices), size):
                self.hooks.by_rule(
                    self.own_rule.orthogonalize, owners[at], matrices[at : at + size, :rows, :columns]
                )
        finally:
            _NEWTON_SCHULZ.reset(token)

    def owners(self, batch: Batch) -> list[Param]:
        """Return the parameter that each matrix of the batch belongs to."""
        return [self.shards[task.param].param for task in batch.tasks for _ in range(task.count)]


class Rule:
    """Muon's update rule. Override `orthogonalize`, and pass an instance as `Muon(..., rule=...)`.

    The momentum, the scale, the decay and all communication remain the optimizer's.
    """

    _row_state: ClassVar[tuple[str, ...]] = ()

    def orthogonalize(self, matrices: torch.Tensor) -> torch.Tensor:
        """Return the updates for a (batch, out, in) fp32 tensor of whole, unnormalised momenta.

        It runs on the one rank that owns these matrices. So it must not communicate, keep state or let one
        matrix affect another. It may change `matrices`. This default is the optimizer's Newton-Schulz.
        """
        orthogonalizer, iteration = _NEWTON_SCHULZ.get() or (
            Orthogonalizer.on(platform_for(matrices.device), NewtonSchulz()),
            Iteration(),
        )
        *batch, rows, columns = matrices.shape
        whole, spare = matrices.new_zeros(
            2, prod(batch), padded(rows), padded(columns), dtype=orthogonalizer.wire_dtype
        )
        whole[:, :rows, :columns] = matrices.reshape(-1, rows, columns)
        orthogonalizer.run(whole, spare, orthogonalizer.method_for(rows, columns, iteration))
        return whole[:, :rows, :columns].to(matrices.dtype).reshape(matrices.shape)

    def _work(self, rows: int, columns: int, iteration: Iteration, orthogonalizer: Orthogonalizer) -> Work:
        method = orthogonalizer.method_for(rows, columns, iteration)
        return Work(method.flops, method.workspace_bytes, method=method)

    def _directions(
        self,
        hyper: MuonHyperparameters,
        momenta: list[torch.Tensor],
        grads: list[torch.Tensor],
        out: list[torch.Tensor],
    ) -> None:
        """Update the momenta, and write what is to be orthogonalised to `out`, unless that is empty."""
        compat.foreach_lerp_(momenta, grads, 1 - hyper.momentum)
        if not out:
            return
        if not hyper.nesterov:
            copy_all(out, momenta)
        elif len(out) == 1 and (out[0].dtype, out[0].device) == (grads[0].dtype, grads[0].device):
            torch.lerp(grads[0], momenta[0], hyper.momentum, out=out[0])
        else:
            copy_all(out, compat.foreach_lerp(grads, momenta, hyper.momentum))

    def _orthogonalize(self, step: Step, batch: Batch) -> tuple[torch.Tensor, int, int]:
        """Orthogonalise a batch. Return the padded result, and its unpadded numbers of rows and columns."""
        task = batch.tasks[0]
        step.orthogonalize(batch, batch.matrices, batch.spare, task.rows, task.columns)
        return batch.matrices, task.rows, task.columns

    def _take_vectors(self, step: Step, task: Task, vectors: torch.Tensor) -> None:
        pass

    def _after_update(self, step: Step, parts: Parts) -> None:
        pass


def row_state_keys(rule: Rule) -> tuple[str, ...]:
    """Return the keys of the state that `rule` keeps for each row of a matrix."""
    return rule._row_state


@dataclass(frozen=True)
class RuleWork:
    """Called with (rows, columns), returns what the rule costs for such a matrix. The planner hashes it."""

    rule: Rule
    iteration: Iteration
    orthogonalizer: Orthogonalizer

    def __call__(self, rows: int, columns: int) -> Work:
        return self.rule._work(rows, columns, self.iteration, self.orthogonalizer)


class RuleFunction:
    """The stages of Muon's step that `Runner` calls: update the momentum, orthogonalise, and apply."""

    ranges: Mapping[str, str] = {
        "gather": "muon.gather",
        "compute": "muon.orthogonalize",
        "scatter": "muon.scatter",
        "finish": "muon.apply",
    }

    def __init__(self, rule: Rule, step: Step) -> None:
        self._rule, self._step, self._hooks = rule, step, step.hooks

    def prepare(self, parts: Parts) -> None:
        momenta, grads, out, has_hook = [], [], [], self._hooks.hooks.momentum
        for param, block, wire in zip(parts.params, parts.blocks, parts.wire, strict=True):
            shards = self._step.shards[param]
            assert shards.grad is not None
            hooked = self._hooked(shards) if has_hook else None
            if hooked is None:
                momenta.append(block.of(shards.momentum))
                grads.append(block.of(shards.grad))
                out.append(wire)
            elif parts.is_sent:
                wire.copy_(block.of(hooked))
        if momenta:
            self._rule._directions(shards.hyper, momenta, converted(grads, like=momenta), out * parts.is_sent)

    def prepared(self, param: int) -> None:
        shards = self._step.shards[param]
        if self._hooks.hooks.momentum:
            # A rank with an empty shard has had no block to prepare.
            self._hooked(shards)
            self._hooks.forget(shards.param)
        shards.grad = None
        if self._step.frees_gradients:
            shards.param.tensor.grad = None

    def compute(self, batch: Batch) -> None:
        task, hooks = batch.tasks[0], self._hooks.hooks
        if hooks.before_orthogonalize:
            matrices = batch.matrices[:, : task.rows, : task.columns]
            self._hooks.on_matrices(hooks.before_orthogonalize, self._step.owners(batch), matrices)
        result, rows, columns = self._rule._orthogonalize(self._step, batch)
        if hooks.after_orthogonalize:
            self._hooks.on_matrices(
                hooks.after_orthogonalize, self._step.owners(batch), result[:, :rows, :columns]
            )
        if batch.lines is not None:
            batch.lines.copy_(result[:, :rows, :columns])

    def take_vectors(self, task: Task, vectors: torch.Tensor) -> None:
        self._rule._take_vectors(self._step, task, vectors)

    def finish(self, parts: Parts) -> None:
        weights, masters = [], []
        for param, block in zip(parts.params, parts.blocks, strict=True):
            shards = self._step.shards[param]
            weights.append(block.of(shards.weight))
            masters.append(None if shards.master is None else block.of(shards.master))
        hyper = shards.hyper
        with updating(weights, masters) as working:
            updates, decay = converted(parts.wire, like=working), hyper.lr * hyper.weight_decay
            if decay and self._step.cautious_decay:
                compat.foreach_mul_(working, _cautious_factors(working, updates, decay))
            elif decay:
                compat.foreach_mul_(working, 1 - decay)
            compat.foreach_add_(working, updates, alpha=-hyper.lr * hyper.scale(parts.rows, parts.columns))
        self._rule._after_update(self._step, parts)

    def finished(self, param: int) -> None:
        if hook := self._hooks.hooks.after_update:
            shards = self._step.shards[param]
            self._hooks.guarded(hook, shards.param.name, shards.weight)

    def _hooked(self, shards: Shards) -> torch.Tensor | None:
        assert shards.grad is not None
        return self._hooks.direction(shards.param, shards.grad, shards.momentum, shards.group)


def _cautious_factors(
    weights: list[torch.Tensor], updates: list[torch.Tensor], decay: float
) -> list[torch.Tensor]:
    """Return each weight's decay factor: 1 - `decay` where update * weight >= 0, and 1 elsewhere.

    Each operation here is exact, or rounds alike on every shard.
    """
    factors = list(compat.foreach_sign(updates))
    compat.foreach_mul_(factors, weights)
    compat.foreach_sign_(factors)
    compat.foreach_clamp_max_(factors, 0)
    compat.foreach_add_(factors, 1)
    compat.foreach_mul_(factors, -decay)
    compat.foreach_add_(factors, 1)
    return factors
