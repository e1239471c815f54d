"""What a program can rely on, as JSON: names, arguments, flags, YAML keys, and the keys of `plan --json`."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import tempfile
from pathlib import Path
from typing import Literal, get_args, get_origin

from hyper_parallel.cli import main
from hyper_parallel.train.config.load import schema_fields

_MODULES = ["", ".hsdp", ".optim", ".parallel", ".integrations", ".platform", ".platform.contract", "_sim"]
_COMMANDS = ["train", "export", "check", "plan"]


def describe():
    return {"names": _names(), "flags": _flags(), "yaml": _yaml(), "plan": _plan_keys()}


def _names():
    found = {}
    for name in filter(importlib.util.find_spec, (f"hyper_parallel{suffix}" for suffix in _MODULES)):
        module = importlib.import_module(name)
        for key in module.__all__:
            item = getattr(module, key)
            found[f"{name}.{key}"] = _entry(item)
            for base in reversed(item.__mro__) if inspect.isclass(item) else ():
                if base.__module__.startswith("hyper_parallel"):
                    members = {**vars(base).get("__annotations__", {}), **vars(base)}
                    found |= {f"{name}.{key}.{k}": _entry(v) for k, v in members.items() if k[0] != "_"}
    return found


def _entry(item):
    entry = {"choices": list(get_args(item))} if get_origin(item) is Literal else {}
    if inspect.isclass(item):
        entry["abstract"] = sorted(getattr(item, "__abstractmethods__", ()))
        entry["errors"] = [base.__name__ for base in item.__mro__ if issubclass(base, Exception)]
        item = item.__init__
    if inspect.isfunction(function := inspect.unwrap(getattr(item, "__func__", item))):
        parameters = inspect.signature(function).parameters.values()
        entry["arguments"] = [[p.name, p.kind.name, _default(p)] for p in parameters]
    return entry


def _default(parameter):
    value = parameter.default
    if value is parameter.empty:
        return "optional" if parameter.kind.name.startswith("VAR") else "required"
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}()"
    return repr(sorted(map(str, value)) if isinstance(value, frozenset) else value)


def _flags():
    found = {}
    for command in _COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"hyper_parallel.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                facts = {"required": action.required, "nargs": action.nargs, "default": str(action.default)}
                found[f"{command} {flag}"] = facts | {"choices": list(action.choices or ())}
    return found


def _yaml():
    """Each key's default and choices, as an override would give them."""
    found = {}
    for key, field in schema_fields():
        if not hasattr(field.annotation, "model_fields"):
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            found[key] = {"default": json.loads(json.dumps(field.default)), "choices": list(choices)}
    return found


def types_of(value, path=""):
    """The type of each leaf of a JSON value, by its dotted path. `*` stands for a list's items."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else (("*", item) for item in value)
        return {leaf: kind for key, item in items for leaf, kind in types_of(item, f"{path}.{key}").items()}
    return {path[1:]: "number" if type(value) in (int, float) else type(value).__name__}


def _plan_keys():
    """The keys for a job that fits no mesh, since its report has every part."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
        Path(folder, "c.yaml").write_text("train: {global_batch_size: 64}")
        main(["plan", f"{folder}/c.yaml", "--world-size=2", "--device=h100", "--memory-gib=0.01", "--json"])
    report = json.loads(output.getvalue())
    return types_of(report) | {"format_version": report["format_version"]}


if __name__ == "__main__":
    parts = [
        f"{json.dumps(part)}: {{\n"
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(entries.items()))
        + "\n}"
        for part, entries in describe().items()
    ]
    print("{" + ",\n".join(parts) + "}")
