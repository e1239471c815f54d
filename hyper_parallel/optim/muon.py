"""The Muon optimizer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT

from hyper_parallel._torch_compat import local_tensor
from hyper_parallel.optim.adamw import step_adamw
from hyper_parallel.optim.base import Options, ShardedOptimizer
from hyper_parallel.optim.buffers import Buffers
from hyper_parallel.optim.matrices import Matrices
from hyper_parallel.optim.newton_schulz import JORDAN, Triple
from hyper_parallel.optim.options import MuonHooks, NewtonSchulz, NorMuon, Pipeline, QKClip
from hyper_parallel.optim.params import Param
from hyper_parallel.optim.pipeline import ScheduleRun, Streams
from hyper_parallel.optim.plan import ParamSpec, Schedule, Settings, make_plan
from hyper_parallel.optim.qk_clip import Logits, QKClipper
from hyper_parallel.optim.rules import AdamWRule, MuonRule, Rule
from hyper_parallel.optim.stages import Shards, Stages
from hyper_parallel.optim.state import ADAMW_KEYS, MASTER, MOMENTUM, ROW_MOMENT
from hyper_parallel.platform import Platform
from hyper_parallel.platform.lookup import platform_for

_CACHED_PLANS = 8


@dataclass(frozen=True)
class _MuonOptions(Options):
    newton_schulz: NewtonSchulz
    normuon: NorMuon | None
    hooks: MuonHooks
    qk_clip: Mapping[str, QKClip]
    adamw_betas: tuple[float, float]
    adamw_eps: float


class _BoundPlan(NamedTuple):
    settings: Settings
    schedules: list[Buffers]
    filler: Buffers | None


class Muon(ShardedOptimizer):
    """Momentum, orthogonalised by Newton-Schulz, on plain tensors and on DTensors of any layout.

    Each matrix is orthogonalised once, by one of the ranks that hold it, and the result has the bits
    that one process would get. The positional arguments are those of `torch.optim.Muon`, except that
    `eps` only stands in for a zero norm, and that `ns_coefficients` may also be a list of triples or a
    name ("jordan", "you", "polar_express"), and `adjust_lr_fn` also "spectral".

    Args:
        params: Parameters or groups, usually from `muon_param_groups`. A group with `use_muon=False` is
            stepped with AdamW, by its `betas` and `eps`. A group's `view` is a `MatrixView`.
        adamw_betas, adamw_eps: The defaults of the AdamW groups.
        clip_value, clip_norm: Clip each gradient on its own, in place, before it reaches the momentum.
        master_weights: Keep and update an fp32 copy of each bf16 or fp16 parameter.
        skip_nonfinite: If any gradient has a NaN or inf, all ranks skip the step, and set
            `last_step_skipped`. Costs one read from the device.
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
        momentum: float = 0.95,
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
        qk_clip: Mapping[str, QKClip] | None = None,
        hooks: MuonHooks | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        given = (newton_schulz, NewtonSchulz), (pipeline, Pipeline), (normuon, NorMuon), (hooks, MuonHooks)
        for value, kind in (*given, (qk_clip, Mapping)):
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
            normuon=normuon,
            hooks=hooks or MuonHooks(),
            qk_clip=dict(qk_clip or {}),
            adamw_betas=adamw_betas,
            adamw_eps=adamw_eps,
        )
        MuonRule.of(defaults)
        super().__init__(params, defaults, options, process_group)
        self._qk_clipper()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and not param_group.get("use_muon", True):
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
        rules, active = self._begin_step(lambda: self._qk_clipper().check(logits))
        if self.last_step_skipped:
            return
        by_device: dict[torch.device, dict[int, Shards]] = {}
        for index, param in active.items():
            if isinstance(rule := rules[param.group], MuonRule):
                by_device.setdefault(param.work_device, {})[index] = self._shards(param, rule)
        errors = [self._step_matrices(by_device[device], device) for device in sorted(by_device, key=str)]
        step_adamw(active.values(), rules, self.state, self._pass_elements)
        if self._options.pipeline.free_gradients:
            for param in active.values():
                param.tensor.grad = None
        self._qk_clipper().clip(logits, self.state, self._pass_elements)
        if self._options.hooks != MuonHooks():
            error = next(filter(None, errors), None)
            message = self._step_check.first_message(f"A Muon hook failed with {error!r}." if error else None)
            if message:
                raise error or RuntimeError(f"{message} The step was completed without it.")

    def _shards(self, param: Param, rule: MuonRule) -> Shards:
        state = self.state[param.tensor]
        master, row_moment = (
            local_tensor(state[key]) if key in state else None for key in (MASTER, ROW_MOMENT)
        )
        weight, momentum = local_tensor(param.tensor), local_tensor(state[MOMENTUM])
        return Shards(param, rule, self.param_groups[param.group], weight, momentum, master, row_moment)

    def _step_matrices(self, shards: dict[int, Shards], device: torch.device) -> Exception | None:
        """Returns the first error of a hook."""
        platform = platform_for(device)
        plan = self._plan(shards, device, platform)
        stages = Stages(shards, plan.settings, self._options.hooks, self._options.normuon)
        for index, buffers in enumerate(plan.schedules):
            streams = None
            if buffers.schedule.assignment.lookahead:
                if platform not in self._streams:
                    self._streams[platform] = Streams(platform.new_stream(), platform.new_stream())
                streams = self._streams[platform]
            ScheduleRun(buffers, None if index else plan.filler, stages, platform, streams).run()
        return stages.hook_error

    def _plan(self, shards: dict[int, Shards], device: torch.device, platform: Platform) -> _BoundPlan:
        iterations = {one.param.group: one.rule.iteration for one in shards.values()}
        key = platform, device, tuple(shards), tuple(iterations.values())
        plan = self._plans.pop(key, None) or self._new_plan(shards, device, platform)
        self._plans[key] = plan
        if len(self._plans) > _CACHED_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan

    def _new_plan(self, shards: dict[int, Shards], device: torch.device, platform: Platform) -> _BoundPlan:
        options, meshes = self._options, self._step_check.meshes
        dtype = options.newton_schulz.dtype or platform.capabilities.matmul_dtype
        settings = Settings(
            options.pipeline, options.newton_schulz, dtype, platform.kernels, bool(options.normuon)
        )
        specs = {}
        for index, one in shards.items():
            param = one.param
            matrices, mesh = Matrices(param.layout, param.view), meshes.index(param.ranks)
            specs[index] = ParamSpec(matrices, param.ranks.coordinate, one.rule.iteration, mesh, param.group)
        plan = make_plan(specs, settings)

        def bind(schedule: Schedule) -> Buffers:
            return Buffers(schedule, dtype, device, platform.collectives, meshes[schedule.team.mesh].groups)

        return _BoundPlan(
            settings, list(map(bind, plan.schedules)), bind(plan.filler) if plan.filler else None
        )

    def _qk_clipper(self) -> QKClipper:
        if self._clipper is None:
            self._clipper = QKClipper(self._options.qk_clip, self._params, self._meshes[None])
        return self._clipper

    def _params_changed(self) -> None:
        super()._params_changed()
        self._plans: dict[object, _BoundPlan] = {}
        self._streams: dict[Platform, Streams] = {}
        self._clipper = None

    def _rule(self, group: dict[str, Any]) -> Rule:
        return MuonRule.of(group) if group["use_muon"] else AdamWRule.of(group)

    def _moment_keys(self, group: dict[str, Any]) -> tuple[str, ...]:
        if not group["use_muon"]:
            return ADAMW_KEYS
        return (MOMENTUM, ROW_MOMENT) if self._options.normuon else (MOMENTUM,)

    def _check_param(self, param: Param, group: dict[str, Any]) -> None:
        if group["use_muon"]:
            Matrices(param.layout, param.view)
            if self._options.newton_schulz.compile and param.device.type != "meta":
                platform = platform_for(param.work_device)
                if not platform.capabilities.compile:
                    raise ValueError(
                        f"NewtonSchulz(compile=True) needs a compiler, and {platform.name} has none"
                    )

    def _settings(self, device: torch.device) -> dict[str, str]:
        options, platform = self._options, platform_for(device)
        settings = super()._settings(device)
        del settings["qk_clip"]  # compared layer by layer, where logits are given
        return settings | {
            "hooks": str([name for name, hook in vars(options.hooks).items() if hook]),
            "dtype": str(options.newton_schulz.dtype or platform.capabilities.matmul_dtype),
            "kernels": repr(platform.kernels),
        }
