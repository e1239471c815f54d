"""The options of `sharded_trainer`, and the `TrainingArguments` that it refuses."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hyper_parallel.hsdp import MixedPrecisionPolicy
from hyper_parallel.optim import Muon, muon_param_groups

if TYPE_CHECKING:
    from transformers import TrainingArguments

# Each of these arguments is refused if it is set, for the reason given. The last is TRL's.
_REFUSED = {
    "fsdp": "the model is sharded already. Remove it",
    "fsdp_config": "the model is sharded already. Remove it",
    "deepspeed": "the model is sharded already. Remove it",
    "parallelism_config": "give sharded_trainer `replicate` and `shard` instead",
    "fp16": "losses are not scaled. Use bf16",
    "fp16_full_eval": "it casts the weights permanently. Use bf16, which evaluation obeys too",
    "bf16_full_eval": "it casts the weights permanently. Use bf16, which evaluation obeys too",
    "auto_find_batch_size": "one rank cannot start again alone. Set per_device_train_batch_size",
    "enable_jit_checkpoint": "ranks save together, but see a signal at different steps. Use save_steps",
    "save_on_each_node": "save_pretrained writes on the first rank alone. Use a folder that hosts share",
    "ddp_static_graph": "there is no DDP. Remove it",
    "use_liger_kernel": "its kernels are untested with this sharding. Remove it",
    "activation_offloading": "it takes gathered weights for activations. Use activation_checkpointing",
}
_ADAMW = ("adamw_torch", "adamw_torch_fused")
_TAKE_SHARDS = (*_ADAMW, "sgd", "adagrad", "rmsprop")

_MUON_KEYWORDS = {*inspect.signature(Muon).parameters, *inspect.signature(muon_param_groups).parameters}
_NOT_MUON_OPTIONS = {
    "lr": "Set learning_rate in TrainingArguments",
    "weight_decay": "Set weight_decay in TrainingArguments",
    "adamw_betas": "Set adam_beta1 and adam_beta2 in TrainingArguments",
    "adamw_eps": "Set adam_epsilon in TrainingArguments",
    "eps": "Set adam_epsilon in TrainingArguments",
    "qk_clip": "Trainer gives the optimizer no attention logits",
    "process_group": "The mesh says which ranks share a parameter",
    "params": "Muon takes the parameters of the trainer's model",
    "model": "Give it to the trainer",
}


@dataclass(frozen=True)
class Options:
    """The keywords of `sharded_trainer`."""

    muon: bool
    replicate: int | None
    shard: int | None
    mp_policy: MixedPrecisionPolicy | None
    shard_over_replicas: bool
    muon_options: Mapping[str, Any]

    def __post_init__(self) -> None:
        for name in ("muon", "shard_over_replicas"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
        for name in self.muon_options:
            if name not in _MUON_KEYWORDS:
                raise TypeError(f"{name} is no keyword of sharded_trainer, Muon or muon_param_groups.")
            if name in _NOT_MUON_OPTIONS:
                raise TypeError(f"sharded_trainer does not take {name}. {_NOT_MUON_OPTIONS[name]}.")
            if not self.muon:
                raise TypeError(f"{name} is an option of Muon, but muon=False. Remove one of them.")


def check_arguments(args: TrainingArguments, options: Options) -> None:
    """Raise a `ValueError` that names each argument which a sharded trainer cannot obey."""
    if refusals := [f"{name}: {why}." for name, why in _refusals(args, options)]:
        raise ValueError("\n".join(["sharded_trainer cannot obey these arguments.", *refusals]))


def _refusals(args: TrainingArguments, options: Options) -> Iterator[tuple[str, str]]:
    yield from ((name, why) for name, why in _REFUSED.items() if getattr(args, name, None))
    if not args.accelerator_config.even_batches:
        yield "accelerator_config.even_batches", "every rank needs as many batches. Use dataloader_drop_last"
    if "underflow_overflow" in args.debug:
        yield "debug", "underflow_overflow reads weights that are not gathered. Remove it"
    if getattr(args, "use_vllm", False) and getattr(args, "vllm_mode", None) != "server":
        yield "use_vllm", "an engine in each rank would be sent shards for weights. Set vllm_mode='server'"
    if args.optim_target_modules:
        yield "optim_target_modules", "the optimizers that read it do not take shards. Remove it"
    if options.muon:
        if args.optim not in _ADAMW:
            yield "optim", "the optimizer is Muon. Remove it, or pass muon=False"
        if args.optim_args:
            yield "optim_args", "Muon's options are keywords of sharded_trainer. Move them there"
        if getattr(args, "learning_rate_mapping", None):
            yield "learning_rate_mapping", "only sentence-transformers' optimizer reads it. Pass muon=False"
    elif args.optim not in _TAKE_SHARDS:
        yield "optim", f"only these take shards: {', '.join(_TAKE_SHARDS)}. Choose one"
    yield from _launch_refusals(args)


def _launch_refusals(args: TrainingArguments) -> Iterator[tuple[str, str]]:
    if args.n_gpu > 1:
        yield "n_gpu", "each process drives one device. Start the script with torchrun"
    if args.world_size < int(os.environ.get("WORLD_SIZE", 1)):
        yield "use_cpu", "without it, accelerate gives every CPU rank the same batches. Set use_cpu=True"
    # `accelerate launch` sets these.
    for variable in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_MEGATRON_LM"):
        if os.environ.get(variable, "").lower() == "true":
            yield variable, "the model is sharded already. Start the script with torchrun"
    if args.mixed_precision not in ("no", "bf16") and not args.fp16:
        yield "ACCELERATE_MIXED_PRECISION", "only bf16 is offered. Unset it"
