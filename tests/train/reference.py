"""The same training as a plain loop: one process, whole batches, torch's own optimizers."""

import torch
import torch.nn.functional as F

from hyper_parallel.train.data.corpus import open_corpus
from hyper_parallel.train.data.order import Progress
from hyper_parallel.train.data.sequences import sample
from hyper_parallel.train.models.build import open_model


def corpus_of(config):
    source = open_model(config.model)
    return open_corpus(config.data, source.tokenizer, source.vocab_size, config.seed, lambda text: None)


def rows_at(corpus, position, count):
    """The rows that follow the first `position` of a run with constant weights."""
    return corpus.next_batch(Progress(sequences=position), count)[0]


def mean_loss(model, rows):
    """Each span goes through the model alone."""
    total = 0
    for row in rows:
        for span in row.spans:
            tokens, learnt = map(torch.from_numpy, row.store.read(span.start, span.end))
            output = model(tokens[None, :-1])
            logits = output if isinstance(output, torch.Tensor) else output.logits
            total += F.cross_entropy(logits[0].float(), tokens[1:], reduction="none")[learnt[1:]].sum()
    return total / sum(row.valid_tokens for row in rows)


def held_out_loss(model, config):
    (held_out,) = corpus_of(config).validation
    with torch.no_grad():
        return mean_loss(model, sample(held_out.sequences, config.validation.sequences)).item()


def plain_training(model, config):
    """The loss and the gradient norm of each step, under a constant schedule with warm-up."""
    corpus, size, lr = corpus_of(config), config.train.global_batch_size, config.optimizer.lr
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    hidden = [p for name, p in named if config.optimizer.name == "muon" and "_proj" in name]
    rest = [p for _, p in named if not any(p is matrix for matrix in hidden)]
    groups = [{"params": [p], "weight_decay": 0.1 if p.dim() > 1 else 0.0} for p in rest]
    optimizers = [torch.optim.AdamW(groups, lr, betas=(0.9, 0.95))]
    if hidden:
        optimizers.append(torch.optim.Muon(hidden, lr, adjust_lr_fn="match_rms_adamw"))
    warm_up = [torch.optim.lr_scheduler.LambdaLR(o, lambda done: min(1, (done + 1) / 2)) for o in optimizers]
    losses, norms = [], []
    for step in range(config.train.steps):
        loss = mean_loss(model, rows_at(corpus, step * size, size))
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        for stepper in (*optimizers, *warm_up):
            stepper.step()
        model.zero_grad()
    return losses, norms
