"""Expert and context parallelism, on the platform's collectives. Apply them before `fully_shard`."""

from hyper_parallel.parallel.balance import RouterBalance
from hyper_parallel.parallel.context import ContextParallel
from hyper_parallel.parallel.expert import parallelize_experts

__all__ = ["ContextParallel", "RouterBalance", "parallelize_experts"]
