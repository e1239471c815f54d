"""Count the bytes that one rank holds on its device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from itertools import pairwise
from math import prod

from hyper_parallel.optim.matrices import Matrices
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.forecast.outline import Weight
from hyper_parallel.train.forecast.plans import Plans
from hyper_parallel.train.models.loss import chunk_rows

STATE_BYTES = 4
# The loss works in fp32, and its backward holds the log-probabilities and two gradients of their size.
_BYTES_PER_LOGIT = 12


@dataclass(frozen=True)
class Memory:
    parameters: int
    gradients: int
    optimizer_state: int
    working_copy: int
    """Under `shard_over_replicas`, the copy of the rank's whole shard in the compute dtype."""
    held_gradients: int
    """Under `shard_over_replicas`, the gradients of the whole shard that accumulate over micro-batches."""
    model_buffers: int
    gathered_units: int
    muon_scratch: int
    """The most scratch memory that Muon's step allocates."""
    communication_buffers_estimate: int
    activations_estimate: int
    offloaded: int
    """The part of the sharded state that is in host memory, under `parallel.offload`."""
    peak_estimate: int
    """The peak on the device. Muon's scratch takes turns with gathered units, buffers and activations."""


def forecast_memory(plans: Plans) -> Memory:
    parts = [_memory_of(part) for part in plans.parts]
    total = Memory(*map(sum, zip(*map(astuple, parts), strict=True)))
    sharded = total.parameters + total.gradients + total.optimizer_state + total.working_copy
    lasting = sharded - total.offloaded + total.model_buffers
    passes = total.gathered_units + total.communication_buffers_estimate + total.activations_estimate
    passes += max(0, total.held_gradients - (0 if total.offloaded else total.gradients))
    scratch = max(part.muon_scratch for part in parts)
    return replace(total, muon_scratch=scratch, peak_estimate=lasting + max(passes, scratch))


def _memory_of(plans: Plans) -> Memory:
    parallel, units = plans.config.parallel, (plans.root, *plans.blocks)
    weights = plans.outline.weight_counts.items()
    parameters = sum(count * plans.local_numel(w) * w.dtype.itemsize for w, count in weights)
    state = sum(count * _state_numel(w, plans) * STATE_BYTES for w, count in weights)
    gradients = sum(unit.grad_bytes for unit in units)

    blocks = [block.gathered_bytes for block in plans.blocks]
    neighbours = [*pairwise(plans.blocks), *pairwise(reversed(plans.blocks))]
    at_once = max([0, *blocks, *(now.gathered_bytes + ahead.prefetched_bytes for now, ahead in neighbours)])
    gathered = plans.root.gathered_bytes + (at_once if parallel.reshard_after_forward else sum(blocks))
    buffers = (
        plans.root.whole_grad_bytes
        + max((block.whole_grad_bytes for block in plans.blocks), default=0)
        + max(unit.reduce_staging_bytes for unit in units)
        + max(unit.gather_staging_bytes for unit in units)
    )
    activations, scratch = _activations(plans), plans.muon.scratch_bytes if plans.muon else 0
    working_copy = sum(unit.working_copy_bytes for unit in units)
    sharded = parameters + gradients + state + working_copy
    offloaded = sharded if parallel.offload else 0
    return Memory(
        parameters=parameters,
        gradients=gradients,
        optimizer_state=state,
        working_copy=working_copy,
        held_gradients=sum(unit.held_grad_bytes for unit in units) * (plans.micro_batches > 1),
        model_buffers=plans.outline.buffer_bytes,
        gathered_units=gathered,
        muon_scratch=scratch,
        communication_buffers_estimate=buffers,
        activations_estimate=activations,
        offloaded=offloaded,
        peak_estimate=0,
    )


def moments(weight: Weight) -> int:
    """Count the tensors of optimizer state that have the shape of `weight`."""
    return 0 if weight.group is None else 1 if weight.view or weight.table else 2


def row_vectors(config: Config) -> int:
    """Count the tensors of optimizer state with one number for each row of a matrix that Muon steps."""
    return int(config.optimizer.normuon)


def _state_numel(weight: Weight, plans: Plans) -> int:
    numel = moments(weight) * plans.local_numel(weight)
    if weight.view and (vectors := row_vectors(plans.config)):
        numel += vectors * prod(
            Matrices(weight.layout(plans.mesh), weight.view).state_shape(plans.coordinate)
        )
    return numel


def _activations(plans: Plans) -> int:
    """Estimate the activations: for each token, a block keeps one input and one output of each matrix."""

    def kept(weights: Sequence[Weight]) -> int:
        matrices = [weight for weight in weights if len(weight.shape) > 1]
        return sum(sum(w.block(plans.mesh["tensor"])[-2:]) * (top_k if w.is_expert else 1) for w in matrices)

    def products(weights: Sequence[Weight]) -> int:
        matrices = [weight for weight in weights if len(weight.shape) > 1]
        return sum(w.block(plans.mesh["tensor"])[-2] * (top_k if w.is_expert else 1) for w in matrices)

    def width(weights: Sequence[Weight]) -> int:
        return next((min(w.shape[-2:]) for w in weights if len(w.shape) > 1), 0)

    outline = plans.outline
    top_k = max((layer.top_k for layer in outline.expert_layers), default=1)
    is_of_experts = all(weight.is_expert for weight in outline.weight_counts)
    blocks = outline.block_counts.items()
    recomputation = plans.config.parallel.activation_checkpointing
    if recomputation:
        # Each block keeps its input, and one at a time holds all its activations.
        inputs = sum(count * width(block) for block, count in blocks if not is_of_experts)
        numbers = inputs + max(kept(block) for block, _ in blocks)
    else:
        numbers = sum(count * kept(block) for block, count in blocks)
    if recomputation == "selective":
        numbers += sum(count * products(block) for block, count in blocks)
    # An embedding keeps only token ids, and the head's output is counted as logits.
    numbers += 2 * width(outline.root) + kept([w for w in outline.root if outline.vocab_size not in w.shape])
    tokens = plans.micro_batch_tokens
    rows = min(tokens, chunk_rows(tokens, outline.vocab_size)) if outline.chunks_loss else tokens
    logits = rows * outline.vocab_size * (not is_of_experts)
    attention = 0 if is_of_experts else _attention_bytes_per_token(plans)
    return tokens * (numbers * plans.compute_dtype.itemsize + attention) + logits * _BYTES_PER_LOGIT


def _attention_bytes_per_token(plans: Plans) -> int:
    """Count what attention keeps for a token, beyond the inputs and outputs of its projections."""
    outline, parallel, size = plans.outline, plans.config.parallel, plans.compute_dtype.itemsize
    layers, seq_len, tensor = len(outline.blocks), plans.config.data.seq_len, plans.mesh["tensor"]
    heads = outline.attention_heads[0] // tensor if outline.attention_heads else 0
    if outline.attention_keeps == "scores":
        # The softmax is in fp32, and its copy in another dtype is kept too.
        each = heads * seq_len * (STATE_BYTES + size * (size < STATE_BYTES))
    elif outline.attention_keeps == "mask":
        each = seq_len * parallel.context * size
    else:
        each = heads * STATE_BYTES
    if parallel.activation_checkpointing == "selective" and outline.attention_keeps != "scores":
        return each + layers * heads * STATE_BYTES + outline.attention_width // tensor * size
    return each * (1 if parallel.activation_checkpointing else layers)
