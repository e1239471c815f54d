"""Assertions that `python -O` does not remove."""

from __future__ import annotations

import torch


class ContractBroken(Exception):
    """A backend does not do what the core relies on."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise ContractBroken(otherwise)


def expect_equal(actual: torch.Tensor, expected: torch.Tensor | float, what: str) -> None:
    actual = actual.cpu()
    wanted = torch.as_tensor(expected, dtype=actual.dtype, device="cpu").cpu().expand_as(actual)
    if not torch.equal(actual, wanted):
        index = int((actual != wanted).flatten().nonzero()[0])
        got, due = actual.flatten()[index].item(), wanted.flatten()[index].item()
        raise ContractBroken(f"{what}: element {index} is {got}, not {due}")
