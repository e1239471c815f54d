"""Time Muon's step beside the textbook iteration and other Muons: `python -m benchmarks.muon_step`.

The textbook share is the plain iteration on one rank's share of the matrices, with no communication and
no update, in the platform's faster dtype: what a perfect distribution of the usual algorithm would cost.
"""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from benchmarks.harness import Row, count_calls, has_accelerator, in_fast_dtype, run, take_turns
from benchmarks.muon_workloads import WORKLOADS, Shapes, layers, parameters, sharded, textbook
from hyper_parallel import get_platform
from hyper_parallel.optim import Dion2, MatrixView, Muon, NewtonSchulz, NorMuon, Pipeline
from hyper_parallel.optim.muon.coefficients import Iteration
from hyper_parallel.optim.muon.newton_schulz import Orthogonalizer
from hyper_parallel.optim.muon.rule import Rule, RuleWork
from hyper_parallel.optim.redistribute import summarize_plan

TARGETS = {"smol": 0.55, "wide": 0.45, "many": 0.8}
DION_TARGETS = {"smol": 0.12, "wide": None}
OURS, TORCH = "ours", "torch.optim.Muon"

Maker = Callable[..., torch.optim.Optimizer]


def optimizers() -> dict[str, Maker]:
    makers: dict[str, Maker] = {OURS: Muon, TORCH: torch.optim.Muon}
    if importlib.util.find_spec("muon_fsdp2"):
        import muon_fsdp2

        def make(params: list, lr: float = 1e-3, weight_decay: float = 0.1) -> torch.optim.Optimizer:
            flat = [torch.nn.Parameter(_on_last_axis(param.detach())) for param in params]
            for param, given in zip(flat, params, strict=True):
                param.grad = _on_last_axis(given.grad)
            return muon_fsdp2.Muon(
                [dict(params=flat, use_muon=True, lr=lr, weight_decay=weight_decay, rms_scale=False)]
            )

        makers["muon-fsdp2"] = make
    return makers


def accuracy(mesh: DeviceMesh) -> Iterator[Row]:
    """Measure the error of one update against fp64, on a gradient whose singular values fall as 1 / i."""
    for rows, columns in [(128, 384), (256, 256), (768, 256)]:
        generator, rank = torch.Generator().manual_seed(1), min(rows, columns)
        u, v = (torch.linalg.qr(torch.randn(n, rank, generator=generator))[0] for n in (rows, columns))
        gradient = u / torch.arange(1, rank + 1) @ v.T
        exact = -(max(1, rows / columns) ** 0.5) * textbook(gradient, torch.float64)
        errors = {}
        for name, make in optimizers().items():
            param = torch.nn.Parameter(sharded(torch.zeros(rows, columns), mesh))
            param.grad = sharded(gradient.clone(), mesh)
            make([param], lr=1.0, weight_decay=0.0).step()
            errors[name] = float((param.detach().full_tensor().cpu() - exact).norm() / exact.norm())
        if max(errors.values()) > 0.25:
            raise RuntimeError(f"The contestants do not compute the same update: errors {errors}.")
        detail = ", ".join(f"{name} {error:.2g}" for name, error in errors.items())
        yield Row(
            f"Muon {rows}x{columns}: error / torch's", errors[OURS] / errors[TORCH], detail, at_most=1.5
        )


def speed(name: str, mesh: DeviceMesh, peers: bool = True, shapes: Shapes | None = None) -> Iterator[Row]:
    shapes, device = shapes or WORKLOADS[name], get_platform().device
    by_cost = sorted(shapes, key=sorted)
    share = [torch.randn(shape, device=device) for shape in by_cost[dist.get_rank() :: dist.get_world_size()]]
    dtype = get_platform().capabilities.matmul_dtype

    steps = {
        "share": lambda: [textbook(matrix, dtype) for matrix in share],
        OURS: Muon(parameters(shapes, mesh)).step,
    }
    if name in DION_TARGETS:
        steps["Dion2"] = Muon(parameters(shapes, mesh), dion2=Dion2()).step
        steps["Dion3"] = Muon(parameters(shapes, mesh), dion2=Dion2(), normuon=NorMuon()).step
    seconds = take_turns(steps, rounds=15 if name == "many" else 5)
    detail = f"{_ms(seconds[OURS])} / {_ms(seconds['share'])} in {dtype}"
    yield Row(
        f"Muon {name}: step / textbook share",
        seconds[OURS] / seconds["share"],
        detail,
        at_most=TARGETS.get(name),
    )
    for rule in ("Dion2", "Dion3") if name in DION_TARGETS else ():
        ratio, detail = seconds[rule] / seconds["share"], _ms(seconds[rule])
        yield Row(f"{rule} {name}: step / textbook share", ratio, detail, at_most=DION_TARGETS[name])
    if peers:
        makers = {peer: make for peer, make in optimizers().items() if peer != OURS}
        others = {peer: in_fast_dtype(make(parameters(shapes, mesh)).step) for peer, make in makers.items()}
        seconds = take_turns(
            {OURS: steps[OURS], **others}, rounds=5 if has_accelerator() else 1 if name == "wide" else 3
        )
        for peer in others:
            detail = f"{_ms(seconds[OURS])} / {_ms(seconds[peer])}"
            yield Row(f"Muon {name}: step / {peer}", seconds[OURS] / seconds[peer], detail, at_most=1.0)


def products() -> Iterator[Row]:
    """Time XXᵀ in fp32 on a CPU with each kernel that is available. NumPy calls its BLAS's `syrk`."""
    import numpy  # `make gpu` uses this file too, and may have none.

    optional = get_platform().kernels.optional_products
    for size in (128, 256, 576, 1024) if optional and get_platform().device.type == "cpu" else ():
        x, out = torch.randn(max(1, 2**18 // size**2), size, 3 * size), torch.empty(0, size, size)
        out.resize_(len(x), size, size)
        steps = {
            "full": partial(torch.bmm, x, x.mT, out=out),
            optional.name: partial(optional.with_it.symmetric_product, out, x, x.mT),
            "blocks": partial(optional.without_it.symmetric_product, out, x, x.mT),
            "NumPy": partial(numpy.matmul, x.numpy(), x.numpy().swapaxes(1, 2), out=out.numpy()),
        }
        full, ours, *others = take_turns(steps, rounds=15).values()
        detail = ", ".join(f"{name} {t / full:.2f}" for name, t in zip(list(steps)[2:], others, strict=True))
        yield Row(f"symmetric product, {size} rows: time / a full one's", ours / full, detail)


def host_cost(mesh: DeviceMesh) -> Iterator[Row]:
    """Measure host time and count calls, which carry over to an accelerator. The matrices are tiny."""
    tiny = layers(16, 32, 16, 32)
    steps = {name: in_fast_dtype(make(parameters(tiny, mesh)).step) for name, make in optimizers().items()}
    each = {name: 1e6 * seconds / len(tiny) for name, seconds in take_turns(steps, rounds=3).items()}
    yield Row(
        "Muon host time per matrix, us", each.pop(OURS), ", ".join(f"{n} {us:.0f}" for n, us in each.items())
    )

    calls = {}
    for name, make in optimizers().items():
        step = make(parameters(layers(128, 384, 32, 4), mesh)).step
        step()
        calls[name] = count_calls(step)
    for index, what in enumerate(["operator calls", "collectives"]):
        detail = ", ".join(f"{name} {counts[index]}" for name, counts in calls.items() if name != OURS)
        yield Row(f"Muon {what} per step, 28 matrices", calls[OURS][index], detail)


def balance() -> Iterator[Row]:
    platform = get_platform()
    orthogonalizer = Orthogonalizer.on(platform, NewtonSchulz())
    plan = partial(
        summarize_plan,
        settings=orthogonalizer.settings(Pipeline()),
        work=RuleWork(Rule(), Iteration(), orthogonalizer),
    )
    for name, shapes in WORKLOADS.items():
        params = [(shape, {"replicate": Replicate(), "shard": Shard(0)}, MatrixView()) for shape in shapes]
        whole = sum(plan(params, {"replicate": 1, "shard": 1}).flops_by_rank)
        busiest = max(plan(params, {"replicate": 2, "shard": 2}).flops_by_rank)
        yield Row(
            f"Muon {name} on 2x2: busiest rank's share", busiest / whole, "planned FLOPs", at_most=0.275
        )


def growth(mesh: DeviceMesh) -> Iterator[Row]:
    workloads: dict[str, Shapes] = {
        "base": layers(128, 384, 32, 4),
        "count": layers(128, 384, 32, 40),
        # Only the long sides grow: the iteration's cost is quadratic in the short one.
        "size": [(min(shape), 10 * max(shape)) for shape in layers(128, 384, 32, 4)],
    }
    seconds = take_turns({name: Muon(parameters(shapes, mesh)).step for name, shapes in workloads.items()})
    for name in ("count", "size"):
        detail = f"{_ms(seconds[name])} / {_ms(seconds['base'])}"
        yield Row(f"Muon step at 10x the {name} / at 1x", seconds[name] / seconds["base"], detail, at_most=11)


def measure(mesh: DeviceMesh, parts: Iterable[str] = (), peers: bool = True) -> Iterator[Row]:
    known = {
        "accuracy": partial(accuracy, mesh),
        **{name: partial(speed, name, mesh, peers) for name in WORKLOADS},
        "products": products,
        "host": partial(host_cost, mesh),
        "balance": balance,
        "growth": partial(growth, mesh),
    }
    for part in parts or known:
        yield from known[part]()


def _on_last_axis(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same shard on a 1-D mesh, the only kind that muon-fsdp2 takes."""
    mesh = tensor.device_mesh["shard"]
    return type(tensor).from_local(
        tensor.to_local(), mesh, [Shard(0)], shape=tensor.shape, stride=tensor.stride()
    )


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:.{1 if seconds < 0.1 else 0}f} ms"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["accuracy", *WORKLOADS, "products", "host", "balance", "growth"]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--no-peers", action="store_true", help="time only the textbook share beside ours")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {parts}")
    run(partial(measure, parts=arguments.parts, peers=not arguments.no_peers))
