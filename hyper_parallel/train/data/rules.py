"""Which release's rules turn the data into sequences."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True)
class Rules:
    version: int = 3
    """Of the run's folder. A run keeps the files, masks, packing and held-out rows that it began with."""
    today: datetime = datetime(2025, 1, 1)
    """For chat templates that print the date. Tokens must not depend on the clock."""
