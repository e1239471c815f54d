import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

from hyper_parallel.distributed import sockets
from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.distributed.attempt import fresh_store
from hyper_parallel.distributed.local_link import local_link
from hyper_parallel.distributed.slurm import torchrun_variables
from tests.distributed.test_mesh import run_job
from tests.legs import leg_platform
from tests.ranks import COLLECTIVE_TIMEOUT, run_ranks

TASK = {
    "SLURM_JOB_ID": "4711",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "20",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "rack[1-2]-gpu[07-09,12],big1",
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "ENVIRONMENT": "BATCH",
}


def test_a_task_of_srun_gets_torchruns_variables():
    found = torchrun_variables(TASK)
    port = found.pop("MASTER_PORT")
    assert found == {
        "RANK": "17",
        "LOCAL_RANK": "1",
        "WORLD_SIZE": "20",
        "LOCAL_WORLD_SIZE": "4",
        "MASTER_ADDR": "rack1-gpu07",
    }
    assert torchrun_variables(TASK | {"SLURM_PROCID": "0"})["MASTER_PORT"] == port
    assert torchrun_variables(TASK | {"SLURM_STEP_ID": "1"})["MASTER_PORT"] != port


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {name: value for name, value in TASK.items() if "STEP" not in name},
        TASK | {"SLURM_STEP_NUM_TASKS": "1"},
        TASK | {"SLURM_PTY_PORT": "40000"},
    ],
    ids=["no SLURM", "the batch script", "one task", "an interactive shell"],
)
def test_what_runs_alone_under_slurm_waits_for_nobody(environment):
    assert torchrun_variables(environment) == {}


def test_an_attempt_sees_no_key_of_earlier_ones_however_they_ended():
    store, short, long = dist.HashStore(), timedelta(seconds=0.2), timedelta(seconds=60)

    def attempt(ranks, timeout, late):
        def join(rank):
            time.sleep(0.05 * (rank == late))
            fresh = fresh_store(store, rank, 3, timeout)
            return fresh.add("joined", 1)

        with ThreadPoolExecutor(3) as threads:
            return sorted(threads.map(join, ranks))

    for late, survivors in enumerate([(0, 1), (1, 2), (0,)]):
        assert attempt(range(3), long, late) == [1, 2, 3]
        with pytest.raises(RuntimeError, match="(?i)time"):
            attempt(survivors, short, late)
    assert attempt(range(3), long, 0) == [1, 2, 3]


def test_a_group_of_the_users_own_survives_what_an_earlier_attempt_left(monkeypatch, tmp_path):
    script = """
import time, torch.distributed as dist
from hyper_parallel.distributed.agreement import Agreement
rank = int(os.environ["RANK"])
kept = dist.FileStore(os.environ["KEPT_STORE"])
for attempt in range(3):
    # A new host has counted no restart.
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt * rank)
    # Plain gloo would read dead addresses too, so its own keys go under a prefix.
    gloo = lambda store, *rest: dist.ProcessGroupGloo(dist.PrefixStore(str(attempt), store), *rest)
    dist.Backend.register_backend(f"own{attempt}", gloo, devices=["cpu"])
    dist.init_process_group(f"own{attempt}", store=kept, rank=rank, world_size=2)
    time.sleep(0.2 * rank)
    assert Agreement([dist.group.WORLD], "test").meet("here", rank + attempt) == 1 + attempt
    dist.all_reduce(torch.zeros(1))
    dist.destroy_process_group()
"""
    monkeypatch.setenv("KEPT_STORE", str(tmp_path / "store"))
    assert run_job(script, 2) == [("", 0), ("", 0)]


def test_an_uncaught_exception_ends_the_process_though_leaving_would_block():
    script = """
import sys, time
platform.init_mesh()
# As NCCL's does while the other ranks are in a collective.
torch.distributed.destroy_process_group = lambda: time.sleep(1000)
print("unflushed", end="", file=sys.stderr)
1 / 0
"""
    for error, code in run_job(script, 2):
        assert code == 1 and "ZeroDivisionError" in error and "unflushed" in error


def _with_few_descriptors():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, hard))
    sockets.reserve_descriptors(64, True)
    raised, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    sockets.reserve_descriptors(1024, False)
    with pytest.raises(sockets.CannotJoin, match="1024 ranks needs about .*ulimit -n"):
        sockets.reserve_descriptors(1024, True)
    return raised


def test_a_low_limit_on_open_files_is_raised_or_refused():
    assert run_ranks(1, _with_few_descriptors, fresh=True)[0] >= 1024


def count_sockets():
    """While no rank connects."""
    dist.barrier()
    links = (os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in os.listdir("/proc/self/fd"))
    count = sum("socket:" in link for link in links)
    dist.barrier()
    return count


def _sockets_of_a_mesh_and_a_meeting():
    local_link().reaches = lambda *_: False
    counts = [count_sockets()]
    for most_fully_connected in (8, 7):
        sockets.MOST_RANKS_FULLY_CONNECTED = most_fully_connected
        mesh = leg_platform().init_mesh(2, 4, timeout=COLLECTIVE_TIMEOUT)
        counts.append(count_sockets())
    Agreement([dist.group.WORLD], "test").meet("the test")
    counts.append(count_sockets())
    # What connects at first use still works.
    dist.all_reduce(ones := torch.ones(1), group=mesh.get_group("shard"))
    return [after - before for before, after in pairwise(counts)], ones.item()


def test_in_a_large_job_ranks_connect_only_to_those_that_they_talk_to():
    for (eager, lazy, meeting), total in run_ranks(8, _sockets_of_a_mesh_and_a_meeting, fresh=True):
        # Each gloo group has a listener. A meeting talks to the ranks 1, 2 and 4 away.
        assert (eager, lazy, meeting, total) == (2 + 1 + 3, 2, 1 + 5, 4)
