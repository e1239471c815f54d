"""The start-up that training and evaluation share: opening the model and the data, and joining the job."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from hyper_parallel.distributed.lifeline import Lifeline
from hyper_parallel.platform import Platform
from hyper_parallel.train.checkpoint.run_folder import RunFolder
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.data.corpus import Corpus, open_corpus
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.models.build import open_model
from hyper_parallel.train.models.source import ModelSource
from hyper_parallel.train.ranks.job import Job


def open_model_and_data(
    config: Config, folder: RunFolder, say: Callable[[str], None]
) -> tuple[ModelSource, Callable[..., Corpus]]:
    """Return the model's source and a function that reads the corpus, both under the run's format version."""
    rules = folder.rules_begun_with()
    source = open_model(config.model, rules)
    for note in source.check_config(config.data.seq_len):
        say(note)
    vocab_size = max(source.vocab_size, source.tokenizer.vocab_size * rules.grows_vocabulary)
    return source, partial(
        open_corpus, config.data, source.tokenizer, vocab_size, config.seed, say, rules=rules
    )


@contextmanager
def joined(config: Config, platform: Platform) -> Iterator[Job]:
    """Join the other ranks. Within this context, all of them end when one fails."""
    parallel = config.parallel
    mesh = platform.init_mesh(parallel.replicate, parallel.shard, parallel.tensor, timeout=parallel.timeout)
    _check_same_config(config, Job(platform, mesh))
    job = Job(platform, mesh, parallel.expert, parallel.context)
    with Lifeline(timedelta(seconds=parallel.timeout)), platform.checking():
        yield job


def _check_same_config(config: Config, job: Job) -> None:
    """Raise if the ranks' configs differ, which would hang them or mix their updates. Paths may differ."""
    local = {"data": {"path", "validation_path", "cache_dir", "mix"}, "model": {"hf", "tokenizer", "factory"}}
    settings = config.model_dump(mode="json", exclude=local)
    if differing := job.agreement.two_that_differ("the check of the config", settings):
        (first, ours), (second, theirs) = differing.items()
        key = next(key for key in settings if ours[key] != theirs[key])
        raise TrainError(f"Rank {second} differs from rank {first} in `{key}`. Give every host one config.")
