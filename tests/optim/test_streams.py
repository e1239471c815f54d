"""The pipeline under the simulated device, which raises on any access that no wait orders."""

import itertools
from unittest import mock

import pytest
import torch

from hyper_parallel import CPUOffloadPolicy, fully_shard, get_platform
from hyper_parallel.optim import Dion2, Muon, MuonHooks, NewtonSchulz, NorMuon, Pipeline, muon_param_groups
from hyper_parallel.optim.clipping import clip_grad_norm_
from hyper_parallel.optim.muon.rule import RuleFunction
from hyper_parallel.optim.redistribute.runner import Transfer
from hyper_parallel_sim import StreamRace
from tests.optim.problems import S0, S1, Problem, R, Spec
from tests.optim.test_same_bits import TRANSPORTS
from tests.platform.dropped_waits import assert_every_wait_is_needed
from tests.ranks import cached_mesh, run_ranks

HOOKS = MuonHooks(
    momentum=lambda name, grad, buffer, group: buffer.add_(grad),
    before_orthogonalize=lambda name, matrix: matrix * 2,
    after_update=lambda name, weight: weight.mul_(0.5),
)


def _specs(*layouts, count=4):
    return [Spec(f"w{i}.{j}", (12, 20), where) for j, where in enumerate(layouts) for i in range(count)]


def _checked():
    specs = _specs((R, S0), (S0, S1), (R, R), None, count=5)
    variants = [
        ({"max_bucket_matrices": 1, "free_gradients": True}, {"normuon": NorMuon()}),
        ({"max_bucket_matrices": 1, "lookahead": 2}, {"hooks": HOOKS}),
        ({"memory_budget_bytes": 1}, {}),
        ({"max_bucket_matrices": 1}, {"dion2": Dion2(), "cautious_decay": True}),
    ]
    for sizes, options in variants:
        expected = Problem(specs, ns_steps=1, **options).step(2).weights()
        for transport in TRANSPORTS:
            with get_platform("sim").checking():
                pipeline = Pipeline(transport=transport, **sizes)
                Problem(specs, cached_mesh(2, 2), ns_steps=1, pipeline=pipeline, **options).step(
                    2
                ).assert_equals(expected)


def test_no_races():
    run_ranks(4, _checked)


def test_the_checker_sees_the_compiled_kernel():
    sim = get_platform("sim")
    for written in range(2):
        with pytest.raises(StreamRace), sim.checking():
            out, x = tensors = torch.ones(1, 16, 16), torch.ones(1, 16, 16)
            (side := sim.new_stream()).wait_stream(sim.current_stream())
            with sim.stream(side):
                sim.kernels.symmetric_product(out, x, x)
            tensors[written].zero_()
        sim.synchronize()


def _offloaded():
    def train(**policy):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(10, 10) for _ in range(4)))
        for module in (*model, model):
            fully_shard(module, mesh=cached_mesh(), **policy)
        optimizer = Muon(muon_param_groups(model), ns_steps=1, pipeline=Pipeline(max_bucket_matrices=2))
        for _ in range(2):
            model(torch.ones(3, 10)).square().sum().backward()
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return [param.to_local().tolist() for param in model.parameters()]

    with get_platform("sim").checking():
        assert train(offload_policy=CPUOffloadPolicy()) == train()


def test_no_races_with_offloaded_shards():
    run_ranks(2, _offloaded)


def _launch_order(layout):
    mesh, log = cached_mesh(2, 2), []
    problem = Problem(_specs(layout, count=9), mesh, ns_steps=1, pipeline=Pipeline(max_bucket_matrices=1))
    launch = Transfer._launch
    numbers = {}

    def logged(transfer):
        log.append((numbers.setdefault(transfer, len(numbers)), transfer._hop))
        launch(transfer)

    with mock.patch.object(Transfer, "_launch", logged):
        problem.step()
    return log


@pytest.mark.parametrize("layout", [(R, S0), (S0, S1), (R, R)], ids=str)
def test_all_ranks_start_hops_in_one_order_whatever_they_own(layout):
    first, *others = run_ranks(4, _launch_order, layout)
    assert first and all(other == first for other in others)


def _failing(stage, at):
    """Every rank fails at the same point, with collectives in flight and the compute stream busy."""
    problem = Problem(
        _specs((R, S0), count=8), cached_mesh(), ns_steps=1, pipeline=Pipeline(max_bucket_matrices=2)
    )
    calls, original = itertools.count(), getattr(RuleFunction, stage)

    def fail(*arguments):
        original(*arguments)
        if next(calls) == at:
            raise MemoryError

    with mock.patch.object(RuleFunction, stage, fail), pytest.raises(MemoryError):
        problem.step()
    assert all(weight.isfinite().all() for weight in problem.step().weights().values())


def _failing_everywhere():
    with get_platform("sim").checking():
        for stage, at in itertools.product(("prepare", "compute", "finish"), (0, 2)):
            _failing(stage, at)


def test_a_failing_step_drains_its_streams():
    run_ranks(2, _failing_everywhere)


def _step(sizes):
    qk = {"a": {"query": "w0.0", "key": "w1.0", "heads": 2}}
    specs = [*_specs((R, S0)), Spec("table", (12, 20), (R, S0), sinkhorn=True)]
    problem = Problem(specs, cached_mesh(*sizes), qk=qk, ns_steps=1, pipeline=Pipeline(max_bucket_matrices=2))
    problem.step(qk_logits={"a": torch.tensor([1.0, 200.0])}).weights()
    clip_grad_norm_(problem.params.values(), 1.0).item()


def _offloaded_step():
    weight = torch.nn.Parameter(torch.ones(16, 16).pin_memory())
    weight.grad = torch.eye(16)
    # The simulator would take the cast of a bf16 result for an upload.
    Muon([weight], newton_schulz=NewtonSchulz(dtype=torch.float32)).step()


def test_every_wait_is_needed():
    scenarios = [(2, _step, (1, 2)), (2, _step, (2, 1)), (2, _failing, "compute", 1), (2, _offloaded_step)]
    assert_every_wait_is_needed("hyper_parallel.optim", scenarios)
