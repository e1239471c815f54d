"""Sending a sharded model's weights to TRL's vLLM server, whole and with LoRA merged."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import torch
from torch import nn

from hyper_parallel._torch_compat import dtype_name
from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.hsdp.whole import Named, by_unit, whole_tensors
from hyper_parallel.integrations.huggingface.twin import plain_twin
from hyper_parallel.platform import Platform, Stream

_WRAPPERS = (".base_layer", ".modules_to_save.default")


def check_engine(trainer: Any, model: nn.Module) -> None:
    """Raise unless the vLLM server can be sent exactly the model that is trained."""
    if not hasattr(getattr(trainer, "vllm_generation", None), "sync_weights"):
        raise ValueError(
            f"use_vllm: {type(trainer).__name__} sends weights in a way of its own, and would send shards. "
            "Remove it, or use a trainer with `vllm_generation`, such as GRPOTrainer."
        )
    if any(
        getattr(each, "trainable_token_indices", None) for each in getattr(model, "peft_config", {}).values()
    ):
        raise ValueError("use_vllm: trainable_token_indices cannot be merged for vLLM. Use modules_to_save.")
    uses = Counter(id(param) for _, param in model.named_parameters(remove_duplicate=False))
    for name, layer in _lora_layers(model).items():
        if any(uses[id(param)] > 1 for param in layer.get_base_layer().parameters()):
            raise ValueError(
                f"use_vllm: {name} has LoRA on a tied weight, which vLLM holds once for both its uses. "
                "Remove it from target_modules."
            )


def send_weights(generation: Any, model: nn.Module, platform: Platform, agreement: Agreement) -> None:
    """Do what TRL's `sync_weights` does in server mode. The first rank alone talks to the server."""
    state = model.state_dict(keep_vars=True)
    names = _engine_names(model, state)
    with (
        agreement.all_or_none("sending the weights to vLLM"),
        closing(whole_tensors(model, by_unit(model, state), to_rank=0)) as wholes,
    ):
        if generation.accelerator.is_main_process:
            sent = [(name, state[key]) for key, name in names.items()]
            metadata = [(name, dtype_name(each.dtype), [*each.shape]) for name, each in sent]
            tensors = ((names[key], tensor) for key, tensor in _merged(model, state, wholes) if key in names)
            generation.vllm_client.update_named_params(
                metadata, _from_stream(platform.current_stream(), tensors, platform)
            )
            generation.vllm_client.reset_prefix_cache()


def _engine_names(model: nn.Module, state: Mapping[str, Any]) -> dict[str, str]:
    """Map each parameter's `state_dict` key to the name that vLLM knows. A tied one is listed once."""
    unsent, names = set(map(id, model.parameters())), {}
    for key, tensor in state.items():
        name = key
        if hasattr(model, "peft_config"):
            name = name.removeprefix("base_model.model.")
            for wrapper in _WRAPPERS:
                name = name.replace(wrapper, "")
            if any(part in name for part in (".lora_", ".original_module.", ".modules_to_save.")):
                continue
        if id(tensor) in unsent:
            unsent.remove(id(tensor))
            names[key] = name
    return names


def _merged(model: nn.Module, state: Mapping[str, Any], wholes: Iterator[Named]) -> Iterator[Named]:
    """Yield the full tensors `wholes` with LoRA merged in. Each layer's tensors must come consecutively."""
    layers = {id(next(iter(layer.state_dict(keep_vars=True).values()))): layer for layer in _outermost(model)}
    for key, whole in wholes:
        if (layer := layers.get(id(state[key]))) is None:
            yield key, whole
            continue
        own = dict([(key, whole), *(next(wholes) for _ in range(len(layer.state_dict()) - 1))])
        copied = plain_twin(layer, {id(state[name]): tensor for name, tensor in own.items()})
        with torch.no_grad():
            for each in _lora_layers(copied).values():
                each.merge()
        pairs = zip(layer.parameters(), copied.parameters(), strict=True)
        merged = {id(shard): param.data for shard, param in pairs}
        yield from ((name, merged.get(id(state[name]), tensor)) for name, tensor in own.items())


def _lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if hasattr(each, "lora_A")}


def _outermost(model: nn.Module) -> list[nn.Module]:
    """List the LoRA layers that no other wraps. peft nests them to adapt several stacks of experts."""
    layers = _lora_layers(model).values()
    wrapped = {layer.base_layer for layer in layers}
    return [layer for layer in layers if layer not in wrapped]


def _from_stream(own: Stream, tensors: Iterator[Named], platform: Platform) -> Iterator[Named]:
    """Yield `tensors`, made on the stream `own` and copied on the caller's, since vLLM alternates streams."""
    while True:
        with platform.stream(own):
            pair = next(tensors, None)
        if pair is None:
            return
        callers = platform.current_stream()
        callers.wait_stream(own)
        pair = pair[0], pair[1].clone()
        own.wait_stream(callers)
        yield pair
