"""What the simulator reports, and the source lines that it names."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
from functools import cache
from types import FrameType
from typing import NamedTuple

import torch

import hyper_parallel.platform

_PLUMBING = (
    contextlib.__file__,
    *(
        os.path.dirname(path) + os.sep
        for path in (__file__, torch.__file__, hyper_parallel.platform.__file__)
    ),
)


class StreamRace(RuntimeError):
    """Two accesses to the same bytes, one of them a write or a free, with nothing to order them."""


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {linecache.getline(self.file, self.number).strip()}"


def calling_line() -> SourceLine:
    """Return the innermost source line on the call stack that is outside torch and the platform's code."""
    frame: FrameType = sys._getframe(1)
    # A function mode only passes another's call on.
    while frame.f_back is not None and (
        _is_plumbing(frame.f_code.co_filename) or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return SourceLine(frame.f_code.co_filename, frame.f_lineno)


@cache
def _is_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING)
