"""A user's own rule, Dion3 and Sinkhorn: against their formulas in fp64, and on every layout."""

import runpy
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel._torch_compat import StridedShard
from hyper_parallel.optim import (
    AdamW,
    Dion2,
    MatrixView,
    Muon,
    MuonFactory,
    NewtonSchulz,
    NorMuon,
    Pipeline,
    Rule,
    muon_param_groups,
)
from tests.legs import leg_platform
from tests.optim.problems import S0, S1, Problem, R, Spec, assert_same_bits, data
from tests.optim.test_mathematics import PRECISE, error, exact, update
from tests.optim.test_same_bits import PIPELINES, zoo
from tests.optim.test_same_bits import exact as unbatched
from tests.ranks import cached_mesh, run_ranks
from tests.train.runs import ROOT

DION3 = {"dion2": Dion2(), "normuon": NorMuon()}


class Polar(Rule):
    def orthogonalize(self, matrices):
        u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
        return u @ vh


class Softened(Rule):
    """Its sums, products and last elements would round by the batch."""

    def orthogonalize(self, matrices):
        x = matrices.div_(matrices.norm(dim=(1, 2), keepdim=True)).sigmoid() - 0.5
        return super().orthogonalize(x + x @ x.mT @ x)


def test_an_own_rule_gets_whole_unnormalised_matrices_and_the_rest_is_muons():
    seen = []

    class Watched(Polar):
        def orthogonalize(self, matrices):
            seen.extend(matrices.clone())
            return super().orthogonalize(matrices).double()

    param, start = nn.Parameter(data("w", (10, 45), -1).clone()), data("w", (10, 45), -1).double()
    param.grad = data("w", (10, 45), 0)
    groups = [{"params": [param], "view": MatrixView(split=(40, 5), transposed=True)}]
    Muon(groups, lr=0.1, weight_decay=2.0, momentum=0.5, rule=Watched(), newton_schulz=PRECISE).step()
    parts = (0.75 * param.grad.T).split([40, 5])
    torch.testing.assert_close(sorted(seen, key=len, reverse=True), list(parts))
    polar = [torch.matmul(*torch.linalg.svd(part.double(), full_matrices=False)[::2]) for part in parts]
    assert error(param.detach(), 0.8 * start - 0.1 * torch.cat([2 * polar[0], polar[1]]).T) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("options", [{}, {"normuon": NorMuon()}, DION3], ids=["muon", "normuon", "dion3"])
def test_the_default_is_the_optimizers_own_newton_schulz(options, dtype):
    class Negated(Rule):
        def orthogonalize(self, matrices):
            return -super().orthogonalize(matrices)

    g = data("g", (3, 20, 50), 0)
    options = options | {"ns_coefficients": "you", "ns_steps": 4, "newton_schulz": NewtonSchulz(dtype=dtype)}
    assert torch.equal(update(g, rule=Negated(), **options), -update(g, rule=Rule(), **options))
    assert error(Rule().orthogonalize(g)[1], exact(g[1])) < 0.05


def test_what_is_no_rule_is_refused():
    class Misspelt(Rule):
        def orthogonalise(self, matrices):
            return matrices

    for rule, words in (Polar, "expected a Rule"), (Dion2(), "as dion2="), (Misspelt(), "changes nothing"):
        with pytest.raises(TypeError, match=words):
            update(torch.ones(4, 4), rule=rule)


def test_the_example_learns(capsys):
    runpy.run_path(ROOT / "examples/own_rule.py")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < 0.05 * losses[0]


def _zoo(options, variants, names=None):
    # The last is a layout of `shard_over_replicas`, under which a tall matrix has empty shards.
    specs = [*zoo(), Spec("tall", (70, 3), (StridedShard(1, split_factor=2), S1))]
    specs = [spec for spec in specs if names is None or spec.name in names]
    assert_same_bits(specs, cached_mesh(2, 2), variants, newton_schulz=unbatched(), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"rule": Softened()},
        DION3 | {"rule": Polar()},
        {"dion2": Dion2(fraction=0.7), "normuon": NorMuon(), "master_weights": True},
    ],
    ids=["own", "own-dion3", "dion3"],
)
def test_every_layout_has_the_bits_of_one_process(options):
    run_ranks(4, _zoo, options, PIPELINES[::4])


@pytest.mark.every_platform
def test_dion3_with_an_own_rule_on_this_platform():
    run_ranks(4, _zoo, DION3 | {"rule": Softened()}, PIPELINES[1:2], ("dim0", "strided", "experts"))


@dataclass
class Failing(Rule):
    how: str

    def orthogonalize(self, matrices):
        if matrices.size(1) != 12:
            return super().orthogonalize(matrices)
        return {"shape": matrices.mT, "broadcast": matrices[0], "nothing": None}[self.how]


def _failures():
    specs, mesh = [Spec("bad", (12, 20), (R, S0)), Spec("good", (16, 20), (R, S0))], cached_mesh(2, 2)
    expected = Problem(specs, weight_decay=0).step(without=["bad"]).weights()
    cases = {
        "shape": r"\(1, 20, 12\)",
        "broadcast": r"shape \(12, 20\)",
        "nothing": "NoneType",
        "?": "KeyError",
    }
    for how, words in cases.items():
        problem = Problem(specs, mesh, weight_decay=0, rule=Failing(how))
        with pytest.raises(RuntimeError, match=f"rule failed on 'bad'.*{words}"):
            problem.step()
        problem.assert_equals(expected)
    for other in Failing("nothing"), Polar(), None:
        with pytest.raises(RuntimeError, match="Ranks differ in the setting own_rule"):
            Problem(specs, mesh, rule=other if dist.get_rank() == 3 else Failing("shape")).step()


def test_a_rule_that_fails_or_differs_is_an_error_on_every_rank():
    run_ranks(4, _failures)


@pytest.mark.parametrize("fraction", [0.25, 1.0])
@pytest.mark.parametrize("shape", [(28, 50), (52, 30), (2, 32, 32)], ids=str)
def test_dion3(shape, fraction):
    param, (rows, columns) = nn.Parameter(data("w", shape, -1).clone()), shape[-2:]
    rules = {"dion2": Dion2(fraction=fraction, decay=0.8), "normuon": NorMuon(beta=0.7)}
    optimizer = Muon([param], lr=0.1, weight_decay=0.5, newton_schulz=PRECISE, **rules)
    weight = param.detach().double().view(-1, rows, columns)
    momentum, means = torch.zeros_like(weight), torch.zeros_like(weight[:, :, 0])
    for step in range(5):
        param.grad = data("g", shape, step) * torch.linspace(0.9, 1, rows)[:, None]
        optimizer.step()
        momentum += param.grad
        weight *= 1 - 0.1 * 0.5
        for w, m, v in zip(weight, momentum, means, strict=True):
            chosen = m.abs().sum(1).topk(int(fraction * rows)).indices
            o = exact(m[chosen])
            v[chosen] = 0.7 * v[chosen] + 0.3 * o.square().mean(1)
            scaled = o / (v[chosen, None].sqrt() + 1e-8)
            w[chosen] -= 0.1 * max(1, rows / columns) ** 0.5 * scaled * o.norm() / scaled.norm()
            m[chosen] *= 0.8
    state = optimizer.state[param]
    assert error(param.detach(), weight) < 1e-5 and error(state["momentum_buffer"], momentum) < 1e-6
    assert error(state["row_second_moment"], means) < 1e-5


def balanced(u):
    norms = u.norm(dim=1, keepdim=True)
    u = u * (norms > 1e-3 * norms.mean())
    for turn in range(11):
        u = u / (u.norm(dim=1 - turn % 2, keepdim=True) + 1e-20)
    return u


def table_gradient(shape, step):
    """Rows of every size around the threshold, one of zeros, and a column of zeros."""
    g = data("g", shape, step) * torch.logspace(0, -6, shape[0])[:, None] * torch.logspace(0, -2, shape[1])
    return g * (torch.arange(shape[0]) != 2)[:, None] * (torch.arange(shape[1]) != 1)


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e18])
@pytest.mark.parametrize("transposed", [False, True])
def test_sinkhorn(transposed, size):
    shape, stored = (900, 40), (lambda table: table.T.contiguous()) if transposed else torch.clone
    param = nn.Parameter(stored(data("w", shape, -1)))
    groups = [{"params": [param], "sinkhorn": True, "view": MatrixView(transposed=transposed)}]
    # This budget cuts the table into three slices.
    optimizer = Muon(groups, lr=0.1, momentum=0.8, nesterov=False, pipeline=Pipeline(memory_budget_bytes=1))
    weight, momentum = data("w", shape, -1).double(), torch.zeros(shape).double()
    for step in range(3):
        g = table_gradient(shape, step) * (size / table_gradient(shape, step).norm())
        param.grad = stored(g)
        optimizer.step()
        momentum = 0.8 * momentum + 0.2 * g.double()
        weight -= 0.18 * 0.1 * 40**0.5 * balanced(0.8 * momentum + 0.2 * g.double())
        assert torch.equal(param.grad, stored(g))
    torch.testing.assert_close(param.detach(), stored(weight).float(), atol=1e-6, rtol=0)
    assert 200 < (weight == data("w", shape, -1)).all(1).sum() < 400, "some rows were too quiet"
    assert list(optimizer.state[param]) == ["momentum_buffer"]


def test_sinkhorn_leaves_a_table_without_gradient_and_spreads_a_nan():
    for fill, check in (0.0, lambda w: (w == 1).all()), (torch.nan, lambda w: w.isnan().all()):
        param = nn.Parameter(torch.ones(9, 5))
        param.grad = torch.full((9, 5), fill)
        Muon([{"params": [param], "sinkhorn": True}]).step()
        assert check(param)


def _tables():
    mesh, strided = cached_mesh(2, 2), StridedShard(0, split_factor=2)
    layouts = [(R, S0), (R, S1), (S0, S1), (S0, S0), (strided, S0), (S1, S1), (R, R), None]
    specs = [Spec(f"t{i}", (37, 10), placements, sinkhorn=True) for i, placements in enumerate(layouts)]
    specs += [
        Spec("few rows", (3, 5), (S0, S0), sinkhorn=True),
        Spec("few columns", (7, 1), (S0, S1), sinkhorn=True),
        Spec("inner", (37, 10), (S0,), axes=("shard",), sinkhorn=True),
        Spec("transposed", (10, 37), (R, S0), MatrixView(transposed=True), sinkhorn=True),
        Spec("hidden", (12, 20), (R, S0)),
    ]

    def uneven(name, shape, step, even=data):
        return even(name, shape, step) * torch.logspace(0, -5 * (step >= 0), shape[0])[:, None]

    with mock.patch("tests.optim.problems.data", uneven):
        whole, sharded = (Problem(specs, where, newton_schulz=unbatched()).step(3) for where in (None, mesh))
    sharded.assert_equals(whole.weights(), atol=1e-7, rtol=1e-6)

    narrow = [replace(specs[0], dtype=torch.bfloat16)]
    masters = [Problem(narrow, where, master_weights=True).step(3) for where in (None, mesh)]
    masters[1].assert_equals(masters[0].weights(), atol=1e-6, rtol=2**-7)

    # Tables share their all-reduces, and replicas stay equal even if their sums do not.
    collectives, sizes = leg_platform().collectives, []

    def inexact(tensor, group, op="sum", real=collectives.all_reduce):
        sizes.append(len(tensor))
        return real(tensor.mul_(1 + 1e-6 * mesh.get_local_rank("replicate")), group, op)

    problem = Problem([specs[0], replace(specs[0], name="head")], mesh)
    with mock.patch.object(collectives, "all_reduce", inexact):
        problem.step()
    assert sizes[:-1] == [2] + [20] * 5
    return problem.weights()["head"].tolist()


@pytest.mark.every_platform
def test_sinkhorn_on_shards_equals_one_process_up_to_rounding():
    weights = run_ranks(4, _tables)
    assert weights[:2] == weights[2:]


def test_sinkhorn_takes_the_tables_that_are_named_and_nothing_else():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 50))
    factory = MuonFactory(model, sinkhorn=["0.weight", "2.weight"])
    optimizer = factory([{"params": list(model.parameters()), "weight_decay": 0.5, "lr": 0.3}])
    (group,) = (group for group in optimizer.param_groups if group.get("sinkhorn"))
    assert (group["param_names"], group["weight_decay"], group["lr"]) == (["0.weight", "2.weight"], 0, 0.3)
    for build, words in [
        (lambda: muon_param_groups(model, sinkhorn="2.*"), r"'2.bias'.*2 dims"),
        (lambda: muon_param_groups(model, sinkhorn="0.*", adamw="*"), "both adamw and sinkhorn"),
        (lambda: Muon([{"params": [model[1].bias], "sinkhorn": True}]), "2 dims"),
        (lambda: Muon([{"params": [model[0].weight], "sinkhorn": True, "use_muon": True}]), "Choose one"),
        (lambda: AdamW(muon_param_groups(model, sinkhorn="0.*")), "Give the groups to Muon"),
        (lambda: Muon(muon_param_groups(model)).load_state_dict(optimizer.state_dict()), "saved"),
    ]:
        with pytest.raises(ValueError, match=words):
            build()
