"""The CPU's compiled products against fp64, and what happens where they cannot be had."""

import functools
import itertools
import os
import platform
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hyper_parallel.cli.check_kernels import compare_dtypes, compare_products
from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.optim import NewtonSchulz
from hyper_parallel.platform import PlatformUnavailable
from hyper_parallel_cpu.kernels import CompiledKernels, CpuKernels, chosen_kernels
from hyper_parallel_cpu.products import INSTRUCTIONS, Products, best_instructions, takes
from tests.legs import leg_platform
from tests.optim.problems import S0, Problem, R, Spec
from tests.ranks import cached_mesh, run_ranks

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
# One square; half a square of pairs; several passes over the depth and blocks of columns; blocks of rows.
SIZES = [(16, 16, 16), (48, 48, 80), (400, 400, 560), (112, 816, 48), (1552, 1552, 16)]


@functools.cache
def kernels_of_this_cpu():
    names = ["NEON"] if platform.machine() in ("aarch64", "arm64") else list(INSTRUCTIONS)
    return {name: Products(name) for name in names[: names.index(best_instructions()) + 1]}


@pytest.fixture
def threads(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    return torch.set_num_threads


@DTYPES
@pytest.mark.parametrize(("rows", "columns", "depth"), SIZES)
def test_every_set_of_instructions_against_fp64(rows, columns, depth, dtype, threads):
    torch.manual_seed(0)
    count = 1 if rows > 1000 else 2
    # As views of larger tensors, so that every stride counts.
    left, right, addend = (
        torch.randn(count, m + 1, n + 3).to(dtype)[:, :m, 2 : n + 2]
        for m, n in ((rows, depth), (depth, columns), (rows, columns))
    )
    by_columns = [each.mT.contiguous().mT for each in (left, right)]
    cases = [(a, b, False) for a, b in itertools.product((left, by_columns[0]), (right, by_columns[1]))]
    if rows == columns:
        cases[1:3] = [(left, left.mT, True), (by_columns[0], by_columns[0].mT, True), (left, right, True)]
    for a, b, is_symmetric in cases:
        expected = torch.baddbmm(addend.double(), a.double(), b.double(), beta=-0.7, alpha=1.3)
        expected = expected.triu() + expected.triu(1).mT if is_symmetric else expected
        results = {}
        for (name, kernel), count in itertools.product(kernels_of_this_cpu().items(), (1, 3)):
            threads(count)
            room = torch.full((len(a), rows + 2, columns + 2), 7.0, dtype=dtype)
            out = room[:, 1:-1, 1:-1]
            assert takes((out, a, b, addend), is_symmetric)
            kernel.multiply((out, a, b, addend), -0.7, 1.3, is_symmetric)
            # Only the bf16 dot instruction sums in its own way.
            first = results.setdefault(dtype == torch.bfloat16 and "bf16" in name, room)
            assert torch.equal(room, first), (name, count)
        threads(1)
        for room in results.values():
            torch.testing.assert_close(
                room,
                torch.nn.functional.pad(expected, (1,) * 4, value=7.0).to(dtype),
                atol=3e-4,
                rtol=max(torch.finfo(dtype).eps, 1e-6),
            )


@DTYPES
def test_nan_spreads_and_an_addend_without_beta_is_not_read(dtype):
    x, out = torch.ones(1, 32, 16, dtype=dtype), torch.full((1, 32, 32), torch.nan, dtype=dtype)
    for kernel in kernels_of_this_cpu().values():
        kernel.multiply((out.fill_(torch.nan), x.fill_(1), x.mT, out), 0.0, 1.0, True)
        assert (out == 16).all()
        x[0, 3, 5] = torch.nan
        kernel.multiply((out, x, x.mT, out), 0.0, 1.0, True)
        assert out[0, 3].isnan().all() and out[0, :, 3].isnan().all() and out.isnan().sum() == 63


def test_what_the_kernel_does_not_take_goes_to_torch():
    kernels, x = CompiledKernels(), torch.randn(2, 32, 64)
    for left in x[:, :20], x[:, :, :24], x[:, :, ::2], x.double(), x[:0]:
        out = left.new_empty(len(left), left.size(1), left.size(1))
        kernels.symmetric_product(out, left, left.mT)
        torch.testing.assert_close(out, left @ left.mT)
    with pytest.raises(RuntimeError, match="size"):
        kernels.product(torch.empty(2, 32, 32), x, x)


def test_a_step_runs_the_kernel_unless_it_is_turned_off(monkeypatch):
    def calls(setting):
        monkeypatch.setenv("HYPER_PARALLEL_CPU_KERNEL", setting)
        monkeypatch.setattr(leg_platform(), "kernels", chosen_kernels())
        with mock.patch.object(
            Products, "multiply", autospec=True, side_effect=Products.multiply
        ) as multiply:
            Problem([Spec("w", (20, 20))], newton_schulz=NewtonSchulz(dtype=torch.float32)).step()
        return multiply.call_count

    # Six of them are the kernel's check of itself.
    assert (calls(""), calls("0")) == (6 + 15, 0)
    with pytest.raises(PlatformUnavailable, match="must be 0 or 1"):
        calls("off")


@pytest.mark.parametrize(
    ("compiler", "cache", "words"),
    [
        ("no-such-cc", "", "no C compiler 'no-such-cc'"),
        ("false", "", "could not compile"),
        ("cc", "file", "file"),
    ],
)
def test_the_reason_for_going_without_is_kept(compiler, cache, words, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
    kernels, x, out = CompiledKernels(), torch.ones(1, 16, 16), torch.empty(1, 16, 16)
    assert words in kernels.obstacle()
    kernels.symmetric_product(out, x, x)
    assert (out == 16).all() and not list(tmp_path.rglob("*.so"))


def test_a_kernel_that_was_compiled_wrongly_is_not_used():
    def halved(self, batches, beta, alpha, is_symmetric, real=Products.multiply):
        real(self, batches, beta, alpha / 2, is_symmetric)

    with mock.patch.object(Products, "multiply", halved):
        assert "wrong products" in CompiledKernels().obstacle()


def _one_rank_has_no_compiler(folder):
    specs, cpu = [Spec(f"w{i}", (272, 600), (R, S0)) for i in range(2)], leg_platform()
    options = {"newton_schulz": NewtonSchulz(dtype=torch.float32)}
    compiled = Problem(specs, **options).step().weights()
    with mock.patch.object(cpu, "kernels", CpuKernels()):
        portable = Problem(specs, **options).step().weights()
    assert not torch.equal(compiled["w0"], portable["w0"])
    lacking = {"CC": "no-such-cc", "XDG_CACHE_HOME": folder} if dist.get_rank() == 1 else {}
    with mock.patch.dict(os.environ, lacking), mock.patch.object(cpu, "kernels", chosen_kernels()):
        Problem(specs, cached_mesh(), **options).step().assert_equals(portable)
        return compare_products(
            cpu.kernels.optional_products, cpu, Agreement([dist.group.WORLD], "test")
        ).advice


def test_if_one_rank_lacks_it_all_go_without_and_check_says_so(tmp_path):
    for advice in run_ranks(2, _one_rank_has_no_compiler, str(tmp_path)):
        assert "on rank 1: there is no C compiler" in advice and "portable" in advice


class _Wrong(CpuKernels):
    def symmetric_product(self, out, *arguments):
        super().symmetric_product(out, *arguments)
        out[:, -16:, :16] = 0.01 * dist.get_rank()


def _comparisons():
    cpu, agreement = leg_platform(), Agreement([dist.group.WORLD], "test")
    with mock.patch.object(cpu, "capabilities", replace(cpu.capabilities, matmul_dtype=torch.float32)):
        wrong = compare_products(replace(cpu.kernels.optional_products, with_it=_Wrong()), cpu, agreement)
    assert wrong.is_wrong_and_on and "off by" in wrong.advice and "CPU_KERNEL=0" in wrong.advice
    for times, setting in ((1.0, 2.0), "Set optimizer.newton_schulz.dtype=fp16"), ((1.0, 1.02), "Keep"):
        with mock.patch.multiple(
            "hyper_parallel.cli.check_kernels", _times=lambda *_, t=times: t, _fault=lambda *_: None
        ):
            assert compare_dtypes(cpu, agreement).advice.startswith(setting)


def test_check_finds_a_wrong_kernel_and_advises_only_for_a_clear_gain():
    run_ranks(2, _comparisons)
