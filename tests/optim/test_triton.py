"""The Triton kernel: on a GPU if there is one, else under Triton's interpreter; and compiled without one."""

# ruff: noqa: TID251

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from hyper_parallel.optim.muon.coefficients import Iteration
from hyper_parallel.optim.muon.newton_schulz import NewtonSchulz, Orthogonalizer
from hyper_parallel.platform import Kernels, PlatformUnavailable
from hyper_parallel_cuda import kernels as cuda_kernels

HAS_TRITON = importlib.util.find_spec("triton") is not None
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton: make test-triton")


def in_a_new_process(function, interpret, **variables):
    """Triton chooses between compiling and interpreting once, when it is imported."""
    variables |= {"TRITON_INTERPRET": str(int(interpret)), "PYTHONPATH": os.pathsep.join(sys.path)}
    code = f"from {__name__} import {function.__name__} as run; run()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | variables, check=True, timeout=300)


def _products():
    from hyper_parallel_cuda.kernels_triton import symmetric_product

    torch.manual_seed(0)
    # The interpreter cannot multiply bf16. fp16 takes the same path through the kernel.
    for dtype in torch.float32, torch.bfloat16 if DEVICE == "cuda" else torch.float16:
        # One tile, an odd and an even number of tiles, and tiles and depths that are cut short.
        for size, depth, tile in (16, 16, 32), (80, 48, 32), (128, 80, 32), (272, 144, 128):
            x = torch.randn(2, size, depth, device=DEVICE).to(dtype)
            addend = torch.randn(2, size, size, device=DEVICE).to(dtype)
            addend = addend + addend.mT
            for left, extra, beta in (x, None, 0.0), (x.mT.contiguous().mT, addend, -1.5):
                out = torch.full_like(addend, torch.nan)
                symmetric_product(out, left, left.mT, extra, beta, 0.5, tile)
                expected = beta * addend.double() + 0.5 * x.double() @ x.double().mT
                rounding = max(torch.finfo(dtype).eps, 1e-5)
                torch.testing.assert_close(out.double(), expected, atol=1e-4, rtol=rounding)

    cuda_kernels.TILE = 16
    gradient, results = torch.randn(1, 64, 256, device=DEVICE), []
    assert cuda_kernels.CudaKernels().symmetric_cost(64, torch.float32) == 5 / 8
    for kernels in cuda_kernels.CudaKernels(), Kernels():
        x, iteration = gradient.clone(), Orthogonalizer(NewtonSchulz(method="gram"), torch.float32, kernels)
        iteration.run(x, torch.empty_like(x), iteration.method_for(64, 256, Iteration()))
        results.append(x)
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


@needs_triton
@pytest.mark.every_platform
def test_products_and_a_whole_iteration():
    in_a_new_process(_products, interpret=DEVICE == "cpu", HYPER_PARALLEL_CUDA_TRITON="1")


def _compile():
    import triton
    from triton.backends.compiler import GPUTarget

    from hyper_parallel_cuda.kernels_triton import STAGES, WARPS, depth_step, symmetric_kernel

    names = symmetric_kernel.arg_names
    for capability, shared_bytes, instruction in (80, 163 * 1024, "mma.sync"), (90, 227 * 1024, "wgmma"):
        for dtype, pointer in (torch.bfloat16, "*bf16"), (torch.float16, "*fp16"), (torch.float32, "*fp32"):
            constants = {"HAS_ADDEND": True, "TILE": cuda_kernels.TILE, "DEPTH_STEP": depth_step(dtype)}
            # As a launch specialises X @ X.T: strides of 1 are constants, and the rest multiples of 16.
            constants |= {"left_depth_stride": 1, "right_depth_stride": 1}
            signature = dict.fromkeys(names, "i32") | dict.fromkeys(names[:4], pointer)
            signature |= {"beta": "fp32", "alpha": "fp32"} | dict.fromkeys(constants, "constexpr")
            aligned = {
                (i,): [["tt.divisibility", 16]]
                for i, n in enumerate(names)
                if signature[n] in (pointer, "i32")
            }
            compiled = triton.compile(
                triton.compiler.ASTSource(symmetric_kernel, signature, constants, aligned),
                target=GPUTarget("cuda", capability, 32),
                options={"num_warps": WARPS, "num_stages": STAGES},
            )
            assert compiled.asm["cubin"] and compiled.metadata.shared <= shared_bytes
            assert (instruction in compiled.asm["ptx"]) == (dtype != torch.float32), (
                "tensor cores, but no TF32"
            )


@needs_triton
def test_it_compiles_for_sm_80_and_sm_90(tmp_path):
    in_a_new_process(_compile, interpret=False, TRITON_CACHE_DIR=str(tmp_path))


def test_it_is_opt_in(monkeypatch):
    monkeypatch.delenv("HYPER_PARALLEL_CUDA_TRITON", raising=False)
    x, out = torch.ones(1, 512, 16), torch.empty(1, 512, 512)
    cuda_kernels.CudaKernels().symmetric_product(out, x, x.mT)
    assert (out == 16).all()
    monkeypatch.setenv("HYPER_PARALLEL_CUDA_TRITON", "1")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(PlatformUnavailable, match="needs Triton"):
        cuda_kernels.CudaKernels()
