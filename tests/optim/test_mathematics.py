"""One process, against fp64 and torch's own optimizers."""

import functools

import pytest
import torch
from torch import nn

from hyper_parallel.optim import (
    AdamW,
    Dion2,
    MatrixView,
    Muon,
    MuonHooks,
    NewtonSchulz,
    NorMuon,
    QKClip,
    muon_param_groups,
)
from hyper_parallel.optim.muon.coefficients import JORDAN, Iteration
from hyper_parallel.platform import Kernels
from hyper_parallel_cpu.kernels import CpuKernels
from tests.legs import leg_platform
from tests.optim.problems import Problem, Spec, data

PRECISE = NewtonSchulz(method="standard", dtype=torch.float32)


def exact(gradient, coefficients=(JORDAN,) * 5):
    """By the singular values, in fp64."""
    u, s, vh = torch.linalg.svd(gradient.double(), full_matrices=False)
    s = s / s.norm()
    for a, b, c in coefficients:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vh


def update(gradient, optimizer=Muon, view=None, **options):
    """Of the first step, with its sign turned."""
    param = nn.Parameter(torch.zeros_like(gradient))
    param.grad = gradient.clone()
    optimizer([{"params": [param], "view": view}], lr=1.0, weight_decay=0.0, **options).step()
    return -param.detach()


def error(ours, expected):
    return float((ours - expected).norm() / expected.norm())


@functools.cache
def gradient(kind):
    if kind == "real":
        torch.manual_seed(0)
        text = torch.tensor(list((nn.Module.__doc__ + nn.Linear.__doc__).encode()[:1025]))
        model = nn.Sequential(nn.Embedding(256, 384), nn.Linear(384, 96), nn.GELU(), nn.Linear(96, 256))
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
        for _ in range(10):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(text[:-1]), text[1:]).backward()
            optimizer.step()
        return model[1].weight.grad
    u, v = (torch.linalg.qr(data(kind, (n, 96), 0))[0] for n in (96, 384))
    index = torch.arange(1.0, 97)
    spectra = {"1/i": 1 / index, "1/i^2": index**-2, "flat": index**0, "low rank": (index <= 4) + 1e-3}
    return u * spectra[kind] @ v.T


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("method", ["auto", "standard", "symmetric", "gram"])
@pytest.mark.parametrize("kind", ["1/i", "1/i^2", "flat", "low rank", "real"])
def test_as_accurate_as_torch(kind, method, dtype, monkeypatch):
    monkeypatch.setattr("hyper_parallel_cpu.kernels.CpuKernels.symmetric_blocks", lambda *_: 3)
    for g, scale in (gradient(kind), 1.0), (gradient(kind).T.contiguous(), 2.0):
        ours = update(g, newton_schulz=NewtonSchulz(method=method, dtype=dtype)) / scale
        limit = (
            1.5 * error(update(g, torch.optim.Muon) / scale, exact(g)) if dtype == torch.bfloat16 else 5e-3
        )
        assert error(ours, exact(g)) <= limit
        assert torch.linalg.matrix_norm(ours, 2) < 1.3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["jordan", "you", "polar_express"])
@pytest.mark.parametrize("steps", [5, 8])
def test_named_coefficients_are_stable_in_gram_form(name, steps, dtype):
    coefficients = Iteration.parse(name, steps, 0).coefficients
    for kind in ("1/i", "1/i^2", "low rank", "real"):
        ours, standard = (
            update(
                gradient(kind),
                ns_coefficients=name,
                ns_steps=steps,
                newton_schulz=NewtonSchulz(method=m, dtype=dtype),
            )
            for m in ("gram", "standard")
        )
        expected = exact(gradient(kind), coefficients)
        assert error(ours, expected) <= max(1.5 * error(standard, expected), 1e-2), kind
        assert torch.linalg.matrix_norm(ours, 2) < 1.35, kind
    values = torch.linalg.svdvals(update(gradient("1/i"), ns_coefficients=name, ns_steps=steps))
    assert values.min() > 0.65


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.8, "weight_decay": 0.5},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3},
        {"adjust_lr_fn": "original", "ns_coefficients": (2.0, -1.5, 0.5), "lr": torch.tensor(0.03)},
    ],
    ids=str,
)
def test_agrees_with_torch_muon(options):
    specs = [Spec("tall", (70, 20)), Spec("wide", (24, 100)), Spec("square", (40, 40))]
    ours, theirs = (Problem(specs, optimizer=kind, **options).step(4) for kind in (Muon, torch.optim.Muon))
    for spec in specs:
        start = data(spec.name, spec.shape, -1)
        assert error(ours.weights()[spec.name] - start, theirs.weights()[spec.name] - start) < 0.04
        momenta = [p.optimizer.state[p.params[spec.name]]["momentum_buffer"] for p in (ours, theirs)]
        assert torch.equal(*momenta)


def test_adamw_has_the_bits_of_torch():
    specs = [Spec("table", (600, 500), use_muon=False), Spec("bias", (7,), use_muon=False)]
    options = {"betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}

    def run(optimizer, **options):
        return Problem(specs, optimizer=optimizer, **options).step().step(without=["bias"]).step(2)

    expected = run(torch.optim.AdamW, **options).weights()
    run(AdamW, **options).assert_equals(expected)
    run(Muon).assert_equals(expected)


@pytest.mark.every_platform
def test_fused_adamw_agrees_with_the_separate_kernels(monkeypatch):
    specs = [Spec("table", (600, 500)), Spec("bias", (7,)), Spec("narrow", (9, 5), dtype=torch.bfloat16)]

    def run(fused):
        monkeypatch.setattr(leg_platform().kernels, "use_fused_adamw", fused)
        with torch.profiler.profile() as profile:
            problem = Problem(specs, None, AdamW, master_weights=True).step().step(without=["bias"]).step(2)
        assert any("_fused_adamw" in event.name for event in profile.events()) == fused
        return problem

    run(True).assert_equals(run(False).weights(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("scaling", "tall", "wide"),
    [(None, 2, 1), ("original", 2, 1), ("match_rms_adamw", 1.6, 1.6), ("spectral", 2, 0.5)],
)
def test_scalings_follow_the_true_shape(scaling, tall, wide):
    g = data("g", (64, 16), 0)
    run = functools.partial(update, adjust_lr_fn=scaling, newton_schulz=PRECISE)
    assert error(run(g), tall * exact(g)) < 1e-5
    assert error(run(g.T), wide * exact(g).T) < 1e-5
    assert error(run(g.T, view=MatrixView(transposed=True)), tall * exact(g).T) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_size_of_the_gradient_does_not_matter(dtype):
    g, options = data("g", (40, 72), 0), {"newton_schulz": NewtonSchulz(dtype=dtype)}
    for scaled in (g * (1e-9 / g.norm()), g * (1e4 / g.abs().mean())):
        assert error(update(scaled, **options), update(g / g.norm(), **options)) < (
            1e-4 if dtype == torch.float32 else 0.04
        )


@pytest.mark.parametrize("size", [0.0, 1e-20, 3e-22, 1e-21, 1e-30])
@pytest.mark.parametrize("options", [{}, {"eps": 0.0}, {"normuon": NorMuon()}], ids=str)
def test_a_vanishing_gradient_gives_weight_decay_alone(size, options):
    param = nn.Parameter(torch.ones(20, 30))
    param.grad = size * data("g", (20, 30), 0)
    Muon([param], lr=0.5, weight_decay=0.5, **options).step()
    torch.testing.assert_close(
        param.detach(), torch.full((20, 30), 0.75), atol=0 if size == 0 else 1e-4, rtol=0
    )


def test_views_are_their_separate_matrices():
    qkv = data("qkv", (2048 + 2048 + 256 + 256, 32), 0)
    for fused, split in (qkv, (2048, 2048, 256, 256)), (qkv[:200], (100, 100)):
        expected = torch.cat([update(part) for part in fused.split(split)])
        assert torch.equal(update(fused, view=MatrixView(split=split)), expected)
        assert torch.equal(
            update(fused.T.contiguous(), view=MatrixView(split=split, transposed=True)), expected.T
        )
    experts, conv = data("e", (5, 12, 20), 0), data("c", (8, 6, 3, 3), 0)
    assert torch.equal(update(experts), torch.stack([update(expert) for expert in experts]))
    assert torch.equal(
        update(experts, view=MatrixView(convolution=True)), update(experts.flatten(1)).view_as(experts)
    )
    assert torch.equal(update(conv), update(conv.flatten(1)).view_as(conv))
    assert torch.equal(update(conv.to(memory_format=torch.channels_last)), update(conv))
    flat = update(torch.cat([experts[0].flatten(), torch.ones(5)]), view=MatrixView(flat_shape=(12, 20)))
    assert torch.equal(flat, torch.cat([update(experts[0]).flatten(), torch.zeros(5)]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_batch_is_its_separate_matrices_with_any_number_of_threads(dtype, threads, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    step = functools.partial(update, newton_schulz=NewtonSchulz(dtype=dtype))
    for shape in (16, 4096), (128, 384):
        experts = data("e", (3, *shape), 0)
        assert torch.equal(step(experts), torch.stack([step(expert) for expert in experts]))


def test_normuon():
    param = nn.Parameter(torch.zeros(50, 20))
    optimizer = Muon([param], lr=1.0, weight_decay=0, momentum=0, normuon=NorMuon(), newton_schulz=PRECISE)
    v, expected = torch.zeros(50, 1).double(), torch.zeros(50, 20).double()
    for step in range(3):
        param.grad = data("g", (50, 20), step) * torch.linspace(0.1, 1, 50)[:, None]
        optimizer.step()
        o = exact(param.grad)
        v = v.lerp(o.square().mean(1, keepdim=True), 0.05)
        normalized = o / (v.sqrt() + 1e-8)
        expected -= 2.5**0.5 * normalized * o.norm() / normalized.norm()
    assert error(param.detach(), expected) < 1e-5


CUBIC5 = [
    (3.3656576, -3.3420992, 0),
    (2.5744352, -1.4957376, 0),
    (2.5368962, -1.4312570, 0),
    (2.4418906, -1.2764040, 0),
    (2.2230472, -0.9630650, 0),
]


@pytest.mark.parametrize("method", ["auto", "standard", "symmetric", "gram"])
@pytest.mark.parametrize(
    ("name", "triples"), [("cubic5", CUBIC5), ("deepseek_v4", [JORDAN] * 8 + [(2, -1.5, 0.5)] * 2)]
)
def test_published_coefficients(name, triples, method):
    def run(kind, method, dtype):
        options = NewtonSchulz(method=method, dtype=dtype)
        ours = update(gradient(kind), ns_coefficients=name, ns_steps=len(triples), newton_schulz=options)
        return error(ours, exact(gradient(kind), triples))

    for kind in ("1/i", "1/i^2", "low rank", "real"):
        assert run(kind, method, torch.float32) < 5e-3, kind
        assert run(kind, method, torch.bfloat16) <= 1.5 * run(kind, "standard", torch.bfloat16), kind


def test_cautious_decay():
    start, g = data("w", (20, 50), -1), data("g", (20, 50), 0)
    matrix, vector = nn.Parameter(start.clone()), nn.Parameter(torch.ones(5))
    matrix.grad, vector.grad = g, -torch.ones(5)
    groups = [{"params": [matrix]}, {"params": [vector], "use_muon": False}]
    Muon(groups, lr=0.1, weight_decay=2.0, cautious_decay=True, newton_schulz=PRECISE).step()
    o = exact(g)
    assert error(matrix.detach(), start - 0.1 * (o + 2.0 * start * (o * start >= 0))) < 1e-5
    torch.testing.assert_close(vector.detach(), torch.full((5,), 0.9))


@pytest.mark.parametrize("fraction", [0.1, 0.25, 1.0])
@pytest.mark.parametrize("shape", [(30, 50), (50, 30), (32, 32)], ids=str)
def test_dion2(shape, fraction):
    param, rule = nn.Parameter(data("w", shape, -1).clone()), Dion2(fraction=fraction, decay=0.8)
    optimizer = Muon([param], lr=0.1, weight_decay=0.5, dion2=rule, newton_schulz=PRECISE)
    weight, momentum = param.detach().double(), torch.zeros(shape).double()
    w, m = (weight, momentum) if shape[0] <= shape[1] else (weight.T, momentum.T)
    for step in range(4):
        param.grad = data("g", shape, step)
        optimizer.step()
        momentum += param.grad
        chosen = m.abs().sum(1).topk(-(-round(100 * fraction) * len(m) // 100)).indices
        w *= 1 - 0.1 * 0.5
        w[chosen] -= 0.1 * max(1, shape[0] / shape[1]) ** 0.5 * exact(m[chosen])
        m[chosen] *= 0.8
    assert error(param.detach(), weight) < 1e-5
    assert error(optimizer.state[param]["momentum_buffer"], momentum) < 1e-6


def test_dion2_breaks_ties_by_index():
    changed = update(data("g", (8, 20), 0).sign(), dion2=Dion2()).any(dim=1)
    assert changed.tolist() == [True] * 2 + [False] * 6


def test_each_head_is_a_matrix_with_its_own_scale():
    attention = nn.MultiheadAttention(24, 4, bias=False)
    before = [param.detach().clone() for param in attention.parameters()]
    for param in attention.parameters():
        param.grad = data("g", tuple(param.shape), 0)
    groups = muon_param_groups(attention, per_head=True, adjust_lr_fn="spectral")
    Muon(groups, lr=1.0, weight_decay=0.0, newton_schulz=PRECISE).step()
    fused, output = attention.parameters()
    assert error(before[0] - fused.detach(), torch.cat([0.5 * exact(g) for g in fused.grad.split(6)])) < 1e-5
    assert error(before[1] - output.detach(), exact(output.grad)) < 1e-4


def test_one_cycle_moves_the_first_beta_of_adamw_groups():
    specs = [Spec("bias", (7,), use_muon=False)]
    problems = Problem(specs), Problem(specs, None, torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0.1)
    for problem in problems:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(problem.optimizer, 0.1, total_steps=8)
        for _ in range(6):
            problem.step()
            scheduler.step()
    problems[0].assert_equals(problems[1].weights())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_masters_keep_small_updates_and_follow_loaded_weights(dtype):
    narrow, wide = nn.Parameter(torch.ones(16, 24, dtype=dtype)), nn.Parameter(torch.ones(16, 24))
    optimizer = Muon([narrow, wide], lr=1e-4, master_weights=True, nesterov=False)
    for step in range(30):
        narrow.grad = data("g", (16, 24), 0).to(dtype)
        wide.grad = narrow.grad.float()
        if step == 5:
            narrow.data[:4], wide.data[:4] = 0.5, 0.5
        optimizer.step()
    assert torch.equal(optimizer.state[narrow]["master_weight"], wide)
    assert torch.equal(narrow, wide.to(dtype))
    assert "master_weight" not in optimizer.state[wide]


def test_newton_schulz_leaves_the_momentum_alone():
    param = nn.Parameter(torch.zeros(16, 32, dtype=torch.bfloat16))
    param.grad = data("g", (16, 32), 0).bfloat16()
    optimizer = Muon([param], nesterov=False, newton_schulz=NewtonSchulz(dtype=torch.bfloat16))
    optimizer.step()
    torch.testing.assert_close(optimizer.state[param]["momentum_buffer"], 0.05 * param.grad.float())


def test_momentum_moves_once_for_four_micro_batches_and_clipping_acts_on_the_gradient():
    param = nn.Parameter(torch.zeros(8, 12))
    optimizer = Muon([param], lr=1.0, clip_value=0.2, clip_norm=0.5, newton_schulz=PRECISE)
    for micro in range(4):
        (param * data("x", (8, 12), micro)).sum().backward()
    clipped = param.grad.clamp(-0.2, 0.2)
    clipped *= 0.5 / clipped.norm()
    optimizer.step()
    torch.testing.assert_close(optimizer.state[param]["momentum_buffer"], 0.05 * clipped)
    assert error(-param.detach(), exact(clipped)) < 1e-4


def test_qk_clip_brings_logits_down_to_the_threshold():
    torch.manual_seed(0)
    fused, x = nn.Linear(16, (4 + 2 + 2) * 8), 4 * torch.randn(30, 16)

    def largest_logits():
        q, k, _ = (part.view(30, -1, 8).transpose(0, 1) for part in fused(x).split([32, 16, 16], dim=1))
        return (q @ k.repeat_interleave(2, dim=0).mT).amax(dim=(1, 2)).detach()

    before, values = largest_logits(), fused.weight[48:].clone()
    groups = before.view(2, 2).amax(1)
    threshold = float(groups.mean())
    biases = {"query_bias": fused.bias, "key_bias": fused.bias}
    layer = QKClip(query=fused.weight, key=fused.weight, heads=4, kv_heads=2, threshold=threshold, **biases)
    optimizer = Muon(
        [{"params": [fused.weight]}, {"params": [fused.bias], "use_muon": False}], qk_clip={"a": layer}
    )
    optimizer.step(qk_logits={"a": torch.tensor([0.0, -5e3, torch.nan, torch.inf])})
    assert torch.equal(largest_logits(), before)
    optimizer.step(qk_logits={"a": (before[[3, 0, 2, 1]], [3, 0, 2, 1])})
    torch.testing.assert_close(
        largest_logits(), before * (threshold / groups).clamp(max=1).repeat_interleave(2)
    )
    assert torch.equal(fused.weight[48:], values)


def test_qk_clip_for_latent_attention():
    query, key = (nn.Parameter(data(name, (rows, 5), -1).clone()) for name, rows in [("q", 18), ("kv", 21)])
    q, kv = query.detach().double().view(3, 6, 5), key.detach().double().view(3, 7, 5)
    layer = QKClip(query=query, key=key, heads=3, rotary=2, value=3, threshold=10.0)
    Muon([query, key], qk_clip={"a": layer}).step(qk_logits={"a": torch.tensor([40.0, 5.0, 90.0])})
    for head, gamma in (0, 1 / 4), (2, 1 / 9):
        q[head, :4] *= gamma**0.5
        q[head, 4:] *= gamma
        kv[head, :4] *= gamma**0.5
    assert error(query.detach(), q.flatten(0, 1)) < 1e-6 and error(key.detach(), kv.flatten(0, 1)) < 1e-6


def test_hooks():
    def momentum(name, grad, buffer, group):
        return buffer.mul_(group["momentum"]).add_(grad).sign()

    hooks = MuonHooks(
        momentum=momentum,
        before_orthogonalize=lambda name, matrix: matrix.tril(),
        after_orthogonalize=lambda name, matrix: matrix.mul_(2),
        after_update=lambda name, weight: weight.sub_(1),
    )
    g = data("g", (20, 30), 0)
    assert error(update(g, hooks=hooks, newton_schulz=PRECISE), 2 * exact(g.sign().tril()) + 1) < 1e-5


@pytest.mark.parametrize("kind", [Kernels, CpuKernels])
def test_symmetric_blocks_equal_a_plain_product(kind, monkeypatch):
    monkeypatch.setattr(kind, "symmetric_blocks", lambda *_: 3)
    x, out = data("x", (2, 112, 48), 0), torch.full((2, 112, 112), torch.nan)
    kind().symmetric_product(out, x, x.mT)
    torch.testing.assert_close(out, x @ x.mT)
    kind().symmetric_product(out, x, x.mT, x @ x.mT, beta=0.5, alpha=2.0)
    torch.testing.assert_close(out, 2.5 * x @ x.mT)
