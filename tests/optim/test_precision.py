"""Newton-Schulz in 16 bits: fp16, and the spectra on which the Gram form loses most."""

import functools
from dataclasses import replace

import pytest
import torch

from hyper_parallel.optim import Dion2, NewtonSchulz, NorMuon
from hyper_parallel.optim.muon.coefficients import NAMED, Iteration
from hyper_parallel.optim.muon.newton_schulz import Orthogonalizer
from hyper_parallel.platform import get_platform
from tests.optim.problems import assert_same_bits, data
from tests.optim.test_mathematics import error, exact, gradient, update
from tests.optim.test_same_bits import PIPELINES, zoo
from tests.ranks import cached_mesh, run_ranks

FP16 = NewtonSchulz(dtype=torch.float16)


@functools.cache
def power_law(shape, exponent):
    u, v = (torch.linalg.qr(data(str(exponent), (n, shape[0]), 0))[0] for n in shape)
    return u * torch.arange(1.0, shape[0] + 1) ** -exponent @ v.T


@pytest.mark.parametrize("exponent", [0.25, 0.5, 0.75, 1.0, 1.5])
@pytest.mark.parametrize("shape", [(128, 512), (32, 512)], ids=str)
def test_the_gram_form_is_as_accurate_as_torch(shape, exponent):
    g = power_law(shape, exponent)
    theirs = error(update(g, torch.optim.Muon), exact(g))
    for dtype, limit in (torch.bfloat16, 1.5), (torch.float16, 1.0):
        ours = update(g, newton_schulz=NewtonSchulz(method="gram", dtype=dtype))
        assert error(ours, exact(g)) <= limit * theirs, dtype


@pytest.mark.parametrize("name", NAMED)
def test_every_set_of_coefficients_in_fp16(name):
    steps = 10 if name == "deepseek_v4" else 5
    iteration = Iteration.parse(name, steps, 0)
    for kind in ("1/i", "1/i^2", "low rank", "real"):
        ours, textbook = (
            update(gradient(kind), ns_coefficients=name, ns_steps=steps, newton_schulz=options)
            for options in (
                replace(FP16, method="gram"),
                NewtonSchulz(method="standard", dtype=torch.bfloat16),
            )
        )
        expected = exact(gradient(kind), iteration.coefficients)
        assert error(ours, expected) <= 1.1 * error(textbook, expected), kind
        assert torch.linalg.matrix_norm(ours, 2) < 1.35, kind
    method = Orthogonalizer.on(get_platform("sim-cuda"), NewtonSchulz()).method_for(2048, 8192, iteration)
    assert list(map(len, method.segments)) == ([2, 3] if steps == 5 else [2, 3, 3, 2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("norm", [1e-12, 1e-6, 1e6, 1e18])
@pytest.mark.parametrize("shape", [(40, 40), (130, 20)], ids=str)
def test_gradients_of_any_size(shape, norm, dtype):
    g = data("g", shape, 0)
    ours = update(g * (norm / g.norm()), newton_schulz=NewtonSchulz(dtype=dtype), adjust_lr_fn="spectral")
    assert error(ours * (shape[1] / shape[0]) ** 0.5, exact(g)) < (0.05 if dtype == torch.bfloat16 else 0.02)


def test_a_zero_gradient_in_fp16():
    assert not update(torch.zeros(20, 30), newton_schulz=FP16).any()


def test_fp16_is_the_default_of_cuda_alone():
    for name, dtype in ("sim-cuda", torch.float16), ("sim-ascend", torch.bfloat16):
        orthogonalizer = Orthogonalizer.on(get_platform(name), NewtonSchulz())
        assert (orthogonalizer.dtype, orthogonalizer.wire_dtype) == (dtype, torch.bfloat16)
        assert get_platform(name).capabilities.matmul_dtype == torch.bfloat16


def _zoo_in_fp16():
    for rule in {}, {"normuon": NorMuon()}, {"dion2": Dion2()}:
        assert_same_bits(zoo(), cached_mesh(2, 2), PIPELINES[::4], newton_schulz=FP16, **rule)


def test_fp16_has_the_bits_of_one_process():
    run_ranks(4, _zoo_in_fp16)
