"""Compares a few steps of HSDP and of Muon on all ranks with the same steps in one process."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

from hyper_parallel import CPUOffloadPolicy, MixedPrecisionPolicy, clip_grad_norm_, fully_shard
from hyper_parallel.cli.check_checkpoint import check_checkpoint
from hyper_parallel.optim import Muon, muon_param_groups
from hyper_parallel.platform import Platform
from hyper_parallel.platform.contract.expect import expect

_STEPS = 3
_WIDTH = 48
# Sums in another order differ by rounding, which on some devices is TF32's. A lost shard differs by far more.
_GRADIENT_TOLERANCE = 2e-3
# The bits are equal unless the device's batched bf16 product depends on the batch size.
_UPDATE_TOLERANCE = 5e-2


def training_checks(platform: Platform, mesh: DeviceMesh, timeout: float) -> dict[str, Callable[[], None]]:
    """Return the checks by name. They run on `mesh`, and also on two replicas where the ranks allow that."""
    meshes, two_levels = [mesh], {}
    if mesh.size() % 2 == 0:
        replicas = platform.init_mesh(replicate=2, timeout=timeout)
        meshes += [replicas] * (mesh.size() >= 4)
        name = f"HSDP: {_STEPS} steps sharded over 2 replicas too match one process"
        two_levels[name] = partial(_check_hsdp, platform, replicas, shard_over_replicas=True)
    checks: dict[str, Callable[[], None]] = {
        f"{name}: {_STEPS} steps on a {layout.size(0)} x {layout.size(1)} mesh match {reference}": partial(
            check, platform, layout
        )
        for layout in meshes
        for name, reference, check in (
            ("HSDP", "one process", _check_hsdp),
            ("Muon", "one process", _check_muon),
            ("offload", "those without it", _check_offload),
        )
    }
    return {**checks, **two_levels, "checkpoint: written and read back": partial(check_checkpoint, platform)}


def _check_hsdp(platform: Platform, mesh: DeviceMesh, **options: Any) -> None:
    whole, sharded = _models(platform, mesh, **options)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (whole, sharded)]
    generator, errors = torch.Generator().manual_seed(1), {}
    for step in range(1, _STEPS + 1):
        batch = torch.randn(mesh.size(), 4, _WIDTH, generator=generator, device="cpu").to(platform.device)
        whole(batch).square().mean().backward()
        sharded(batch[dist.get_rank()]).square().mean().backward()
        for (name, expected), actual in zip(whole.named_parameters(), sharded.parameters(), strict=True):
            errors[f"the gradient of {name} in step {step}"] = _relative_error(actual.grad, expected.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    _expect_small(errors, _GRADIENT_TOLERANCE)


def _check_muon(platform: Platform, mesh: DeviceMesh) -> None:
    whole, sharded = ([p for p in model.parameters() if p.dim() == 2] for model in _models(platform, mesh))
    optimizers = [Muon(matrices, lr=0.02) for matrices in (whole, sharded)]
    with torch.no_grad():
        # From zero, a weight is the sum of its updates, and nothing hides an error in them.
        for matrix in (*whole, *sharded):
            matrix.zero_()
    generator = torch.Generator().manual_seed(2)
    for _ in range(_STEPS):
        for plain, shard in zip(whole, sharded, strict=True):
            assert isinstance(shard, DTensor)
            plain.grad = torch.randn(plain.shape, generator=generator, device="cpu").to(platform.device)
            shard.grad = distribute_tensor(plain.grad.clone(), mesh, shard.placements, src_data_rank=None)
        for optimizer in optimizers:
            optimizer.step()
    errors = {
        f"the update of matrix {index}": _relative_error(actual, expected)
        for index, (actual, expected) in enumerate(zip(sharded, whole, strict=True))
    }
    _expect_small(errors, _UPDATE_TOLERANCE)


def _check_offload(platform: Platform, mesh: DeviceMesh) -> None:
    """Compare steps with and without CPU offload.

    They use bf16, so that the copies to the device also cast.
    """
    policy, updates = MixedPrecisionPolicy(torch.bfloat16, torch.float32), []
    batch = torch.randn(4, _WIDTH, generator=torch.Generator().manual_seed(dist.get_rank()), device="cpu")
    for options in ({}, {"offload_policy": CPUOffloadPolicy()}):
        whole, model = _models(platform, mesh, mp_policy=policy, **options)
        optimizer = Muon(muon_param_groups(model), lr=0.02, adamw_eps=1e-3)
        for _ in range(_STEPS):
            model(batch.to(platform.device)).float().square().mean().backward()
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        pairs = zip(model.parameters(), whole.parameters(), strict=True)
        updates.append([_gathered(after, platform) - before.detach() for after, before in pairs])
    errors = {
        f"the update of {name}": float((actual - expected).norm() / expected.norm())
        for (name, _), expected, actual in zip(whole.named_parameters(), *updates, strict=True)
    }
    _expect_small(errors, _UPDATE_TOLERANCE)


@torch.no_grad()
def _gathered(shard: torch.Tensor, platform: Platform) -> torch.Tensor:
    assert isinstance(shard, DTensor)
    local, mesh = shard.to_local().to(platform.device), shard.device_mesh
    return DTensor.from_local(
        local, mesh, shard.placements, shape=shard.shape, stride=shard.stride()
    ).full_tensor()


def _models(platform: Platform, mesh: DeviceMesh, **options: Any) -> tuple[nn.Module, nn.Module]:
    torch.manual_seed(0)
    # 67 rows divide evenly among no usual number of ranks.
    blocks = [nn.Sequential(nn.Linear(_WIDTH, 67), nn.Tanh(), nn.Linear(67, _WIDTH)) for _ in range(3)]
    whole = nn.Sequential(*blocks, nn.Linear(_WIDTH, 5)).to(platform.device)
    sharded = copy.deepcopy(whole)
    for block in list(sharded)[:-1]:
        fully_shard(block, mesh=mesh, **options)
    fully_shard(sharded, mesh=mesh, **options)
    return whole, sharded


@torch.no_grad()
def _relative_error(sharded: torch.Tensor | None, expected: torch.Tensor | None) -> float:
    """The RMS error of this rank's shard, over the RMS of the whole tensor. It needs no collective."""
    if not isinstance(sharded, DTensor) or expected is None:
        return float("inf")
    own = distribute_tensor(expected, sharded.device_mesh, sharded.placements, src_data_rank=None).to_local()
    share = max(1, own.numel()) / expected.numel()
    return float((sharded.to_local() - own).norm() / (expected.norm() * share**0.5))


def _expect_small(errors: dict[str, float], tolerance: float) -> None:
    for what, error in errors.items():
        expect(error <= tolerance, f"{what} is off by {error:.2g} of its norm")
