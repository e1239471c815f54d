"""The trainers of sentence-transformers, which save, load and evaluate in ways of their own."""

from __future__ import annotations

from typing import Any

import torch
from sentence_transformers.base.modules import Module
from sentence_transformers.base.trainer import BaseTrainer
from sentence_transformers.util import fullname
from torch import nn

from hyper_parallel.hsdp.init import find_blocks
from hyper_parallel.hsdp.whole import load_whole_weights
from hyper_parallel.integrations.huggingface.trainer import ShardedTrainer
from hyper_parallel.integrations.huggingface.twin import plain_class, plain_twin


class _EvaluatorOnEveryRank(ShardedTrainer):
    """Makes each rank evaluate all texts. In the MRO, it runs after Trainer's loop, before the evaluator."""

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        # Otherwise the evaluator deals its texts out, and ranks run unequal numbers of forwards.
        self.is_fsdp_enabled = True
        return output


class ShardedSentenceTrainer(BaseTrainer, _EvaluatorOnEveryRank):
    """Overrides the saving and loading of sentence-transformers' base class, which never call `super()`."""

    model: Any

    def _blocks_of(self, model: nn.Module) -> list[nn.Module]:
        """List the blocks within the model's modules too, since one of those holds a whole transformer."""
        return [
            unit
            for block in find_blocks(model)
            for unit in [*(self._blocks_of(block) if isinstance(block, Module) else ()), block]
        ]

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        in_model = set(self._root.modules())
        for each in self.loss.values() if isinstance(self.loss, dict) else [self.loss]:
            # A guide or a teacher has weights too, so only a gradient shows which of them train.
            for module in (module for module in each.modules() if module not in in_model):
                if any(param.grad is not None for param in module.parameters(recurse=False)):
                    raise ValueError(
                        f"{type(each).__name__} trains weights outside the model, whose gradients nothing "
                        "averages over the ranks. Make them a module of the model, or choose another loss."
                    )
        return loss

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            self.is_fsdp_enabled = False

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Save an unsharded copy of the model on rank 0.

        sentence-transformers has each module write its own weights, and runs the model to fill in the model
        card. One rank could do neither with shards.
        """
        model, card = self.model, self._root.model_card_data
        wholes = {id(own): state_dict[name] for name, own in self._root.state_dict(keep_vars=True).items()}
        self.model = card.model = plain_twin(self._root, wholes)
        try:
            super()._save(output_dir)
        finally:
            self.model, card.model = model, self._root

    def _load_from_checkpoint(self, checkpoint_path: str, model: nn.Module | None = None) -> None:
        self._shard_models()  # model_init may have made a new one
        root = self._root
        classes = {fullname(module): plain_class(module) for module in root.modules()}
        with self._agreement.all_or_none("loading the model"):
            whole = plain_class(root)._load_with_module_classes(
                checkpoint_path, classes, device="cpu", trust_remote_code=root.trust_remote_code
            )
        load_whole_weights(root, whole.state_dict())

    def _load_best_model(self) -> None:
        """Load the best checkpoint or raise. The base class would log a failure and keep the last weights."""
        checkpoint = self.state.best_model_checkpoint
        self._load_from_checkpoint(checkpoint)
        self._root.model_card_data.set_best_model_step(self.state.best_global_step)
