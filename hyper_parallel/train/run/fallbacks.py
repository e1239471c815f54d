"""What a run does with its rows when the model has failed a trial, and what it says about that."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from hyper_parallel.train.checkpoint.manifest import Manifest, list_checkpoints
from hyper_parallel.train.checkpoint.run_folder import RunFolder
from hyper_parallel.train.checkpoint.tensors import Damaged
from hyper_parallel.train.data.corpus import Corpus
from hyper_parallel.train.models.tuning import base_name
from hyper_parallel.train.run.trainer import Trainer


def corpus_begun_with(
    folder: RunFolder, read_data: Callable[..., Corpus], say: Callable[[str], None]
) -> Corpus:
    """Open the data. A run that began with padded rows keeps them, even if its model can now be packed."""
    corpus, begun_with = read_data(), _fingerprint_in(folder)
    if corpus.isolates and begun_with not in (None, corpus.fingerprint):
        padded = read_data(can_isolate=False)
        if padded.fingerprint == begun_with:
            say("The run began with one row in each sequence, so each is padded.")
            return padded
    return corpus


def fall_back(
    trainer: Trainer, folder: RunFolder, read_data: Callable[..., Corpus], say: Callable[[str], None]
) -> None:
    """Stop packing or padding rows if the model cannot take that, and tell the user.

    A run that began packed keeps its batches, which the loader then unpacks.
    """
    abilities, name = trainer.abilities, trainer.source.name
    if trainer.unpacks:
        padded = read_data(can_isolate=False)
        if not _fingerprint_in(folder) == trainer.corpus.fingerprint != padded.fingerprint:
            trainer.train_on(padded)
        fate = "has a sequence of its own" if trainer.trims else "is padded"
        say(
            f"{name} cannot keep the documents of a sequence apart, so each {fate}: "
            f"when packed, {abilities.packing_obstacle}."
        )
    if trainer.trims:
        say(
            f"{name} cannot take padding, so it is trimmed, and only rows of one length share a micro-batch: "
            f"when padded, {abilities.padding_obstacle}."
        )


def corrections(trainer: Trainer) -> list[str]:
    """List the workarounds that keep this model's results right, so that a resume can report new ones."""
    kept = trainer.source.kept_in_fp32(trainer.policy.param_dtype)
    applies = {
        "keeps packed rows apart": trainer.unpacks,
        "trims padding": trainer.trims,
        "computes in fp32 what transformers keeps so": any(
            base_name(name) in kept for name, _ in trainer.model.named_parameters()
        ),
    }
    return [phrase for phrase, is_so in applies.items() if is_so]


def _fingerprint_in(folder: RunFolder) -> str | None:
    for checkpoint in list_checkpoints(folder.checkpoints):
        with suppress(Damaged):
            return Manifest.read(checkpoint).run.data
    return None
