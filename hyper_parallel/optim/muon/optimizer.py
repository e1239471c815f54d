"""The Muon optimizer."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT

from hyper_parallel._torch_compat import local_tensor
from hyper_parallel.optim.adamw import step_adamw
from hyper_parallel.optim.base import Options, ShardedOptimizer
from hyper_parallel.optim.hyperparameters import AdamWHyperparameters, Hyperparameters
from hyper_parallel.optim.matrices import check_table
from hyper_parallel.optim.muon.coefficients import JORDAN, Triple
from hyper_parallel.optim.muon.dion2 import Dion2
from hyper_parallel.optim.muon.dion3 import rule_for
from hyper_parallel.optim.muon.hooks import HookCalls, MuonHooks
from hyper_parallel.optim.muon.newton_schulz import NewtonSchulz, Orthogonalizer
from hyper_parallel.optim.muon.normuon import NorMuon
from hyper_parallel.optim.muon.qk_clip import Logits, QKClip, QKClipper, with_replacements
from hyper_parallel.optim.muon.rule import (
    MOMENTUM,
    MuonHyperparameters,
    Rule,
    RuleFunction,
    RuleWork,
    Shards,
    Step,
    row_state_keys,
)
from hyper_parallel.optim.muon.sinkhorn import SinkhornHyperparameters, Table, step_sinkhorn
from hyper_parallel.optim.params import Param
from hyper_parallel.optim.redistribute import ParamSpec, Pipeline
from hyper_parallel.optim.redistribute.runner import Runner
from hyper_parallel.optim.state import ADAMW_KEYS, MASTER
from hyper_parallel.platform import Kernels
from hyper_parallel.platform.lookup import platform_for

_MOMENTUM = 0.95


@dataclass(frozen=True)
class _MuonOptions(Options):
    newton_schulz: NewtonSchulz
    rule: Rule
    own_rule: Rule | None
    cautious_decay: bool
    hooks: MuonHooks
    qk_clip: Mapping[str, QKClip]
    adamw_betas: tuple[float, float]
    adamw_eps: float


class Muon(ShardedOptimizer):
    """The Muon optimizer (momentum, orthogonalised by Newton-Schulz) for plain tensors and any DTensors.

    Each matrix is orthogonalised once, by one of the ranks that hold it, and the result has the bits
    that one process would get. The positional arguments are those of `torch.optim.Muon`, except that
    `eps` only replaces a norm under 1e-14, and that `ns_coefficients` may also be a list of triples or a
    name ("jordan", "you", "polar_express", "deepseek_v4", "cubic5"), and
    `adjust_lr_fn` also "spectral".

    Args:
        params: Parameters or groups, usually from `muon_param_groups`. A group with `use_muon=False` is
            stepped with AdamW, by its `betas` and `eps`, and one with `sinkhorn=True` by that rule.
            A group's `view` is a `MatrixView`.
        adamw_betas, adamw_eps: The defaults of the AdamW groups.
        clip_value, clip_norm: Clip each gradient on its own, in place, before it reaches the momentum.
        master_weights: Keep and update an fp32 copy of each bf16 or fp16 parameter.
        skip_nonfinite: If any gradient has a NaN or inf, all ranks skip the step, and set
            `last_step_skipped`. Costs one read from the device.
        normuon, dion2: Another update rule. Both together are Dion3.
        rule: Your own subclass of `Rule`, whose `orthogonalize` takes the place of Newton-Schulz.
        cautious_decay: Decay only those weights of the matrices that the update moves towards zero.
        qk_clip: The attention layers, under the names that `step(qk_logits=...)` uses.
        process_group: The ranks that replicate the plain tensors (DDP), and so can share their work.
    """

    _options: _MuonOptions
    _clipper: QKClipper | None

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = _MOMENTUM,
        nesterov: bool = True,
        ns_coefficients: Triple | Sequence[Triple] | str = JORDAN,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        master_weights: bool = False,
        skip_nonfinite: bool = False,
        newton_schulz: NewtonSchulz | None = None,
        pipeline: Pipeline | None = None,
        normuon: NorMuon | None = None,
        dion2: Dion2 | None = None,
        rule: Rule | None = None,
        cautious_decay: bool = False,
        qk_clip: Mapping[str, QKClip] | None = None,
        hooks: MuonHooks | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        given = (newton_schulz, NewtonSchulz), (pipeline, Pipeline), (normuon, NorMuon), (hooks, MuonHooks)
        for value, kind in (*given, (dion2, Dion2), (rule, Rule), (cautious_decay, bool), (qk_clip, Mapping)):
            if value is not None and not isinstance(value, kind):
                raise TypeError(f"Muon expected a {kind.__name__} or None, but got {value!r}.")
        defaults = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            clip_value=clip_value,
            clip_norm=clip_norm,
            use_muon=True,
        )
        options = _MuonOptions(
            master_weights=master_weights,
            skip_nonfinite=skip_nonfinite,
            pipeline=pipeline or Pipeline(),
            newton_schulz=newton_schulz or NewtonSchulz(),
            rule=rule_for(normuon, dion2),
            own_rule=_own_rule(rule, normuon, dion2),
            cautious_decay=cautious_decay,
            hooks=hooks or MuonHooks(),
            qk_clip=dict(qk_clip or {}),
            adamw_betas=adamw_betas,
            adamw_eps=adamw_eps,
        )
        MuonHyperparameters.of(defaults)
        super().__init__(params, defaults, options, process_group)
        self._qk_clipper()
        has_tables = any(group.get("sinkhorn") for group in self.param_groups)
        if dion2 and (not nesterov or (momentum != _MOMENTUM and not has_tables)):
            warnings.warn(
                "Dion2 has no momentum or nesterov. Set Dion2(decay=...) in their place.", stacklevel=2
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and param_group.get("sinkhorn"):
            for key, value in {"use_muon": False, "weight_decay": 0.0, "nesterov": True}.items():
                param_group.setdefault(key, value)
        elif isinstance(param_group, dict) and not param_group.get("use_muon", True):
            param_group.setdefault("betas", self._options.adamw_betas)
            param_group.setdefault("eps", self._options.adamw_eps)
        super().add_param_group(param_group)

    def step(
        self, closure: Callable[[], Any] | None = None, *, qk_logits: Mapping[str, Logits] | None = None
    ) -> Any:
        """Update every parameter that has a gradient, and return the closure's loss.

        `qk_logits` gives, for any of the layers in `qk_clip`, each head's largest attention logit on this
        rank: a 1-D tensor or DTensor, or a pair of such a tensor and the indices of its heads.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            self._step({} if qk_logits is None else qk_logits)
        return loss

    def _step(self, logits: Mapping[str, Logits]) -> None:
        hypers, active = self._begin_step(lambda: self._qk_clipper().check(logits))
        if self.last_step_skipped:
            return self._free_gradients(self._params)
        by_device: dict[torch.device, dict[int, Shards]] = {}
        for index, param in active.items():
            if isinstance(hyper := hypers[param.group], MuonHyperparameters):
                by_device.setdefault(param.work_device, {})[index] = self._shards(param, hyper)
        hooks = HookCalls(self._options.hooks)
        for device in sorted(by_device, key=str):
            self._step_matrices(by_device.pop(device), device, hooks)
        self._step_tables(active.values(), hypers)
        step_adamw(active.values(), hypers, self.state, self._pass_elements)
        self._free_gradients(active.values())
        self._qk_clipper().clip(logits, self.state, self._pass_elements)
        may_fail = self._options.hooks != MuonHooks() or self._options.own_rule is not None
        if may_fail and (message := self._step_check.first_message(hooks.failure)):
            raise hooks.error or RuntimeError(message)

    def _free_gradients(self, params: Iterable[Param]) -> None:
        for param in params if self._options.pipeline.free_gradients else ():
            param.tensor.grad = None

    def _step_tables(self, params: Iterable[Param], hypers: list[Hyperparameters]) -> None:
        alike: dict[tuple[int, str], list[Table]] = {}
        for param in params:
            if isinstance(hyper := hypers[param.group], SinkhornHyperparameters):
                table = Table(param, hyper, self.state[param.tensor], self._pass_elements(param.device))
                where = self._step_check.meshes.index(param.ranks), str(param.work_device)
                alike.setdefault(where, []).append(table)
        for where in sorted(alike):
            step_sinkhorn(alike[where])

    def _shards(self, param: Param, hyper: MuonHyperparameters) -> Shards:
        state, group = self.state[param.tensor], self.param_groups[param.group]
        weight, momentum = local_tensor(param.tensor), local_tensor(state[MOMENTUM])
        master = local_tensor(state[MASTER]) if MASTER in state else None
        return Shards(param, hyper, group, state, weight, param.local_grad, momentum, master)

    def _step_matrices(self, shards: dict[int, Shards], device: torch.device, hooks: HookCalls) -> None:
        options, platform, meshes = self._options, platform_for(device), self._step_check.meshes
        orthogonalizer = Orthogonalizer.on(platform, options.newton_schulz)
        if self._step_check.any_lacks_kernel and (optional := platform.kernels.optional_products):
            # All ranks go without the kernel, or their plans and bits would differ.
            orthogonalizer = replace(orthogonalizer, kernels=optional.without_it)
        if (where := (orthogonalizer.kernels, device)) not in self._runners:
            settings, groups = orthogonalizer.settings(options.pipeline), [mesh.groups for mesh in meshes]
            self._runners[where] = Runner(settings, groups, platform, device)

        def spec(one: Shards) -> ParamSpec:
            param, work = one.param, RuleWork(options.rule, one.hyper.iteration, orthogonalizer)
            return ParamSpec(
                param.matrices, work, param.ranks.coordinate, meshes.index(param.ranks), param.group
            )

        frees = options.pipeline.free_gradients
        step = Step(shards, orthogonalizer, hooks, options.cautious_decay, frees, options.own_rule)
        iterations = {one.param.group: one.hyper.iteration for one in shards.values()}
        self._runners[where].run(
            RuleFunction(options.rule, step),
            key=(tuple(shards), tuple(iterations.values())),
            specs=lambda: {index: spec(one) for index, one in shards.items()},
            offloaded={index for index, one in shards.items() if one.param.is_offloaded},
        )

    def _lacks_kernel(self) -> bool:
        devices = {param.work_device for param in self._params if self.param_groups[param.group]["use_muon"]}
        optional = [platform_for(each).kernels.optional_products for each in devices if each.type != "meta"]
        return any(kernel and kernel.is_on and kernel.obstacle() for kernel in optional)

    def _qk_clipper(self) -> QKClipper:
        if self._clipper is None:
            self._clipper = QKClipper(self._options.qk_clip, self._params, self._meshes[None])
        return self._clipper

    def _params_changed(self) -> None:
        super()._params_changed()
        self._runners: dict[tuple[Kernels, torch.device], Runner] = {}
        self._clipper = None

    def _params_replaced(self, replacements: Mapping[torch.Tensor, torch.Tensor]) -> None:
        layers = {
            name: with_replacements(layer, replacements) for name, layer in self._options.qk_clip.items()
        }
        self._options = replace(self._options, qk_clip=layers)

    def _hyperparameters(self, group: dict[str, Any]) -> Hyperparameters:
        if group.get("sinkhorn"):
            return SinkhornHyperparameters.of(group)
        return MuonHyperparameters.of(group) if group["use_muon"] else AdamWHyperparameters.of(group)

    def _moment_keys(self, group: dict[str, Any]) -> tuple[str, ...]:
        return (MOMENTUM,) if group["use_muon"] or group.get("sinkhorn") else ADAMW_KEYS

    def _row_keys(self, group: dict[str, Any]) -> tuple[str, ...]:
        return row_state_keys(self._options.rule) if group["use_muon"] else ()

    def _check_param(self, param: Param, group: dict[str, Any]) -> None:
        if group.get("sinkhorn"):
            check_table(param.shape, param.view)
        if group["use_muon"]:
            _ = param.matrices
            if self._options.newton_schulz.compile and param.device.type != "meta":
                platform = platform_for(param.work_device)
                if not platform.capabilities.compile:
                    raise ValueError(
                        f"NewtonSchulz(compile=True) needs a compiler, and {platform.name} has none. Pass "
                        "compile=False."
                    )

    def _settings(self, device: torch.device) -> dict[str, str]:
        options, platform = self._options, platform_for(device)
        settings = super()._settings(device)
        del settings["qk_clip"]  # compared layer by layer, where logits are given
        return settings | {
            "rule": _described(options.rule),
            "own_rule": _described(options.own_rule),
            "hooks": str([name for name, hook in vars(options.hooks).items() if hook]),
            "dtype": str(Orthogonalizer.on(platform, options.newton_schulz).dtype),
            "kernels": repr(platform.kernels),
        }


def _own_rule(rule: Rule | None, *built_in: Rule | None) -> Rule | None:
    """Return the user's rule: the one that overrides `orthogonalize`, or None if none does."""
    if isinstance(rule, NorMuon | Dion2):
        raise TypeError(
            f"Pass {rule!r} as {'normuon' if isinstance(rule, NorMuon) else 'dion2'}=, not as rule=."
        )
    own = [each for each in (rule, *built_in) if each is not None and _overrides(each)]
    if len(own) > 1:
        raise ValueError(
            "Only one of rule, normuon and dion2 may override orthogonalize. Muon was given several "
            "objects with an orthogonalize method of their own, and can call only one. Keep the method in "
            "one of them."
        )
    if rule is not None and type(rule) is not Rule and not _overrides(rule):
        raise TypeError(
            f"The rule {type(rule).__name__} changes nothing, since it does not override orthogonalize. "
            "Give it a method orthogonalize(self, matrices)."
        )
    return own[0] if own else None


def _overrides(rule: Rule) -> bool:
    return getattr(rule.orthogonalize, "__func__", None) is not Rule.orthogonalize


def _described(rule: Rule | None) -> str:
    """Describe a rule for comparison between ranks: its class, and a dataclass's plain fields.

    Any other repr may hold an address, which would differ.
    """
    names: list[str] = [each.name for each in fields(rule) if each.compare] if is_dataclass(rule) else []
    values = {name: getattr(rule, name, None) for name in names}
    plain = {name: value for name, value in values.items() if isinstance(value, int | float | str | NorMuon)}
    return f"{type(rule).__qualname__} {plain}"
