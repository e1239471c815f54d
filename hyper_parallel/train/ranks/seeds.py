"""Random state follows from the seed and the step, so a resumed run draws what an unbroken one would."""

from __future__ import annotations

import hashlib
import random

import numpy as np
import torch


def seed_generators(seed: int, *purpose: object) -> None:
    """Seed torch on every device, NumPy and Python. Each `purpose` gives other random numbers."""
    if purpose:
        seed = int.from_bytes(
            hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest(), "little"
        )
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
