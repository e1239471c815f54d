"""`hyper-parallel plan CONFIG --world-size N [--device NAME] [--json] [a.b=v ...]`"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import MISSING, asdict, fields, replace
from typing import Any

from hyper_parallel.cli.config_arguments import add_config_arguments, config_from
from hyper_parallel.cli.launch import positive_int
from hyper_parallel.cli.plan_tables import print_report
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.forecast.devices import PRESETS, Device
from hyper_parallel.train.forecast.report import make_report

_MOST_RANKS = 2**17


def _amount(text: str, most: float = 1e9) -> float:
    try:
        if 1e-9 <= float(text) <= most:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to {most:,.0f}")


def _share(text: str) -> float:
    return _amount(text, most=1)


_DEVICE_FLAGS: dict[str, tuple[Callable[[str], Any], str]] = {
    "memory_gib": (_amount, "memory of one device, in GiB"),
    "tflops": (_amount, "its dense TFLOP/s, in the dtype that the model computes in"),
    "link_gb_per_s": (_amount, "gigabytes a second that it can send within its node"),
    "network_gb_per_s": (_amount, "gigabytes a second that it can send to other nodes"),
    "devices_per_node": (positive_int, f"devices in one node (default: {Device.devices_per_node})"),
    "compute_efficiency": (_share, f"share of the TFLOP/s reached (default: {Device.compute_efficiency})"),
    "link_efficiency": (_share, f"share of the two rates reached (default: {Device.link_efficiency})"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "--world-size N [--device NAME] [--json]")
    parser.add_argument("--world-size", type=positive_int, required=True, metavar="N", help="ranks in all")
    parser.add_argument("--json", action="store_true", help="print one JSON object, and nothing else")
    device = parser.add_argument_group(
        "device",
        "To rank the meshes and estimate the run's time, name a preset or give the first four figures. "
        "Figures override a preset.",
    )
    device.add_argument("--device", type=str.lower, choices=PRESETS, help="a preset")
    for name, (kind, meaning) in _DEVICE_FLAGS.items():
        device.add_argument(_flag(name), type=kind, metavar="X", help=meaning)


def run(args: argparse.Namespace) -> int:
    if args.world_size > _MOST_RANKS:
        raise ConfigError(f"--world-size must be {_MOST_RANKS} at most, not {args.world_size}.")
    device = _device_from(args)
    # A model's own code may print.
    with redirect_stdout(sys.stderr):
        report = make_report(config_from(args, None), args.world_size, device)
    if args.json:
        print(json.dumps(asdict(report), indent=2))
    else:
        print_report(report)
    return 0


def _device_from(args: argparse.Namespace) -> Device | None:
    given = {name: value for name, value in vars(args).items() if name in _DEVICE_FLAGS and value is not None}
    if args.device:
        preset = PRESETS[args.device]
        changed = [f"given, in place of the preset's: {', '.join(map(_flag, given))}"] if given else []
        return replace(preset, **given, sources=(*preset.sources, *changed))
    missing = [field.name for field in fields(Device) if field.default is MISSING and field.name not in given]
    if given and missing:
        raise ConfigError(
            f"To rank meshes, also give {', '.join(map(_flag, missing))}, "
            f"or start from a preset: --device {' | '.join(PRESETS)}."
        )
    return Device(**given) if given else None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
