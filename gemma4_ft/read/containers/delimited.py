"""CSV and TSV. Every cell is text: `00000` and `3.30` stay as they are."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import NAMES, fold
from gemma4_ft.read.decode import MAX_RECORD_BYTES
from gemma4_ft.read.records import Record

RAGGED_ROW = Code("ragged-row", "error", "Put double quotes around cells that hold the separator or a line break.")

_DELIMITERS = ",;\t|"
_HEAD_LINES = 50
_KNOWN = frozenset({*chain.from_iterable(NAMES.values()), "chosen", "rejected"})


def delimited_records(stream: IO[bytes], file: str, tabs: bool) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", newline=None)
    try:
        head = list(islice(text, _HEAD_LINES))
        if any(line.strip() for line in head):
            start, delimiter = _find_header(head, "\t" + _DELIMITERS if tabs else _DELIMITERS)
            yield from _rows(chain(head[start:], text), start, delimiter, file)
    except UnicodeDecodeError as error:
        before = error.object[max(error.start - 30, 0) : error.start].decode(errors="ignore")
        place = f" (byte {error.object[error.start]:#x} after {before!r})" if before else ""
        raise Gemma4Error(f'{file} is not UTF-8{place}. Save it again: in Excel, as "CSV UTF-8".') from None
    finally:
        text.detach()


def _find_header(head: list[str], delimiters: str) -> tuple[int, str]:
    """The first line that names two known columns, or else the first of the widest. Titles may stand above it."""
    candidates = []
    for start, line in enumerate(head[:20]):
        for delimiter in delimiters:
            cells = [cell for cell in next(csv.reader([line], delimiter=delimiter), []) if cell.strip()]
            known = len({fold(cell) for cell in cells} & _KNOWN)
            if known > 1 or (known and len(cells) == 1 and not any(map(str.strip, head[:start]))):
                if known > 1 or fold(cells[0]) in (*NAMES["messages"], "text"):
                    return start, delimiter
            if cells and not re.match(r"#|sep=", line):
                widths = [len(row) for row in csv.reader(head[start:], delimiter=delimiter) if any(row)]
                agreement = round(widths.count(widths[0]) / len(widths), 1)
                candidates.append(
                    (len(cells) > 1, len(cells) * 2 > widths[0], agreement > 0.6, -start, agreement, delimiter)
                )
    if not candidates:
        return 0, delimiters[0]
    best = max(candidates, key=lambda candidate: candidate[:-1])
    return -best[3], best[-1]


def _rows(lines: Iterable[str], skipped: int, delimiter: str, file: str) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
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
            yield Record(file, line, {}, RecordStopped(RAGGED_ROW, message))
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
