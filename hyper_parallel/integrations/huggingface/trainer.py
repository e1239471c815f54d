"""Overrides of the methods of `Trainer` that assume that every rank holds whole weights."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_utils import has_length

from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.hsdp import FSDPModule
from hyper_parallel.hsdp.init import find_blocks
from hyper_parallel.hsdp.whole import load_whole_weights, whole_tensors
from hyper_parallel.integrations.huggingface import checkpoint, engine, sharding
from hyper_parallel.integrations.huggingface.arguments import Options, check_arguments
from hyper_parallel.integrations.huggingface.callbacks import on_whole_weights
from hyper_parallel.integrations.huggingface.weight_files import (
    WeightFiles,
    saves_only_adapters,
    saves_plainly,
)
from hyper_parallel.optim import Muon, MuonFactory
from hyper_parallel.optim.clipping import clip_grad_norm_
from hyper_parallel.optim.muon.factory import as_saved
from hyper_parallel.platform.lookup import platform_for

_TESTED_RELEASE = "5.27"


class ShardedTrainer(Trainer):
    """A `Trainer` that shards with HSDP. Gradients are averaged as in DDP, so loss scaling is unchanged."""

    _sharding_options: ClassVar[Options]
    _root: Any = None
    """The sharded model, without torch.compile's wrapper."""
    _saved_groups: Sequence[dict[str, Any]] = ()
    """The optimizer's parameter groups in the checkpoint that training resumes from."""

    # Setting up

    def create_accelerator_and_postprocess(self) -> None:
        """Check the arguments and make the mesh, in the first method that sees a subclass's final `args`."""
        options = self._sharding_options
        check_arguments(self.args, options)
        super().create_accelerator_and_postprocess()
        self._platform = platform_for(self.args.device)
        self._mesh = self._platform.init_mesh(options.replicate, options.shard, timeout=self.args.ddp_timeout)
        self._agreement = Agreement(self._mesh.get_all_groups(), "sharded_trainer")

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Keep the model on the CPU, unless it must run before it is sharded, so only shards must fit."""
        if self.args.place_model_on_device or getattr(self.args, "precompute_ref_log_probs", False):
            super()._move_model_to_device(model, device)

    def _shard_models(self) -> None:
        """Shard the model and TRL's reference model, unless they are sharded already."""
        options, cap = self._sharding_options, self.args.ddp_bucket_cap_mb
        models = [
            self.accelerator.unwrap_model(model, keep_torch_compile=False)
            for model in (self.model, getattr(self, "ref_model", None))
            if isinstance(model, nn.Module)
        ]
        if models[0] is self._root:
            return
        with self._agreement.all_or_none("sharded_trainer", ValueError):
            self._check_what_was_given(models)
        if vars(models[0]).get("_is_accelerate_prepared") is True:
            # An earlier trainer left this mark, and accelerate would then skip bf16 and torch_compile.
            vars(models[0])["_is_accelerate_prepared"] = False
        mesh = self._mesh
        for model in models:
            if not isinstance(model, FSDPModule):
                sharding.shard_model(
                    model,
                    self._blocks_of(model),
                    self._platform,
                    mesh,
                    self._agreement,
                    options.mp_policy,
                    under_bf16_autocast=self.args.mixed_precision == "bf16",
                    bucket_bytes=None if cap is None else int(cap * 2**20),
                    # The reference model has no optimizer, and would cross the network in each forward.
                    shard_over_replicas=options.shard_over_replicas and model is models[0],
                )
            # TRL's sync_ref_model mixes the two models' shards, so they need one mesh.
            mesh = next(model.parameters()).device_mesh
        self._root = models[0]
        self._buffer_names = list(sharding.saved_buffers(self._root))
        if getattr(self.args, "use_vllm", False):
            generation = vars(self)["vllm_generation"]
            generation.sync_weights = partial(
                engine.send_weights, generation, self._root, self._platform, self._agreement
            )

    def _blocks_of(self, model: nn.Module) -> list[nn.Module]:
        """List the modules to call `fully_shard` on, innermost first."""
        return find_blocks(model)

    def _check_what_was_given(self, models: list[nn.Module]) -> None:
        options, is_sharded = self._sharding_options, isinstance(models[0], FSDPModule)
        for model in models:
            sharding.check_model(model)
        if getattr(self.args, "use_vllm", False):
            engine.check_engine(self, models[0])
        if options.muon and (self.optimizer or self.optimizer_cls_and_kwargs):
            given = "optimizers" if self.optimizer else "optimizer_cls_and_kwargs"
            raise ValueError(f"{given} would take Muon's place. Remove it, or pass muon=False.")
        if self.optimizer and not is_sharded:
            raise ValueError(
                "The optimizer in `optimizers` holds the parameters that sharding replaces. "
                "Pass optimizer_cls_and_kwargs instead, or override create_optimizer."
            )
        settings = options.replicate, options.shard, options.mp_policy, self.args.ddp_bucket_cap_mb
        if is_sharded and (options.shard_over_replicas or any(setting is not None for setting in settings)):
            raise ValueError(
                "The model is sharded already. Remove replicate, shard, shard_over_replicas, mp_policy and "
                "ddp_bucket_cap_mb."
            )

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is not None or not self._sharding_options.muon:
            return super().create_optimizer(model)
        # A parameter decays if both Trainer and muon_param_groups let it.
        named, decaying = dict(self._root.named_parameters()), set(self.get_decay_parameter_names(self._root))
        groups: list[dict[str, Any]] = [
            {"params": [param for name, param in named.items() if name in decaying]},
            {"params": [param for name, param in named.items() if name not in decaying], "weight_decay": 0.0},
        ]
        options = self._sharding_options.muon_options
        if self._saved_groups:
            # The scheduler is made for these groups, so loading the state could not change their number.
            options = as_saved(self._root, options, self._saved_groups)
        self.optimizer: Any = MuonFactory(self._root, **options)(
            groups,
            lr=self.args.learning_rate,
            weight_decay=self.args.weight_decay,
            betas=(self.args.adam_beta1, self.args.adam_beta2),
            eps=self.args.adam_epsilon,
        )
        return self.optimizer

    # Training

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        # Trainer leaves the argument of this name for the script to pass on.
        if resume_from_checkpoint is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        with on_whole_weights(self.callback_handler.callbacks):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "A sharded trainer has no hyperparameter_search. Start a job for each trial."
        )

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._shard_models()  # model_init may have made a new one
        # This adds autocast and compilation, but no DDP. accelerate prepares no model twice.
        self.model_wrapped: nn.Module = self.accelerator.prepare_model(
            self.model_wrapped, evaluation_mode=True
        )
        prepared = super()._prepare_for_training(*args, **kwargs)
        if self._sharding_options.muon and not isinstance(self.optimizer.optimizer, Muon):
            raise ValueError(f"{type(self).__name__} makes an optimizer of its own. Pass muon=False.")
        return prepared

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # Unlike DDP's no_sync, this keeps the accumulating gradients sharded.
        ends_step = self.accelerator.sync_gradients
        each_batch = self.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        self._root.set_requires_all_reduce(ends_step or each_batch)
        loss = super().training_step(*args, **kwargs)
        if ends_step and self.args.ddp_broadcast_buffers is not False:
            sharding.copy_from_first_rank(map(self._root.get_buffer, self._buffer_names), self._platform)
        return loss

    def _clip_grad_norm(self, model: nn.Module) -> torch.Tensor:
        return clip_grad_norm_(model.parameters(), self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: torch.Tensor | None = None) -> torch.Tensor:
        return clip_grad_norm_(model.parameters(), torch.inf) if grad_norm is None else grad_norm

    # Saving. All ranks gather, the first one writes, and all wait for it.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._agreement.meet("save_model", doing="save_model, which every rank must call")
        folder = output_dir or self.args.output_dir
        is_plain = type(self)._save is Trainer._save and saves_plainly(self._root)
        with self._agreement.all_or_none("save_model"):
            if self.accelerator.unwrap_model(self.model, keep_torch_compile=False) is not self._root:
                _check_is_whole(self.model)
                if self.args.should_save:
                    self._save(folder)
            elif is_plain and (files := WeightFiles(self._root)).go_unit_by_unit:
                with closing(whole_tensors(self._root, files.units, to_rank=0)) as wholes:
                    if self.args.should_save:
                        self._save(folder, state_dict={})
                        files.write(Path(folder), wholes)
            elif (weights := checkpoint.mapped_weights(self._root, Path(folder))) is not None:
                self._save(folder, state_dict=weights)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        shards = self.optimizer.state_dict()
        with self._agreement.all_or_none("saving the optimizer"):
            if state := checkpoint.mapped_optimizer_state(self._root, shards, Path(output_dir)):
                torch.save(state, Path(output_dir, OPTIMIZER_NAME))
                torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self._agreement.meet("the end of a checkpoint")

    # Loading. Each rank reads its own shards.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._shard_models()  # model_init may have made a new one
        if self.optimizer is None and self._sharding_options.muon:
            with self._agreement.all_or_none("reading the optimizer's groups"):
                self._saved_groups = checkpoint.read_groups(Path(resume_from_checkpoint, OPTIMIZER_NAME))
        if saves_only_adapters(self._root):
            with (
                self._agreement.all_or_none("loading the adapters"),
                checkpoint.sharding_what_is_loaded(self._root),
            ):
                super()._load_from_checkpoint(resume_from_checkpoint, model)
            return
        with self._agreement.all_or_none("loading the model"):
            weights = checkpoint.read_weights(self._root, Path(resume_from_checkpoint))
        load_whole_weights(self._root, weights, strict=False)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _init_training_state(self, max_steps: int, steps_per_epoch: int, *args: Any, **kwargs: Any) -> Any:
        """Warn if the global batch changed, since Trainer finds its place in the data by counting steps."""
        place = super()._init_training_state(max_steps, steps_per_epoch, *args, **kwargs)
        if has_length(self.train_dataset) and not self.args.ignore_data_skip:
            done, epoch = self.state.global_step, self.state.epoch or 0
            if abs(epoch * steps_per_epoch - done) > 0.999:
                warnings.warn(
                    f"The checkpoint ended at epoch {epoch:.3g}, but training goes on from epoch "
                    f"{done / steps_per_epoch:.3g}. Keep the data, and the product of the number of ranks, "
                    "per_device_train_batch_size and gradient_accumulation_steps.",
                    stacklevel=1,
                )
        return place

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if folder is None:
            return
        file = Path(folder, OPTIMIZER_NAME)
        if not self._agreement.meet("loading the optimizer", file.is_file()):
            warnings.warn(f"There is no {file}, so the optimizer and the schedule start anew.", stacklevel=1)
            return
        with self._agreement.all_or_none("loading the optimizer"):
            schedule = torch.load(Path(folder, SCHEDULER_NAME), weights_only=True)
            self.optimizer.load_state_dict(checkpoint.read_optimizer_state(self.optimizer, file))
            self.lr_scheduler.load_state_dict(schedule)


def _check_is_whole(replacement: nn.Module) -> None:
    if any(isinstance(param, DTensor) for param in replacement.parameters()):
        raise ValueError(
            "trainer.model was replaced by another model with sharded weights, as merge_and_unload returns. "
            "Save the trainer's own model, and merge the adapter into a model that you load again."
        )


def check_transformers() -> None:
    """Raise if the installed `Trainer` lacks a method that we override, which would silently never run."""
    ours = {"_shard_models", "_blocks_of", "_check_what_was_given"}
    overrides = {name for name, member in vars(ShardedTrainer).items() if inspect.isfunction(member)} - ours
    if lacking := overrides - set(dir(Trainer)):
        raise ImportError(
            f"sharded_trainer needs Trainer.{min(lacking)}, which transformers {transformers.__version__} "
            f"lacks. Install transformers {_TESTED_RELEASE}."
        )
