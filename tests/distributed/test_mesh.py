import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import get_platform
from hyper_parallel.distributed.mesh import fill_mesh_sizes, group_timeout
from hyper_parallel.platform.lookup import platform_for
from tests.legs import leg_platform
from tests.ranks import COLLECTIVE_TIMEOUT, cached_mesh, free_port, run_ranks


@pytest.mark.parametrize(
    ("given", "filled"),
    [
        ((None, None, None), (1, 8, 1)),
        ((2, None, None), (2, 4, 1)),
        ((None, 2, None), (4, 2, 1)),
        ((None, None, 2), (1, 4, 2)),
        ((None, 2, 2), (2, 2, 2)),
        ((2, 4, None), (2, 4, 1)),
    ],
)
def test_sizes_left_out_are_filled_in(given, filled):
    assert fill_mesh_sizes(8, *given) == filled


@pytest.mark.parametrize(
    "given", [(3, None, None), (2, 2, None), (None, 16, None), (0, None, None), (2.0, 4, 1), (True, 8, 1)]
)
def test_sizes_that_do_not_fit_are_refused(given):
    with pytest.raises(ValueError, match="mesh"):
        fill_mesh_sizes(8, *given)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), None, "60"])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="timeout"):
        get_platform("cpu").init_mesh(timeout=timeout)


def _describe_mesh():
    with torch.device("meta"):
        mesh = leg_platform().init_mesh(2, 1, 2, timeout=COLLECTIVE_TIMEOUT)
    return mesh.mesh.tolist(), mesh.mesh_dim_names, mesh.device_type == leg_platform().device.type


@pytest.mark.every_platform
def test_the_mesh_is_on_the_platforms_device_whatever_the_default_one():
    assert run_ranks(4, _describe_mesh)[3] == ([[[0, 1]], [[2, 3]]], ("replicate", "shard", "tensor"), True)


def _make_a_mesh_while_checking():
    with get_platform("sim").checking():
        get_platform("cpu").init_mesh(timeout=COLLECTIVE_TIMEOUT)
        return platform_for("cpu").name


def test_making_a_mesh_does_not_turn_checking_off():
    assert run_ranks(2, _make_a_mesh_while_checking) == ["sim", "sim"]


def _wait_alone():
    """Each rank starts another collective, in a group of its own choice, and nobody joins it."""
    platform, rank = leg_platform(), dist.get_rank()
    group = platform.init_mesh(2, 2, timeout=1).get_group("shard" if rank in (0, 3) else "replicate")
    one, two, collectives = torch.zeros(1), torch.zeros(2), platform.collectives
    began = time.monotonic()
    with pytest.raises(RuntimeError, match="(?i)timed out|timeout"):
        [
            lambda: collectives.all_gather(two, one, group),
            lambda: collectives.reduce_scatter(one, two, group),
            lambda: collectives.all_to_all(two, two.clone(), [1, 1], [1, 1], group),
            lambda: collectives.all_reduce(one, group),
        ][rank]().wait()
    waited = time.monotonic() - began
    dist.barrier(cached_mesh().get_group("shard"))
    return waited


def test_the_timeout_reaches_every_group_and_collective():
    assert all(waited > 0.9 for waited in run_ranks(4, _wait_alone, timeout=40, fresh=True))


def _timeouts_after_joining(ports):
    rank, found = dist.get_rank(), []
    for port, (joined, asked) in zip(ports, [(30, None), (7200, None), (1800, None), (30, 50)], strict=True):
        dist.destroy_process_group()
        dist.init_process_group(
            "gloo", f"tcp://127.0.0.1:{port}", joined and timedelta(seconds=joined), 2, rank
        )
        mesh = get_platform("cpu").init_mesh(**{"timeout": asked} if asked else {})
        found.append({group_timeout(group).total_seconds() for group in mesh.get_all_groups()})
        dist.barrier()
    return found


def test_a_mesh_without_a_timeout_keeps_that_of_init_process_group():
    found = run_ranks(2, _timeouts_after_joining, [free_port() for _ in range(4)], fresh=True)
    assert found == [[{30}, {7200}, {1800}, {50}]] * 2


def run_job(script, world_size):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
    job |= {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
    script = f"import os, torch\nfrom hyper_parallel import get_platform\nplatform = get_platform()\n{script}"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env={**os.environ, **job, "RANK": str(rank), "LOCAL_RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(world_size)
    ]
    try:
        return [(rank.communicate(timeout=120)[1], rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.every_platform
def test_a_normal_exit_is_silent_with_or_without_destroy_process_group():
    script = """
mesh = platform.init_mesh()
with platform.checking():
    platform.collectives.all_reduce(torch.ones(4, device=platform.device), mesh.get_group("shard")).wait()
if os.environ["RANK"] == "1":
    torch.distributed.destroy_process_group()
"""
    assert run_job(script, 2) == [("", 0), ("", 0)]


def test_ranks_that_ask_for_different_meshes_all_say_so():
    for error, code in run_job("platform.init_mesh(replicate=int(os.environ['RANK']) + 1)", 2):
        assert code == 1 and "Ranks ask for different meshes" in error
