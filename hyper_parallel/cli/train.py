"""`hyper-parallel train CONFIG [--nproc N] [a.b=v ...]`"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from hyper_parallel import get_platform
from hyper_parallel.cli.config_arguments import add_config_arguments, config_from
from hyper_parallel.cli.launch import add_nproc_argument, is_rank, launch, should_launch, world_size
from hyper_parallel.platform import Platform
from hyper_parallel.train.checkpoint.remote import Remote
from hyper_parallel.train.checkpoint.run_folder import RunFolder
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.data.sources import find_sources
from hyper_parallel.train.models.build import open_model
from hyper_parallel.train.models.weights import build_on_meta
from hyper_parallel.train.parallelize.apply import check_axes
from hyper_parallel.train.run.init_from import check_earlier_stage
from hyper_parallel.train.run.loop import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "[--nproc N]")
    add_nproc_argument(parser)


def run(args: argparse.Namespace) -> int:
    config = config_from(args, world_size(args))
    platform = get_platform(config.platform)
    folder = RunFolder(Path(config.output_dir or ""))
    if not is_rank():
        _check_early(config, platform, folder)
    if os.environ.get("RANK", "0") == "0":
        folder.check_free()
    if should_launch(args):
        if config.parallel.expert * config.parallel.context > 1:
            source = open_model(config.model)
            check_axes(source, build_on_meta(source.construct), config.parallel)
        return launch(args)
    stop_signal = train(config, platform)
    return 128 + stop_signal if stop_signal else 0


def _check_early(config: Config, platform: Platform, folder: RunFolder) -> None:
    """Check the mesh and the paths, so that a mistake shows before ranks start or a tokenizer is loaded."""
    config.parallel.check_fits(platform)
    for origin in filter(None, (*config.data.origins(), config.data.validation_origin())):
        find_sources(origin, folder.rules_begun_with())
    if config.checkpoint.remote:
        # The store may hold checkpoints, with which the run needs no earlier stage.
        Remote(config.checkpoint.remote)
    else:
        check_earlier_stage(config)
