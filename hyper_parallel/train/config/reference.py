"""The docs' config reference. `python -m hyper_parallel.train.config.reference PAGE` updates it."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin

from hyper_parallel.train.config.load import schema_fields
from hyper_parallel.train.settings.section import Section

_START, _END = "<!-- generated from the schema -->\n", "<!-- end of the generated part -->\n"
_HEADER = "| key | default | meaning |\n|---|---|---|\n"


def reference() -> str:
    text = _HEADER
    for key, field in schema_fields():
        if isinstance(field.default, Section):
            text += "" if "." in key else f"\n### `{key}`\n\n{_HEADER}"
            continue
        default = field.default if isinstance(field.default, str) else json.dumps(field.default)
        meaning = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            meaning += f" One of {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
        text += f"| `{key}` | `{default}` | {meaning} |\n"
    return text


def with_reference(page: str) -> str:
    return f"{page[: page.index(_START)]}{_START}\n{reference()}\n{page[page.index(_END) :]}"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_reference(path.read_text("utf-8")), "utf-8")
