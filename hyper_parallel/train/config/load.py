"""A config file and overrides, checked against the schema. Each error says where its value was typed."""

from __future__ import annotations

import difflib
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from hyper_parallel.train.config.schema import Config
from hyper_parallel.train.errors import ConfigError, TrainError
from hyper_parallel.train.files.text import check_text, open_text
from hyper_parallel.train.files.urls import is_url, without_credentials
from hyper_parallel.train.settings.section import Conflict, Section, inline
from hyper_parallel.train.settings.yaml_tree import MAX_CHARACTERS, MAX_DEPTH, KeyPath, parse_yaml, unquoted

_MOST_ERRORS = 10
_LOCAL_PATHS = {
    "output_dir",
    "init_from",
    "path",
    "validation_path",
    "cache_dir",
    "hf",
    "tokenizer",
    "factory",
}
"""The last parts of the keys whose values are local paths, or may be."""


def load_config(path: str | Path, overrides: Sequence[str] = (), world_size: int | None = None) -> Config:
    """Return the config at `path`, with each `a.b=v` of `overrides` applied in turn.

    With `world_size`, the mesh and the micro-batch are checked against it and filled in.
    It reads no data and no model, and needs no process group.
    """
    path = Path(path)
    tree = parse_yaml(_read(path), str(path))
    if tree.value is None:
        raise ConfigError(f"{path}:1: the file is empty. Give a setting, such as `train: {{steps: 100}}`.")
    if not isinstance(tree.value, dict):
        raise ConfigError(f"{path}:1: a config is made of `key: value` lines, with a space after the colon.")
    origins = _Origins(str(path), {key: f"{path}:{line}" for key, line in tree.lines.items()})
    config = _validated(tree.value, overrides, origins, world_size)
    if config.output_dir is None:
        config = config.model_copy(update={"output_dir": _default_output_dir(path, config)})
    return config


def config_with_overrides(
    values: dict[str, Any],
    origin: str,
    overrides: Sequence[str],
    obeyed: Sequence[str],
    world_size: int | None = None,
) -> Config:
    """Return a checkpoint's config `values` with `overrides`, which may set only the `obeyed` keys."""
    for override in overrides:
        if not f"{'.'.join(_split(override)[0])}.".startswith(tuple(f"{key}." for key in obeyed)):
            raise ConfigError(
                f"override `{override}`: this command has no use for it. It takes {', '.join(obeyed)}."
            )
    return _validated(values, overrides, _Origins(origin, {}), world_size)


def dump_config(config: Config) -> str:
    """Return all settings as YAML, which `load_config` reads back to the same config."""
    return yaml.dump(config.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def schema_fields(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every section and setting of the schema, with its dotted key."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for kind in (field.annotation, *get_args(field.annotation) * (field.default is None)):
            if isinstance(kind, type) and not get_args(kind) and issubclass(kind, Section):
                yield from schema_fields(kind, f"{prefix}{name}.")


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # YAML 1.1 would leave 1e3 unquoted, and a free-form value would come back as a number.
        style = None if re.fullmatch(r"[A-Za-z/][\w/.-]*", text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


@dataclass
class _Origins:
    file: str
    places: dict[KeyPath, str]

    def of(self, key: KeyPath) -> str:
        """Return the line or override in which `key`, or else the nearest section around it, was typed."""
        around = (key[:length] for length in range(len(key), 0, -1))
        return next((self.places[path] for path in around if path in self.places), self.file)


def _read(path: Path) -> str:
    try:
        with open_text(path) as file:
            text = file.read(MAX_CHARACTERS + 1)
        check_text(text, path, 1)
    except TrainError as error:
        raise ConfigError(str(error)) from error
    # Editors leave tabs at the ends of lines, and PyYAML takes them for an indent.
    return text if len(text) > MAX_CHARACTERS else "\n".join(line.rstrip("\t ") for line in text.split("\n"))


def _validated(
    values: dict[str, Any], overrides: Sequence[str], origins: _Origins, world_size: int | None
) -> Config:
    for override in overrides:
        values = _apply(override, values, origins)
    try:
        config = Config.model_validate(values)
        _refuse_urls(values, (), origins)
        return config if world_size is None else config.fitted_to(world_size)
    except ValidationError as error:
        problems = [_explain(problem, origins) for problem in error.errors()[:_MOST_ERRORS]]
        raise ConfigError("\n".join(problems)) from None
    except Conflict as conflict:
        raise ConfigError(f"{origins.of(tuple(conflict.key.split('.')))}: {conflict}") from None


def _refuse_urls(value: Any, key: KeyPath, origins: _Origins) -> None:
    """Raise if a local path is a URL. It needs the values as typed, since the schema makes paths absolute."""
    if key and key[-1] in _LOCAL_PATHS and is_url(value):
        fix = "Download or mount it, and give that path."
        if key == ("output_dir",):
            fix = "Give a folder on a disk, and the URL as checkpoint.remote, to which the run is copied."
        name = ".".join(part for part in key if isinstance(part, str))
        raise ConfigError(f"{origins.of(key)}: {name} cannot be a URL. {fix}")
    if key in ((), ("model",), ("checkpoint",)) or key[0] == "data":
        value = inline(value) if key == ("data", "mix") else value
        if isinstance(value, dict | list):
            for part, item in value.items() if isinstance(value, dict) else enumerate(value):
                _refuse_urls(item, (*key, part), origins)


def _split(override: str) -> tuple[tuple[str, ...], str]:
    name, equals, text = override.removeprefix("--").partition("=")
    key = tuple(part.replace("-", "_") for part in name.split("."))
    if not equals or not all(key) or len(key) > MAX_DEPTH:
        raise ConfigError(f"`{override}` is not an override. Write it as key=value, such as train.steps=100.")
    return key, text


def _apply(override: str, values: dict[str, Any], origins: _Origins) -> dict[str, Any]:
    key, text = _split(override)
    place = f"override `{without_credentials(override)}`"
    origins.places = {path: at for path, at in origins.places.items() if path[: len(key)] != key}
    origins.places[key] = place
    for length in range(1, len(key)):
        origins.places.setdefault(key[:length], place)

    def replaced(section: Any, depth: int) -> Any:
        if depth == len(key):
            return unquoted(text)
        if not isinstance(section, dict | None):
            raise ConfigError(
                f"{place}: {'.'.join(key[:depth])} is a value, not a section. It has no keys under it, so "
                "give it a value directly."
            )
        # A copy, since an alias may share the section with another key.
        return {**(section or {}), key[depth]: replaced((section or {}).get(key[depth]), depth + 1)}

    return replaced(values, 0)


def _explain(problem: ErrorDetails, origins: _Origins) -> str:
    key, given, cause = problem["loc"], problem["input"], problem.get("ctx", {}).get("error")
    name = ".".join(part for part in key if isinstance(part, str))
    if isinstance(cause, Conflict):
        return f"{origins.of((*key, *cause.key.split('.')))}: {cause}"
    if problem["type"] == "extra_forbidden":
        return f"{origins.of(key)}: unknown key `{name}`. {_suggest_key(name)}"
    if problem["type"] == "model_type":
        keys = ", ".join(_keys_under(name))
        return f"{origins.of(key)}: {name} is a section, not a value. Its keys are: {keys}."
    rule = str(cause) if cause else re.sub(r"^\w+ should", "must", problem["msg"].split(", unable to")[0])
    shown = "empty" if given is None else json.dumps(given, ensure_ascii=False, default=str)
    shown = without_credentials(shown)[:80]
    choices = re.findall(r"'([^']+)'", problem.get("ctx", {}).get("expected", ""))
    near = difflib.get_close_matches(str(given), choices, n=1)
    hint = f" Did you mean `{near[0]}`?" if near else ""
    return f"{origins.of(key)}: {name} {rule}, but is {shown}.{hint}"


def _suggest_key(name: str) -> str:
    known = [key for key, _ in schema_fields()]
    if name in known:
        return f"In a file, write `{name.rpartition('.')[2]}:` indented under `{name.rpartition('.')[0]}:`."
    section, _, last = name.rpartition(".")
    siblings = _keys_under(section)
    guesses = (
        [f"{section}.{key}".lstrip(".") for key in difflib.get_close_matches(last.lower(), siblings, 1, 0.7)]
        or [key for key in known if key.endswith(f".{last}")]
        or difflib.get_close_matches(name, known, 1, 0.75)
    )
    if guesses:
        return f"Did you mean {' or '.join(f'`{guess}`' for guess in guesses)}?"
    return f"The keys here are: {', '.join(siblings or _keys_under(''))}."


def _keys_under(section: str) -> list[str]:
    return [key.rpartition(".")[2] for key, _ in schema_fields() if key.rpartition(".")[0] == section]


def _default_output_dir(path: Path, config: Config) -> str:
    """Name a folder by a hash of the experiment. The mesh and the run's length are not part of the hash."""
    lengths = {"steps", "epochs", "stop_at", "micro_batch_size"}
    experiment = config.model_dump(
        mode="json",
        include={"seed", "model", "data", "optimizer", "schedule", "train", "moe"},
        exclude={"data": {"cache_dir"}, "optimizer": {"pipeline"}, "train": lengths},
        exclude_defaults=True,
    )
    experiment["init_from"] = config.checkpoint.init_from
    text = json.dumps({key: value for key, value in experiment.items() if value}, sort_keys=True)
    return os.path.abspath(f"runs/{path.stem}-{hashlib.sha256(text.encode()).hexdigest()[:8]}")
