"""The learning rate is a pure function of the step, so a schedule has no state to save."""

from __future__ import annotations

import math
from typing import Literal

from hyper_parallel.train.settings.section import Count, Fraction, Section


class ScheduleConfig(Section):
    name: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    """The shape of the schedule after the warm-up. `wsd` holds the peak, and then decays linearly."""
    warmup_steps: Count = 10
    """Steps over which the learning rate rises linearly to its peak."""
    decay_fraction: Fraction = 0.2
    """For `wsd`, the share of all steps that the decay takes."""
    final_lr_ratio: Fraction = 0.1
    """The last step's learning rate, as a fraction of the peak."""

    def factor(self, step: int, steps: int) -> float:
        """Return the learning rate of `step` as a fraction of the peak. Steps count from 1 to `steps`."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        peak_until = self.warmup_steps
        if self.name == "wsd":
            peak_until = max(peak_until, steps - round(self.decay_fraction * steps))
        if self.name == "constant" or step <= peak_until:
            return 1.0
        done = (step - peak_until) / (steps - peak_until)
        left = (1 + math.cos(math.pi * done)) / 2 if self.name == "cosine" else 1 - done
        return self.final_lr_ratio + (1 - self.final_lr_ratio) * left
