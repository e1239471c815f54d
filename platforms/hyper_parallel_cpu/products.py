"""The matrix products of `products.c`, compiled at first use and cached. Installing needs no compiler."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import struct
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_name("products.c")
# The source says where to fuse a multiplication with an addition, so that every compiler gives the same bits.
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-fopenmp", "-fPIC", "-shared")
_AVX512 = ("-mavx512f", "-mavx512bw", "-mavx512vl")
INSTRUCTIONS = {
    "AVX2": ("-mavx2", "-mfma"),
    "AVX-512": _AVX512,
    "AVX-512 with bf16": (*_AVX512, "-mavx512bf16"),
    "NEON": (),
}
_PRODUCT = struct.Struct("23q2d")

Operands = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]
"""The out, left, right and addend of `Kernels.product`."""


class KernelUnavailable(Exception):
    """The C matmul kernel cannot be built or loaded on this host. The message says why."""


def best_instructions() -> str:
    """Return the best instruction set in `INSTRUCTIONS` that this CPU has, or raise `KernelUnavailable`."""
    if platform.machine() in ("aarch64", "arm64"):
        return "NEON"
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return "AVX-512 with bf16" if torch.cpu._is_avx512_bf16_supported() else "AVX-512"
    if capability != "AVX2":
        raise KernelUnavailable("this CPU has neither AVX2, AVX-512 nor NEON")
    return "AVX2"


class Products:
    """The matmul kernel in `products.c`, compiled for one instruction set.

    Raises `KernelUnavailable` if it cannot be built or loaded.
    """

    def __init__(self, instructions: str) -> None:
        try:
            self._multiply = ctypes.CDLL(str(_library((*_FLAGS, *INSTRUCTIONS[instructions])))).multiply
        except (OSError, RuntimeError, subprocess.TimeoutExpired) as error:
            raise KernelUnavailable(str(error)) from None
        # The test runs in another thread, outside the caller's dispatch modes, which may count or fake
        # operators.
        with ThreadPoolExecutor(1) as thread:
            if not all(thread.map(self._is_right, (torch.float32, torch.bfloat16))):
                raise KernelUnavailable(f"as compiled here for {instructions}, it gives wrong products")

    def multiply(self, batches: Operands, beta: float, alpha: float, is_symmetric: bool) -> None:
        """Compute `Kernels.product` or `symmetric_product`, of batches that `takes` has accepted."""
        size, fields = batches[0].element_size(), list[int]()
        for batch in batches:
            matrix, row, column = batch.stride()
            fields += batch.data_ptr(), matrix * size, row * size, column * size
        sizes = *batches[0].shape, batches[1].size(2)
        product = _PRODUCT.pack(
            *fields, *sizes, size == 2, is_symmetric, torch.get_num_threads(), alpha, beta
        )
        if self._multiply(product):
            raise MemoryError("The CPU's matrix kernel could not allocate its few MiB of scratch.")

    def _is_right(self, dtype: torch.dtype) -> bool:
        """Whether the kernel is exact on small integers.

        This host's compiler may be one that was never tested.
        """
        numbers = torch.arange(2 * 80 * 208, device="cpu").view(2, 80, 208).square() % 251 % 3 - 1
        x, y = numbers.to(dtype).split(1)
        for left, right in (x, x.mT), (x.mT, x), (x, y.mT.contiguous()):
            expected = left.double() @ right.double()
            out = torch.zeros_like(expected, dtype=dtype)
            self.multiply((out, left, right, out), 0.0, 1.0, left.data_ptr() == right.data_ptr())
            if not torch.equal(out.double(), expected):
                return False
        return True


def takes(batches: Operands, is_symmetric: bool) -> bool:
    """Whether the C kernel can multiply these batches. Ask first, since the kernel checks no arguments."""
    out, left, right, addend = batches
    (count, rows, columns), depth = out.shape, left.size(-1)
    return (
        (left.shape, right.shape, addend.shape) == ((count, rows, depth), (count, depth, columns), out.shape)
        and (rows == columns or not is_symmetric)
        and count * rows * columns * depth > 0
        and (rows | columns | depth) % 16 == 0
        and out.dtype == left.dtype == right.dtype == addend.dtype
        and out.stride(2) == addend.stride(2) == 1
        and all(1 in factor.stride()[1:] for factor in (left, right))
        and all(batch.is_cpu for batch in batches)
    )


def _library(flags: tuple[str, ...]) -> Path:
    key = hashlib.sha256(
        repr((_SOURCE.read_bytes(), flags, platform.machine(), platform.libc_ver())).encode()
    )
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hyper_parallel", "kernels")
    library = folder / f"products-{key.hexdigest()[:16]}.so"
    if library.exists():
        return library
    folder.mkdir(parents=True, exist_ok=True)
    compiler = shlex.split(os.environ.get("CC") or "cc")
    # Ranks may compile at the same time. Each renames a whole file into place.
    with tempfile.TemporaryDirectory(dir=folder) as private:
        built = Path(private, library.name)
        command = [*compiler, *flags, str(_SOURCE), "-o", str(built)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
        except FileNotFoundError:
            raise KernelUnavailable(
                f"there is no C compiler {compiler[0]!r}. Install gcc, or set CC"
            ) from None
        if done.returncode:
            complaint = next(
                (line for line in done.stderr.splitlines() if "error" in line), done.stderr[-200:]
            )
            raise KernelUnavailable(f"{compiler[0]} could not compile it: {complaint.strip()}")
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(library)
    return library
