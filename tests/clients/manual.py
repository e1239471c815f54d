"""The recipes of docs/clients.md, so that tests run the very lines that users copy."""

import re
from pathlib import Path

import torch

import hyper_parallel


def run_recipe(heading, index, **names):
    """Run one Python block of a section with `names` defined, and return all names after it."""
    page = (Path(__file__).parents[2] / "docs" / "clients.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    names |= {"torch": torch, "hyper_parallel": hyper_parallel}
    exec(re.findall(r"```python\n(.*?)```", section, re.DOTALL)[index], names)
    return names
