"""`hyper-parallel eval RUN_OR_CHECKPOINT [--json] [--nproc N] [a.b=v ...]`"""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict

from hyper_parallel import get_platform
from hyper_parallel.cli.config_arguments import path_and_overrides
from hyper_parallel.cli.launch import add_nproc_argument, launch, should_launch, world_size
from hyper_parallel.train.run.evaluate import evaluate, evaluation_config
from hyper_parallel.train.watch.display import Display

FORMAT_VERSION = 1
"""The version of what `--json` prints."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(config_words=[])
    parser.usage = "%(prog)s RUN_OR_CHECKPOINT [--json] [--nproc N] [a.b=v ...]"
    parser.epilog = (
        "RUN_OR_CHECKPOINT is a run's output_dir, or one checkpoint in it. a.b=v overrides a setting of the "
        "run, as in data.validation_path=FILE."
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")
    add_nproc_argument(parser)


def run(args: argparse.Namespace) -> int:
    path, overrides = path_and_overrides(args, "run or checkpoint", "runs/demo")
    config = evaluation_config(path, overrides, world_size(args))
    platform, say = get_platform(config.platform), Display().say
    if should_launch(args):
        config.parallel.check_fits(platform)
        return launch(args)
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        result = evaluate(path, config, platform, say)
    if args.json:
        say(json.dumps({"version": FORMAT_VERSION, **asdict(result)}))
        return 0
    say(f"step {result.step}  val loss {result.val_loss:.4f}  {result.checkpoint}")
    for name, loss in result.val_loss_by_source.items():
        say(f"  {loss:.4f}  {name}")
    return 0
