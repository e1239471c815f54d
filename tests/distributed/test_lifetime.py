"""Destroying the process group frees what was made for it."""

import gc
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.optim import optimizer as torch_optimizers

from hyper_parallel.optim import Muon, muon_param_groups
from tests.hsdp.reference import batch, pair, shard_blocks
from tests.ranks import free_port, run_ranks


def _train_once(port, rank):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timedelta(seconds=60), 2, rank)
    model = shard_blocks(pair()[0], None)
    optimizer = Muon(muon_param_groups(model))
    for _ in range(2):
        model(batch()).sum().backward()
        optimizer.step()
    dist.barrier()
    dist.destroy_process_group()
    return model


def _join_and_leave(ports):
    rank, counts = dist.get_rank(), []
    dist.destroy_process_group()
    for port in ports:
        model = _train_once(port, rank)
        with pytest.raises(RuntimeError, match="destroyed"):
            model(torch.ones(1, 10))
        del model
        gc.collect()
        assert not torch_optimizers._global_optimizer_post_hooks
        with open("/proc/self/maps") as maps:
            assert "memfd:hyper_parallel" not in maps.read()
        counts.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])
    return counts


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_descriptors_and_threads_stay_flat_over_ten_process_groups():
    for counts in run_ranks(2, _join_and_leave, [free_port() for _ in range(10)], fresh=True):
        assert all(last <= first for first, last in zip(counts[1], counts[-1], strict=True)), counts
