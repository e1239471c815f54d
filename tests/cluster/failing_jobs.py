"""Each job's timeout is far longer than a test may take, so one that waits for it fails."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from tests.cluster.rank import FAULTY_STEP
from tests.ranks import free_port
from tests.train.runs import ROOT, Workspace

SETTINGS = "train.steps=12", "checkpoint.every=2", "parallel.timeout=3000", "sample.tokens=0"
SECONDS = 150


class Cluster:
    def __init__(self, work, stack):
        self.work, self.port, self._stack, self._logs = work, free_port(), stack, {}

    def start(self, host, *launcher, settings=(), **variables):
        command = [sys.executable, *launcher, "-m", "tests.cluster.rank", "train", str(self.work.file)]
        environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'platforms'}", "OMP_NUM_THREADS": "1"}
        environment |= {"TEST_HOST": host, "GLOO_SOCKET_IFNAME": "lo", **variables}
        log = self.work.path / f"{len(self._logs)}.log"
        with open(log, "w") as output:
            process = subprocess.Popen(
                command + self.work.overrides(*SETTINGS, *settings),
                env={name: value for name, value in environment.items() if value is not None},
                stdout=output,
                stderr=output,
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self._logs[process] = log
        return process

    def agent(self, host, restarts=0, workers=1, static=False, **variables):
        """Host `a` has the rendezvous."""
        options = {
            "nnodes": 2,
            "nproc-per-node": workers,
            "max-restarts": restarts,
            "local-addr": "127.0.0.1",
            "rdzv-backend": "c10d",
            "rdzv-endpoint": f"127.0.0.1:{self.port}",
            "rdzv-conf": f"is_host={host == 'a'},keep_alive_interval=2,keep_alive_max_attempt=4",
        }
        if static:
            options = {name: value for name, value in options.items() if not name.startswith("rdzv")}
            options |= {"node-rank": int(host != "a"), "master-addr": "127.0.0.1", "master-port": self.port}
        return self.start(
            host, "-m", "torch.distributed.run", *(f"--{k}={v}" for k, v in options.items()), **variables
        )

    def srun(self, step, **faults):
        """Three tasks on two hosts, with the variables that srun sets."""
        job = {"JOB_ID": 7, "STEP_ID": step, "NTASKS": 3, "STEP_NUM_TASKS": 3, "STEP_TASKS_PER_NODE": "2,1"}
        job["STEP_NODELIST"] = "127.0.0.[1-2]"
        tasks = []
        for rank, (host, node, local_rank) in enumerate([("a", 0, 0), ("a", 0, 1), ("b", 1, 0)]):
            own = job | {"PROCID": rank, "NODEID": node, "LOCALID": local_rank}
            variables = {f"SLURM_{name}": str(value) for name, value in own.items()}
            variables |= {"MASTER_PORT": str(self.port), "TEST_FAULT": faults.get(host)}
            tasks.append(self.start(host, settings=["train.global_batch_size=6"], **variables))
        return tasks

    def ends(self, *processes):
        """Their exit codes, and all that they wrote."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(SECONDS)
        output = "\n".join(self._logs[process].read_text() for process in processes)
        print(output)
        return [process.poll() for process in processes], output

    def assert_as_if_unbroken(self, ranks, *settings):
        self.work.train(*SETTINGS[:2], *settings, name="unbroken", ranks=ranks)
        assert self.work.column("step") == list(range(1, 13))
        assert self.work.column("loss") == self.work.column("loss", "unbroken")


@pytest.fixture
def cluster(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Cluster(Workspace(tmp_path), stack)


def test_after_a_worker_is_killed_the_job_goes_on(cluster):
    """Its gloo connects at first use, as in a large job."""
    agents = [
        cluster.agent(host, restarts=3, workers=2, TEST_FAULT=fault, TEST_SPARSE="1")
        for host, fault in [("a", None), ("b", "kill_worker")]
    ]
    codes, output = cluster.ends(*agents)
    assert codes == [0, 0] and "Resuming from step" in output
    cluster.assert_as_if_unbroken(4)


@pytest.mark.parametrize("options", [{"static": True}, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}])
def test_after_a_host_is_replaced_the_job_goes_on(cluster, options):
    stays, lost = cluster.agent("a", 3, **options), cluster.agent("b", 3, TEST_FAULT="kill_host", **options)
    assert cluster.ends(lost)[0] == [-signal.SIGKILL]
    codes, output = cluster.ends(stays, cluster.agent("c", 3, **options))
    assert codes == [0, 0] and "Resuming from step" in output
    cluster.assert_as_if_unbroken(2)


@pytest.mark.parametrize("fault", ["crash", "kill_worker"])
def test_a_failure_ends_a_rank_on_another_host_that_is_blocked(cluster, fault):
    codes, output = cluster.ends(cluster.agent("a", TEST_FAULT="block"), cluster.agent("b", TEST_FAULT=fault))
    assert codes == [1, 1] and "has failed or died, so the job ends" in output
    assert ("the model broke" in output) == (fault == "crash")


def test_srun_tasks_make_one_job_that_saves_when_warned(cluster):
    codes, output = cluster.ends(*cluster.srun(0, b="warn_of_preemption"))
    assert codes == [128 + signal.SIGUSR1] * 3
    assert output.count(f"Stopped and saved at step {FAULTY_STEP}.") == 1 and "Ranks   3 on cpu" in output
    assert cluster.ends(*cluster.srun(1))[0] == [0] * 3
    cluster.assert_as_if_unbroken(3, "train.global_batch_size=6")


def test_a_hangup_of_the_launcher_saves(cluster):
    _, output = cluster.ends(cluster.agent("a", TEST_FAULT="hang_up_on_the_launcher"), cluster.agent("b"))
    assert f"Stopped and saved at step {FAULTY_STEP}." in output


def test_a_loopback_host_name_is_refused_on_every_host(cluster):
    agents = [
        cluster.agent(host, GLOO_SOCKET_IFNAME=interface, TEST_ADDRESS="127.0.1.1")
        for host, interface in [("a", "lo"), ("b", None)]
    ]
    codes, output = cluster.ends(*agents)
    assert codes == [1, 1]
    assert (
        output.count("error: The host name b resolves to 127.0.1.1") == 2 and "GLOO_SOCKET_IFNAME" in output
    )
