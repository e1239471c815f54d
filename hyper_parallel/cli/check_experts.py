"""The device's grouped products beside the portable ones, as a run compares them at first use."""

from __future__ import annotations

from collections.abc import Callable

from hyper_parallel.parallel.grouped import TRIAL_SHAPE, fault_of
from hyper_parallel.platform import Platform
from hyper_parallel.platform.contract.expect import expect


def expert_checks(platform: Platform) -> dict[str, Callable[[], None]]:
    """The checks by name. There are none where the portable products would run anyway."""
    kernels, dtype = platform.kernels, platform.capabilities.matmul_dtype

    def check() -> None:
        fault = fault_of(kernels, platform.device, dtype)
        expect(not fault, f"{fault}. Runs will use the portable one")

    has_kernel = kernels.has_grouped_kernel(dtype, *TRIAL_SHAPE)
    return {"experts: the grouped products match the portable ones": check} if has_kernel else {}
