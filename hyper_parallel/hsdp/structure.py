"""Which modules and parameters belong to a unit, and noticing when that changes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from hyper_parallel import _torch_compat as compat

STATE_ATTRIBUTE = "_hsdp_state"


def find_blocks(model: nn.Module, class_names: Sequence[str] = ()) -> list[nn.Module]:
    """What to make units of: the outermost modules of those classes, or else the layers of lists."""

    def is_block(child: nn.Module, parent: nn.Module) -> bool:
        if class_names:
            return type(child).__name__ in class_names
        has_layers = any(True for layer in child.children() for _ in layer.parameters())
        has_forward = type(child).forward is not nn.Module.forward
        return isinstance(parent, nn.ModuleList | nn.Sequential) and has_layers and has_forward

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            yield from [child] if is_block(child, parent) else search(child)

    return list(dict.fromkeys(search(model)))


def own_modules(roots: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """`roots` and what lies below them, with their paths, down to where other units begin."""
    seen = set()
    pending = [(f"{at}." if len(roots) > 1 else "", root) for at, root in enumerate(roots)][::-1]
    while pending:
        prefix, module = pending.pop()
        if module not in seen:
            seen.add(module)
            yield prefix, module
            children = [(f"{prefix}{name}.", child) for name, child in module.named_children()]
            pending += [pair for pair in reversed(children) if STATE_ATTRIBUTE not in vars(pair[1])]


def paths_below(roots: Sequence[nn.Module]) -> dict[nn.Module, str]:
    """Of every module, those of inner units too, in the order in which they were registered."""
    paths: dict[nn.Module, str] = {}
    for root in roots:
        for path, module in root.named_modules():
            paths.setdefault(module, path)
    return paths


class Structure:
    """A unit's modules, as they were when it was sharded."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._roots = roots
        self._slots = {(module, name) for _, module, name in self._parameters()}
        self._modules: list[nn.Module] = []
        self._outline: list[Any] = []

    def added_parameter(self) -> str | None:
        """The name of one that was added since. Nothing would reduce its gradient."""
        if self._outline and self._outline == self._take_outline():
            return None
        for prefix, module, name in self._parameters():
            if (module, name) not in self._slots:
                return prefix + name
        self._modules = [module for _, module in own_modules(self._roots)]
        self._outline = self._take_outline()
        return None

    def _parameters(self) -> Iterator[tuple[str, nn.Module, str]]:
        for prefix, module in own_modules(self._roots):
            for name, param in compat.own_parameters(module).items():
                if param is not None:
                    yield prefix, module, name

    def _take_outline(self) -> list[Any]:
        return [
            (
                [p is None for p in compat.own_parameters(module).values()],
                *compat.own_modules(module).values(),
            )
            for module in self._modules
        ]
