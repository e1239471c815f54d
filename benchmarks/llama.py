"""These Llama-style workloads can be sharded by HSDP or by FSDP2."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.fsdp as fsdp2
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel import FSDPModule, get_platform
from hyper_parallel.train.models.decoder import Decoder

_VOCABULARY = 256


@dataclass(frozen=True)
class Workload:
    dim: int
    ffn_dim: int
    heads: int
    kv_heads: int
    layers: int
    tokens: int
    """The number of tokens that each rank has in a step."""

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        # The trainer's own config class would need pydantic.
        config: Any = SimpleNamespace(**vars(self), tie_embeddings=False, norm_eps=1e-5, rope_theta=1e4)
        with get_platform().device:
            return Decoder(config, _VOCABULARY)

    def sharded(self, library: ModuleType, mesh: DeviceMesh) -> Any:
        """Shard a new model by block. It computes in the platform's fast dtype and reduces in fp32."""
        model = self.model()
        policy = library.MixedPrecisionPolicy(get_platform().capabilities.matmul_dtype, torch.float32)
        for module in (*model.layers, model):
            library.fully_shard(module, mesh=mesh, mp_policy=policy)
        return model

    def forward_backward(self, model: nn.Module) -> Callable[[], torch.Tensor]:
        generator = torch.Generator().manual_seed(dist.get_rank())
        tokens = torch.randint(_VOCABULARY, (1, self.tokens + 1), generator=generator)
        tokens = tokens.to(get_platform().device)
        params = list(model.parameters())

        def step() -> torch.Tensor:
            for param in params:
                param.grad = None
            loss = nn.functional.cross_entropy(model(tokens[:, :-1])[0].float(), tokens[0, 1:])
            loss.backward()
            return loss.detach()

        return step


WORKLOADS = {"smol": Workload(576, 1536, 9, 3, 8, 256), "deep": Workload(64, 128, 4, 2, 32, 16)}


def with_our_collectives(model: nn.Module) -> nn.Module:
    """Make FSDP2 use the platform's collectives, so that only the two libraries' own work differs."""
    for module in model.modules():
        # Our units are instances of torch's class too, but they use the platform's collectives already.
        if isinstance(module, fsdp2.FSDPModule) and not isinstance(module, FSDPModule):
            module.set_custom_all_gather(_AllGather())
            module.set_custom_reduce_scatter(_ReduceScatter())
    return model


class _Allocating:
    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Allocating):
    def __call__(self, output_tensor: Any, input_tensor: Any, group: Any, async_op: bool = False) -> None:
        get_platform().collectives.all_gather(output_tensor, input_tensor, group).wait()


class _ReduceScatter(_Allocating):
    def __call__(
        self, output_tensor: Any, input_tensor: Any, group: Any, op: Any, async_op: bool = False
    ) -> None:
        get_platform().collectives.reduce_scatter(output_tensor, input_tensor, group).wait()
        if op == dist.ReduceOp.AVG:
            output_tensor.div_(group.size())
