"""Whether a run shards over its replicas too, where its config leaves that open."""

from __future__ import annotations

import torch

from hyper_parallel.optim.muon.newton_schulz import Orthogonalizer
from hyper_parallel.platform import Platform
from hyper_parallel.train.config.schema import Config


def shards_over_replicas(config: Config, platform: Platform) -> bool:
    """Whether to shard over replicas too. If unset, it is on unless that costs traffic or device memory.

    The gathered copy of a shard is never larger than the master weights and optimizer state that it saves.
    Under offload those are in host memory, while the replicas' collectives borrow some of the device's.
    """
    parallel, optimizer, replicas = config.parallel, config.optimizer, config.parallel.replicate or 1
    if replicas == 1 or parallel.shard_over_replicas is not None:
        return replicas > 1 and bool(parallel.shard_over_replicas)
    policy = config.precision.policy(platform.capabilities)
    weight, gradient = (
        (dtype or torch.float32).itemsize for dtype in (policy.param_dtype, policy.reduce_dtype)
    )
    # A weight is gathered in place of the second half of its gradient's all-reduce.
    if parallel.offload or weight > gradient:
        return False
    if optimizer.name != "muon":
        return True
    # A matrix's pieces go to their owner and back, in place of its update going to every replica.
    update = Orthogonalizer.on(platform, optimizer.newton_schulz.build()).wire_dtype.itemsize
    on_one_level = gradient + update * (optimizer.dion2.fraction if optimizer.dion2 else 1)
    return optimizer.pipeline.transport == "all_to_all" and weight + 2 * update / replicas <= on_one_level
