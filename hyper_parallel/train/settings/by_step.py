"""Settings that may change during a run: `{0: 256, 2000: 1024}` is 1024 once 2,000 steps are done."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import core_schema

from hyper_parallel.train.settings.section import Count, inline

_Value = TypeVar("_Value", int, float)


def by_step(constant: Any, scheduled: Any) -> GetPydanticSchema:
    """Accept a value of the type `constant`, or a mapping from steps to values of the type `scheduled`."""

    def validate(given: Any) -> Any:
        if not isinstance(given := inline(given), dict):
            return TypeAdapter(constant).validate_python(given)
        try:
            steps = TypeAdapter(list[Count]).validate_python(list(given))
        except ValidationError:
            raise ValueError("must have numbers of steps as its keys, as in {0: 1, 2000: 4}") from None
        if len(set(steps)) < len(steps) or 0 not in steps:
            raise ValueError("must name each step once, and step 0 among them, as in {0: 1, 2000: 4}")
        values = TypeAdapter(dict[Any, scheduled]).validate_python(given)
        return dict(sorted(zip(steps, values.values(), strict=True)))

    return GetPydanticSchema(lambda *_: core_schema.no_info_plain_validator_function(validate))


def phases(setting: _Value | Mapping[Any, _Value]) -> dict[int, _Value]:
    """Map each number of finished steps to the value that applies from then on. Keys may be strings."""
    if isinstance(setting, Mapping):
        return dict(sorted((int(done), value) for done, value in setting.items()))
    return {0: setting}


def value_after(setting: _Value | Mapping[Any, _Value], done: int) -> _Value:
    """Return the value for the step that follows the first `done` steps."""
    return next(value for first, value in reversed(phases(setting).items()) if first <= done)
