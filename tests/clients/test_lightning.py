"""Lightning's Trainer, with its strategy for FSDP2, against a loop in one process."""

import os
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy

from tests.clients.manual import run_recipe
from tests.hsdp.reference import assert_same_weights, batch, pair
from tests.ranks import preload, run_ranks

preload("lightning")


def _adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-5)


class Task(lightning.LightningModule):
    configure_model = run_recipe("Lightning", 0)["configure_model"]

    def __init__(self):
        super().__init__()
        self.model, self.steps_run = pair()[0], []

    def training_step(self, micro_batch):
        self.steps_run.append(self.global_step)
        return self.model(batch(self.current_epoch, micro_batch)).square().mean()

    def configure_optimizers(self):
        return _adamw(self)


def _fit(epochs, is_distributed, checkpoint=None):
    strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=is_distributed)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=epochs, accumulate_grad_batches=2, **quiet
    )
    # Lightning ends by deleting WORLD_SIZE, which the next tests on these ranks need.
    with mock.patch.dict(os.environ):
        trainer.fit(Task(), range(4), ckpt_path=checkpoint)
    return trainer


def _saving_and_resuming(path, is_distributed):
    _fit(1, is_distributed).save_checkpoint(path)
    task = _fit(2, is_distributed, path).lightning_module
    assert task.steps_run == [2, 2, 3, 3]

    optimizer = _adamw(reference := pair()[0])
    for epoch, first in [(0, 0), (0, 2), (1, 0), (1, 2)]:
        for micro_batch in (first, first + 1):
            for rank in range(dist.get_world_size()):
                (reference(batch(epoch, micro_batch, rank=rank)).square().mean() / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(task.model, reference)


@pytest.mark.parametrize("is_distributed", [True, False], ids=["shards", "one file"])
def test_a_run_that_is_saved_and_resumed_equals_one_process(tmp_path, is_distributed):
    run_ranks(2, _saving_and_resuming, tmp_path / "saved.ckpt", is_distributed)
