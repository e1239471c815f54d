"""`CONFIG [a.b=v ...]` on a command line, in any order with the flags."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path

from hyper_parallel.train.config.load import load_config
from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.errors import ConfigError
from hyper_parallel.train.files.urls import refuse_url

_OVERRIDE = re.compile(r"(--)?[\w.-]+=")


def add_config_arguments(parser: argparse.ArgumentParser, flags: str) -> None:
    """Make a subcommand take a config and overrides.

    argparse cannot keep `a.b=v` and `--a.b=v` in order, so `main` passes on the words that it did not parse.
    """
    parser.set_defaults(config_words=[])
    parser.usage = f"%(prog)s CONFIG {flags} [a.b=v ...]"
    parser.epilog = (
        "CONFIG is a YAML file. a.b=v or --a.b=v overrides one of its settings; the last one wins."
    )


def config_from(args: argparse.Namespace, world_size: int | None) -> Config:
    return load_config(*path_and_overrides(args, "config file", "configs/tiny.yaml"), world_size)


def path_and_overrides(args: argparse.Namespace, kind: str, example: str) -> tuple[Path, list[str]]:
    """Sort the words that argparse left into one path, which messages call a `kind`, and the overrides."""
    paths, overrides = [], []
    words = (word for word in args.config_words if word != "--")
    for word in words:
        if _OVERRIDE.match(word) and not os.path.exists(word):
            overrides.append(word)
        elif word.startswith("-"):
            value = next(words, None) if word.startswith("--") else None
            overrides.append(word if value is None or _OVERRIDE.match(value) else f"{word}={value}")
        else:
            paths.append(word)
    if len(paths) > 1:
        raise ConfigError(
            f"Expected one {kind}, but got `{paths[0]}` and `{paths[1]}`. "
            "An override has no spaces around its `=`, and a glob needs quotes."
        )
    if not paths:
        raise ConfigError(f"Give a {kind}, as in: hyper-parallel {args.command} {example}")
    refuse_url(paths[0])
    return Path(paths[0]), overrides
