"""The geometry of small SVG charts. The macros in `templates/charts.html` draw them."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

_BINS = 40


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` onto the pixels from `start` to `end`."""

    label: str
    low: float
    high: float
    step: float
    start: float
    end: float

    @classmethod
    def covering(cls, label: str, low: float, high: float, start: float, end: float, least_step: float = 0) -> "Axis":
        step = max(round_up((high - low) / 5 or 1), least_step)
        low = math.floor(low / step) * step
        return cls(label, low, max(math.ceil(high / step) * step, low + step), step, start, end)

    def at(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = [self.low + count * self.step for count in range(round((self.high - self.low) / self.step) + 1)]
        return [(self.at(value), f"{value:,.10g}") for value in values]


class Frame(NamedTuple):
    """The axes of a chart of 560 by 240 pixels."""

    x: Axis
    y: Axis

    @classmethod
    def covering(cls, x: tuple[str, float, float], y: tuple[str, float, float], least_step: float = 0) -> "Frame":
        """`x` and `y` are each a label, the lowest value and the highest."""
        return cls(Axis.covering(*x, 64, 536, least_step), Axis.covering(*y, 196, 24, least_step))


class Histogram(NamedTuple):
    frame: Frame
    width: int
    bins: list[tuple[int, int]]


def histogram(counts: Mapping[int, int], x_label: str, y_label: str) -> Histogram:
    """`counts` says how often each whole number occurs, and must not be empty."""
    width = int(round_up(max(max(counts) / _BINS, 1)))
    bins: Counter[int] = Counter()
    for value, count in counts.items():
        bins[value // width * width] += count
    frame = Frame.covering((x_label, 0, max(bins) + width), (y_label, 0, max(bins.values())), least_step=1)
    return Histogram(frame, width, sorted(bins.items()))


def round_up(value: float) -> float:
    """The next of 1, 2, 5, 10, 20 and so on."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= value)
