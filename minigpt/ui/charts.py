"""Axes for the SVG charts.

Gradio's plots have no error bands and no dash patterns to supplement colour, and the server
would have to redraw them for each language.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass


def compute_ticks(low: float, high: float) -> list[float]:
    """Return three to six round numbers within [low, high]."""
    power = 10 ** math.floor(math.log10((high - low) / 5))
    steps = (multiple * power for multiple in (1, 2, 5, 10))
    step = next(step for step in steps if (high - low) / step <= 5.001)
    first, last = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9)
    return [round(i * step, 10) for i in range(first, last + 1)]


@dataclass(frozen=True)
class Axes:
    """Maps data values to coordinates in an SVG that is 400 units wide."""

    x_low: float
    x_high: float
    y_low: float
    y_high: float
    height: int = 250

    def scale_x(self, value: float) -> float:
        return round(48 + 334 * (value - self.x_low) / (self.x_high - self.x_low), 1)

    def scale_y(self, value: float) -> float:
        fraction = (value - self.y_low) / (self.y_high - self.y_low)
        return round(12 + (self.height - 54) * (1 - fraction), 1)

    def scale_points(
        self, xs: Iterable[float | None], ys: Iterable[float | None]
    ) -> list[tuple[float, float]]:
        """Skip points with a missing coordinate or a NaN `y`."""
        pairs = ((x, y) for x, y in zip(xs, ys, strict=True) if x is not None and y is not None)
        return [(self.scale_x(x), self.scale_y(y)) for x, y in pairs if not math.isnan(y)]
