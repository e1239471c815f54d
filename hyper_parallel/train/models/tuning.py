"""The model as it is trained: with LoRA's adapters, and with frozen weights in their stored dtypes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from math import sqrt
from typing import Any

import torch
from torch import Tensor, nn

from hyper_parallel.hsdp.policies import leave_uncast
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.models.config import LoraConfig
from hyper_parallel.train.models.source import ModelSource
from hyper_parallel.train.models.weights import Weights, build_on_meta
from hyper_parallel.train.ranks.seeds import seed_generators

_WRAPPED = ".base_layer."


def build_model(
    source: ModelSource, compute_dtype: torch.dtype | None, is_as_stored: bool = True
) -> nn.Module:
    """Build the model on the meta device, with LoRA's adapters added and `model.freeze` applied.

    A frozen weight gets the dtype that its file has. Without a file, or unless `is_as_stored`, it gets
    `compute_dtype`. The weights that transformers keeps in fp32 are stored and used in fp32.
    """
    model, config = build_on_meta(source.construct), source.config
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    towers = source.towers(model)
    if config.lora:
        model, towers = _adapted(source, model, config.lora)
        for table in source.grown_tables(model):
            table.requires_grad_()
    for tower in towers:
        tower.requires_grad_(False)
    named = [(base_name(name), p) for name, p in model.named_parameters(remove_duplicate=False)]
    for pattern in config.freeze:
        for _, parameter in _matching(named, pattern, "model.freeze", "parameter"):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError(
            "The model has no trainable parameter." + " See model.freeze." * bool(config.freeze)
        )
    frozen = {
        name: p for name, p in named if name in trainable and not p.requires_grad and p.is_floating_point()
    }
    stored = source.stored_dtypes() if frozen and is_as_stored else {}
    kept = source.kept_in_fp32(compute_dtype)
    for name in dict(model.named_parameters(remove_duplicate=False)):
        if base_name(name) in kept:
            owner, _, attribute = name.rpartition(".")
            leave_uncast(model.get_submodule(owner), attribute)
    for name in frozen.keys() - kept:
        if name in stored or not stored:
            frozen[name].data = frozen[name].data.to(stored.get(name, compute_dtype))
    return model


def base_name(name: str) -> str:
    """Return the name that a tensor has in the model without adapters."""
    return name.replace(_WRAPPED, ".")


def is_adapter(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


def with_adapters(weights: Weights, model: nn.Module, seed: int) -> Weights:
    """Yield the base model's `weights` under their names in `model`, and then newly initialised adapters."""
    names = {base_name(name): name for name in model.state_dict()}
    yield from ((names.get(name, name), weight) for name, weight in weights)
    yield from new_adapters(model, seed)


def new_adapters(model: nn.Module, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Yield initial values for the adapters as peft draws them: A is random, and B is zero."""
    for name, parameter in model.named_parameters():
        if is_adapter(name):
            seed_generators(seed, "adapter", name)
            weight = torch.zeros(parameter.shape, device="cpu")
            yield name, nn.init.kaiming_uniform_(weight, sqrt(5)) if ".lora_A." in name else weight


def _adapted(
    source: ModelSource, model: nn.Module, config: LoraConfig
) -> tuple[nn.Module, list[nn.Parameter]]:
    """Add LoRA adapters. Return the model, and the parameters of its vision and audio encoders, to freeze.

    peft tells which layers it rejects only by raising, so the model is then built again without those.
    """
    rejected: set[str] = set()
    while True:
        towers = source.towers(model)
        chosen = _targets(model, config, towers, rejected)
        try:
            _add_adapters(model, config, chosen)
            return model, towers
        except ValueError as error:
            named = {kind for name in chosen if f"'{(kind := name.rpartition('.')[2])}'" in str(error)}
            if config.targets or not named:
                cause = str(error).strip().partition("\n")[0]
                raise ConfigError(f"model.lora.targets: peft cannot adapt these layers: {cause}") from error
            model, rejected = build_on_meta(source.construct), rejected | named


def _targets(
    model: nn.Module, config: LoraConfig, towers: Sequence[nn.Parameter], rejected: set[str]
) -> dict[str, Any]:
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    untrained = set(map(id, towers))
    # transformers' Conv1D is a linear layer that stores its weight transposed.
    layers = [
        (n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear) or type(m).__name__ == "Conv1D"
    ]
    layers = [(name, layer) for name, layer in layers if id(layer.weight) not in untrained]

    def obstacle(layer: Any) -> str | None:
        if uses[id(layer.weight)] > 1:
            return "shares its weight, so an adapter could not be merged"
        return (
            None if _returns_its_product(layer) else "returns more than its product, so peft cannot adapt it"
        )

    chosen = {
        name: layer
        for pattern in config.targets
        for name, layer in _matching(layers, pattern, "model.lora.targets", "linear layer")
    } or {
        name: layer
        for name, layer in layers
        if any(map(str.isdigit, parts := name.split("."))) and not (parts[-1] in rejected or obstacle(layer))
    }
    for name, layer in chosen.items():
        if reason := obstacle(layer):
            raise ConfigError(f"model.lora.targets: {name} {reason}.")
    if not chosen:
        raise ConfigError("model.lora finds no linear layer in the model's blocks. Set model.lora.targets.")
    return chosen


def _returns_its_product(layer: nn.Module) -> bool:
    """Whether a layer returns just its linear output. Some routers subclass `Linear`, and return more."""
    if not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward:
        return True
    try:
        return layer(layer.weight.new_empty(2, 3, layer.in_features)).shape == (2, 3, layer.out_features)
    except Exception:
        return False


def _add_adapters(model: Any, config: LoraConfig, chosen: dict[str, Any]) -> None:
    try:
        import peft
    except ImportError:
        raise ConfigError("model.lora needs peft: pip install peft") from None
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        lora_dropout=config.dropout,
        target_modules=list(chosen),
        fan_in_fan_out=not all(isinstance(layer, nn.Linear) for layer in chosen.values()),
    )
    peft.inject_adapter_in_model(settings, model, low_cpu_mem_usage=True)


def _matching(named: Sequence[tuple[str, Any]], pattern: str, key: str, kind: str) -> list[tuple[str, Any]]:
    """Select the items whose dotted name contains `pattern`, such as `q_proj` or `layers.*.mlp`, or raise."""
    found = [(name, item) for name, item in named if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
    if not found:
        some = ", ".join(name for name, _ in named[:3])
        raise ConfigError(f"{key}: `{pattern}` matches no {kind}. Their names are like: {some}.")
    return found
