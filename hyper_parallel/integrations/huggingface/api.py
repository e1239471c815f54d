"""`sharded_trainer`, which makes a sharded subclass of a trainer class."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from hyper_parallel.hsdp import MixedPrecisionPolicy
from hyper_parallel.integrations.huggingface.arguments import Options, check_arguments

_Trainer = TypeVar("_Trainer")


def sharded_trainer(
    trainer_class: type[_Trainer],
    *,
    muon: bool = True,
    replicate: int | None = None,
    shard: int | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    shard_over_replicas: bool = False,
    **muon_options: Any,
) -> type[_Trainer]:
    """Return a subclass of transformers' `Trainer`, or of any subclass of it, that trains with HSDP and Muon.

    Args:
        muon: False keeps the trainer's own optimizer.
        replicate, shard: The mesh, as for `init_mesh`. By default all ranks shard.
        mp_policy: As for `fully_shard`. By default weights are gathered in their own dtype, or under
            `bf16=True` in bf16 with fp32 sums.
        shard_over_replicas: As for `fully_shard`.
        muon_options: Keywords of `Muon` and `muon_param_groups`, except those that `TrainingArguments` has.
    """
    from transformers import Trainer, TrainingArguments

    from hyper_parallel.integrations.huggingface.trainer import ShardedTrainer, check_transformers

    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise TypeError(f"sharded_trainer takes transformers' Trainer or a subclass, not {trainer_class!r}.")
    if issubclass(trainer_class, ShardedTrainer):
        raise TypeError(f"This {trainer_class.__name__} is sharded already. Call sharded_trainer once.")
    check_transformers()
    options = Options(muon, replicate, shard, mp_policy, shard_over_replicas, muon_options)

    @functools.wraps(trainer_class.__init__)
    def __init__(self: ShardedTrainer, *args: Any, **kwargs: Any) -> None:
        # A subclass may spend an hour on its data before Trainer sees the arguments.
        for given in (*args, *kwargs.values()):
            if isinstance(given, TrainingArguments):
                check_arguments(given, options)
        super(sharded, self).__init__(*args, **kwargs)
        # Sharding is last, since a subclass may still copy or change the model, or load a reference model.
        self._shard_models()

    # Our methods go below the subclass's own, whose calls of super() then reach them.
    bases = (ShardedTrainer,) if trainer_class is Trainer else (trainer_class, _base_for(trainer_class))
    sharded: Any = type(trainer_class.__name__, bases, {"__init__": __init__, "_sharding_options": options})
    return sharded


def _base_for(trainer_class: type) -> type:
    if any(each.__module__.startswith("sentence_transformers.") for each in trainer_class.__mro__):
        from hyper_parallel.integrations.huggingface.sentence_trainer import ShardedSentenceTrainer

        return ShardedSentenceTrainer
    from hyper_parallel.integrations.huggingface.trainer import ShardedTrainer

    return ShardedTrainer
