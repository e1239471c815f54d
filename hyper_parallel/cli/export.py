"""`hyper-parallel export RUN_DIR OUT_DIR [--dtype D] [--adapter] [--average N] [--check]`"""

from __future__ import annotations

import argparse
from pathlib import Path

from hyper_parallel.cli.launch import positive_int
from hyper_parallel.train.export import export
from hyper_parallel.train.settings.section import DTYPES
from hyper_parallel.train.watch.display import Display


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir", metavar="RUN_DIR", type=Path, help="a run's output_dir, or one checkpoint in it"
    )
    parser.add_argument("out_dir", metavar="OUT_DIR", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="default: bf16 if precision.param was, else the dtype the model came in",
    )
    parser.add_argument(
        "--adapter", action="store_true", help="write a LoRA run's adapter, as a folder that peft loads"
    )
    parser.add_argument(
        "--average",
        type=positive_int,
        default=1,
        metavar="N",
        help="export the mean of the newest N checkpoints' weights",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="load the export, and compare it with the trained model. It needs memory for the whole model, "
        "and runs the code that the run's model.factory or model.trust_remote_code names",
    )


def run(args: argparse.Namespace) -> int:
    dtype = DTYPES.get(args.dtype)
    export(args.run_dir, args.out_dir, dtype, Display().say, args.adapter, args.check, args.average)
    return 0
