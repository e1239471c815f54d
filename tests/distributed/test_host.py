import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import get_platform
from hyper_parallel.distributed.host import HostChannel, PeerLost
from hyper_parallel.distributed.local_link import local_link
from hyper_parallel_cpu.shared_memory import MAX_BYTES
from tests.ranks import cached_mesh, run_ranks


def _exchange(replicate, shard):
    channel = HostChannel(cached_mesh(replicate, shard).get_all_groups(), "test")
    rank = dist.get_rank()
    return (
        channel.union(1 << (100 * rank)),
        channel.merge(rank, max),
        channel.gather("x" * rank),
    )


@pytest.mark.parametrize(("replicate", "shard"), [(1, 4), (2, 2), (3, 1)])
def test_every_rank_learns_the_same_facts(replicate, shard):
    ranks = range(replicate * shard)
    expected = (sum(1 << (100 * rank) for rank in ranks), ranks[-1], {rank: "x" * rank for rank in ranks})
    assert run_ranks(len(ranks), _exchange, replicate, shard) == [expected] * len(ranks)


def _wait_for_a_stuck_rank():
    channel = HostChannel(cached_mesh().get_all_groups(), "test")
    assert channel.timeout == timedelta(seconds=120)
    channel.union(0)
    channel.timeout = timedelta(seconds=0.3)
    if dist.get_rank() == 1:
        time.sleep(1.5)
        return
    with pytest.raises(PeerLost, match="rank 1.*0.3 s"):
        channel.union(0)


def test_a_stuck_rank_is_named():
    run_ranks(2, _wait_for_a_stuck_rank, fresh=True)


def _exchange_much():
    known = HostChannel(cached_mesh().get_all_groups(), "test").gather(str(dist.get_rank()) * 2**20)
    return known == {rank: str(rank) * 2**20 for rank in range(4)}


def test_messages_larger_than_any_socket_buffer():
    assert all(run_ranks(4, _exchange_much))


def _on_two_hosts():
    # Seen from the link, ranks 0 and 1 are on one host and ranks 2 and 3 on another.
    link, rank = local_link(), dist.get_rank()
    link.reaches = lambda peer, *rest, reaches=link.reaches: peer // 2 == rank // 2 and reaches(peer, *rest)
    group, collectives = dist.new_group(), get_platform("cpu").collectives
    assert HostChannel([group], "test").gather("x" * 1000 * rank) == {r: "x" * 1000 * r for r in range(4)}
    # The larger size is too much for shared memory.
    for size in (3, MAX_BYTES // 4 + 1):
        rows, part = torch.arange(4.0).repeat_interleave(size) + 10 * rank, torch.empty(size)
        collectives.reduce_scatter(part, rows, group).wait()
        assert torch.equal(part, torch.full((size,), 4.0 * rank + 60))
        collectives.all_gather(rows, part, group).wait()
        assert torch.equal(rows, torch.tensor([60.0, 64, 68, 72]).repeat_interleave(size))


def test_ranks_on_this_host_and_on_others_mix():
    run_ranks(4, _on_two_hosts, fresh=True)
