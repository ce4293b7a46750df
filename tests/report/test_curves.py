import re

import pytest

from gemma4_ft.report.curves import write_curves


def test_the_curve_of_a_long_run_is_thinned_and_still_reads_true_on_its_axes(tmp_path):
    history = [{"step": step, "loss": 4 - step / 1000 + (-1) ** step / 2} for step in range(1, 1901)]
    write_curves(tmp_path / "page.html", history, [])
    page = (tmp_path / "page.html").read_text()
    ticks = re.findall(r'y2="([\d.]+)"/>\s*<text[^>]*>([\d.]+)<', page)
    (bottom, low), *_, (top, high) = [map(float, tick) for tick in ticks]
    heights = [float(point.split(",")[1]) for point in re.search(r'points="(.*?)"', page)[1].split()]
    losses = [low + (height - bottom) / (top - bottom) * (high - low) for height in heights]
    assert losses == pytest.approx([4 - (first + 1.5) / 1000 for first in range(1, 1901, 4)], abs=0.01)
