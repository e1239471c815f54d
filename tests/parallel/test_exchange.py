"""The all-to-all of activations as an operator."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from hyper_parallel import get_platform
from hyper_parallel.distributed.mesh import group_timeout
from hyper_parallel.parallel.exchange import all_to_all
from hyper_parallel_sim.collectives import Flight
from hyper_parallel_sim.race import StreamRace
from tests.legs import leg_platform
from tests.ranks import cached_mesh, run_ranks


@contextlib.contextmanager
def groups_of_all_to_alls():
    collectives, groups = leg_platform().collectives, []
    start = collectives.start_all_to_all
    with mock.patch.object(collectives, "start_all_to_all", lambda *a: groups.append(a[-1]) or start(*a)):
        yield groups


def _trace_and_recompute():
    group, rank = cached_mesh().get_group("shard"), dist.get_rank()
    whole = torch.arange(24.0).view(2, 2, 2, 3).div(10).requires_grad_()
    expected = whole.transpose(0, 1).sin()
    expected.square().sum().backward()

    def exchange(rows):
        return all_to_all(rows.flatten(0, 1), group).sin()

    def selective(rows):
        kept = [torch.ops.hyper_parallel.all_to_all.default]
        return checkpoint(
            exchange, rows, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(kept)
        )

    counter = CompileCounterWithBackend("aot_eager")
    for function in (torch.compile(exchange, backend=counter, fullgraph=True), selective):
        rows = whole[rank].detach().requires_grad_()
        with groups_of_all_to_alls() as groups:
            found = function(rows)
            found.square().sum().backward()
        torch.testing.assert_close((found, rows.grad), (expected[rank].flatten(0, 1), whole.grad[rank]))
        assert len(groups) == 2
    assert counter.frame_count == 1


def test_it_is_traced_whole_and_selective_recomputation_does_not_repeat_it():
    run_ranks(2, _trace_and_recompute)


def _groups():
    whole, part = cached_mesh().get_group("shard"), cached_mesh(2, 2).get_group("shard")
    with groups_of_all_to_alls() as groups:
        for group in (whole, whole, part):
            all_to_all(torch.ones(4, device=leg_platform().device), group)
    assert groups[0] is groups[1] is not whole and groups[2] is part
    assert dist.get_process_group_ranks(groups[0]) == [0, 1, 2, 3]
    assert group_timeout(groups[0]) == group_timeout(whole)


@pytest.mark.every_platform
def test_an_axis_that_spans_the_job_gets_a_second_group():
    run_ranks(4, _groups)


def _without_its_wait():
    with pytest.raises(StreamRace), get_platform("sim").checking(), mock.patch.object(Flight, "land"):
        all_to_all(torch.ones(4), dist.group.WORLD).sum()


def test_the_simulator_sees_into_it():
    run_ranks(2, _without_its_wait)
