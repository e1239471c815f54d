"""The `optimizer` section, and the optimizer that it describes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    FiniteFloat,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from torch import nn

from hyper_parallel.optim import (
    AdamW,
    Dion2,
    MatrixView,
    Muon,
    NewtonSchulz,
    NorMuon,
    Pipeline,
    QKClip,
    get_optimizer,
    muon_param_groups,
)
from hyper_parallel.optim.groups.roles import VERSION
from hyper_parallel.optim.muon.coefficients import NAMED, Iteration
from hyper_parallel.optim.muon.dion3 import rule_for
from hyper_parallel.optim.muon.rule import Rule
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.settings.options import section_of
from hyper_parallel.train.settings.section import (
    BelowOne,
    Conflict,
    Items,
    NonNegative,
    Positive,
    Section,
    Size,
    inline,
    switched,
)

_Triple = tuple[FiniteFloat, FiniteFloat, FiniteFloat]
NewtonSchulzConfig: Any = section_of(NewtonSchulz)
PipelineConfig: Any = section_of(Pipeline)
Dion2Config: Any = section_of(Dion2)


class ViewConfig(Section):
    split: Items[Size] = ()
    transposed: bool = False


class OptimizerConfig(Section):
    name: Literal["muon", "adamw"] = "muon"
    """`muon` steps the hidden matrices with Muon and the rest with AdamW."""
    lr: NonNegative = 3e-3
    """The peak learning rate."""
    adamw_lr: NonNegative | None = None
    """Under Muon, the peak learning rate of what AdamW and Sinkhorn step. By default `lr`."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay. Norms and biases have none."""
    betas: Annotated[tuple[BelowOne, BelowOne], BeforeValidator(inline)] = (0.9, 0.95)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    clip_value: Positive | None = None
    """Clamp each gradient entry to this size."""
    clip_norm: Positive | None = None
    """Clip each gradient to this norm, on its own. See also `train.max_grad_norm`."""
    momentum: BelowOne = 0.95
    """Muon's momentum."""
    nesterov: bool = True
    """Use Nesterov momentum in Muon."""
    ns_steps: Size = 5
    """Newton–Schulz steps."""
    ns_coefficients: Annotated[Any, BeforeValidator(inline)] = "jordan"
    """`jordan`, `you`, `polar_express`, `cubic5`, `deepseek_v4` (with `ns_steps: 10`), one triple
    `[a, b, c]`, or a list of triples."""
    adjust_lr_fn: Literal["match_rms_adamw", "original", "spectral"] = "match_rms_adamw"
    """How the update is scaled by the matrix's shape. The default lets Muon share AdamW's learning rate."""
    muon_params: Items[str] = ()
    """Patterns of parameter names to give to Muon, such as `lm_head.*`."""
    adamw_params: Items[str] = ()
    """Patterns of parameter names to give to AdamW."""
    sinkhorn: Items[str] = ()
    """Patterns of the embeddings and heads to step with Sinkhorn, which keeps half of AdamW's state."""
    views: Annotated[dict[str, ViewConfig], BeforeValidator(inline)] = {}
    """Fused or transposed matrices by name pattern, as `{"*.qkv.weight": {split: [64, 16, 16]}}`."""
    per_head: bool = False
    """Orthogonalise each attention head's rows of Q, K and V on their own."""
    cautious_decay: bool = False
    """Decay only those weights of the matrices that the update moves towards zero."""
    dion2: Annotated[Dion2Config | None, BeforeValidator(switched)] = None
    """`true`, or any of the keys below, updates only some rows of each matrix in a step (Dion2)."""
    normuon: bool = False
    """Divide each row of Muon's update by its running RMS (NorMuon). With `dion2`, that is Dion3."""
    normuon_beta: BelowOne = NorMuon.beta
    """The decay rate of NorMuon's running mean."""
    qk_clip: Positive | None = None
    """QK-clip's threshold, usually 100: a head whose largest attention logit passes it is scaled back."""
    newton_schulz: NewtonSchulzConfig = NewtonSchulzConfig()
    pipeline: PipelineConfig = PipelineConfig()

    @field_validator("ns_coefficients")
    @classmethod
    def _name_or_triples(cls, given: Any) -> Any:
        if given in tuple(NAMED):
            return str(given)
        try:
            return TypeAdapter(_Triple | Annotated[list[_Triple], Field(min_length=1)]).validate_python(given)
        except ValidationError:
            raise ValueError(f"must be {', '.join(NAMED)}, [a, b, c] or a list of triples") from None

    @model_validator(mode="after")
    def _check(self) -> OptimizerConfig:
        for key in ("qk_clip", "normuon", "per_head", "cautious_decay", "dion2", "sinkhorn"):
            if getattr(self, key) and self.name != "muon":
                raise Conflict(key, f"optimizer.{key} needs optimizer.name=muon.")
        for key in ("nesterov",) if self.sinkhorn else ("momentum", "nesterov"):
            if self.dion2 and getattr(self, key) != OptimizerConfig.model_fields[key].default:
                raise Conflict(key, f"optimizer.dion2 has no use for optimizer.{key}. Remove one of the two.")
        try:
            if self.name == "muon":
                _ = self.iteration
        except ValueError as error:
            raise Conflict("ns_steps", f"optimizer: {error}") from None
        return self

    @property
    def iteration(self) -> Iteration:
        return Iteration.parse(self.ns_coefficients, self.ns_steps, Iteration.eps)

    @property
    def rule(self) -> Rule:
        arguments = optimizer_arguments(self)
        return rule_for(arguments["normuon"], arguments["dion2"])


def parameter_groups(
    model: nn.Module, config: OptimizerConfig, version: int = VERSION
) -> list[dict[str, Any]]:
    """Sort the parameters into groups for Muon and AdamW. The model may be unsharded and on meta."""
    views = {name: MatrixView(split=v.split, transposed=v.transposed) for name, v in config.views.items()}
    try:
        groups = muon_param_groups(
            model,
            muon=config.muon_params,
            adamw=config.adamw_params,
            sinkhorn=config.sinkhorn,
            views=views,
            adjust_lr_fn=config.adjust_lr_fn,
            per_head=config.per_head,
            version=version,
        )
    except ValueError as error:
        raise ConfigError(f"optimizer: {error}") from error
    if config.name == "muon" and config.adamw_lr is not None:
        groups = [group if group["use_muon"] else {**group, "lr": config.adamw_lr} for group in groups]
    return groups


def optimizer_arguments(config: OptimizerConfig) -> dict[str, Any]:
    """Return the keyword arguments for the class that `get_optimizer(config.name)` gives."""
    shared = config.model_dump(include={"lr", "weight_decay", "clip_value", "clip_norm"})
    if config.name == "adamw":
        return shared | {"betas": config.betas, "eps": config.eps}
    return shared | {
        "momentum": config.momentum,
        "nesterov": config.nesterov,
        "ns_steps": config.ns_steps,
        "ns_coefficients": config.ns_coefficients,
        "adamw_betas": config.betas,
        "adamw_eps": config.eps,
        "newton_schulz": config.newton_schulz.build(),
        "pipeline": config.pipeline.build(),
        "normuon": NorMuon(beta=config.normuon_beta) if config.normuon else None,
        "dion2": config.dion2.build() if config.dion2 else None,
        "cautious_decay": config.cautious_decay,
    }


def build_optimizer(
    model: nn.Module,
    config: OptimizerConfig,
    qk_clip: Mapping[str, QKClip] | None = None,
    version: int = VERSION,
) -> Muon | AdamW:
    arguments = optimizer_arguments(config)
    if qk_clip:
        arguments["qk_clip"] = qk_clip
    try:
        return get_optimizer(config.name)(parameter_groups(model, config, version), **arguments)
    except ValueError as error:
        raise ConfigError(f"optimizer: {error}") from error
