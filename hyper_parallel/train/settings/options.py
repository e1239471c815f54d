"""Generate a config section from an options dataclass, so that names and limits are declared only once."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import re
from itertools import pairwise
from typing import Any, ClassVar, Literal, get_type_hints

import torch
from pydantic import ConfigDict, Field, ValidationInfo, create_model, field_validator

from hyper_parallel.train.settings.section import DTYPES, Count, Section

_DTYPE = Literal["auto", "fp32", "bf16", "fp16"]
_DTYPES = DTYPES | {"fp16": torch.float16}
_TYPED_AS: dict[Any, Any] = {int: Count, int | None: Count | None, torch.dtype | None: _DTYPE}


class Options(Section):
    """This is the base of the sections that `section_of` generates. `build` returns the dataclass."""

    # A generated class has no source, and pydantic's search for it would slow every start.
    model_config = ConfigDict(use_attribute_docstrings=False)
    built: ClassVar[type]

    def build(self) -> Any:
        return self._build(dict(self))

    @classmethod
    def _build(cls, values: dict[str, Any]) -> Any:
        is_dtype = {name: field.annotation == _DTYPE for name, field in cls.model_fields.items()}
        return cls.built(
            **{k: _DTYPES.get(v) if is_dtype[k] else v for k, v in values.items() if v is not None}
        )

    @field_validator("*")
    @classmethod
    def _within_limits(cls, value: Any, info: ValidationInfo) -> Any:
        try:
            cls._build({str(info.field_name): value})
        except ValueError as error:
            # The loader names the key and the value itself.
            raise ValueError(re.sub(r"^\S+ |, not .*", "", str(error))) from None
        return value


def section_of(options: type) -> Any:
    """Generate a config `Section` with the fields of the dataclass `options`.

    A field whose default is a private sentinel becomes optional, with the default None.
    """
    hints, meanings = get_type_hints(options), _field_docstrings(options)
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(options):
        kind, default = _TYPED_AS.get(hints[field.name], hints[field.name]), field.default
        if kind == _DTYPE:
            default = "auto"
        elif type(default).__name__.startswith("_"):
            kind, default = kind | None, None
        fields[field.name] = kind, Field(default, description=meanings[field.name])
    section = create_model(f"{options.__name__}Config", __base__=Options, **fields)
    section.built = options
    return section


def _field_docstrings(options: type) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(options)).body
    lines: Any = pairwise(ast.iter_child_nodes(definition))
    return {one.target.id: text.value.value for one, text in lines if isinstance(one, ast.AnnAssign)}  # type: ignore[union-attr]
