"""Run the benchmarks for an accelerator, the most valuable first: `python -m benchmarks.device`.

Name parts to run only those. Without an accelerator the same steps run at tiny sizes, as a rehearsal.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh

from benchmarks import hsdp_step, muon_step
from benchmarks.harness import Row, each_of, has_accelerator, run, take_turns
from benchmarks.llama import Workload
from benchmarks.muon_workloads import WORKLOADS, layers, parameters
from hyper_parallel import get_platform
from hyper_parallel.optim import Muon
from hyper_parallel.platform import Kernels
from hyper_parallel.platform.attention.documents import Documents
from hyper_parallel.platform.attention.operator import causal_attention
from hyper_parallel.platform.attention.trial import choose_kernel

_REPEATS = 10


def muon(mesh: DeviceMesh) -> Iterator[Row]:
    workloads = {"1B": layers(2048, 8192, 512, 16), **WORKLOADS}
    # muon-fsdp2 compiles its iteration.
    with torch.compiler.set_stance("default" if get_platform().capabilities.compile else "force_eager"):
        for name, shapes in workloads.items() if has_accelerator() else [("tiny", layers(32, 64, 16, 2))]:
            yield from muon_step.speed(name, mesh, shapes=shapes)
        yield from muon_step.accuracy(mesh)


def symmetric(mesh: DeviceMesh) -> Iterator[Row]:
    """Time each symmetric-product kernel beside `torch.bmm`, which on CUDA is cuBLAS."""
    platform, choices = get_platform(), _kernel_choices()
    sizes = [(16, 576, 1536), (8, 1024, 4096), (4, 2048, 2048), (2, 2048, 8192), (1, 4096, 14336)]
    for count, size, inner in sizes if has_accelerator() else [(2, 32, 64)]:
        rows = torch.randn(count, size, inner).to(platform.device, platform.capabilities.matmul_dtype)
        outs = {name: rows.new_empty(count, size, size) for name in ("full", *choices)}
        products = {"full": partial(torch.bmm, rows, rows.mT, out=outs["full"])}
        products |= {n: partial(k.symmetric_product, outs[n], rows, rows.mT) for n, k in choices.items()}
        seconds = take_turns({name: partial(_repeat, product) for name, product in products.items()})
        for name in choices:
            if not (outs[name] - outs["full"]).float().norm() < 1e-2 * outs["full"].float().norm():
                raise RuntimeError(f"The {name} symmetric product differs from the full one.")
            detail = f"{seconds[name] / _REPEATS * 1e6:.0f} / {seconds['full'] / _REPEATS * 1e6:.0f} us"
            what = f"symmetric {count}x{size}x{inner}, {name}: time / a full product's"
            yield Row(what, seconds[name] / seconds["full"], detail)
    if "Triton" in choices:
        steps = {}
        for name, kernels in choices.items():
            with mock.patch.object(platform, "kernels", kernels):
                steps[name] = Muon(parameters(layers(2048, 8192, 512, 8), mesh)).step
                steps[name]()
        default, triton = take_turns(steps).values()
        yield Row(
            "Muon, 8 layers of 1B: step with Triton / without", triton / default, f"{default * 1e3:.1f} ms"
        )


def hsdp(mesh: DeviceMesh) -> Iterator[Row]:
    workloads = {"1B": Workload(2048, 8192, 32, 8, 16, 4096), "deep": hsdp_step.WORKLOADS["deep"]}
    for name, workload in (
        workloads.items() if has_accelerator() else [("tiny", Workload(32, 64, 4, 2, 2, 16))]
    ):
        yield from hsdp_step.forward_backward(name, workload, mesh["shard"])


def attention(mesh: DeviceMesh) -> Iterator[Row]:
    """Time attention's forward and backward on one packed sequence, and on its documents as a batch."""
    platform = get_platform()
    (tokens, heads, size), lengths = (
        ((2**15, 32, 128), (256, 4096)) if has_accelerator() else ((64, 4, 8), (16,))
    )
    dtype, device = platform.capabilities.matmul_dtype, platform.device
    inputs = [
        torch.randn(tokens, n, size, dtype=dtype, device=device) for n in (heads, heads // 4, heads // 4)
    ]

    def attend(length: int, documents: Documents | None) -> torch.Tensor:
        leaves = [x.view(-1, length, *x.shape[1:]).transpose(1, 2).requires_grad_() for x in inputs]
        out = causal_attention(*leaves, documents)
        return torch.autograd.grad(out, leaves, out.detach())[0].transpose(1, 2).flatten(0, 1).float()

    for length in lengths:
        steps = [partial(attend, tokens, Documents.of_rows(tokens // length, length, device))]
        steps += [partial(attend, length, None)]
        if not (steps[0]() - steps[1]()).norm() < 5e-2 * steps[1]().norm():
            raise RuntimeError("Packed attention differs from that of the batch.")
        packed, batch = take_turns(dict(zip(("packed", "batch"), steps, strict=True))).values()
        detail = f"{packed * 1e3:.2f} / {batch * 1e3:.2f} ms, by the {choose_kernel(inputs[0], False)}"
        yield Row(
            f"attention, {tokens // length} documents of {length}: packed / as a batch",
            packed / batch,
            detail,
        )


def _kernel_choices() -> dict[str, Kernels]:
    platform = get_platform()
    choices = {"default": platform.kernels}
    if platform.name == "cuda" and importlib.util.find_spec("triton"):
        with mock.patch.dict(os.environ, HYPER_PARALLEL_CUDA_TRITON="1"):
            choices["Triton"] = type(platform.kernels)()
    return choices


def _repeat(product: partial[object]) -> None:
    for _ in range(_REPEATS):
        product()


PARTS = {
    "muon": muon,
    "symmetric": symmetric,
    "hsdp": hsdp,
    "attention": attention,
    "throughput": "benchmarks.model_step:throughput",
    "packing": "benchmarks.model_step:packing",
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"Unknown parts {sorted(unknown)}. Choose from: {', '.join(PARTS)}.")
    run(each_of(*(PARTS[name] for name in sys.argv[1:] or PARTS)), nproc=1)
