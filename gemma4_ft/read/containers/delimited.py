"""CSV and TSV. Every cell is text: `00000` and `3.30` stay as they are."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.findings import RecordStopped
from gemma4_ft.read.containers.header import HEAD_ROWS, RAGGED_ROW, TITLE_ROWS, Header, likeness
from gemma4_ft.read.decode import MAX_RECORD_BYTES, too_large
from gemma4_ft.read.records import Record

_DELIMITERS = ",;\t|"
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_QUOTE_LEFT_OPEN = re.compile(r'"(?:[^"]|"")*+')


def delimited_records(stream: IO[bytes], file: str, tabs: bool) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", newline=None)
    try:
        head = list(islice(text, HEAD_ROWS))
        if any(line.strip() for line in head):
            start, delimiter = _find_header(head, "\t" + _DELIMITERS if tabs else _DELIMITERS)
            # Padding after the separator is told by the header, since a cell may well begin with a space.
            padded = f"{delimiter} " in head[start]
            lines = chain(head[start:], text)
            reader: Any = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
            if delimiter == "\t" and '"' not in head[start] and not padded:
                reader = _TabReader(lines, width=head[start].count("\t") + 1)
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
    choices = [(start, delimiter) for start in range(min(len(head), TITLE_ROWS)) for delimiter in delimiters]
    return max(choices, key=lambda choice: likeness(list(csv.reader(head[choice[0] :], delimiter=choice[1]))))


class _TabReader:
    """Like `csv.reader`. But most programs write TSV without quoting, so a quote is text unless a cell needs it.

    A cell needs quotes if it holds a tab or a line break, and then its line is no whole row. Spreadsheets also quote
    a cell that holds a quote, which they double.
    """

    def __init__(self, lines: Iterable[str], width: int) -> None:
        self.lines, self.width, self.line_num = iter(lines), width, 0
        self.ahead: deque[str] = deque()
        self.quoted = csv.reader(iter(self._next_line, ""), delimiter="\t", strict=True)

    def __next__(self) -> list[str]:
        if not (line := self._next_line()):
            raise StopIteration
        cells = line.removesuffix("\n").split("\t")
        if '"' not in line:
            return cells
        is_open = any(_QUOTE_LEFT_OPEN.fullmatch(cell) for cell in cells)
        if not is_open or (len(cells) == self.width and self._next_is_row()):
            return [self._unquoted(cell) for cell in cells]
        self.ahead.appendleft(line)
        self.line_num -= 1
        return next(self.quoted)

    def _next_line(self) -> str:
        line = self.ahead.popleft() if self.ahead else next(self.lines, "")
        self.line_num += bool(line)
        return line

    def _next_is_row(self) -> bool:
        while not any(line.strip() for line in self.ahead):
            if not (line := next(self.lines, "")):
                return True
            self.ahead.append(line)
        return self.width > 1 and self.ahead[-1].count("\t") + 1 == self.width

    @staticmethod
    def _unquoted(cell: str) -> str:
        quoted = _QUOTED.fullmatch(cell)
        return quoted[1].replace('""', '"') if quoted and ('""' in quoted[1] or not quoted[1]) else cell


def _rows(reader: Any, skipped: int, file: str) -> Iterator[Record]:
    header = None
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
        if header is None:
            header = Header(cells, file, line)
        elif record := header.record(cells, line):
            yield record
