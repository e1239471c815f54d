"""Draw a run's curves as an SVG picture, and its loss as a sparkline."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import Any

import numpy as np

Curves = dict[str, np.ndarray]
"""This maps the name of a metric to an array of (step, value) rows."""

_PANELS = {
    "loss": ("loss", "val_loss"),
    "gradient norm": ("grad_norm",),
    "learning rate": ("lr",),
    "tokens/s": ("tokens_per_s",),
}
_MOST_POINTS = 1000
_BARS = "▁▂▃▄▅▆▇█"


def curves_of(rows: Iterable[dict[str, Any]]) -> Curves:
    points: dict[str, list[tuple[int, float]]] = {field: [] for panel in _PANELS.values() for field in panel}
    for row in rows:
        for field in points.keys() & row.keys():
            points[field].append((row["step"], row[field]))
    return {field: np.array(curve, dtype=float) for field, curve in points.items() if curve}


def as_svg(curves: Curves) -> str:
    # Rank 0 alone pays for the import. Without pyplot, it needs no display and may run on any thread.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.5))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.08, top=0.94, hspace=0.35)
    for axes, (title, fields) in zip(figure.subplots(2, 2).flat, _PANELS.items(), strict=True):
        for field in filter(curves.__contains__, fields):
            points = _averaged(curves[field], _MOST_POINTS)
            axes.plot(*points.T, marker="o", markersize=3, markevery=[-1], label=field, gid=field)
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        if len(axes.lines) > 1:
            axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.StringIO(), format="svg")
    return svg.getvalue()


def sparkline(points: np.ndarray, width: int = 40) -> str:
    values = _averaged(points, width)[:, 1]
    heights = (values - values.min()) / (np.ptp(values) or 1)
    return "".join(_BARS[round(height * (len(_BARS) - 1))] for height in heights)


def _averaged(points: np.ndarray, most: int) -> np.ndarray:
    return np.array([group.mean(0) for group in np.array_split(points, min(most, len(points)))])
