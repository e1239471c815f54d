"""`Section` is the base of every config class. The types here convert a config's text into values."""

from __future__ import annotations

import os
import re
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, TypeVar, get_origin

import torch
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from hyper_parallel.train.settings.yaml_tree import Unquoted, parse_yaml

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

_Item = TypeVar("_Item")
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?\d){0,30})")
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")


class Section(BaseModel):
    """A section is a group of settings. Each field's docstring is its entry in the config reference."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        """Turn an empty section into its defaults, and lower-case the values of `Literal` fields."""
        if not isinstance(given, dict):
            return {} if given is None else given
        choices = {
            name for name, field in cls.model_fields.items() if get_origin(field.annotation) is Literal
        }
        return {k: v.lower() if k in choices and isinstance(v, str) else v for k, v in given.items()}


class Conflict(ValueError):
    """A section raises this if its values contradict each other. The error points to where `key` was set."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def _whole(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        number = Decimal(value)
    except InvalidOperation:
        raise ValueError("must be a whole number") from None
    if not number.is_finite() or number != number.to_integral_value():
        raise ValueError("must be a whole number")
    if number.adjusted() >= 18:
        raise ValueError("is too large")
    return int(number)


def inline(value: Any) -> Any:
    """Parse a list or a mapping that an override gives in YAML's inline form. Other values pass through."""
    if isinstance(value, Unquoted) and value.startswith(("[", "{")):
        return parse_yaml(value, str(value)).value
    return value


def switched(value: Any) -> Any:
    """Read the value of an optional section: `true` gives its defaults, and `false` or null turns it off."""
    value = inline(value)
    if isinstance(value, bool | str) and str(value).lower() in ("true", "false"):
        return {} if str(value).lower() == "true" else None
    return value


def _listed(value: Any) -> Any:
    value = inline(value)
    return () if value is None else [value] if isinstance(value, str) else value


def _untyped(value: Any) -> Any:
    """Convert a value that has no declared type: unquoted numbers and flags as in JSON, the rest as text."""
    value = inline(value)
    if isinstance(value, dict):
        return {key: _untyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_untyped(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if _INTEGER.fullmatch(value):
        return int(value)
    return float(value) if _NUMBER.fullmatch(value) else str(value)


def _absolute(path: str) -> str:
    if not path or "\0" in path:
        raise ValueError("must be a path")
    return os.path.abspath(os.path.expanduser(path))


def _folder_or_name(name: str) -> str:
    return _absolute(name) if name.startswith((".", "~")) or os.path.exists(name) else name


Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Size = Annotated[int, Field(ge=1), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Items = Annotated[tuple[_Item, ...], BeforeValidator(_listed)]
Untyped = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else _untyped(value))]
FilePath = Annotated[str, AfterValidator(_absolute)]
FolderOrName = Annotated[str, Field(min_length=1), AfterValidator(_folder_or_name)]
