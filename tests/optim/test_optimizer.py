"""Muon as a torch optimizer, on one process: its interface, its state, and what it refuses."""

import copy
import inspect
import io
import json

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from hyper_parallel.optim import (
    AdamW,
    Dion2,
    MatrixView,
    Muon,
    MuonFactory,
    NewtonSchulz,
    NorMuon,
    Pipeline,
    QKClip,
    get_optimizer,
    muon_param_groups,
)
from hyper_parallel.optim.redistribute import runner
from tests.optim.problems import Problem, Spec

SPECS = [
    Spec("a", (12, 20)),
    Spec("b", (24, 8), view=MatrixView(split=(16, 8)), dtype=torch.bfloat16),
    Spec("bias", (9,), use_muon=False, dtype=torch.bfloat16),
]
STATEFUL = {"master_weights": True, "normuon": NorMuon()}


def test_torch_arguments_have_the_same_places_and_defaults():
    theirs = inspect.signature(torch.optim.Muon).parameters.values()
    ours = list(inspect.signature(Muon).parameters.values())[: len(theirs)]
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


def test_get_optimizer():
    assert (get_optimizer("muon"), get_optimizer("AdamW")) == (Muon, AdamW)
    with pytest.raises(ValueError, match="adamw, muon"):
        get_optimizer("moun")


def test_schedulers_closures_and_step_hooks():
    scheduled, by_hand, calls = Problem(SPECS), Problem(SPECS), []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(scheduled.optimizer, 0.5)
    scheduled.optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    scheduled.optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    for step in range(2):
        scheduled.steps = step
        assert scheduled.optimizer.step(lambda: scheduled.set_gradients() or torch.is_grad_enabled()) is True
        scheduler.step()
        for group in by_hand.optimizer.param_groups:
            group["lr"] = 0.02 * 0.5**step
        by_hand.step()
    scheduled.assert_equals(by_hand.weights())
    assert calls == ["pre", "post"] * 2
    assert not torch.equal(scheduled.weights()["a"], Problem(SPECS).step(2).weights()["a"])


def test_a_group_may_be_added_later():
    problem, late = Problem(SPECS).step(), nn.Parameter(Problem(SPECS).weights()["a"])
    problem.optimizer.add_param_group({"params": late})
    late.grad = problem.params["a"].grad
    problem.step()
    assert torch.equal(late, Problem(SPECS).step().weights()["a"])


def test_a_factory_sorts_what_a_framework_gives_it():
    def trained(make):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9))
        optimizer = make(model)
        for _ in range(2):
            model(torch.arange(5)).square().sum().backward()
            optimizer.step()
        return [param.tolist() for param in model.parameters()]

    def by_decay(model):
        rest = [{"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0}]
        return [{"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.5}, *rest]

    options = {"lr": 0.1, "betas": (0.5, 0.6), "weight_decay": 0.5}
    expected = trained(lambda m: Muon(muon_param_groups(m), 0.1, 0.5, adamw_betas=(0.5, 0.6)))
    assert trained(lambda m: MuonFactory()(m, **options)) == expected
    assert trained(lambda m: MuonFactory(m)(m.parameters(), **options)) == expected
    assert trained(lambda m: MuonFactory(m, **options)(m.named_parameters())) == expected
    assert trained(lambda m: MuonFactory(m, lr=0.1)(by_decay(m), betas=(0.5, 0.6))) == expected
    assert trained(lambda m: MuonFactory(m, adamw="1.*")(m.parameters(), **options)) != expected


def test_a_parameter_that_is_replaced_after_the_first_step_is_refused():
    problem = Problem(SPECS).step()
    problem.optimizer.param_groups[0]["params"][0] = nn.Parameter(torch.zeros(12, 20))
    with pytest.raises(RuntimeError, match="'a' was replaced"):
        problem.step()


def test_a_parameter_without_a_gradient_is_skipped():
    problem = Problem(SPECS, **STATEFUL).step()
    before = problem.snapshot()
    assert problem.step(without=["a", "b", "bias"]).snapshot() == before


def test_plans_are_cached_by_the_set_of_gradients(monkeypatch):
    made, make_plan = [], runner.make_plan
    monkeypatch.setattr(
        runner, "make_plan", lambda specs, settings: made.append(list(specs)) or make_plan(specs, settings)
    )
    Problem(SPECS).step(2).step(2, without=["a"]).step()
    assert made == [[0, 1], [1]]


def test_gradients_can_be_freed():
    problem = Problem(SPECS, pipeline=Pipeline(free_gradients=True, max_bucket_matrices=1)).step(2)
    assert all(param.grad is None for param in problem.params.values())
    problem.assert_equals(Problem(SPECS).step(2).weights())


def test_a_skipped_step_frees_its_gradients_too():
    problem = Problem(SPECS, skip_nonfinite=True, pipeline=Pipeline(free_gradients=True))
    problem.set_gradients()
    problem.params["a"].grad[0] = torch.nan
    problem.optimizer.step()
    assert problem.optimizer.last_step_skipped
    assert all(param.grad is None for param in problem.params.values())


@pytest.mark.parametrize("assigns", [False, True])
def test_an_optimizer_that_was_built_on_the_meta_device_resumes(assigns):
    def build(device):
        model = nn.Linear(8, 8, device=device)
        return model, Muon(muon_param_groups(model), lr=0.1)

    def step(model, optimizer):
        model(torch.eye(8)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    (unbroken, reference), (model, optimizer) = build("cpu"), build("meta")
    step(unbroken, reference)
    with pytest.raises(ValueError, match="'weight' is on the meta device"):
        optimizer.load_state_dict(reference.state_dict())
    if not assigns:
        model.to_empty(device="cpu")
    model.load_state_dict(copy.deepcopy(unbroken.state_dict()), assign=assigns)
    optimizer.load_state_dict(reference.state_dict())
    step(unbroken, reference)
    step(model, optimizer)
    torch.testing.assert_close(model.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_saved_state_is_plain_data_and_resumes_exactly():
    unbroken, file = Problem(SPECS, **STATEFUL).step(3), io.BytesIO()
    torch.save(unbroken.optimizer.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    saved["param_groups"] = json.loads(json.dumps(saved["param_groups"]))
    assert {group["format_version"] for group in saved["param_groups"]} == {1}

    resumed = Problem(SPECS, lr=9.0, **STATEFUL)
    resumed.optimizer.load_state_dict(saved)
    for name, weight in unbroken.weights().items():
        resumed.params[name].data.copy_(weight)
    resumed.steps = 3
    assert resumed.step().snapshot() == unbroken.step().snapshot()
    assert {v.dtype for state in resumed.optimizer.state.values() for v in state.values()} == {torch.float32}


def test_a_deep_copy_goes_on_alone():
    original = Problem(SPECS, **STATEFUL).step()
    twin = copy.deepcopy(original)
    assert twin.step().snapshot() != original.snapshot()
    assert twin.snapshot() == original.step().snapshot()


@pytest.mark.parametrize(("ours", "theirs"), [(Muon, torch.optim.Muon), (AdamW, torch.optim.AdamW)])
def test_torch_state_loads(ours, theirs):
    source, target = Problem(SPECS[:1], optimizer=theirs, lr=0.5).step(2), Problem(SPECS[:1], optimizer=ours)
    target.optimizer.load_state_dict(source.optimizer.state_dict())
    assert target.snapshot()[1] == source.snapshot()[1]
    target.params["a"].data.copy_(source.params["a"])
    target.steps = 2
    target.step().assert_equals(source.step().weights(), atol=0.02, rtol=0)


@pytest.mark.parametrize("flatten", [False, True])
def test_a_fresh_optimizer_gives_its_state_without_a_step(flatten):
    model, options = nn.Sequential(nn.Linear(4, 6)), StateDictOptions(flatten_optimizer_state_dict=flatten)
    before, optimizer = copy.deepcopy(model.state_dict()), Muon(muon_param_groups(model))
    set_optimizer_state_dict(
        model, optimizer, get_optimizer_state_dict(model, optimizer, options=options), options=options
    )
    assert optimizer.state[model[0].bias]["step"] == 0
    assert optimizer.param_groups[0]["view"] == MatrixView()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved["param_groups"][0].update(format_version=2), "format version 2"),
        (lambda saved: saved["param_groups"].pop(), "3 groups"),
        (lambda saved: saved["param_groups"][0].update(lr=-1), "lr must"),
        (lambda saved: saved["state"][2].update(exp_avg=torch.zeros(1)), "'bias'.*shape"),
        (
            lambda saved: saved["state"].update({1: saved["state"][2]}),
            "'b' needs the state 'momentum_buffer'",
        ),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(damage, message):
    problem, saved = Problem(SPECS).step(), Problem(SPECS).step(2).optimizer.state_dict()
    before = problem.snapshot()
    damage(saved)
    with pytest.raises(ValueError, match=message):
        problem.optimizer.load_state_dict(saved)
    assert problem.snapshot() == before


def _set_data(tensor, data):
    tensor.data = data


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m, o: _set_data(m[1].weight, torch.zeros(3, 3)), "'1.weight' has shape"),
        (lambda m, o: m[1].double(), "'1.weight' has dtype"),
        (
            lambda m, o: torch.utils.swap_tensors(m[1].bias, nn.Parameter(torch.zeros(5, device="meta"))),
            "'1.bias' is on meta",
        ),
        (
            lambda m, o: _set_data(m[1].weight.grad, torch.zeros(1, 6)),
            "'1.weight' has a gradient that has shape",
        ),
        (
            lambda m, o: _set_data(m[1].bias.grad, torch.zeros(5).half()),
            "'1.bias' has a gradient that has dtype",
        ),
        (lambda m, o: setattr(m[1].weight, "grad", torch.zeros(5, 6).to_sparse()), "'1.weight' has a sparse"),
        (lambda m, o: m[1].weight.requires_grad_(False), "'1.weight' is frozen"),
        (
            lambda m, o: m.append(nn.Linear(5, 5))(torch.ones(4)).sum().backward(),
            "'2.weight' has a gradient, but",
        ),
        (lambda m, o: o.param_groups[0]["params"].pop(), "'1.weight' was replaced or removed"),
        (lambda m, o: o.param_groups[0].update(view=MatrixView(transposed=True)), "another view"),
        (lambda m, o: o.param_groups[-1].update(lr=float("nan")), "lr must"),
    ],
)
def test_a_changed_model_is_named_and_nothing_changes(damage, message):
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 5))
    optimizer = Muon([{**group} for group in muon_param_groups(model)], clip_value=1e-3)
    model(torch.ones(4)).sum().backward()
    damage(model, optimizer)
    before = copy.deepcopy((model[0].state_dict(), model[0].weight.grad, list(optimizer.state.values())))
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    after = model[0].state_dict(), model[0].weight.grad, list(optimizer.state.values())
    torch.testing.assert_close(after, before, atol=0, rtol=0)


W, V = nn.Parameter(torch.zeros(6, 4)), nn.Parameter(torch.zeros(6))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Muon([("w", W), ("v", V)]), "'v'.*not that of a matrix"),
        (lambda: Muon([("w", W), ("again", W)]), "'again' is listed twice"),
        (lambda: Muon([{"params": [W]}, {"params": [W]}]), r"param_groups\[1\]\[0\]' is listed twice"),
        (lambda: Muon([("w", nn.Parameter(W.detach().cfloat()))]), "'w'.*complex"),
        (lambda: Muon([{"params": [("w", W)], "view": MatrixView(split=(2, 2))}]), "'w'.*splits 4 rows"),
        (lambda: Muon([{"params": [("v", V)], "view": MatrixView(flat_shape=(3, 3))}]), "'v'.*flattened"),
        (lambda: Muon([W], ns_coefficients="jordon"), "polar_express"),
        (lambda: Muon([W], ns_coefficients=(1, 2)), "ns_coefficients"),
        (lambda: Muon([W], ns_steps=100), "ns_steps"),
        (lambda: Muon([W], adjust_lr_fn="rms"), "match_rms_adamw"),
        (lambda: Muon([W], momentum=-1), "momentum"),
        (lambda: Muon([W], clip_norm=0), "None turns clipping off"),
        (lambda: AdamW([W], betas=(0.9, 1.0)), "betas"),
        (lambda: Muon([W], qk_clip={"a": QKClip(query=W, key=V, heads=2)}), "not a parameter of this"),
        (lambda: Muon([W], qk_clip={"a": QKClip(query=W, key=W, heads=4)}), "do not fit"),
        (lambda: Muon([W], ns_coefficients="deepseek_v4"), "ns_steps=10"),
        (lambda: Dion2(fraction=0), "fraction"),
        (lambda: QKClip(query=W, key=V, heads=2, interleaved=True), "with a fused weight"),
        (lambda: muon_param_groups(nn.Linear(4, 4), per_head=True), "per_head finds no matrix"),
        (lambda: muon_param_groups(nn.ModuleDict({"wq": nn.Linear(4, 4)}), per_head=True), "no head size"),
        (lambda: MuonFactory()([W]), r"MuonFactory\(model\)"),
        (lambda: MuonFactory(nn.Linear(4, 4))([W]), "does not have"),
        (lambda: Pipeline(transport="ring"), "gather_broadcast"),
        (lambda: Pipeline(memory_budget_bytes=0), "memory_budget_bytes"),
        (lambda: NewtonSchulz(dtype=torch.float64), "bfloat16"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    "logits",
    [
        {"b": torch.ones(2)},
        {"a": torch.ones(3)},
        {"a": (torch.ones(1), [2])},
        {"a": (torch.ones(1), 0)},
        torch.ones(2),
    ],
)
def test_bad_logits_change_nothing(logits):
    problem = Problem(SPECS, qk={"a": {"query": "a", "key": "a", "heads": 2}})
    before = problem.snapshot()
    with pytest.raises(RuntimeError, match="qk_logits"):
        problem.step(qk_logits=logits)
    assert problem.snapshot() == before
