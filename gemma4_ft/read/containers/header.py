"""The header of a table, and its rows under those names. CSV files and spreadsheets share both."""

from itertools import chain

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import NAMES, fold
from gemma4_ft.read.records import Record

RAGGED_ROW = Code("ragged-row", "error", "Put double quotes around cells that hold the separator or a line break.")

HEAD_ROWS, TITLE_ROWS = 50, 12

_SUFFICIENT = ("messages", "conversations", "text")
_KNOWN = frozenset({*chain.from_iterable(NAMES.values()), "rejected", "role", "content"})


def likeness(rows: list[list[str]]) -> tuple[bool, ...]:
    """How much the first row looks like a header. Known names count most, then being as wide as the rows below."""
    cells = rows[0] if rows else []
    names = [fold(cell) for cell in cells if cell.strip()]
    if not names:
        return ()
    known = _KNOWN.intersection(names)
    widths = [len(row) for row in rows if any(row)]
    is_table = len(names) > 1 and len(names) * 2 > len(cells)
    # One telling name is enough for a full row, or a row of data such as `a,user` would outrank it.
    if len(known) > 1 or not known.isdisjoint(_SUFFICIENT) or (is_table and "role" in known):
        return (True, len(names) > 1)
    return (False, is_table, is_table and widths.count(len(cells)) > 0.8 * len(widths))


class Header:
    def __init__(self, cells: list[str], file: str, line: int) -> None:
        self.file, self.cells = file, [cell.strip() for cell in cells]
        while self.cells and not self.cells[-1]:
            self.cells.pop()
        # A column without a name, such as the index that pandas writes, is accounted for like any other.
        self.names = [cell or f"column {number}" for number, cell in enumerate(self.cells, 1)]
        seen = set()
        for name in self.names:
            if fold(name) in seen:
                raise Gemma4Error(
                    f"{file}:{line}: two columns are called {name!r:.80}. Rename one, or add a header above this row."
                )
            seen.add(fold(name))

    def record(self, cells: list[str], line: int) -> Record | None:
        """None for an empty row, or the header once more, as files that were joined have it."""
        width = len(self.names)
        if not "".join(cells).strip() or [cell.strip() for cell in cells[:width]] == self.cells:
            return None
        row = dict(zip(self.names, cells + [""] * (width - len(cells)), strict=False))
        if beyond := next((cell for cell in cells[width:] if cell.strip()), None):
            problem = f"The header names {width} columns, and the row has {beyond!r:.60} beyond them."
            return Record(self.file, line, row, RecordStopped(RAGGED_ROW, problem))
        return Record(self.file, line, row)
