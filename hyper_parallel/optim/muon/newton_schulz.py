"""Newton-Schulz, on batches of whole matrices of one process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import inf
from typing import Literal

import torch

from hyper_parallel._torch_compat import many_recompiles
from hyper_parallel.optim.checks import check_choice
from hyper_parallel.optim.matrices import padded
from hyper_parallel.optim.muon.coefficients import Iteration, Triple
from hyper_parallel.optim.redistribute import Pipeline, Settings
from hyper_parallel.platform import Kernels, Platform

# Below this norm, squares underflow in fp32, and dividing by the too small result would diverge.
ZERO_NORM = 1e-14
# The Gram form multiplies R's rounding errors by a² at each step. A segment ends before they have grown
# by more than this, which allows two, three and five steps of the usual coefficients.
_BF16_GROWTH, _FP16_GROWTH, _FULL_PRECISION_GROWTH = 160, 1700, 3e5


@dataclass(frozen=True, kw_only=True)
class NewtonSchulz:
    """Says how Muon computes Newton-Schulz.

    The coefficients and the number of steps are arguments of `Muon`.
    """

    method: Literal["auto", "standard", "symmetric", "gram"] = "auto"
    """`standard` is the textbook's. `symmetric` computes half of each symmetric product. `gram` also
    iterates on the Gram matrix XXᵀ. `auto` takes the cheaper of the last two for each shape."""
    dtype: torch.dtype | None = None
    """The dtype of the products: bfloat16, float16 or float32. By default the platform chooses. With float16,
    the matrices are sent in bfloat16."""
    compile: bool = False
    """Whether to run the iteration through `torch.compile`, which compiles once for each shape of batch."""
    batched: bool = True
    """Whether to batch equal matrices. False keeps the bits equal where a device's kernels depend on the
    batch size."""

    def __post_init__(self) -> None:
        check_choice("NewtonSchulz.method", self.method, ("auto", "standard", "symmetric", "gram"))
        check_choice("NewtonSchulz.dtype", self.dtype, (None, torch.bfloat16, torch.float16, torch.float32))


@dataclass(frozen=True)
class Method:
    """The form of Newton-Schulz chosen for one matrix shape, and its cost.

    It does not depend on the sharding, so all ranks agree.
    """

    segments: tuple[tuple[Triple, ...], ...]
    """The steps, in runs after each of which X is updated. With one step a run, this is the textbook
    iteration."""
    eps: float
    symmetric: bool
    full_precision: bool
    flops: int
    workspace_bytes: int
    """The bytes that `iterate` allocates for each matrix."""


@dataclass(frozen=True)
class Orthogonalizer:
    """Runs Newton-Schulz with the user's options and one platform's dtype and kernels."""

    options: NewtonSchulz
    dtype: torch.dtype
    kernels: Kernels

    @staticmethod
    def on(platform: Platform, options: NewtonSchulz) -> Orthogonalizer:
        can = platform.capabilities
        return Orthogonalizer(
            options, options.dtype or can.newton_schulz_dtype or can.matmul_dtype, platform.kernels
        )

    @property
    def wire_dtype(self) -> torch.dtype:
        """The dtype in which matrices are sent and passed to `run`.

        It is bf16 when computing in fp16, whose range is too small for a momentum that is not yet normalised.
        """
        return torch.bfloat16 if self.dtype == torch.float16 else self.dtype

    def settings(self, pipeline: Pipeline) -> Settings:
        return Settings(pipeline, self.wire_dtype, self.kernels, self.options.batched)

    def method_for(self, rows: int, columns: int, iteration: Iteration) -> Method:
        return choose_method(rows, columns, iteration, self.options.method, self.dtype, self.kernels)

    def run(self, matrices: torch.Tensor, spare: torch.Tensor, method: Method) -> None:
        """Orthogonalise a padded batch in place. `spare` is scratch of the same shape."""
        is_odd, is_cast = len(method.segments) % 2, self.dtype != matrices.dtype
        own, other = (each.view(self.dtype) if is_cast else each for each in (matrices, spare))
        # Each segment writes to the other buffer. The last should write to `matrices`, unless a cast does.
        buffers = (other, own) if is_odd or is_cast else (own, other)
        normalize(matrices, buffers[0], method.eps)
        if self.options.compile:
            with many_recompiles():
                matrices.copy_(_compiled()(buffers[0].clone(), method, self.kernels))
            return
        iterate(*buffers, method, self.kernels)
        if is_cast:
            matrices.copy_(other.copy_(own) if is_odd else other)


def choose_method(
    rows: int, columns: int, iteration: Iteration, name: str, dtype: torch.dtype, kernels: Kernels
) -> Method:
    small, large = sorted((padded(rows), padded(columns)))
    share = 1.0 if name == "standard" else kernels.symmetric_cost(small, dtype)
    full_precision = kernels.has_full_precision(dtype)

    def method(segments: tuple[tuple[Triple, ...], ...]) -> Method:
        small_products = sum(3 * (len(each) - 1) + sum(c != 0 for *_, c in each) for each in segments)
        flops = 2 * small**2 * (len(segments) * large * (1 + share) + small_products * small * share)
        squares = _squares(segments) + (share < 1)
        workspace = squares * small**2 * dtype.itemsize + (160 if dtype == torch.float16 else 32) * large
        return Method(segments, iteration.eps, name != "standard", full_precision, int(flops), workspace)

    direct = method(tuple((triple,) for triple in iteration.coefficients))
    gram = method(_gram_segments(iteration.coefficients, dtype, full_precision))
    return gram if name == "gram" or (name == "auto" and gram.flops < 0.95 * direct.flops) else direct


def normalize(x: torch.Tensor, out: torch.Tensor, eps: float) -> None:
    """Divide each matrix of `x` by its Frobenius norm. For fp16 the norm is kept in fp32."""
    dtype = x.dtype if out.dtype == x.dtype else torch.float32
    lines, out = (each.view(x.size(0), min(x.shape[1:]), -1) for each in (x, out))
    # A CPU casts by copying the whole input, so it gets few lines at a time.
    are_few = dtype != x.dtype and x.is_cpu
    parts, targets = (each.split(16, dim=1) if are_few else [each] for each in (lines, out))
    norms = [torch.linalg.vector_norm(part, dim=-1, dtype=dtype) for part in parts]
    norm = frobenius(torch.cat(norms, dim=1) if are_few else norms[0])
    norm = norm.masked_fill_(norm < ZERO_NORM, max(eps, ZERO_NORM)).to(dtype).unsqueeze(-1)
    for part, target in zip(parts, targets, strict=True):
        torch.div(part, norm, out=target)


def iterate(x: torch.Tensor, spare: torch.Tensor, method: Method, kernels: Kernels) -> None:
    """Run the Newton-Schulz steps X <- aX + (bA + cA²)X, with A = XXᵀ (kellerjordan.github.io/posts/muon).

    X is updated only once for each run of steps in `method.segments`. Within a run, the steps work on the
    smaller Gram matrix: from R = XXᵀ and Q = I, Z = bR + cR², Q <- QZ + aQ, W = RZ + aR, R <- ZW + aW, and at
    the end X <- QX. A tall matrix uses the transposed formulas. `x` and `spare` take turns holding X.
    """
    tall, size = x.size(1) > x.size(2), min(x.shape[1:])
    product = kernels.symmetric_product if method.symmetric else kernels.product
    squares = [x.new_empty(x.size(0), size, size) for _ in range(_squares(method.segments))]

    def polynomial(z: torch.Tensor, r: torch.Tensor, a: float, b: float, c: float) -> float:
        """Write bR + cR² to `z`, and return the part of `a` that the caller still has to add.

        In full precision `a` goes onto Z's diagonal here, which saves passes. In bf16 that would lose bits.
        """
        if c:
            product(z, r, r, r, b, c)
        else:
            torch.mul(r, b, out=z)
        if method.full_precision:
            z.diagonal(dim1=1, dim2=2).add_(a)
        return 0.0 if method.full_precision else a

    for first, *rest in method.segments:
        r, z, *others = squares
        product(r, *((x.mT, x) if tall else (x, x.mT)))
        factor, a = z, polynomial(z, r, *first)
        if rest:
            factor, w = others
            factor.copy_(z)
            if a:
                # A CPU's `add_` would round `a` to bf16 first.
                factor.diagonal(dim1=1, dim2=2).copy_(z.diagonal(dim1=1, dim2=2).float() + a)
            for triple in rest:
                product(w, r, z, r, a)
                product(r, z, w, w, a)
                a = polynomial(z, r, *triple)
                product(w, factor, z, factor, a)
                factor, w = w, factor
        left, right = (x, factor) if tall else (factor, x)
        kernels.product(spare, left, right, x, 0.0 if rest else a)
        x, spare = spare, x


def frobenius(row_norms: torch.Tensor) -> torch.Tensor:
    # The norm is taken in stages, each with several outputs or few inputs. So threads never share a sum,
    # whose bits would then depend on the batch.
    parts = torch.linalg.vector_norm(row_norms.view(row_norms.size(0), 16, -1), dim=-1, dtype=torch.float32)
    return torch.linalg.vector_norm(parts, dim=-1, keepdim=True)


def _gram_segments(
    coefficients: tuple[Triple, ...], dtype: torch.dtype, full_precision: bool
) -> tuple[tuple[Triple, ...], ...]:
    """Split the steps into runs short enough to iterate on XXᵀ before its rounding errors grow too large.

    fp32 that may be TF32 counts as bf16.
    """
    if full_precision:
        limit, least, restarts = _FULL_PRECISION_GROWTH, 2.0, range(0)
    elif dtype != torch.float16:
        # Later steps amplify what a segment has lost, so only the last two can share one.
        limit, least, restarts = _BF16_GROWTH, 6.0, range(len(coefficients) - 1)
    else:
        # The first segment ends after two steps: R's spectrum is then at its widest.
        limit, least, restarts = _FP16_GROWTH, 6.0, range(2, 3)
    segments: list[tuple[Triple, ...]] = []
    growth = inf
    for step, triple in enumerate(coefficients):
        factor = max(triple[0] ** 2, least)
        growth *= factor
        if growth > limit or step in restarts:
            segments.append(())
            growth = factor
        segments[-1] += (triple,)
    return tuple(segments)


def _squares(segments: tuple[tuple[Triple, ...], ...]) -> int:
    return 4 if any(len(segment) > 1 for segment in segments) else 2


@cache
def _compiled() -> Callable[[torch.Tensor, Method, Kernels], torch.Tensor]:
    def functional(x: torch.Tensor, method: Method, kernels: Kernels) -> torch.Tensor:
        buffers = x.clone(), torch.empty_like(x)
        iterate(*buffers, method, kernels)
        return buffers[len(method.segments) % 2]

    return torch.compile(functional, dynamic=False, fullgraph=True, options={"emulate_precision_casts": True})
