"""The speed ratios as a bar chart on a logarithmic axis."""

import math
from pathlib import Path

_COLOURS = ("#1f63c6", "#d9730d", "#17743c")
_LEFT, _BAR, _PER_DOUBLING = 110, 14, 90


def write_chart(target: Path, ratios: dict[str, dict[str, float]]) -> None:
    def x(ratio: float) -> float:
        return round(_LEFT + _PER_DOUBLING * math.log2(max(ratio, 1)), 1)

    workloads = list(next(iter(ratios.values())))
    doublings = math.ceil(math.log2(max(ratio for series in ratios.values() for ratio in series.values())))
    band = _BAR * len(ratios) + 12
    bottom, width = 34 + band * len(workloads), max(x(2**doublings) + 50, 700)
    parts = [f'<rect width="{width}" height="{bottom + 44}" fill="#fff"/>']
    for power in range(doublings + 1):
        parts.append(f'<path d="M{x(2**power)} 30V{bottom}" stroke="#dde2e9"/>')
        parts.append(f'<text x="{x(2**power)}" y="{bottom + 16}" text-anchor="middle">{2**power}×</text>')
    for number, ((name, series), colour) in enumerate(zip(ratios.items(), _COLOURS, strict=False)):
        parts.append(f'<text x="{_LEFT + 180 * number}" y="18" fill="{colour}">■ {name}</text>')
        for row, ratio in enumerate(series.values()):
            y = 36 + band * row + _BAR * number
            parts.append(
                f'<rect x="{_LEFT}" y="{y}" width="{x(ratio) - _LEFT:.1f}" height="{_BAR - 2}" fill="{colour}"/>'
            )
            parts.append(f'<text x="{x(ratio) + 4}" y="{y + 10}">{ratio:.1f}</text>')
    for row, name in enumerate(workloads):
        parts.append(f'<text x="{_LEFT - 8}" y="{34 + band * (row + 0.5)}" text-anchor="end">{name}</text>')
    parts.append(f'<text x="{_LEFT}" y="{bottom + 36}">Times as fast as TRL</text>')
    font = 'font-family="sans-serif" font-size="12"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 44}" {font}>'
    target.write_text("\n".join([opening, *parts, "</svg>\n"]), "utf-8")
