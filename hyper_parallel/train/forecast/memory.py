"""The bytes that one rank holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from itertools import pairwise
from math import prod

from hyper_parallel.optim.matrices import Matrices
from hyper_parallel.train.forecast.outline import Weight
from hyper_parallel.train.forecast.plans import Plans
from hyper_parallel.train.models.loss import chunk_rows

_STATE_BYTES = 4
# The loss works in fp32, and its backward holds the log-probabilities and two gradients of their size.
_BYTES_PER_LOGIT = 12


@dataclass(frozen=True)
class Memory:
    parameters: int
    gradients: int
    optimizer_state: int
    working_copy: int
    """The shards in the compute dtype, where the parameters are sharded over the replicas too."""
    held_gradients: int
    """There, the shards' sums between micro-batches. The last backward turns them into `gradients`."""
    model_buffers: int
    gathered_units: int
    muon_scratch: int
    """The bound that Muon keeps to."""
    communication_buffers_estimate: int
    activations_estimate: int
    offloaded: int
    """How much of the above is in host memory."""
    peak_estimate: int
    """On the device. Muon's scratch never meets the gathered units, their buffers or the activations."""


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
    weights = Counter(plans.outline.weights).items()
    parameters = sum(count * plans.local_numel(w) * w.dtype.itemsize for w, count in weights)
    state = sum(count * _state_numel(w, plans) * _STATE_BYTES for w, count in weights)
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


def _state_numel(weight: Weight, plans: Plans) -> int:
    if weight.group is None:
        return 0
    if weight.view is None:
        return 2 * plans.local_numel(weight)
    matrices = Matrices(weight.layout(plans.mesh), weight.view)
    rows = prod(matrices.state_shape(plans.coordinate))
    return plans.local_numel(weight) + rows * len(plans.config.optimizer.rule._row_state)


def _activations(plans: Plans) -> int:
    """A block keeps about one input and one output of each of its matrices for each token."""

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
    is_of_experts = all(weight.is_expert for weight in outline.weights)
    blocks = Counter(outline.blocks).items()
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
    """What attention keeps beyond the inputs and outputs of the projections around it."""
    outline, parallel, size = plans.outline, plans.config.parallel, plans.compute_dtype.itemsize
    layers, seq_len, tensor = len(outline.blocks), plans.config.data.seq_len, plans.mesh["tensor"]
    heads = outline.attention_heads[0] // tensor if outline.attention_heads else 0
    if outline.attention_keeps == "scores":
        # The softmax is in fp32, and its copy in another dtype is kept too.
        each = heads * seq_len * (_STATE_BYTES + size * (size < _STATE_BYTES))
    elif outline.attention_keeps == "mask":
        each = seq_len * parallel.context * size
    else:
        each = heads * _STATE_BYTES
    if parallel.activation_checkpointing == "selective" and outline.attention_keeps != "scores":
        return each + layers * heads * _STATE_BYTES + outline.attention_width // tensor * size
    return each * (1 if parallel.activation_checkpointing else layers)
