"""What takes several ranks to see: faults, checkpoints, clipping, memory and traffic."""

from collections import Counter
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.harness import peak_bytes
from hyper_parallel._torch_compat import local_tensor
from hyper_parallel.optim import (
    Dion2,
    MatrixView,
    Muon,
    MuonHooks,
    NewtonSchulz,
    NorMuon,
    Pipeline,
    QKClip,
    muon_param_groups,
)
from hyper_parallel.optim.clipping import clip_grad_norm_, clip_grad_value_
from hyper_parallel.optim.muon.coefficients import Iteration
from hyper_parallel.optim.muon.newton_schulz import Orthogonalizer
from hyper_parallel.optim.muon.rule import RuleWork
from hyper_parallel.optim.redistribute import summarize_plan
from tests.legs import leg_platform
from tests.optim.problems import S0, S1, Problem, R, Spec, chunk_of, data, shard, transformer
from tests.optim.test_same_bits import QK, TRANSPORTS, exact, zoo
from tests.ranks import cached_mesh, run_ranks

RULES = {"normuon": NorMuon(), "dion2": Dion2()}
SPECS = [
    Spec("a", (10, 20), (R, S0)),
    Spec("inner", (12, 9), (S0,), axes=("shard",)),
    Spec("outer", (12, 9), (S0,), axes=("replicate",)),
    Spec("bias", (9,), (R, S0), use_muon=False),
]


def _disagreements():
    mesh, odd = cached_mesh(2, 2), dist.get_rank() == 3

    def refused(message, damage=lambda problem: None, specs=SPECS, **options):
        problem = Problem(specs if odd else SPECS, mesh, **(options if odd else {}))
        before = problem.snapshot()
        problem.set_gradients()
        if odd:
            damage(problem)
        with pytest.raises(RuntimeError, match=message):
            problem.optimizer.step()
        assert problem.snapshot() == before
        return problem

    refused("setting pipeline", pipeline=Pipeline(transport="gather_broadcast"))
    refused("setting newton_schulz", newton_schulz=NewtonSchulz(dtype=torch.bfloat16))
    refused("group of 'a'.*lr=0.5", lr=0.5)
    refused("parameter 'a'", specs=[Spec("a", (10, 21), (R, S0)), *SPECS[1:]])
    refused("'bias' is frozen", lambda problem: problem.params["bias"].requires_grad_(False))
    refused("KeyError: 'lr'", lambda problem: problem.optimizer.param_groups[0].pop("lr"))
    for name in ("a", "inner", "outer"):
        problem = refused(
            f"gradient of '{name}'.*None on rank 3",
            lambda p, name=name: setattr(p.params[name], "grad", None),
        )
    problem.step().assert_equals(Problem(SPECS).step().weights())


def test_what_is_wrong_on_one_rank_raises_on_all():
    run_ranks(4, _disagreements)


def _meshes_that_cross():
    """No parameter spans the job: one is cut over a row of the mesh, the other replicated over a column."""
    mesh = cached_mesh(2, 2)
    specs = [Spec("cut", (12, 9), (S0,), axes=("shard",)), Spec("plain", (12, 9))]
    problem = Problem(specs, mesh, process_group=mesh.get_group("replicate"), skip_nonfinite=True).step()
    before = problem.snapshot()
    for name in ("cut", "plain"):
        problem.set_gradients()
        if dist.get_rank() == 3:
            local_tensor(problem.params[name].grad)[0, 0] = torch.nan
        problem.optimizer.step()
        assert problem.optimizer.last_step_skipped and problem.snapshot() == before

        problem.set_gradients()
        problem.params[name].requires_grad_(dist.get_rank() != 3)
        with pytest.raises(RuntimeError, match=f"'{name}' is frozen"):
            problem.optimizer.step()
        problem.params[name].requires_grad_(True)
    problem.step().assert_equals(Problem(specs).step(2).weights())


def test_ranks_that_share_no_mesh_skip_and_raise_together():
    run_ranks(4, _meshes_that_cross)


def _replaced(where):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        clip = {"a": QKClip(query=model[0].weight, key=model[1].weight, heads=2, threshold=1.0)}
        return model, Muon(muon_param_groups(model), lr=0.1, normuon=NorMuon(), qk_clip=clip)

    def step(model, optimizer):
        model(data("x", (4, 8), 0)).square().sum().backward()
        optimizer.step(qk_logits={"a": torch.tensor([0.5, 3.0])})
        model.zero_grad()

    (whole, reference), (model, optimizer) = build(), build()
    step(whole, reference)
    model.load_state_dict(whole.state_dict())
    optimizer.load_state_dict(reference.state_dict())
    fully_shard(model, mesh=cached_mesh()["shard"])
    for group in optimizer.param_groups if where == "param_groups" else ():
        group["params"] = [model.get_parameter(name) for name in group["param_names"]]
    for _ in range(2):
        step(whole, reference)
        step(model, optimizer)
    assert set(optimizer.state) == set(model.parameters())
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        assert torch.equal(ours.full_tensor(), theirs)


@pytest.mark.parametrize("where", ["param_groups", "the model alone"])
def test_parameters_may_be_replaced_before_the_first_step(where):
    run_ranks(2, _replaced, where)


def _guard():
    problem = Problem(SPECS, cached_mesh(2, 2), skip_nonfinite=True, newton_schulz=exact()).step()
    before = problem.snapshot()
    for name, value in ("a", torch.nan), ("inner", torch.inf), ("bias", -torch.inf):
        problem.set_gradients()
        if dist.get_rank() == 2:
            local_tensor(problem.params[name].grad)[-1] = value
        problem.optimizer.step()
        assert problem.optimizer.last_step_skipped and problem.snapshot() == before
    problem.step().assert_equals(Problem(SPECS, newton_schulz=exact()).step(2).weights())
    assert not problem.optimizer.last_step_skipped


@pytest.mark.every_platform
def test_the_guard_skips_on_all_ranks():
    run_ranks(4, _guard)


def _partial_gradient():
    mesh, specs = cached_mesh(2, 2), [Spec("a", (10, 20), (R, S0))]
    problem, whole = Problem(specs, mesh), data("a", (10, 20), 0)
    for use in (lambda: clip_grad_norm_(problem.params.values(), 1e9), problem.optimizer.step):
        problem.params["a"].grad = DTensor.from_local(whole / 4, mesh, [Partial(), Partial()])
        if (norm := use()) is not None:
            torch.testing.assert_close(norm, whole.norm())
    problem.assert_equals(Problem(specs).step().weights())


def test_a_partial_gradient_is_reduced_first():
    run_ranks(4, _partial_gradient)


def _hooks():
    mesh, calls = cached_mesh(2, 2), Counter()
    hooks = MuonHooks(
        momentum=lambda name, grad, buffer, group: calls.update([("momentum", name)]) or buffer.add_(grad),
        before_orthogonalize=lambda name, matrix: calls.update([("matrix", name)]) or matrix.flip(0),
        after_update=lambda name, weight: calls.update([("updated", name)]) or weight.mul_(0.5),
    )
    specs = [spec for spec in zoo() if spec.placements and not spec.axes]
    expected = Problem(specs, hooks=hooks).step().weights()
    alone, _ = Counter(calls), calls.clear()
    Problem(specs, mesh, hooks=hooks, pipeline=Pipeline(max_bucket_matrices=2)).step().assert_equals(expected)
    assert all(count == 1 for (kind, _), count in calls.items() if kind != "matrix")

    def failing(name, matrix):
        if name == "a":
            raise KeyError("mine")

    with pytest.raises((KeyError, RuntimeError), match="mine") as error:
        Problem(SPECS, mesh, hooks=MuonHooks(after_orthogonalize=failing)).step()
    return alone, calls, error.type


def test_hooks_see_each_matrix_once_in_the_job_and_fail_on_all_ranks():
    alone, calls, errors = zip(*run_ranks(4, _hooks), strict=True)
    assert all(
        sum(one[key] for one in calls) == count for key, count in alone[0].items() if key[0] == "matrix"
    )
    assert Counter(errors) == {KeyError: 1, RuntimeError: 3}


def _sharded_logits():
    mesh, specs = (
        cached_mesh(1, 2, 2),
        [Spec(s.name, s.shape, s.placements, dtype=torch.bfloat16) for s in transformer(2)[2:4]],
    )
    logits, part = torch.tensor([3.0, 12.0, 40.0, 1.0, 25.0, 9.0]), mesh.get_local_rank("tensor")
    options = {"qk": QK, "master_weights": True, "newton_schulz": exact()}
    expected = Problem(specs, **options).step(2, qk_logits={"block": logits}).weights()
    seen = logits if mesh.get_local_rank("shard") else logits / 2
    for given in shard(seen, mesh["tensor"], [S0]), (seen.chunk(2)[part], range(3 * part, 3 * part + 3)):
        Problem(specs, mesh, **options).step(2, qk_logits={"block": given}).assert_equals(expected)


@pytest.mark.every_platform
def test_logits_may_be_dtensors_or_of_some_heads():
    run_ranks(4, _sharded_logits)


def _checkpointed(sizes):
    specs = [
        Spec("a", (13, 20), (R, S0), dtype=torch.bfloat16),
        Spec("experts", (5, 6, 8), (R, S0), MatrixView(split=(2, 4))),
        Spec("bias", (3,), (R, S0), use_muon=False, dtype=torch.bfloat16),
    ]
    problem = Problem(specs, sizes and cached_mesh(*sizes), master_weights=True, normuon=NorMuon())
    return problem, nn.ParameterDict(problem.params)


def _save(folder):
    problem, model = _checkpointed((2, 2))
    dcp.save(
        dict(zip("mo", get_state_dict(model, problem.step(3).optimizer), strict=True)), checkpoint_id=folder
    )


def _resume(folder):
    problem, model = _checkpointed((1, 2))
    state = dict(zip("mo", get_state_dict(model, problem.optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, problem.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    unbroken, problem.steps = _checkpointed(None)[0].step(3), 3
    resumed = problem.snapshot()
    problem.optimizer.load_state_dict(unbroken.optimizer.state_dict())
    assert problem.snapshot() == resumed, "whole tensors load into shards"
    problem.step().assert_equals(unbroken.step().weights())


def test_a_checkpoint_resumes_at_another_world_size(tmp_path):
    run_ranks(4, _save, tmp_path)
    run_ranks(2, _resume, tmp_path)


def _under_fsdp2():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(10, 14), nn.ReLU(), nn.Linear(14, 7))

    mesh, model, whole = cached_mesh(1, 2, 2), build(), build()
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["shard"])
    optimizers = Muon(muon_param_groups(model), lr=0.1), Muon(muon_param_groups(whole), lr=0.1)
    for step in range(2):
        for (name, ours), theirs in zip(model.named_parameters(), whole.parameters(), strict=True):
            theirs.grad = data(name, tuple(theirs.shape), step)
            ours.grad = shard(theirs.grad, ours.device_mesh, ours.placements)
        for optimizer in optimizers:
            optimizer.step()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        assert torch.equal(ours.full_tensor(), theirs)


def test_fsdp2_over_tensor_parallelism():
    run_ranks(4, _under_fsdp2)


def _from_meta():
    mesh = cached_mesh()
    with torch.device("meta"):
        model = fully_shard(nn.Sequential(nn.Linear(6, 6, bias=False)), mesh=mesh["shard"])
    optimizer = Muon(muon_param_groups(model, adjust_lr_fn=None), lr=0.02)
    (param,) = model.to_empty(device="cpu").parameters()
    param.detach().copy_(shard(data("w", (6, 6), -1), mesh["shard"], [S0]))
    param.grad = shard(data("w", (6, 6), 0), mesh["shard"], [S0])
    optimizer.step()
    assert torch.equal(param.full_tensor(), Problem([Spec("w", (6, 6))]).step().weights()["w"])


def test_the_optimizer_may_be_built_on_the_meta_device():
    run_ranks(2, _from_meta)


def _clipping_without_a_part():
    params = []
    for mesh in cached_mesh()["shard"], DeviceMesh("cpu", [0]):
        params.append(nn.Parameter(distribute_tensor(torch.ones(4), mesh, [R], src_data_rank=None)))
        params[-1].grad = params[-1].detach().clone()
    with pytest.raises(ValueError, match=r"ranks \[0\]") if dist.get_rank() else ExitStack():
        torch.testing.assert_close(clip_grad_norm_(params, 1.0), torch.tensor(8.0).sqrt())
    params[0].grad, params[1].grad = params[0].detach().clone(), None
    params[1].requires_grad_(False)
    assert clip_grad_norm_(params, 1.0) == 2


def test_a_rank_that_would_clip_by_another_norm_raises():
    run_ranks(2, _clipping_without_a_part)


def _clipping():
    mesh, specs = cached_mesh(2, 2), [spec for spec in zoo() if spec.dtype == torch.float32]
    sharded, whole = Problem(specs, mesh), Problem(specs)

    def compare(ours, theirs, *arguments):
        for problem in (sharded, whole):
            problem.set_gradients(without=["dim1", "outer"])
        norm = ours(sharded.params.values(), *arguments)
        torch.testing.assert_close(norm, theirs([p for p in whole.params.values()], *arguments))
        assert not isinstance(norm, DTensor)
        for spec in specs:
            expected, where = whole.params[spec.name].grad, sharded.mesh_of(spec)
            if expected is not None and where:
                expected = chunk_of(expected, spec.placements, where.shape, where.get_coordinate())
            torch.testing.assert_close(local_tensor(sharded.params[spec.name].grad), expected)

    def reference(params, *arguments):
        return nn.utils.clip_grad_norm_(params, *arguments, foreach=False)

    for arguments in (1.0,), (1e6,), (0.1, "inf"), (5.0, 1), (0.5, 3.0):
        compare(clip_grad_norm_, reference, *arguments)
    compare(clip_grad_value_, nn.utils.clip_grad_value_, 0.05)
    if dist.get_rank() == 3:
        local_tensor(sharded.params["dim0"].grad)[0, 0] = torch.nan
    for order in (2, "inf"):
        with pytest.raises(RuntimeError, match="non-finite"):
            clip_grad_norm_(sharded.params.values(), 1.0, order, error_if_nonfinite=True)
    assert clip_grad_norm_([], 1.0).item() == 0

    options = {"clip_norm": 0.5, "newton_schulz": NewtonSchulz(dtype=torch.float32)}
    ours, theirs = (Problem(specs, where, **options).step(2) for where in (mesh, None))
    ours.assert_equals(theirs.weights(), atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.params["both"].grad.full_tensor().norm().item(), 0.5, atol=1e-5, rtol=0)


@pytest.mark.every_platform
def test_clipping_is_over_logical_tensors():
    run_ranks(4, _clipping)


def _summary(specs, pipeline, rule):
    params = [
        (s.shape, dict(zip(s.axes or ("replicate", "shard"), s.placements or (), strict=False)), s.view)
        for s in specs
        if s.use_muon
    ]
    orthogonalizer = Orthogonalizer(NewtonSchulz(), torch.float32, leg_platform().kernels)
    settings, work = orthogonalizer.settings(pipeline), RuleWork(rule, Iteration(), orthogonalizer)
    return summarize_plan(params, {"replicate": 2, "shard": 2}, settings, work, dist.get_rank())


# The CPU backend's shared-memory buffers are the transport's own, as NCCL's are, and outlive the step.
@mock.patch("hyper_parallel_cpu.collectives.MAX_BYTES", 0)
def _memory(name, rule):
    specs = [
        Spec(f"w{i}", (96, 200 + 50 * (i % 2)), (R, (S0, S1)[i % 2]), dtype=torch.bfloat16) for i in range(24)
    ]
    specs += [Spec("experts", (16, 64, 96), (S0, S0)), Spec("table", (4000, 300), (R, S0), use_muon=False)]
    options = {
        "newton_schulz": NewtonSchulz(dtype=torch.float32),
        "master_weights": True,
        name: rule,
    }
    for transport in TRANSPORTS:
        peaks = []
        for budget in (1, 2**20, 3 * 2**19, 2**29):
            pipeline = Pipeline(transport=transport, memory_budget_bytes=budget)
            problem = Problem(
                specs, cached_mesh(2, 2), pipeline=pipeline, skip_nonfinite=True, clip_norm=1.0, **options
            )
            problem.set_gradients()
            peaks.append(peak_bytes(problem.optimizer.step))
            planned = _summary(specs, pipeline, rule).scratch_bytes
            assert 0.3 * planned < peaks[-1] <= planned, (pipeline, planned, peaks)
            assert budget == 1 or planned <= budget, (pipeline, planned)
        assert peaks[-1] > 3 * 2**19, "the budgets did bind"


@pytest.mark.parametrize("rule", RULES)
def test_measured_memory_is_within_the_plan_and_the_budget(rule):
    run_ranks(4, _memory, rule, RULES[rule])


def _traffic(name, rule):
    mesh, collectives, calls, sent = cached_mesh(2, 2), leg_platform().collectives, Counter(), Counter()
    # On an axis of two ranks.
    bytes_sent = {
        "all_to_all": lambda output, input, _, splits, group: splits[1 - group.rank()] * input.element_size(),
        "all_gather": lambda output, input, group: input.nbytes,
        "broadcast": lambda tensor, source, group: tensor.nbytes * (source == group.rank()),
        "all_reduce": lambda tensor, group: tensor.nbytes,
    }

    def counted(kind, call):
        def count(*arguments):
            axis = next(name for name in mesh.mesh_dim_names if mesh.get_group(name) is arguments[-1])
            calls[axis] += 1
            sent[axis] += bytes_sent[kind](*arguments)
            return call(*arguments)

        return count

    for transport in TRANSPORTS:
        pipeline = Pipeline(transport=transport, max_bucket_matrices=3)
        with ExitStack() as stack:
            for kind in bytes_sent:
                stack.enter_context(
                    mock.patch.object(collectives, kind, counted(kind, getattr(collectives, kind)))
                )
            Problem(
                zoo(),
                mesh,
                pipeline=pipeline,
                newton_schulz=NewtonSchulz(dtype=torch.float32),
                **{name: rule},
            ).step()
        for axis, planned in _summary(zoo(), pipeline, rule).traffic.items():
            assert (planned.collectives, planned.bytes_sent) == (calls.pop(axis), sent.pop(axis))


@pytest.mark.parametrize("rule", RULES)
def test_planned_traffic_is_the_measured(rule):
    run_ranks(4, _traffic, rule, RULES[rule])


def _order_and_ranges():
    specs = [Spec(f"w{i}", (16, 32), (R, S0)) for i in range(8)] + [
        Spec(f"local{i}", (16, 16)) for i in range(10)
    ]
    log = []
    hooks = MuonHooks(before_orthogonalize=lambda name, matrix: log.append(name[0]))
    problem = Problem(specs, cached_mesh(), pipeline=Pipeline(max_bucket_matrices=2), hooks=hooks)
    collectives = leg_platform().collectives
    start = collectives.all_to_all
    with (
        mock.patch.object(collectives, "all_to_all", lambda *args: log.append(">") or start(*args)),
        torch.profiler.profile() as profile,
    ):
        problem.step()
    assert {f"muon.{stage}" for stage in ("gather", "orthogonalize", "scatter", "apply")} <= {
        e.name for e in profile.events()
    }
    # G0, G1, S0, G2, S1, G3, S2, S3, with local matrices before each wait.
    assert "".join(log) == ">ll>w>>llw>>llw>llw>ll"


def test_collectives_run_ahead_and_local_matrices_fill_the_waits():
    run_ranks(2, _order_and_ranges)
