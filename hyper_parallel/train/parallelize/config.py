"""The `parallel` and `precision` sections."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import ValidationError, WrapValidator, model_validator

from hyper_parallel import MixedPrecisionPolicy
from hyper_parallel.platform import Capabilities, Platform
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.settings.section import DTYPES, Conflict, Count, Positive, Section, Size


def _flag_or_selective(value: Any, validate: Any) -> Any:
    try:
        return validate(value.lower() if isinstance(value, str) else value)
    except ValidationError:
        raise ValueError("must be true, false or selective") from None


class ParallelConfig(Section):
    replicate: Size | None = None
    """Copies of the sharded model. By default 1, or the ranks that are left if `shard` is given."""
    shard: Size | None = None
    """Ranks that share one copy of the weights and optimizer state. By default the ranks that are left."""
    shard_over_replicas: bool | None = None
    """Shard the training state over the replicas too. By default on, unless it costs traffic or memory."""
    tensor: Size = 1
    """The degree of tensor parallelism: ranks that split each layer's matrices, and see the same batch."""
    expert: Size = 1
    """The degree of expert parallelism: ranks that divide each layer's experts. It must divide `shard`."""
    context: Size = 1
    """The degree of context parallelism: ranks that split each sequence. It must divide `shard`."""
    reshard_after_forward: bool = True
    """Free a block's gathered weights after its forward pass. `false` saves gathers, and costs memory."""
    bucket_bytes: Count | None = None
    """The size of a gradient bucket. By default that of `fully_shard`; 0 reduces each gradient alone."""
    activation_checkpointing: Annotated[bool | Literal["selective"], WrapValidator(_flag_or_selective)] = (
        False
    )
    """`true` recomputes each block in backward. `selective` recomputes all but matmuls and attention."""
    compile: bool = False
    """Run each block, and the chunked loss, through `torch.compile`."""
    offload: bool = False
    """Keep sharded weights, gradients and optimizer state in host memory."""
    timeout: Positive = 600.0
    """Seconds that a rank waits for the others before it gives up."""

    @model_validator(mode="after")
    def _check(self) -> ParallelConfig:
        if self.tensor > 1 and self.expert * self.context > 1:
            raise Conflict(
                "tensor",
                "parallel.tensor is not offered with parallel.expert or parallel.context. "
                "Set it to 1, or both of those.",
            )
        return self

    @property
    def recomputes_everything(self) -> bool:
        return self.activation_checkpointing is True

    def check_fits(self, platform: Platform) -> None:
        if self.compile and not platform.capabilities.compile:
            raise ConfigError(
                f"parallel.compile needs a compiler, and the platform {platform.name} has none here. "
                "Set parallel.compile=false."
            )


class PrecisionConfig(Section):
    param: Literal["auto", "fp32", "bf16"] = "auto"
    """The dtype of forward and backward. `auto` is the device's faster one. Master weights are fp32."""
    reduce: Literal["fp32", "bf16"] = "fp32"
    """The dtype in which gradients are summed over ranks."""

    def policy(self, capabilities: Capabilities) -> MixedPrecisionPolicy:
        return MixedPrecisionPolicy(DTYPES.get(self.param, capabilities.matmul_dtype), DTYPES[self.reduce])
