"""Writes docs/api.md from the public names' signatures and docstrings: python -m tests.api_reference"""

import inspect
import re
from functools import cached_property
from pathlib import Path

import hyper_parallel
import hyper_parallel_sim
from hyper_parallel import hsdp, integrations, optim, parallel, platform
from hyper_parallel.platform import contract

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
_INTRODUCTION = """# API reference

These names, and no others, are public. The page is generated from the source. The guides explain them:
[HSDP](hsdp.md), [Muon](muon.md), [the Trainer](trainer.md) and [platforms](platforms.md). Commands and YAML
keys are in [reference.md](reference.md) and [scaling.md](scaling.md).
"""


def render():
    sections = [
        ("`hyper_parallel`", hyper_parallel, set(hyper_parallel.__all__) - {"FSDPModule"}),
        ("Sharded modules", hyper_parallel, {"FSDPModule"}),
        ("`hyper_parallel.hsdp`", hsdp, set(hsdp.__all__) - set(hyper_parallel.__all__)),
        ("`hyper_parallel.optim`", optim, optim.__all__),
        ("`hyper_parallel.parallel`", parallel, parallel.__all__),
        ("`hyper_parallel.integrations`", integrations, integrations.__all__),
        ("`hyper_parallel.platform`", platform, set(platform.__all__) - set(hyper_parallel.__all__)),
        ("`hyper_parallel.platform.contract`", contract, contract.__all__),
        ("`hyper_parallel_sim`", hyper_parallel_sim, ["StreamRace"]),
    ]
    lines = [_INTRODUCTION]
    for title, module, names in sections:
        lines.append(f"## {title}\n")
        for name in sorted(names, key=str.lower):
            item = getattr(module, name)
            lines.append(f"- {_entry(name, item)}")
            lines += [f"  - {_entry(key, member)}" for key, member in _members(item)]
        lines.append("")
    return "\n".join(lines)


def _members(item):
    members = vars(item).items() if inspect.isclass(item) else ()
    return [(key, value) for key, value in members if key[0] != "_" and _is_callable_member(value)]


def _is_callable_member(value):
    return inspect.isfunction(value) or isinstance(value, property | cached_property)


def _entry(name, item):
    if not (inspect.isclass(item) or _is_callable_member(item) or hasattr(item, "__wrapped__")):
        return f"`{name}`: one of {', '.join(f'`{choice!r}`' for choice in item.__args__)}."
    summary = " ".join(inspect.cleandoc(item.__doc__ or "").split("\n\n")[0].split())
    return f"`{name}{_arguments(item)}`" + (
        f": {summary}" if summary and not summary.startswith(f"{name}(") else ""
    )


def _arguments(item):
    made_by_us = (hyper_parallel.FSDPModule, hyper_parallel.UnshardHandle, platform.Stream, platform.Event)
    function = vars(item).get("__init__") if inspect.isclass(item) else item
    if function is None or isinstance(item, property | cached_property) or item in made_by_us:
        return ""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    text = re.sub(r"frozenset\(.*?\)", "...", text)
    return re.sub(r"=([A-Z]\w+)\([^()]*\)", r"=\1()", text)


if __name__ == "__main__":
    PAGE.write_text(render())
