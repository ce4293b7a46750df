"""Excel workbooks. Each visible sheet is a table, and each cell is the text that the sheet shows."""

__lazy_modules__ = ["openpyxl"]

import re
import warnings
from collections.abc import Iterator
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Decimal
from itertools import chain, islice
from typing import IO, Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import openpyxl

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.containers.header import HEAD_ROWS, TITLE_ROWS, Header, likeness
from gemma4_ft.read.records import Record

BAD_CELL = Code("bad-cell", "error", "Mend the formula, or type the text into the cell.")

_NUMBER_FORMAT = re.compile(r"(?P<before>[$€£]?)(?P<whole>#,##0|0+)(?:\.(?P<decimals>0+))?(?P<after>%| ?[$€£])?")
_FORMAT_NOISE = re.compile(r'["\\]|_.|\[\$|(-\w+)?\]')
_ESCAPED = re.compile(r"_x00(0[0-9A-D]|5F)_")  # how the file format spells a control character


def spreadsheet_records(stream: IO[bytes], file: str) -> Iterator[Record]:
    try:
        sheets = _sheets(stream)
        for sheet in sheets:
            yield from _sheet_records(sheet, f"{file}:{sheet.title}" if len(sheets) > 1 else file)
    except (BadZipFile, ParseError, KeyError, ValueError) as error:
        raise Gemma4Error(f"{file} cannot be read as a spreadsheet: {error}. Save it again as .xlsx.") from None


def sheet_names(stream: IO[bytes]) -> dict[str, bool]:
    """Whether each sheet is read. Nothing, if the workbook is damaged: reading it will say so."""
    try:
        return {sheet.title: sheet.sheet_state == "visible" for sheet in _workbook(stream).worksheets}
    except (BadZipFile, ParseError, KeyError, ValueError):
        return {}


def _workbook(stream: IO[bytes]) -> Any:
    with warnings.catch_warnings(action="ignore"):  # They are about styles.
        return openpyxl.load_workbook(stream, read_only=True, data_only=True)


def _sheets(stream: IO[bytes]) -> list[Any]:
    return [sheet for sheet in _workbook(stream).worksheets if sheet.sheet_state == "visible"]


def _sheet_records(sheet: Any, file: str) -> Iterator[Record]:
    sheet.reset_dimensions()  # Some programs state a wrong size, and rows beyond it would be lost.
    rows = sheet.iter_rows()
    head = list(islice(rows, HEAD_ROWS))
    texts = [list(map(_shown, row)) for row in head]
    width = max(map(len, texts), default=0)
    texts = [row + [""] * (width - len(row)) for row in texts]
    if not any(map(any, texts)):
        return
    start = max(range(min(len(head), TITLE_ROWS)), key=lambda at: likeness(texts[at:]))
    header = Header(texts[start], file, start + 1)
    for line, row in enumerate(chain(head[start + 1 :], rows), start + 2):
        if (record := header.record(list(map(_shown, row)), line)) is None:
            continue
        if failed := next((cell for cell in row if cell.data_type == "e"), None):
            record = record._replace(fault=RecordStopped(BAD_CELL, f"Cell {failed.coordinate} shows {failed.value}."))
        yield record


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time.min:
        return value.date().isoformat()
    if isinstance(value, time) and not value.second:
        return value.isoformat("minutes")
    return _number(value, cell.number_format or "") if isinstance(value, int | float) else str(value)


def _number(value: float, number_format: str) -> str:
    """With the zeros, the decimals and the sign of its format: `007`, `3.10`, `15%`."""
    found = _NUMBER_FORMAT.fullmatch(_FORMAT_NOISE.sub("", number_format.partition(";")[0]))
    if found is None or abs(value) >= 1e15:
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    decimals = min(len(found["decimals"] or ""), 10)
    number = Decimal(repr(value)) * (100 if found["after"] == "%" else 1)
    number = number.quantize(Decimal(1).scaleb(-decimals), ROUND_HALF_UP)
    width = len(found["whole"]) + decimals + bool(decimals)
    digits = f"{abs(number):,f}" if "," in found["whole"] else f"{abs(number):0{width}f}"
    return f"{'-' * (number < 0)}{found['before']}{digits}{found['after'] or ''}"
