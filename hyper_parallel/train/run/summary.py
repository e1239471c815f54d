"""What a run says of itself before its first step."""

from __future__ import annotations

from itertools import groupby

from hyper_parallel._torch_compat import dtype_name
from hyper_parallel.train.data.cache import TokenCache
from hyper_parallel.train.data.corpus import Corpus, Source
from hyper_parallel.train.data.tokenizer import Tokenizer
from hyper_parallel.train.run.trainer import Trainer

_LONGEST_STRETCH = 300


def summary(trainer: Trainer) -> str:
    config, corpus, parallel = trainer.config, trainer.corpus, trainer.config.parallel
    parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
    trained = sum(parameter.numel() for parameter in trainer.model.parameters() if parameter.requires_grad)
    dtype = dtype_name(trainer.policy.param_dtype)
    size = f"{parameters:,} parameters" + f" ({trained:,} trained)" * (trained < parameters)
    loss = "whole" if trainer.head is None else "chunked"
    held_out = {source.name: len(source.sequences) for source in corpus.validation}

    def of_data(source: Source) -> str:
        others = held_out.get(source.name, 0 if config.data.mix else sum(held_out.values()))
        tokens, sequences = source.sequences.store.facts.tokens, len(source.sequences)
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


def data_table(trainer: Trainer) -> str:
    """Give the run's length, and each source's tokens, its share of the run, and how often it is read."""
    corpus, at_end = trainer.corpus, trainer.length.taken_at_end(trainer.progress)
    cursors = corpus.cursors(trainer.progress)[: len(at_end)]
    own = [taken - cursor.inherited for taken, cursor in zip(at_end, cursors, strict=True)]
    rows = [("tokens", "share", "passes", "source")]
    for source, cursor, count in zip(corpus.training, cursors, own, strict=True):
        passes = f"{count / cursor.sequences:.3g}"
        passes += f" after {cursor.inherited / cursor.sequences:.3g}" * bool(cursor.inherited)
        rows.append(
            (f"{source.sequences.store.facts.tokens:,}", f"{count / sum(own):.1%}", passes, source.name)
        )
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = ["  ".join(["", *map(str.rjust, row, widths), row[-1]]) for row in rows]
    passes_in_all = sum(own) / len(corpus)
    title = f"The run takes {trainer.steps:,} steps, and makes {passes_in_all:.3g} pass(es) over the data."
    return "\n".join([title, *lines])


def preview(corpus: Corpus, tokenizer: Tokenizer) -> str | None:
    """Return one example with its loss mask marked. None if no source has masks and decodable tokens."""
    for cache in (source.sequences.store for source in corpus.training):
        is_shown = cache.facts.whole_documents and cache.facts.largest_token < tokenizer.vocab_size
        if is_shown and isinstance(cache, TokenCache):
            start, end, *_ = next(document for document in cache.documents() if document.is_whole)
            tokens, learnt = cache.read(start, min(end, start + corpus.seq_len + 1))
            text = ""
            for counts, run in groupby(zip(tokens.tolist(), learnt, strict=True), lambda pair: pair[1]):
                stretch, half = tokenizer.decode([token for token, _ in run]), _LONGEST_STRETCH // 2
                if len(stretch) > _LONGEST_STRETCH:
                    stretch = f"{stretch[:half]} … {stretch[-half:]}"
                text += f"⟦{stretch}⟧" if counts else stretch
            return f"An example, with what is ⟦learnt⟧:\n{text}"
    return None
