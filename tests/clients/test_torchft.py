"""torchft: two replica groups of two ranks each, which are jobs of their own. One dies, and joins again."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from hyper_parallel.optim import Muon, NewtonSchulz, muon_param_groups
from tests.hsdp.reference import batch, mesh_of, pair, shard_blocks
from tests.ranks import run_ranks

STEPS, DEATH, RETURN = 8, 2, 4
TIMEOUT = timedelta(seconds=60)


def muon(model):
    return Muon(muon_param_groups(model), lr=0.02, newton_schulz=NewtonSchulz(dtype=torch.float32))


def _wait_for(*files):
    deadline = time.monotonic() + TIMEOUT.total_seconds()
    while not all(file.exists() for file in files):
        assert time.monotonic() < deadline, files
        time.sleep(0.05)


def _replica_group(group, life, lighthouse, folder):
    """Returns the number of groups that took part in each of its steps, and the last weights."""
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.process_group import ManagedProcessGroup

    model = pair()[0]
    shard_blocks(model, mesh_of((2,)))
    optimizer, weights = muon(model), model.state_dict()

    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    between_groups = torchft.ProcessGroupGloo(TIMEOUT)
    manager = torchft.Manager(
        pg=between_groups,
        state_dict=lambda: {"model": weights, "optimizer": optimizer.state_dict()},
        load_state_dict=load,
        min_replica_size=1,
        replica_id=f"group_{group}",
        lighthouse_addr=lighthouse,
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(between_groups, TIMEOUT, torch.device("cpu")),
        init_sync=False,
    )
    replicas = ManagedProcessGroup(manager)

    def average(flat):
        if life == "dies" and manager.current_step() == DEATH:
            manager.wait_quorum()
            dist.barrier()
            os._exit(1)
        dist.all_reduce(flat, dist.ReduceOp.AVG, replicas)

    for unit in (module for module in model.modules() if isinstance(module, FSDPModule)):
        if life == "dies":
            unit.set_all_reduce_hook(average)
        else:
            # torchtitan's way.
            for param_group in unit._get_fsdp_state()._fsdp_param_groups:
                param_group._all_reduce_hook = average

    def announce():
        """Once the lighthouse has had time to hear what both ranks have sent."""
        dist.barrier()
        time.sleep(1)
        (folder / life).touch()

    if life != "returns":
        # The first quorum waits for each group whose heartbeat has been heard.
        announce()
        _wait_for(folder / "stays", folder / "dies")
    committing, taking_part = torchft.Optimizer(manager, optimizer), []
    while (step := manager.current_step()) < STEPS:
        if life == "stays" and step == RETURN:
            (folder / "is awaited").touch()
            _wait_for(folder / "returns")
        committing.zero_grad()
        if life == "returns" and not taking_part:
            # A later quorum waits for no newcomer, so this group must ask for it first.
            announce()
        model(batch(step, group)).square().mean().backward()
        committing.step()
        taking_part.append(manager.num_participants() if manager.current_step() > step else "failed")
    manager.shutdown(wait=False)
    return taking_part, {name: param.full_tensor().detach() for name, param in model.named_parameters()}


@pytest.fixture
def lighthouse():
    with mock.patch.dict(os.environ, TORCHFT_USE_OTEL="false", GLOO_SOCKET_IFNAME="lo"):
        from torchft.coordination import LighthouseServer

        server = LighthouseServer("127.0.0.1:0", 1, join_timeout_ms=60_000, heartbeat_timeout_ms=3_000)
        yield f"http://127.0.0.1:{server.address().rpartition(':')[2]}"
        server.shutdown()


def test_a_replica_group_dies_within_backward_and_joins_again(lighthouse, tmp_path):
    def live(group, life):
        arguments = _replica_group, group, life, lighthouse, tmp_path
        return run_ranks(2, *arguments, timeout=150, fresh=True, may_die=(0, 1) if life == "dies" else ())[0]

    with ThreadPoolExecutor(1) as thread:
        staying = thread.submit(live, 0, "stays")
        assert live(1, "dies") is None
        _wait_for(tmp_path / "is awaited")
        (later_steps, healed), (steps, weights) = live(1, "returns"), staying.result()
    # While a group heals, its gradients do not count.
    assert steps == [2, 2, "failed", 1, 1, 1, 2, 2, 2] and later_steps == [1, 2, 2, 2]

    reference = pair()[0]
    optimizer = muon(reference)
    for step, groups in enumerate(count for count in steps if count != "failed"):
        optimizer.zero_grad()
        inputs = [batch(step, group, rank=rank) for group in range(groups) for rank in range(2)]
        reference(torch.cat(inputs)).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(weights, dict(reference.named_parameters()))
    torch.testing.assert_close(healed, weights, rtol=0, atol=0)
