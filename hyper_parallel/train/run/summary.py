"""What a run says of itself before its first step."""

from __future__ import annotations

from hyper_parallel.train.data.corpus import Source
from hyper_parallel.train.data.preview import preview
from hyper_parallel.train.models.export_layout import dtype_name
from hyper_parallel.train.run.trainer import Trainer


def summary(trainer: Trainer) -> str:
    config, corpus, parallel = trainer.config, trainer.corpus, trainer.config.parallel
    parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
    trained = sum(parameter.numel() for parameter in trainer.model.parameters() if parameter.requires_grad)
    dtype = dtype_name(trainer.policy.param_dtype)
    held_out = {source.name: len(source.sequences) for source in corpus.validation}
    size = f"{parameters:,} parameters" + f" ({trained:,} trained)" * (trained < parameters)
    loss = "whole" if trainer.head is None else "chunked"

    def of_data(source: Source) -> str:
        others = held_out.get(source.name, 0 if config.data.mix else sum(held_out.values()))
        tokens, sequences = source.sequences.cache.facts.tokens, len(source.sequences)
        return f"Data    {source.name}, {tokens:,} tokens, {sequences:,} + {others:,} held-out sequences"

    lines = [
        *corpus.notes,
        f"Model   {trainer.source.name}, {size}, {dtype}, {config.optimizer.name}, {loss} loss",
        f"Kernel  {trainer.attention if trainer.source.head_counts else 'those of the model itself'}",
        *map(of_data, corpus.training),
        f"Ranks   {trainer.job.size} on {trainer.job.platform.name}: replicate {parallel.replicate}, "
        f"shard {parallel.shard}, tensor {parallel.tensor}"
        + "".join(f", {axis} {size}" for axis, size in parallel if axis in ("expert", "context") and size > 1)
        + "; sharded over the replicas too" * trainer.shards_over_replicas,
        f"Output  {config.output_dir}",
        preview(corpus, trainer.source.tokenizer),
    ]
    return "\n".join(filter(None, lines))
