"""Whole training steps of HSDP and Muon on each backend, beside one process on the same device."""

import contextlib
import copy
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel
from hyper_parallel.optim import Muon, muon_param_groups
from hyper_parallel_sim.clocks import host, timeline
from tests.legs import leg_platform
from tests.ranks import COLLECTIVE_TIMEOUT, run_ranks


def train(platform, variant, around_step=contextlib.nullcontext):
    """The losses of this rank's batch, under the sharded model and under the whole one."""
    mesh = platform.init_mesh(replicate=max(1, dist.get_world_size() // 2), timeout=COLLECTIVE_TIMEOUT)
    options = {
        "fp32": {},
        "bf16": {"mp_policy": hyper_parallel.MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
        "offload": {"offload_policy": hyper_parallel.CPUOffloadPolicy()},
    }
    options = {name: value for part in variant.split() for name, value in options[part].items()}
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 45), nn.SiLU(), nn.Linear(45, 32)) for _ in range(3)
    ]
    whole = nn.Sequential(nn.Embedding(20, 32), *blocks, nn.Linear(32, 20)).to(platform.device)
    tokens = torch.randint(20, (mesh.size(), 16)).to(platform.device)
    sharded = copy.deepcopy(whole)
    for module in (*sharded[1:-1], sharded):
        hyper_parallel.fully_shard(module, mesh=mesh, **options)

    def losses(model, batch):
        optimizer, found = Muon(muon_param_groups(model), lr=0.02), []
        for step in range(4):
            with around_step(step):
                logits = model(batch).float()
                each = nn.functional.cross_entropy(logits.mT, batch.roll(1, 1), reduction="none").mean(1)
                each.mean().backward()
                hyper_parallel.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            found.append(each.detach())
        return torch.stack(found).cpu()

    return losses(sharded, tokens[dist.get_rank()][None])[:, 0], losses(whole, tokens)[:, dist.get_rank()]


def _train_on_the_leg(variant):
    return train(leg_platform(), variant)


@pytest.mark.every_platform
@pytest.mark.parametrize(
    ("world_size", "variant"), [(2, "fp32"), (4, "bf16"), (2, "offload"), (2, "bf16 offload")]
)
def test_training_follows_one_process(world_size, variant):
    for sharded, whole in run_ranks(world_size, _train_on_the_leg, variant):
        assert whole[-1] < 0.9 * whole[0]
        # Newton-Schulz runs in bf16 on an accelerator, which magnifies the last bit of a gradient.
        torch.testing.assert_close(sharded, whole, rtol=2e-2 if "bf16" in variant else 5e-3, atol=0)


def _calls_that_block_the_host(variant):
    platform, calls = hyper_parallel.get_platform("sim"), set()

    def noting(block):
        def note(*args):
            calls.add("".join(traceback.format_stack(limit=12)))
            block(*args)

        return note

    @contextlib.contextmanager
    def watched(step):
        with contextlib.ExitStack() as stack:
            # The first step makes the plans, from the mesh's own tensor of ranks.
            for owner, name in [(host, "wait"), (timeline, "drain")] if step else []:
                stack.enter_context(mock.patch.object(owner, name, noting(getattr(owner, name))))
            yield

    with platform.checking():
        train(platform, variant, watched)
    return calls


def test_a_step_blocks_the_host_only_to_offload():
    calls = set().union(*run_ranks(4, _calls_that_block_the_host, "bf16"))
    assert not calls, "\n".join(calls)
    assert all(run_ranks(2, _calls_that_block_the_host, "offload"))
