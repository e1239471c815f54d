"""One example as the model will see it, to show before the first step."""

from __future__ import annotations

from itertools import groupby

from hyper_parallel.train.data.corpus import Corpus
from hyper_parallel.train.data.tokenizer import Tokenizer

_LONGEST_STRETCH = 300


def preview(corpus: Corpus, tokenizer: Tokenizer) -> str | None:
    """None if all tokens of the data are learnt, or are not this tokenizer's."""
    for source in corpus.training:
        cache = source.sequences.cache
        if cache.facts.whole_documents and cache.facts.largest_token < tokenizer.vocab_size:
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
