"""The `hyper-parallel` command. A subcommand is a module with `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import importlib
import io
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from hyper_parallel import __version__
from hyper_parallel.cli.failures import report_failure
from hyper_parallel.cli.launch import die_with_launcher
from hyper_parallel.distributed.slurm import adopt_slurm_task
from hyper_parallel.train.files.urls import refuse_url, without_credentials

__all__ = ["main"]

_COMMANDS = {
    "train": "Train or fine-tune a model from a YAML file. The same command resumes it.",
    "eval": "Measure a checkpoint's validation loss, without changing its run.",
    "export": "Write a run's model as safetensors, with its config and tokenizer.",
    "check": "Check that this machine or cluster computes and communicates correctly.",
    "plan": "Say what a job will hold and send, and which mesh suits it, without starting it.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, and return the exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        adopt_slurm_task()
        die_with_launcher()
        args = _parse(words)
        return args.run(args)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        return report_failure(error)


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="hyper-parallel", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args, rest = parser.parse_known_args(words or ["--help"])
    if rest and "config_words" not in args:
        parser.error(without_credentials(f"unrecognized arguments: {' '.join(rest)}"))
    for typed in (word.partition("=")[2] if word.startswith("--") else word for word in words):
        if Path(typed) in vars(args).values():
            refuse_url(typed)
    args.argv, args.config_words = words, rest
    return args
