"""Finds a platform by its name, or by the device that it drives."""

from __future__ import annotations

import os
from functools import cache
from importlib.metadata import EntryPoint, entry_points

import torch

from hyper_parallel.platform.interface import IN_USE, Platform, PlatformBroken, PlatformUnavailable

_ENTRY_POINT_GROUP = "hyper_parallel.platforms"
_VARIABLE = "HYPER_PARALLEL_PLATFORM"
_ALIASES = {"npu": "ascend"}
# Other packages add theirs by entry point. Ours are listed here, so that a bare checkout finds them.
_BUILT_IN = {
    "ascend": "hyper_parallel_ascend:AscendPlatform",
    "cpu": "hyper_parallel_cpu:CpuPlatform",
    "cuda": "hyper_parallel_cuda:CudaPlatform",
    "sim": "hyper_parallel_sim:SimPlatform",
    "sim-ascend": "hyper_parallel_sim.stand_ins:SimAscendPlatform",
    "sim-cuda": "hyper_parallel_sim.stand_ins:SimCudaPlatform",
}


def get_platform(name: str | None = None) -> Platform:
    """Return the platform called `name`, or by default HYPER_PARALLEL_PLATFORM's, the accelerator or the CPU.

    Within a platform's `checking()`, that one is the default. Raises `PlatformUnavailable` for a platform
    that is unknown or absent, and for an accelerator that is present but broken. It never falls back
    silently.
    """
    if named := _normalized(name):
        return _load(named)
    if chosen := IN_USE.checking or _from_environment():
        return chosen
    working, broken = _survey()
    if broken and not working[0].auto_priority:
        raise PlatformBroken(f"{broken[0]}\nTo run on the CPU instead, set {_VARIABLE}=cpu.")
    return working[0]


def platform_for(device: torch.device | str) -> Platform:
    """Return the platform for tensors on `device`.

    If several fit, it prefers one within its `checking()` context, and then the last to call `init_mesh`.
    """
    device_type = torch.device(device).type
    chosen = IN_USE.checking or IN_USE.made_mesh or _from_environment()
    if chosen and chosen.device.type == device_type:
        return chosen
    for platform in _survey()[0]:
        if platform.device.type == device_type:
            return platform
    raise PlatformUnavailable(
        f"No platform drives {device_type!r} tensors. "
        f"Move them to get_platform().device ({(chosen or get_platform()).device})."
    )


def platform_names() -> list[str]:
    return sorted(_backends())


def _normalized(name: str | None) -> str | None:
    name = (name or "").strip().lower()
    return None if name in ("", "auto") else _ALIASES.get(name, name)


def _from_environment() -> Platform | None:
    name = _normalized(os.environ.get(_VARIABLE))
    return _load(name) if name else None


@cache
def _backends() -> dict[str, EntryPoint]:
    built_in = {name: EntryPoint(name, target, _ENTRY_POINT_GROUP) for name, target in _BUILT_IN.items()}
    return built_in | {entry.name.lower(): entry for entry in entry_points(group=_ENTRY_POINT_GROUP)}


def _backend_class(name: str) -> type[Platform]:
    if name not in _backends():
        raise PlatformUnavailable(
            f"There is no platform {name!r}. Choose from: {', '.join(platform_names())}."
        )
    try:
        return _backends()[name].load()
    except Exception as error:
        raise PlatformBroken(
            f"The platform {name!r} ({_backends()[name].value}) does not load: {error}. "
            "Repair or uninstall its package."
        ) from error


@cache
def _load(name: str) -> Platform:
    return _backend_class(name)()


@cache
def _survey() -> tuple[list[Platform], list[str]]:
    """Return the platforms that can be chosen by default, best first, and the errors of the broken ones."""
    working, broken = [], []
    for name in _backends():
        try:
            if _backend_class(name).auto_priority is not None:
                working.append(_load(name))
        except PlatformBroken as error:
            broken.append(str(error))
        except PlatformUnavailable:
            continue
    if not working:
        raise PlatformBroken(broken[0])
    return sorted(working, key=lambda platform: -(platform.auto_priority or 0)), broken
