"""The polynomials that Newton-Schulz applies to the singular values: x <- ax + bx³ + cx⁵, step by step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Triple = tuple[float, float, float]

JORDAN: Triple = (3.4445, -4.7750, 2.0315)
_YOU: list[Triple] = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
# arXiv:2505.16932. The safety factor keeps rounding from pushing a singular value off the polynomial's range.
_POLAR_SAFETY = 1.03
_POLAR_EXPRESS: list[Triple] = [
    (a / _POLAR_SAFETY, b / _POLAR_SAFETY**3, c / _POLAR_SAFETY**5)
    for a, b, c in [
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    ]
]
# The last two steps bring the singular values from around 1 to 1.
_DEEPSEEK_V4: list[Triple] = [JORDAN] * 8 + [(2.0, -1.5, 0.5)] * 2
# arXiv:2606.00371. With c = 0, a step needs one product less.
_CUBIC5: list[Triple] = [
    (3.3656576, -3.3420992, 0.0),
    (2.5744352, -1.4957376, 0.0),
    (2.5368962, -1.4312570, 0.0),
    (2.4418906, -1.2764040, 0.0),
    (2.2230472, -0.9630650, 0.0),
]
NAMED = {
    "jordan": [JORDAN],
    "you": _YOU,
    "polar_express": _POLAR_EXPRESS,
    "deepseek_v4": _DEEPSEEK_V4,
    "cubic5": _CUBIC5,
}


@dataclass(frozen=True)
class Iteration:
    """The Newton-Schulz iteration of a parameter group: one triple of coefficients for each step."""

    coefficients: tuple[Triple, ...] = (JORDAN,) * 5
    eps: float = 1e-7

    @classmethod
    def parse(cls, coefficients: Any, steps: int, eps: float) -> Iteration:
        """Parse a name, a triple or a list of triples. The last triple repeats if there are more steps."""
        if not isinstance(steps, int) or not 0 <= steps < 100:
            raise ValueError(f"ns_steps must be a whole number from 0 to 99, not {steps!r}.")
        try:
            given: Any = NAMED[coefficients] if isinstance(coefficients, str) else coefficients
            triples = given if isinstance(given[0], Sequence) else [given]
            floats = [(float(a), float(b), float(c)) for a, b, c in triples]
        except (LookupError, TypeError, ValueError):
            raise ValueError(
                f"ns_coefficients must be (a, b, c), a list of such triples, or one of "
                f"{', '.join(map(repr, NAMED))}, not {coefficients!r}."
            ) from None
        if given is _DEEPSEEK_V4 and steps < len(given):
            raise ValueError(f"deepseek_v4 has {len(given)} steps, but ns_steps is {steps}. Set ns_steps=10.")
        return cls(tuple(floats[min(step, len(floats) - 1)] for step in range(steps)), eps)
