"""The sharded model with its optimizer: one training step, and its state as named tensors."""

from __future__ import annotations

import math
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyper_parallel import clip_grad_norm_
from hyper_parallel.train.checkpoint.manifest import Progress
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.data.corpus import Corpus
from hyper_parallel.train.data.loader import GlobalBatch, Loader
from hyper_parallel.train.data.sequences import IGNORED, Batch
from hyper_parallel.train.errors import Diverged, TrainError
from hyper_parallel.train.job import Job
from hyper_parallel.train.models.source import ModelSource
from hyper_parallel.train.models.weights import allocate, build_on_meta
from hyper_parallel.train.optimizer import build_optimizer
from hyper_parallel.train.parallel import parallelize
from hyper_parallel.train.qk_logits import QKLogits
from hyper_parallel.train.run_folder import FORMAT_VERSION
from hyper_parallel.train.seeds import seed_generators
from hyper_parallel.train.watch.metrics import StepMetrics


class Trainer:
    """The weights have no values until `fill` or a checkpoint gives them some."""

    def __init__(
        self, config: Config, source: ModelSource, corpus: Corpus, job: Job, version: int = FORMAT_VERSION
    ) -> None:
        self.version = version
        self.config, self.source, self.corpus, self.job = config, source, corpus, job
        self._device, threshold = job.platform.device, config.optimizer.qk_clip
        self._loader = Loader(corpus, job, config.train.global_batch_size, config.train.micro_batch_size or 1)
        self.policy = config.precision.policy(job.platform.capabilities)
        seed_generators(config.seed)
        self.model: Any = build_on_meta(source.construct)
        self._flops_per_token = flops_per_token(self.model, source.attention_width, config.data.seq_len)
        self._qk_logits = QKLogits(self.model, threshold, job.tensor_rank) if threshold else None
        parallelize(source, self.model, job.mesh, config.parallel, self.policy)
        allocate(self.model, torch.device("cpu") if config.parallel.offload else self._device, self._device)
        self.optimizer = build_optimizer(
            self.model, config.optimizer, self._qk_logits.clips() if self._qk_logits else None, version
        )
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._parameters = dict(self.model.named_parameters())
        self.progress = Progress()

    def step(self) -> StepMetrics:
        """Train on the next global batch. It raises `Diverged` if the loss is not finite.

        The host waits once, for the end of the backward pass, and with the update queued behind that.
        """
        started, config, job, step = time.perf_counter(), self.config, self.job, self.progress.step + 1
        seed_generators(config.seed, "step", step, job.data_rank)
        batch = self._loader.training(self.progress.sequences)
        self.model.train()
        loss = job.sum_over_data(self._accumulate_gradients(batch))
        norm = clip_grad_norm_(self._parameters.values(), config.train.max_grad_norm or math.inf)
        read = job.read_later(torch.stack([loss, norm.to(loss)]))

        factor = config.schedule.factor(step, config.train.steps)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * factor
        extras: dict[str, Any] = {"qk_logits": self._qk_logits.take()} if self._qk_logits else {}
        self.optimizer.step(**extras)
        self.optimizer.zero_grad()
        mean_loss, grad_norm = read()
        check_finite(step, {"loss": mean_loss, "gradient norm": grad_norm})

        before = self.progress
        self.progress = Progress(step, before.sequences + len(batch.spans), before.tokens + batch.tokens)
        speed = batch.tokens / (time.perf_counter() - started)
        peak_flops = config.log.peak_flops or job.platform.capabilities.peak_flops
        return StepMetrics(
            step=step,
            loss=mean_loss,
            grad_norm=grad_norm,
            lr=config.optimizer.lr * factor,
            tokens_per_s=speed,
            tokens=self.progress.tokens,
            mfu=speed * self._flops_per_token / (peak_flops * job.size) if peak_flops else None,
            peak_memory_bytes=job.platform.peak_memory_bytes(),
        )

    def validation_loss(self) -> float:
        held_out = self._loader.validation(self.config.validation.sequences)
        batches = map(self._loader.upload, held_out.micro_batches)
        total = torch.stack([self._loss_sum(self.predict(batch.inputs), batch) for batch in batches]).sum()
        loss = self.job.sum_over_data(total).item() / held_out.valid_tokens
        check_finite(self.progress.step, {"validation loss": loss})
        return loss

    @torch.no_grad()
    def predict(self, tokens: Tensor) -> Tensor:
        """Logits, without dropout or gradients. Every rank must take part."""
        self.model.eval()
        logits = self.source.logits(self.model, tokens.to(self._device))
        self.model.reshard()
        return logits

    def model_state(self) -> dict[str, Tensor]:
        """The parameters and lasting buffers. A tied weight is there once, under its first name."""
        lasting = self.model.state_dict().keys()
        return self._parameters | {
            name: buffer for name, buffer in self.model.named_buffers() if name in lasting
        }

    def state(self) -> dict[str, Tensor]:
        """The very tensors that model and optimizer work on, so that loading into them restores both."""
        state = {f"model.{name}": tensor for name, tensor in self.model_state().items()}
        for name, parameter in self._parameters.items():
            state |= {f"optimizer.{name}.{k}": v for k, v in self.optimizer.state.get(parameter, {}).items()}
        return state

    def _accumulate_gradients(self, whole: GlobalBatch) -> Tensor:
        """This rank's share of the mean loss over all valid tokens of the global batch."""
        total, valid_tokens = torch.zeros((), device=self._device), whole.valid_tokens
        for number, batch in enumerate(map(self._loader.upload, whole.micro_batches), 1):
            self.model.set_requires_all_reduce(number == len(whole.micro_batches))
            logits = self.source.logits(self.model, batch.inputs)
            loss = self._loss_sum(logits, batch) / valid_tokens
            del logits
            # HSDP averages over the data ranks, and these shares are to be summed.
            (loss * self.job.data_size).backward()
            total += loss.detach()
        return total

    def _loss_sum(self, logits: Tensor, batch: Batch) -> Tensor:
        if logits.size(-1) < self.source.vocab_size:
            raise TrainError(
                f"{self.source.name} gives {logits.size(-1)} logits for a vocabulary of "
                f"{self.source.vocab_size}. Set model.vocab_size or model.tokenizer to match it."
            )
        targets = batch.targets.flatten()
        return F.cross_entropy(logits.flatten(0, 1).float(), targets, ignore_index=IGNORED, reduction="sum")


def flops_per_token(model: nn.Module, attention_width: int, seq_len: int) -> int:
    """Forward and backward: 6 for each weight that multiplies, and 12 for each attention dim and position."""
    layers = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    weights = sum(p.numel() for layer in layers for p in layer.parameters(recurse=False) if p.dim() > 1)
    return 6 * weights + 12 * attention_width * seq_len


def check_finite(step: int, values: dict[str, float]) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise Diverged(
                f"The {name} is {value} at step {step}, so the run stops and this step is not saved. "
                "Lower optimizer.lr, or set optimizer.qk_clip or precision.param=fp32, and run it again."
            )
