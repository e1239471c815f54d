import pytest
import torch.distributed as dist

from hyper_parallel.distributed.agreement import Agreement, RankFailed
from tests.ranks import cached_mesh, run_ranks


def _agree(replicate, shard):
    agreement, rank = Agreement(cached_mesh(replicate, shard).get_all_groups(), "test"), dist.get_rank()
    assert agreement.meet("here", rank) == dist.get_world_size() - 1

    with pytest.raises(RuntimeError, match="rank 0 is at here; rank 1 is at there"):
        agreement.meet("there" if rank == 1 else "here")
    with pytest.raises(RankFailed, match="Rank 1 failed in here, with KeyError: 1"):
        agreement.meet("here", error=KeyError(rank) if rank else None)
    with (
        pytest.raises(KeyError if rank == 2 else ValueError, match="mine"),
        agreement.all_or_none("here", ValueError),
    ):
        if rank == 2:
            raise KeyError("mine")
    with agreement.all_or_none("here", combine=min) as meeting:
        meeting.facts = rank + 5
    assert meeting.facts == 5
    with (
        pytest.raises(OSError, match="^from 1$"),
        agreement.all_or_none("here", all_raise=lambda first: OSError(first.message)),
    ):
        if rank:
            raise ValueError(f"from {rank}")
    before = agreement.meetings
    with pytest.raises(KeyError), agreement.all_or_none("here", catching=ValueError):
        raise KeyError("not caught")
    assert agreement.meetings == before

    assert agreement.two_that_differ("here", {"same": 1}) == {}
    assert agreement.two_that_differ("here", [max(rank, 1)]) == {0: [1], 2: [2]}
    with pytest.raises(ValueError, match="on lines: rank 0 has nothing more; rank 1 has b"):
        agreement.require_same("lines", ["a", "b"][: 1 + (rank == 1)])
    return agreement.meetings


@pytest.mark.parametrize(("replicate", "shard"), [(1, 4), (2, 2), (3, 1)])
def test_all_ranks_learn_of_a_difference_or_a_failure_and_go_on(replicate, shard):
    assert len(set(run_ranks(replicate * shard, _agree, replicate, shard))) == 1
