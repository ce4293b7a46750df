"""CSV and TSV. Every cell is text: `00000` and `3.30` stay as they are."""

import csv
import io
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import NAMES, fold
from gemma4_ft.read.decode import MAX_RECORD_BYTES, too_large
from gemma4_ft.read.records import Record

RAGGED_ROW = Code("ragged-row", "error", "Put double quotes around cells that hold the separator or a line break.")

_DELIMITERS = ",;\t|"
_HEAD_LINES, _TITLE_LINES = 50, 12
_SUFFICIENT = ("messages", "conversations", "text")
_KNOWN = frozenset({*chain.from_iterable(NAMES.values()), "chosen", "rejected"})


def delimited_records(stream: IO[bytes], file: str, tabs: bool) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", newline=None)
    try:
        head = list(islice(text, _HEAD_LINES))
        if any(line.strip() for line in head):
            start, delimiter = _find_header(head, "\t" + _DELIMITERS if tabs else _DELIMITERS)
            # Padding after the separator is told by the header, since a cell may well begin with a space.
            padded = f"{delimiter} " in head[start]
            reader = csv.reader(chain(head[start:], text), delimiter=delimiter, skipinitialspace=padded, strict=True)
            yield from _rows(reader, start, file)
    except UnicodeDecodeError as error:
        before = error.object[max(error.start - 30, 0) : error.start].decode(errors="ignore")
        place = f" (byte {error.object[error.start]:#x} after {before!r})" if before else ""
        raise Gemma4Error(f'{file} is not UTF-8{place}. Save it again: in Excel, as "CSV UTF-8".') from None
    except csv.Error as error:
        raise Gemma4Error(f"{file} cannot be read as a table: {error}.") from None
    finally:
        if not text.closed:
            text.detach()


def _find_header(head: list[str], delimiters: str) -> tuple[int, str]:
    """The line and separator that look most like the start of a table. Titles and notes may stand above it."""
    choices = [(start, delimiter) for start in range(min(len(head), _TITLE_LINES)) for delimiter in delimiters]
    return max(choices, key=lambda choice: _likeness(head[choice[0] :], choice[1]))


def _likeness(lines: list[str], delimiter: str) -> tuple[bool, ...]:
    """Known names count most, then a filled row that is as wide as those below it. Of equals, the first wins."""
    cells = next(csv.reader(lines[:1], delimiter=delimiter), [])
    names = [fold(cell) for cell in cells if cell.strip()]
    if not names:
        return ()
    known = _KNOWN.intersection(names)
    if len(known) > 1 or not known.isdisjoint(_SUFFICIENT):
        return (True, len(names) > 1)
    widths = [len(row) for row in csv.reader(lines, delimiter=delimiter) if any(row)]
    is_table = len(names) > 1 and len(names) * 2 > len(cells)
    return (False, is_table, is_table and widths.count(len(cells)) > 0.8 * len(widths))


def _rows(reader: Any, skipped: int, file: str) -> Iterator[Record]:
    header: list[str] = []
    while True:
        line = skipped + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            span = f"lines {line} to {skipped + reader.line_num}"
            message = f"The quotes in {span} do not pair up ({error}). Inside a quoted cell, a quote is written twice."
            yield Record(file, line, {}, too_large() if "limit" in str(error) else RecordStopped(RAGGED_ROW, message))
            continue
        if not header:
            header = _header(cells, line, file)
        elif "".join(cells).strip() and [cell.strip() for cell in cells] != header:
            row = {name: cell for name, cell in zip(header, cells + [""] * len(header), strict=False) if name}
            fault = None
            if "".join(cells[len(header) :]).strip():
                fault = RecordStopped(RAGGED_ROW, f"The row has {len(cells)} cells, but the header has {len(header)}.")
            yield Record(file, line, row, fault)


def _header(cells: list[str], line: int, file: str) -> list[str]:
    names = [fold(cell) for cell in cells]
    if repeated := next((name for name in names if name in _KNOWN and names.count(name) > 1), None):
        raise Gemma4Error(f"{file}:{line}: two columns are called {repeated!r}. Rename one.")
    return [cell.strip() for cell in cells]
