"""Jobs on test hosts, which have a real network between them. `make test-hosts`."""

import json
import re
import time

import pytest

from benchmarks.hosts import Network, NoNamespaces
from hyper_parallel.train.forecast.report import make_report
from tests.train.runs import Workspace

SECONDS = 200
TIMEOUT = 10
HOSTS, RANKS_EACH = 3, 2
COUNTED = "model.dim=192", "train.global_batch_size=12", "train.micro_batch_size=1", "sample.tokens=0"
WAYS = {
    "muon, one level": ("parallel.shard_over_replicas=false",),
    "muon, two levels": ("parallel.shard_over_replicas=true",),
    "adamw, two levels, bf16": (
        "parallel.shard_over_replicas=true",
        "optimizer.name=adamw",
        "precision.param=bf16",
    ),
}


class Job:
    def __init__(self, network, work, hosts, ranks_each, restarts=0):
        self.network, self.work, self._shape, self._logs = network, work, (hosts, ranks_each, restarts), {}

    def start(self, node, *program, **variables):
        """On a new host."""
        host, log = self.network.add_host(), self.work.path / f"{len(self._logs)}.log"
        with open(log, "w") as output:
            launcher = host.start([*self.network.torchrun(node, *self._shape), *program], output, variables)
        self._logs[launcher] = log
        return launcher

    def train(self, *settings, name="run"):
        replicas = f"parallel.replicate={self._shape[0]}"
        return ["train", str(self.work.file), *self.work.overrides(replicas, *settings, name=name)]

    def output(self, launcher):
        return self._logs[launcher].read_text()

    def wait_until(self, has_happened):
        deadline = time.monotonic() + SECONDS
        while not has_happened():
            is_alive = any(launcher.poll() is None for launcher in self._logs) or has_happened()
            assert is_alive and time.monotonic() < deadline, "\n".join(map(self.output, self._logs))
            time.sleep(0.05)

    def ends(self, *launchers):
        """Their exit codes."""
        self.wait_until(lambda: all(launcher.poll() is not None for launcher in launchers))
        print(*map(self.output, launchers), sep="\n")
        return [launcher.returncode for launcher in launchers]


@pytest.fixture(scope="module", autouse=True)
def _needs_namespaces():
    try:
        with Network(SECONDS) as network:
            network.add_host()
    except NoNamespaces as refusal:
        pytest.skip(str(refusal))


@pytest.fixture
def network():
    with Network(2 * SECONDS) as network:
        yield network


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    """A workspace with a run for each of WAYS. One job makes them all, since starting it is the slow part."""
    with Network(2 * SECONDS) as network:
        job = Job(network, Workspace(tmp_path_factory.mktemp("counted")), HOSTS, RANKS_EACH)
        commands = json.dumps([job.train(*COUNTED, *way, name=name) for name, way in WAYS.items()])
        launchers = [job.start(node, "-m", "tests.cluster.counting_rank", commands) for node in range(HOSTS)]
        assert job.ends(*launchers) == [0] * HOSTS
    return job.work


@pytest.mark.parametrize("way", WAYS)
def test_the_losses_are_those_of_one_process(counted, way):
    counted.train(*COUNTED, *WAYS[way][1:], name=f"{way}, alone")
    for key in ("loss", "val_loss"):
        alone = counted.column(key, f"{way}, alone")
        assert counted.column(key, way) == pytest.approx(alone, rel=2e-3 if "bf16" in way else 1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_each_host_sends_the_bytes_that_plan_counts(counted, way):
    world = HOSTS * RANKS_EACH
    config = counted.config(*COUNTED, *WAYS[way], f"parallel.replicate={HOSTS}", ranks=world)
    for host in range(HOSTS):
        ranks = range(host * RANKS_EACH, (host + 1) * RANKS_EACH)
        traffic = [each for rank in ranks for each in make_report(config, world, rank=rank).traffic]
        planned = sum(each.bytes_sent for each in traffic if each.axis == "replicate")
        # A busy machine makes TCP send some packets twice. The first step has no optimizer's step before it.
        sent = min(map(int, (counted.path / f"{way} sent by {host}").read_text().split()[1:]))
        print(f"{way}, host {host}: sent {sent}, planned {planned}")
        # The kernel also counts headers, acknowledgements and the ranks' meetings.
        assert planned <= sent <= 1.03 * planned


def test_a_host_that_loses_power_is_replaced(network, work):
    settings = "train.steps=12", "checkpoint.every=2", "sample.tokens=0"
    job = Job(network, work, hosts=2, ranks_each=1, restarts=5)
    program = "-m", "tests.cluster.rank", *job.train(*settings, f"parallel.timeout={TIMEOUT}")
    stays, _ = job.start(0, *program), job.start(1, *program, TEST_FAULT="block")
    job.wait_until((work.path / "run" / f"fault on {network.hosts[1].address}").exists)
    network.hosts[1].lose_power()
    assert job.ends(stays, job.start(1, *program)) == [0, 0]
    assert "Resuming from step" in job.output(stays)
    work.train(*settings, "parallel.replicate=2", name="unbroken", ranks=2)
    assert work.column("step") == list(range(1, 13))
    assert work.column("loss") == work.column("loss", "unbroken")


def test_a_cut_link_ends_every_host_with_a_clear_error(network, work):
    """The cut falls within a step. The last host is then blocked, as on its device, and has no timeout."""
    job = Job(network, work, HOSTS, RANKS_EACH)
    settings = "train.steps=12", "train.global_batch_size=6", f"parallel.timeout={TIMEOUT}"
    program = "-m", "tests.cluster.rank", *job.train(*settings)
    launchers = [job.start(node, *program, TEST_FAULT=fault) for node, fault in enumerate(["", "", "block"])]
    first, lost, last = (host.address for host in network.hosts)
    job.wait_until((work.path / "run" / f"fault on {last}").exists)
    network.hosts[1].cut()
    assert job.ends(*launchers) == [1, 1, 1]
    # Each wait that timed out would add an error of its own, so the job has ended before the first did.
    errors = [
        re.findall("error: (.*) for 7 s. That host or the link", job.output(each)) for each in launchers
    ]
    assert [job.output(each).count("error: ") for each in launchers] == [1, 1, 1]
    assert errors[0] == errors[2] == [f"rank 4 on {last} has heard nothing from rank 3 on {lost}"]
    assert errors[1] == [f"rank 2 on {lost} has heard nothing from rank 1 on {first}"]
