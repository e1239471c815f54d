"""An outline is what the planners need of a model: shapes, units, optimizer groups and placements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import gcd
from typing import Literal

import torch
from torch import nn
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from hyper_parallel._torch_compat import StridedShard
from hyper_parallel.hsdp.policies import is_uncast
from hyper_parallel.layout import Layout, divisors, shard_placement
from hyper_parallel.layout.blocks import Shape
from hyper_parallel.layout.replicas import replica_placement
from hyper_parallel.optim import MatrixView
from hyper_parallel.optim.matrices import Matrices
from hyper_parallel.parallel.expert import find_experts
from hyper_parallel.platform import Platform
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.models.abilities import find_head
from hyper_parallel.train.models.build import open_model
from hyper_parallel.train.models.flops import flops_per_token
from hyper_parallel.train.models.initial import list_shares
from hyper_parallel.train.models.tuning import build_model
from hyper_parallel.train.optimizer.build import parameter_groups
from hyper_parallel.train.optimizer.qk_logits import QKLogits
from hyper_parallel.train.parallelize.apply import blocks_for, check_axes, expert_shard_dim
from hyper_parallel.train.parallelize.balancing import build_balancing
from hyper_parallel.train.parallelize.tensor import plan_tensor_parallel


@dataclass(frozen=True)
class Weight:
    """One parameter, as the planners see it. It has no name, so that identical blocks compare equal."""

    shape: Shape
    dtype: torch.dtype
    cut: Placement | None
    """Its placement on the tensor axis. None if tensor parallelism leaves its module alone."""
    group: int | None
    """Its optimizer group. None if it is frozen."""
    view: MatrixView | None
    """How Muon sees it as matrices. None if Muon does not step it."""
    table: MatrixView | None = None
    """How Sinkhorn sees it as a table. None if Sinkhorn does not step it."""
    is_expert: bool = False
    """Whether it is a stack of experts. Under expert parallelism, `cut` is its placement on that axis."""
    is_uncast: bool = False
    """Whether it is gathered and used in its own dtype, whatever the compute dtype."""
    replica_cut: Shard | StridedShard | None = None
    """Its placement on the replicas' axis, if it is sharded over that too."""

    def shard_dim(self, mesh: Mapping[str, int]) -> int:
        is_divided = self.is_expert and self.cut is not None
        return expert_shard_dim(self.shape[0], mesh["shard"] * mesh["tensor"]) if is_divided else 0

    def placed_on(self, mesh: Mapping[str, int]) -> dict[str, Placement]:
        """Return the placement that `fully_shard` would give it on each axis of its own mesh."""
        placements: dict[str, Placement] = {"replicate": self.replica_cut or Replicate()}
        tensor_axis = [] if self.cut is None else [(mesh["tensor"], self.cut)]
        placements["shard"] = (
            shard_placement(self.shard_dim(mesh), tensor_axis) if self.shape else Replicate()
        )
        return placements if self.cut is None else placements | {"tensor": self.cut}

    def layout(self, mesh: Mapping[str, int]) -> Layout:
        """Return its layout on the whole (replicate, shard, tensor) mesh."""
        placements = self.placed_on(mesh)
        return Layout.from_placements(
            self.shape, list(mesh.values()), [placements.get(axis, Replicate()) for axis in mesh]
        )

    def over_replicas(self, mesh: Mapping[str, int], most_padding: float) -> Weight:
        """Return this weight with the placement that `shard_over_replicas` gives it on the replicas."""
        if self.group is None or not self.shape:
            return self
        placements = self.placed_on(mesh)
        sizes, dim = [mesh[axis] for axis in placements], self.shard_dim(mesh)
        found = replica_placement(self.shape, sizes, list(placements.values()), 0, dim, most_padding)
        return replace(self, replica_cut=found)

    def block(self, tensor: int) -> Shape:
        """Return the shape that a rank holds after tensor parallelism, which HSDP then shards."""
        return Layout.from_placements(self.shape, [tensor], [self.cut or Replicate()]).largest_local_shape


@dataclass(frozen=True)
class SplitLayer:
    """A module that tensor parallelism splits, with its `ParallelStyle`."""

    module: nn.Module
    style: ParallelStyle
    in_block: bool


@dataclass(frozen=True)
class ExpertLayer:
    experts: int
    top_k: int
    width: int


@dataclass(frozen=True)
class Outline:
    name: str
    notes: tuple[str, ...]
    weights: tuple[Weight, ...]
    """All parameters, in the optimizer's order and then the frozen ones. A tied one is listed once."""
    root: tuple[Weight, ...]
    blocks: tuple[tuple[Weight, ...], ...]
    split_layers: tuple[SplitLayer, ...]
    clipped_heads: tuple[tuple[Weight, int], ...]
    """The query weight and the number of heads of each layer under QK-clip."""
    buffer_bytes: int
    saved_buffer_bytes: tuple[int, ...]
    """The size of each buffer that a checkpoint holds."""
    drawn_shares: tuple[int, ...]
    """The bytes of each share of new weights, which one rank draws whole. Empty if the weights are read."""
    vocab_size: int
    chunks_loss: bool
    """Whether the loss is computed in chunks, as far as the config tells. A run tries that on the model."""
    flops_per_token: int
    block_flops_per_token: int
    expert_layers: tuple[ExpertLayer, ...]
    balanced_loads: int
    """The number of experts in all layers if the run records their loads, and otherwise 0."""
    attention_heads: tuple[int, ...]
    attention_width: int
    attention_keeps: Literal["statistics", "mask", "scores"]
    """What each attention layer keeps for backward. A mask and the scores grow with length²."""
    context_sizes: tuple[int, ...]
    """The values of `parallel.context` that the model allows."""
    expert_sizes: tuple[int, ...]
    """The values of `parallel.expert` that the model allows."""

    @cached_property
    def weight_counts(self) -> Counter[Weight]:
        return Counter(self.weights)

    @cached_property
    def block_counts(self) -> Counter[tuple[Weight, ...]]:
        return Counter(self.blocks)

    def with_weights(self, change: Callable[[Weight], Weight]) -> Outline:
        change = cache(change)
        return replace(
            self,
            weights=tuple(map(change, self.weights)),
            root=tuple(map(change, self.root)),
            blocks=tuple(tuple(map(change, block)) for block in self.blocks),
        )

    @cached_property
    def dense_and_experts(self) -> tuple[Outline, Outline]:
        """The model without its experts, and the experts alone, whose tensor axis is the expert axis."""

        def dense(weights: tuple[Weight, ...]) -> tuple[Weight, ...]:
            return tuple(weight for weight in weights if not weight.is_expert)

        def divided(weights: tuple[Weight, ...]) -> tuple[Weight, ...]:
            return tuple(replace(weight, cut=Shard(0)) for weight in weights if weight.is_expert)

        stacks = tuple(filter(None, map(divided, (self.root, *self.blocks))))
        return (
            replace(
                self,
                weights=dense(self.weights),
                root=dense(self.root),
                blocks=tuple(map(dense, self.blocks)),
            ),
            replace(
                self, weights=divided(self.weights), root=(), blocks=stacks, clipped_heads=(), buffer_bytes=0
            ),
        )


def outline_model(config: Config, platform: Platform) -> Outline:
    """Build the model on the meta device, and collect its shapes, units, groups and placements.

    No weight is loaded. Only the dtypes of frozen ones are read.
    """
    source, parallel, seq_len = open_model(config.model), config.parallel, config.data.seq_len
    notes = source.check_config(seq_len)
    model = build_model(
        source, config.precision.policy(platform.capabilities).param_dtype, not config.checkpoint.init_from
    )
    check_axes(source, model, parallel)
    blocks = blocks_for(source, model, parallel)
    in_blocks = {module for block in blocks for module in block.modules()}
    styles = plan_tensor_parallel(source, model, parallel.tensor)
    modules = {model.get_submodule(name): style for name, style in styles.items()}
    layers = [SplitLayer(module, style, module in in_blocks) for module, style in modules.items()]
    weights = _describe(model, layers, config)
    head = find_head(model, source.vocab_size, blocks)
    threshold = config.optimizer.qk_clip
    clips = QKLogits(model, threshold, 0).clips().values() if threshold else ()
    stacks, saved = list(find_experts(model).values()), model.state_dict().keys()

    keeps: Literal["statistics", "mask", "scores"] = "statistics"
    if source.head_counts and (obstacle := source.attention_obstacle(model)):
        # Whether the data has documents to isolate is not known here, so the mask is counted.
        keeps = "scores" if source.stores_scores(model) else "mask"
        notes.append(f"Attention's memory grows with length², since {obstacle}.")

    def allows(axis: str, size: int) -> bool:
        try:
            check_axes(source, model, parallel.model_copy(update={"context": 1, "expert": 1, axis: size}))
        except ConfigError:
            return False
        return size == 1 or parallel.tensor == 1

    def allowed(axis: str, multiple: int) -> tuple[int, ...]:
        return tuple(size for size in divisors(multiple) if allows(axis, size))

    return Outline(
        name=source.name,
        notes=tuple(notes),
        weights=tuple(weights.values()),
        root=tuple(weights[p] for p in dict.fromkeys(_outside(model, set(blocks)))),
        blocks=tuple(tuple(weights[p] for p in block.parameters()) for block in blocks),
        split_layers=tuple(layers),
        clipped_heads=tuple((weights[clip.query], clip.heads) for clip in clips),
        buffer_bytes=sum(buffer.nbytes for buffer in model.buffers()),
        saved_buffer_bytes=tuple(buffer.nbytes for name, buffer in model.named_buffers() if name in saved),
        drawn_shares=() if config.model.hf and config.model.pretrained else _drawn_shares(model),
        vocab_size=source.vocab_size,
        chunks_loss=head is not None and head not in modules and not source.transforms_logits,
        flops_per_token=flops_per_token(model, source, seq_len),
        block_flops_per_token=flops_per_token(nn.ModuleList(blocks), source, seq_len),
        expert_layers=tuple(
            ExpertLayer(stack.num_experts, source.experts_per_token or 1, _width(model)) for stack in stacks
        ),
        balanced_loads=sum(stack.num_experts for stack in stacks)
        * bool(build_balancing(config.moe, source, model, None)),
        attention_heads=source.head_counts,
        attention_width=source.attention_width,
        attention_keeps=keeps,
        context_sizes=allowed(
            "context", 1 if threshold else gcd(seq_len, max(source.head_counts, default=1))
        ),
        expert_sizes=allowed("expert", gcd(*(stack.num_experts for stack in stacks)) or 1),
    )


def _drawn_shares(model: nn.Module) -> tuple[int, ...]:
    sizes = [parameter.numel() for parameter in model.parameters()]
    # The shares follow from the sizes alone, and a large model's constructor takes seconds.
    shares = list_shares(lambda: nn.ParameterList(torch.zeros(()).expand(size) for size in sizes))
    return tuple(sum(sizes[at] for at in share) * torch.float32.itemsize for share in shares)


def _describe(model: nn.Module, layers: Sequence[SplitLayer], config: Config) -> dict[torch.Tensor, Weight]:
    cuts: dict[torch.Tensor, Placement] = {
        param: _cut(layer.style, name) for layer in layers for name, param in layer.module.named_parameters()
    }
    weights = {}
    for index, group in enumerate(parameter_groups(model, config.optimizer)):
        view = group["view"] if config.optimizer.name == "muon" and group["use_muon"] else None
        table = group["view"] if group.get("sinkhorn") else None
        for name, param in zip(group["param_names"], group["params"], strict=True):
            weights[param] = Weight(tuple(param.shape), param.dtype, cuts.get(param), index, view, table)
            try:
                if view:
                    Matrices(Layout(tuple(param.shape)), view)
            except ValueError as error:
                raise ConfigError(f"optimizer: Parameter {name!r} cannot be optimized: {error}.") from error
    if not weights:
        raise ConfigError("The model has no trainable parameter.")
    for param in model.parameters():
        weights.setdefault(param, Weight(tuple(param.shape), param.dtype, cuts.get(param), None, None))
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            if is_uncast(module, name):
                weights[param] = replace(weights[param], is_uncast=True)
    for stack in find_experts(model).values():
        weights |= {param: replace(weights[param], is_expert=True) for param in stack.parameters()}
    return weights


def _width(model: nn.Module) -> int:
    return next(module.embedding_dim for module in model.modules() if isinstance(module, nn.Embedding))


def _cut(style: ParallelStyle, name: str) -> Placement:
    if isinstance(style, ColwiseParallel):
        return Shard(0)
    return Shard(1) if isinstance(style, RowwiseParallel) and name == "weight" else Replicate()


def _outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Parameter]:
    yield from module.parameters(recurse=False)
    for child in module.children():
        if child not in blocks:
            yield from _outside(child, blocks)
