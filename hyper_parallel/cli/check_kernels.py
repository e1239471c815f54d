"""Compares a backend's own kernels with the portable ones, for their results and for their time."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from hyper_parallel.distributed.agreement import Agreement
from hyper_parallel.optim.muon.coefficients import Iteration
from hyper_parallel.optim.muon.newton_schulz import NewtonSchulz, Orthogonalizer
from hyper_parallel.parallel.grouped import TRIAL_SHAPE, fault_of
from hyper_parallel.platform import AttentionKernel, AttentionPattern, Kernels, OptionalProducts, Platform
from hyper_parallel.platform.attention.trial import fault as attention_fault
from hyper_parallel.platform.contract.expect import expect
from hyper_parallel.platform.lookup import platform_for

_ROUNDS = 5
_HEAD_SIZE = 64
# A default is worth changing only for a gain that stands out of the noise.
_CLEAR_GAIN = 0.95
# The largest relative error of an orthogonalised matrix against fp64. Rounding in bf16 gives about 0.015.
_LARGEST_ERROR = 0.05
_NO_SETTING = "It has no setting. Runs use it once it has matched the portable one."

Run = Callable[[], object]


@dataclass(frozen=True)
class Comparison:
    """One kernel beside the portable one.

    The times are the slowest rank's, or None if it could not be timed.
    """

    name: str
    advice: str
    seconds: float | None = None
    portable_seconds: float | None = None
    is_wrong_and_on: bool = False


def attention_checks(platform: Platform) -> dict[str, Callable[[], None]]:
    """Return the check of the backend's attention kernel by its name, or nothing if runs would not use it."""
    kernel, query = platform.kernels.attention, _query(platform)

    def check() -> None:
        for has_window in (False, True):
            fault = attention_fault(kernel, query, has_window)
            expect(not fault, f"{fault}{', with a window' * has_window}. Runs will use the portable kernel")

    name = f"attention: the {kernel.name} kernel matches the portable one"
    return {name: check} if _has_own_attention(platform) else {}


def expert_checks(platform: Platform) -> dict[str, Callable[[], None]]:
    """Return the check of the backend's grouped products by its name, or nothing if it has none."""
    kernels, dtype = platform.kernels, platform.capabilities.matmul_dtype

    def check() -> None:
        fault = fault_of(kernels, platform.device, dtype)
        expect(not fault, f"{fault}. Runs will use the portable one")

    has_kernel = kernels.has_grouped_kernel(dtype, *TRIAL_SHAPE)
    return {"experts: the grouped products match the portable ones": check} if has_kernel else {}


def compare_kernels(platform: Platform, agreement: Agreement) -> Iterator[Comparison]:
    """Time each of the backend's own kernels. All ranks must call this, and get the same comparisons."""
    kernels, query = platform.kernels, _query(platform)
    if _has_own_attention(platform):
        runs = [_attention(kernel, query) for kernel in (kernels.attention, AttentionKernel())]
        yield Comparison(
            f"{kernels.attention.name} attention", _NO_SETTING, *_times(runs, platform, agreement)
        )
    if kernels.has_grouped_kernel(query.dtype, *TRIAL_SHAPE):
        runs = [_grouped_product(each, query) for each in (kernels, Kernels())]
        yield Comparison("the experts' grouped product", _NO_SETTING, *_times(runs, platform, agreement))
    if _is_fast(query.device):
        yield compare_dtypes(platform, agreement)
    if kernels.optional_products:
        yield compare_products(kernels.optional_products, platform, agreement)


def compare_products(optional: OptionalProducts, platform: Platform, agreement: Agreement) -> Comparison:
    name = f"Muon's {optional.name} products"
    if obstacle := _first(optional.obstacle(), agreement):
        return Comparison(name, f"They are unavailable {obstacle}. All ranks use the portable ones.")
    default = Orthogonalizer.on(platform, NewtonSchulz())
    pair = [replace(default, kernels=each) for each in (optional.with_it, optional.without_it)]
    if fault := _first(_fault(pair[0], platform.device), agreement):
        advice = f"They fail {fault}. Use {optional.variable}=0."
        return Comparison(name, advice, is_wrong_and_on=optional.is_on)
    own, portable = _times([_newton_schulz(each, platform.device) for each in pair], platform, agreement)
    is_better = _is_better(own, portable, optional.is_on)
    advice = f"{'Keep' if is_better == optional.is_on else 'Set'} {optional.variable}={is_better:d}."
    return Comparison(name, advice, own, portable)


def compare_dtypes(platform: Platform, agreement: Agreement) -> Comparison:
    name, is_on = "Muon in fp16, beside bf16", platform.capabilities.newton_schulz_dtype == torch.float16
    pair = [Orthogonalizer.on(platform, NewtonSchulz(dtype=each)) for each in (torch.float16, torch.bfloat16)]
    if fault := _first(_fault(pair[0], platform.device), agreement):
        advice = f"It fails {fault}. Use optimizer.newton_schulz.dtype=bf16."
        return Comparison(name, advice, is_wrong_and_on=is_on)
    fp16, bf16 = _times([_newton_schulz(each, platform.device) for each in pair], platform, agreement)
    is_better = _is_better(fp16, bf16, is_on)
    setting = f"optimizer.newton_schulz.dtype={'fp16' if is_better else 'bf16'}"
    return Comparison(name, f"{'Keep' if is_better == is_on else 'Set'} {setting}.", fp16, bf16)


def _query(platform: Platform) -> torch.Tensor:
    """Return an empty query, from which the kernels take their device, dtype and head size."""
    return torch.empty(_HEAD_SIZE, dtype=platform.capabilities.matmul_dtype, device=platform.device)


def _has_own_attention(platform: Platform) -> bool:
    kernel = platform.kernels.attention
    return type(kernel) is not AttentionKernel and not kernel.obstacle(_query(platform))


def _is_better(seconds: float, portable_seconds: float, is_on: bool) -> bool:
    return _CLEAR_GAIN * seconds < portable_seconds if is_on else seconds < _CLEAR_GAIN * portable_seconds


def _fault(orthogonalizer: Orthogonalizer, device: torch.device) -> str | None:
    """Orthogonalise a matrix with a gradient's spectrum.

    Say what is wrong with the result, or return None.
    """
    generator, (rows, columns) = torch.Generator().manual_seed(0), (528, 1584)
    u, v = (torch.linalg.qr(torch.randn(n, rows, generator=generator))[0] for n in (rows, columns))
    values = torch.arange(1, rows + 1, dtype=torch.float64) ** -0.5
    gradient, values = u * values.float() @ v.T, values / values.norm()
    for a, b, c in Iteration().coefficients:
        values = a * values + b * values**3 + c * values**5
    expected = u * values.float() @ v.T
    for given, wanted in (gradient, expected), (gradient.T, expected.T):
        try:
            matrices = given.contiguous().unsqueeze(0).to(device, orthogonalizer.wire_dtype, copy=True)
            method = orthogonalizer.method_for(given.size(0), given.size(1), Iteration())
            orthogonalizer.run(matrices, torch.empty_like(matrices), method)
            error = float((matrices[0].cpu() - wanted).norm() / wanted.norm())
        except Exception as failure:
            first_line = str(failure).strip().partition("\n")[0].rstrip(".")
            return f"{type(failure).__name__}: {first_line}"
        if not error <= _LARGEST_ERROR:
            return f"a result is off by {error:.2g} of its norm"
    return None


def _newton_schulz(orthogonalizer: Orthogonalizer, device: torch.device) -> Run:
    shapes = [(2, 2048, 8192), (8, 2048, 2048)] if _is_fast(device) else [(1, 256, 768), (1, 256, 256)]
    batches = [torch.randn(2, *shape, device=device).to(orthogonalizer.wire_dtype) for shape in shapes]
    methods = [orthogonalizer.method_for(rows, columns, Iteration()) for _, rows, columns in shapes]

    def run() -> None:
        for (matrices, spare), method in zip(batches, methods, strict=True):
            orthogonalizer.run(matrices, spare, method)

    return run


def _attention(kernel: AttentionKernel, like: torch.Tensor) -> Run:
    length, heads = (2048, 16) if _is_fast(like.device) else (128, 2)
    bounds = tuple(range(0, 4 * length + 1, length))
    pattern = AttentionPattern(bounds, torch.tensor(bounds, dtype=torch.int32, device=like.device), 0, 0.125)
    query, key, value = torch.randn(3, bounds[-1], heads, like.size(-1), device=like.device).to(like.dtype)
    return partial(kernel.forward, query, key, value, pattern)


def _grouped_product(kernels: Kernels, like: torch.Tensor) -> Run:
    experts, size = 16, 1024 if _is_fast(like.device) else 32
    rows, weights = torch.randn(2, experts, size, size, device=like.device).to(like.dtype)
    ends = torch.arange(1, experts + 1, device=like.device) * size
    return partial(kernels.grouped_product, rows.flatten(0, 1), weights, ends)


def _times(runs: list[Run], platform: Platform, agreement: Agreement) -> tuple[float, float]:
    """Time two runs in turns, and return each one's median on the slowest rank.

    The first round is dropped.
    """

    def seconds(run: Run) -> float:
        platform.synchronize()
        began = time.perf_counter()
        run()
        platform.synchronize()
        return time.perf_counter() - began

    with agreement.all_or_none("timing a kernel"):
        rounds = [list(map(seconds, runs)) for _ in range(_ROUNDS + 1)]
    medians = list(map(statistics.median, zip(*rounds[1:], strict=True)))
    own, portable = map(max, zip(*agreement.gather("a kernel's times", medians).values(), strict=True))
    return own, portable


def _first(problem: str | None, agreement: Agreement) -> str | None:
    problems = agreement.gather("a kernel's problems", problem)
    return next((f"on rank {rank}: {found}" for rank, found in sorted(problems.items()) if found), None)


def _is_fast(device: torch.device) -> bool:
    return device.type != "cpu" and platform_for(device).capabilities.matmul_dtype != torch.float32
