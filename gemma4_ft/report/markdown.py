"""Tables to paste into a bug report or a page."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any


def table_lines(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    yield f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}"
    for row in rows:
        yield f"| {' | '.join(map(str, row))} |"
