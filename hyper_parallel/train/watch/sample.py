"""Generate a short text with the trained model, to print when a run ends."""

from __future__ import annotations

from collections.abc import Callable

import torch

from hyper_parallel.train.data.corpus import Corpus
from hyper_parallel.train.data.tokenizer import Tokenizer
from hyper_parallel.train.settings.section import Count, NonNegative, Section

_PROMPT_TOKENS = 16


class SampleConfig(Section):
    tokens: Count = 64
    """Tokens to generate when the run ends. Each takes a forward pass; 0 turns the sample off."""
    prompt: str | None = None
    """The text to continue. By default the first prompt of the data, or its first few tokens."""
    temperature: NonNegative = 0.7
    """The sampling temperature. 0 always takes the likeliest token."""


def generate_sample(
    config: SampleConfig,
    predict: Callable[[torch.Tensor], torch.Tensor],
    tokenizer: Tokenizer,
    corpus: Corpus,
    seed: int,
) -> str | None:
    """Return a prompt and the model's continuation.

    Return None if sampling is off, or if the data's first tokens lie outside the tokenizer's vocabulary.
    """
    data = corpus.training[0].sequences
    span = data.rows([0])[0].spans[0]
    opening, learnt = data.store.read(span.start, span.end)
    if not config.tokens or opening.max() >= tokenizer.vocab_size:
        return None
    tokens = opening[: int(learnt.argmax()) or _PROMPT_TOKENS].tolist()
    if config.prompt:
        tokens = tokenizer.document_start + tokenizer.encode([config.prompt])[0].tolist() or tokens
    generator, prompt_length = torch.Generator().manual_seed(seed), len(tokens)
    # No rank stops early, since the others need it for every forward pass.
    for _ in range(config.tokens):
        logits = predict(torch.tensor([tokens[-corpus.seq_len :]]))[: tokenizer.vocab_size].float().cpu()
        gumbel = -torch.empty_like(logits).exponential_(generator=generator).log()
        tokens.append(int((logits + config.temperature * gumbel).argmax()))
    stops = tokenizer.chat_stop_tokens() if data.store.facts.chats else tokenizer.end_of_text
    ends = (index for index in range(prompt_length, len(tokens)) if tokens[index] in stops)
    return tokenizer.decode(tokens[: next(ends, None)])
