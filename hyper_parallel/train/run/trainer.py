"""The sharded model with its optimizer: one training step, and its state as named tensors."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hyper_parallel import clip_grad_norm_
from hyper_parallel.hsdp.module import fixed_weights
from hyper_parallel.optim.groups.roles import VERSION as GROUPS_VERSION
from hyper_parallel.parallel.exchange import all_to_all
from hyper_parallel.parallel.sequence_split import SequenceSplit
from hyper_parallel.platform.attention.documents import Documents
from hyper_parallel.train.checkpoint.manifest import Probe
from hyper_parallel.train.config.replicas import shards_over_replicas
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.data.corpus import Corpus
from hyper_parallel.train.data.loader import GlobalBatch, Loader
from hyper_parallel.train.data.order import Progress
from hyper_parallel.train.data.sequences import Batch
from hyper_parallel.train.errors import Diverged
from hyper_parallel.train.models.abilities import Needs, find_head
from hyper_parallel.train.models.attention import describe_attention
from hyper_parallel.train.models.flops import attention_flops, flops_per_token
from hyper_parallel.train.models.loss import (
    chunked_loss,
    for_any_rows,
    in_place_of,
    log_probabilities,
    score_chunk,
    whole_loss,
)
from hyper_parallel.train.models.source import ModelSource
from hyper_parallel.train.models.trials import try_model
from hyper_parallel.train.models.tuning import build_model
from hyper_parallel.train.models.weights import allocate
from hyper_parallel.train.optimizer.build import build_optimizer
from hyper_parallel.train.optimizer.qk_logits import QKLogits
from hyper_parallel.train.parallelize.apply import blocks_for, check_axes, parallelize
from hyper_parallel.train.parallelize.balancing import build_balancing
from hyper_parallel.train.parallelize.compiler import Compiler, uncompiled
from hyper_parallel.train.parallelize.tensor import tensor_split
from hyper_parallel.train.ranks.job import Job
from hyper_parallel.train.ranks.seeds import seed_generators
from hyper_parallel.train.run.length import RunLength
from hyper_parallel.train.watch.metrics import StepMetrics

_PROBE_TOKENS = 128


class Trainer:
    """A sharded model with its optimizer and data. `fill` or a checkpoint gives it its weights."""

    def __init__(
        self, config: Config, source: ModelSource, corpus: Corpus, job: Job, only_evaluates: bool = False
    ) -> None:
        """With `only_evaluates`, it has no optimizer, whose state would take more memory than the weights."""
        self.config, self.source, self.job = config, source, job
        self._device, threshold, seq_len = job.platform.device, config.optimizer.qk_clip, config.data.seq_len
        self.policy = config.precision.policy(job.platform.capabilities)
        if source.casts_its_activations(self.policy.param_dtype):
            # Rotary tables, or a residual stream, that the model keeps in fp32 then stay so.
            self.policy = replace(self.policy, cast_forward_inputs=False)
        seed_generators(config.seed)
        self.model: Any = build_model(source, self.policy.param_dtype, not config.checkpoint.init_from)
        self._flops_per_token = flops_per_token(self.model, source, seq_len)
        self._qk_logits = QKLogits(self.model, threshold, job.tensor_rank) if threshold else None
        context_group = job.context_mesh.get_group() if job.context_mesh else None
        self._balancing = build_balancing(config.moe, source, self.model, context_group)
        head = find_head(self.model, source.vocab_size, blocks_for(source, self.model, config.parallel))
        check_axes(source, self.model, config.parallel)
        needs = Needs(
            seq_len,
            isolation=corpus.isolates,
            documents=corpus.isolates or corpus.pads,
            split=context_group is not None,
            tensor=tensor_split(source, self.model, config.parallel.tensor),
        )
        # Before the model takes any of the device's memory.
        self.abilities = try_model(source, needs, job, self.policy.param_dtype)
        self.compiler = Compiler() if config.parallel.compile else None
        self._score = (
            for_any_rows(self.compiler.compile(score_chunk, "loss")) if self.compiler else score_chunk
        )
        self.shards_over_replicas = shards_over_replicas(config, job.platform)
        parallel = config.parallel.model_copy(update={"shard_over_replicas": self.shards_over_replicas})
        parallelize(source, self.model, job, parallel, self.policy, self.compiler)
        allocate(self.model, torch.device("cpu") if config.parallel.offload else self._device, self._device)
        if head is not None and isinstance(head.weight, DTensor) and head.weight.device_mesh.ndim > 2:
            head = None  # Tensor parallelism has split it.
        self.head = head if self.abilities.returns_heads_output else None
        if self.abilities.takes_documents:
            source.use_document_attention(self.model, SequenceSplit(context_group) if context_group else None)
        self.attention = describe_attention(
            self.abilities, needs.documents, self._device, self.policy.param_dtype
        )
        if not only_evaluates:
            self._build_optimizer(GROUPS_VERSION if source.rules.groups_by_use else 1)
        self._parameters = dict(self.model.named_parameters())
        self.progress = Progress()
        self.train_on(corpus)

    def keep_groups(self, version: int) -> None:
        """Rebuild the optimizer with an older `version` of the parameter groups, for a run begun with it."""
        if version < self.groups_version:
            self.optimizer.state.clear()
            self._build_optimizer(version)

    def _build_optimizer(self, groups_version: int) -> None:
        clips, self.groups_version = self._qk_logits.clips() if self._qk_logits else None, groups_version
        self.optimizer = build_optimizer(self.model, self.config.optimizer, clips, groups_version)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]

    def train_on(self, corpus: Corpus) -> None:
        self.corpus, self.length = corpus, RunLength(self.config.train, corpus)
        self.unpacks = corpus.isolates and bool(self.abilities.packing_obstacle)
        self.trims = bool(self.abilities.padding_obstacle)
        micro_batch = self.config.train.micro_batch_size or 1
        self._loader = Loader(corpus, self.job, self.length.batch_size, micro_batch, self.unpacks, self.trims)

    @property
    def steps(self) -> int:
        """The run's last step."""
        return self.length.last_step(self.progress)

    def step(self) -> StepMetrics:
        """Train on the next global batch. It raises `Diverged` if the loss is not finite.

        The host waits for the device only once, for the backward pass, after it has queued the update.
        """
        started, config, job, step = time.perf_counter(), self.config, self.job, self.progress.step + 1
        seed_generators(config.seed, "step", step, job.hsdp_rank)
        batch, after = self._loader.training(self.progress)
        self.model.train()
        sums = job.sum_over_data(self._accumulate_gradients(batch))
        norm = clip_grad_norm_(self._parameters.values(), config.train.max_grad_norm or math.inf)
        figures = [sums[0], norm.to(sums)]
        if self._balancing:
            figures += [sums[1], self._balancing.finish_step(sums[2:])]
        read = job.read_later(torch.stack(figures))

        factor = config.schedule.factor(step, self.steps)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * factor
        extras: dict[str, Any] = {"qk_logits": self._qk_logits.take()} if self._qk_logits else {}
        self.optimizer.step(**extras)
        self.optimizer.zero_grad()
        mean_loss, grad_norm, *of_routers = read()
        check_finite(step, {"loss": mean_loss, "gradient norm": grad_norm})

        speed = (after.tokens - self.progress.tokens) / (time.perf_counter() - started)
        self.progress = after
        peak_flops = config.log.peak_flops or job.platform.capabilities.peak_flops
        return StepMetrics(
            step=step,
            loss=mean_loss,
            grad_norm=grad_norm,
            lr=config.optimizer.lr * factor,
            tokens_per_s=speed,
            tokens=self.progress.tokens,
            mfu=speed * self._flops_in(batch) / (peak_flops * job.size) if peak_flops else None,
            peak_memory_bytes=job.platform.peak_memory_bytes(),
            router_loss=of_routers[0] if of_routers else None,
            expert_imbalance=of_routers[1] if of_routers else None,
        )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the model in eval mode. Weights sharded over replicas are gathered only once meanwhile."""
        with fixed_weights(self.model.eval()):
            yield
        self.model.reshard()

    @torch.no_grad()
    @uncompiled()
    def validation_losses(self) -> dict[str, float]:
        """Return the mean loss on each source's held-out sequences, by its name."""
        losses = {}
        with self.evaluating():
            for source in self.corpus.validation:
                held_out = self._loader.validation(source, self.config.validation.sequences)
                sums = [self._loss_sum(self._loader.upload(batch)) for batch in held_out.micro_batches]
                total = self.job.sum_over_data(torch.stack(sums).sum())
                losses[source.name] = total.item() / float(self._valid_tokens(held_out))
                check_finite(self.progress.step, {"validation loss": losses[source.name]})
        return losses

    @torch.no_grad()
    @uncompiled()
    def predict(self, tokens: Tensor) -> Tensor:
        """Return the logits of the token after one sequence. All ranks call this within `evaluating`."""
        ranks, last = self.job.context_size, tokens.size(1) - 1
        padded = nn.functional.pad(tokens, (0, -tokens.size(1) % ranks)).to(self._device)
        logits = self.source.logits(self.model, padded, parts=ranks)[0]
        holder, place = divmod(last, len(logits))
        if self.job.context_mesh is None:
            return logits[place]
        return all_to_all(logits[place].expand(ranks, -1), self.job.context_mesh.get_group())[holder]

    @torch.no_grad()
    @uncompiled()
    def probe(self) -> Probe:
        """Return some training tokens and their log-probabilities, which `export --check` compares with.

        All ranks must call it.
        """
        data, ranks = self.corpus.training[0].sequences, self.job.context_size
        span = max(data.rows([0])[0].spans, key=lambda span: span.length)
        is_fixed = self.abilities.needs_whole_sequences
        length = self.corpus.seq_len if is_fixed else min(span.length, _PROBE_TOKENS)
        tokens = torch.from_numpy(data.store.read(span.start, min(span.end, span.start + length + 1))[0])
        padded = nn.functional.pad(tokens, (0, length + -length % ranks + 1 - len(tokens))).to(self._device)
        with self.evaluating():
            logits = self.source.logits(self.model, padded[None, :-1], parts=ranks)[0]
        scores = log_probabilities(logits, padded[1:].chunk(ranks)[self.job.context_rank])
        if self.job.context_mesh is not None:
            scores = all_to_all(scores.expand(ranks, -1), self.job.context_mesh.get_group()).flatten()
        return Probe(padded[: length + 1].tolist(), scores[:length].tolist())

    def model_state(self) -> dict[str, Tensor]:
        """Return the parameters and persistent buffers. A tied weight is there once, under its first name."""
        lasting = self.model.state_dict().keys()
        return self._parameters | {
            name: buffer for name, buffer in self.model.named_buffers() if name in lasting
        }

    def state(self) -> dict[str, Tensor]:
        """Return the tensors that model and optimizer work on, so that loading into them restores both."""
        state = {f"model.{name}": tensor for name, tensor in self.model_state().items()}
        for name, parameter in self._parameters.items():
            state |= {f"optimizer.{name}.{k}": v for k, v in self.optimizer.state.get(parameter, {}).items()}
        return state

    def _flops_in(self, batch: GlobalBatch) -> float:
        """Return the FLOPs for a token of this batch. Attention counts within isolated documents."""
        if not (self.corpus.isolates or self.corpus.pads):
            return self._flops_per_token
        seq_len, lengths = self.corpus.seq_len, batch.document_lengths or [self.corpus.seq_len]
        of_whole = attention_flops(self.source, [seq_len]) // seq_len
        return self._flops_per_token - of_whole + attention_flops(self.source, lengths) / sum(lengths)

    def _valid_tokens(self, whole: GlobalBatch) -> int | Tensor:
        """Count the global batch's tokens in the loss. If ranks know only their own, sum on the devices."""
        if whole.valid_tokens is not None:
            return max(1, whole.valid_tokens)
        own = sum(len(batch.kept) for batch in whole.micro_batches)
        return self.job.sum_over_data(torch.full((), float(own), device=self._device)).clamp_(min=1)

    def _accumulate_gradients(self, whole: GlobalBatch) -> Tensor:
        """Run forward and backward on all micro-batches, and return this rank's part of the loss.

        With expert balancing, the routers' loss and each expert's load follow in the same tensor.
        """
        balancing, valid_tokens = self._balancing, self._valid_tokens(whole)
        total, of_routers = torch.zeros(2, 1, device=self._device)
        for number, batch in enumerate(map(self._loader.upload, whole.micro_batches), 1):
            self.model.set_requires_all_reduce(number == len(whole.micro_batches))
            with balancing.routers.recording(batch.is_real) if balancing else nullcontext():
                loss = self._loss_sum(batch) / valid_tokens
            total.add_(loss.detach())
            if balancing:
                router_loss = balancing.routers.loss() / whole.sequences
                of_routers.add_(router_loss.detach())
                loss = loss + balancing.weight * router_loss if balancing.weight else loss
            # HSDP averages over its ranks, and these shares are to be summed.
            (loss * self.job.hsdp_size).backward()
        return (
            torch.cat([total, of_routers, balancing.routers.take_loads().flatten()]) if balancing else total
        )

    def _loss_sum(self, batch: Batch) -> Tensor:
        head, positions = self.head, batch.positions if self.corpus.isolates and not self.unpacks else None
        documents, plain = None, False
        if not self.abilities.takes_documents:
            plain = positions is None and self.abilities.skips_search_for_documents
        elif self.corpus.isolates or self.corpus.pads:
            documents = Documents(batch.bounds, self._device)
        arguments = self.model, batch.inputs, positions, plain, documents
        if head is None:
            return whole_loss(self.source.logits(*arguments, parts=self.job.context_size), batch)
        with in_place_of(head, lambda hidden: chunked_loss(head, batch, hidden, self._score).view(1, 1, 1)):
            return self.source.output(*arguments).reshape(())


def check_finite(step: int, values: dict[str, float]) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise Diverged(
                f"The {name} is {value} at step {step}, so the run stops and this step is not saved. "
                "Lower optimizer.lr, or set optimizer.qk_clip or precision.param=fp32, and run it again."
            )
