"""The page with a run's loss curves."""

import math
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from gemma4_ft.report.charts import Frame
from gemma4_ft.report.page import write_page

_POINTS = 500
_CHARTS = {
    "Loss": {"loss": "training", "eval_loss": "held out"},
    "Gradient norm": {"grad_norm": "before clipping"},
    "Learning rate": {"learning_rate": "learning rate"},
}


class Chart(NamedTuple):
    title: str
    frame: Frame
    lines: dict[str, list[tuple[float, float]]]


def write_curves(target: Path, history: list[dict[str, float]], facts: list[str]) -> None:
    charts = []
    for title, series in _CHARTS.items():
        lines = {label: points for key, label in series.items() if (points := _points(history, key))}
        if lines:
            steps, values = zip(*(point for points in lines.values() for point in points), strict=True)
            frame = Frame.covering(("optimizer step", 0, max(*steps, 5)), ("", 0, max(values)))
            charts.append(Chart(title, frame, lines))
    write_page(target, "curves.html", "Training run", charts=charts, facts=facts)


def _points(history: list[dict[str, float]], key: str) -> list[tuple[float, float]]:
    """Neighbours are averaged in a long run, so that the page stays small."""
    points = [(entry["step"], entry[key]) for entry in history if math.isfinite(entry.get(key, math.nan))]
    width = len(points) // _POINTS + 1
    runs = [points[start : start + width] for start in range(0, len(points), width)]
    return [(run[-1][0], fmean(value for _, value in run)) for run in runs]
