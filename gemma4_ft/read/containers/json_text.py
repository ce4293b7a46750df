"""JSON and JSONL, told apart by content. Records are cut out as bytes and decoded elsewhere."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

import msgspec

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.findings import RecordStopped
from gemma4_ft.read.decode import INVALID_JSON, MAX_RECORD_BYTES, too_large
from gemma4_ft.read.records import Record

_CHUNK = 2**20
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+([\[\]{}])', re.DOTALL)
_GAP = re.compile(rb"[\s,]*+")
_SCALAR = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[^\s,"\[\]{}]++(?=[\s,"\[\]{}])|[\]}]', re.DOTALL)
_WRAPPERS = ("data", "records", "rows", "examples", "instances", "items", "samples", "dataset", "train")


def json_records(stream: IO[bytes], file: str) -> Iterator[Record]:
    head = stream.read(_CHUNK).removeprefix(BOM_UTF8)
    if head.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) or b"\0" in head[:4]:
        raise Gemma4Error(f"{file} is UTF-16 or not text at all. Save it as UTF-8.")
    chunks = chain([head], iter(lambda: stream.read(_CHUNK), b""))
    newline = b"\r" if b"\r" in head and b"\n" not in head else b"\n"
    records = _lines(chunks, newline, file) if _is_lines(head, newline) else _Scanner(chunks, newline, file).records()
    opening = list(islice(records, 2))
    yield from _unwrapped(opening[0]) if len(opening) == 1 else chain(opening, records)


def _is_lines(head: bytes, newline: bytes) -> bool:
    lines = [line.rstrip() for line in head.lstrip().split(newline, 50)[:50] if line.strip()]
    if not lines:
        return True
    if lines[0].startswith(b"["):
        return len(lines) > 1 and lines[1].startswith(b"[") and len(lines[0]) > 1 and not lines[0].endswith(b",")
    if not lines[0].startswith(b"{") or len(lines) == 1 or lines[0].endswith(b"}"):
        return True
    return not lines[0].endswith((b"{", b"[", b",")) and any(line.startswith(b"{") for line in lines[1:])


def _lines(chunks: Iterator[bytes], newline: bytes, file: str) -> Iterator[Record]:
    number, size = 0, 0
    pending: list[bytes] = []
    for chunk in chain(chunks, [newline]):
        *lines, rest = chunk.split(newline)
        if lines:
            lines[0] = b"".join([*pending, lines[0]])
            pending, size = [], 0
        for line in lines:
            number += 1
            if len(line) > MAX_RECORD_BYTES:
                yield Record(file, number, line[:1000], too_large())
            elif line and not line.isspace():
                yield Record(file, number, line)
        if size <= MAX_RECORD_BYTES:
            pending.append(rest)
            size += len(rest)


class _Scanner:
    """Finds the items of arrays, and objects that span lines, by their brackets alone."""

    def __init__(self, chunks: Iterator[bytes], newline: bytes, file: str) -> None:
        self.chunks, self.newline, self.file = chunks, newline, file
        self.buffer, self.at, self.line = b"", 0, 1

    def records(self) -> Iterator[Record]:
        while opener := self._peek():
            if opener != b"[":
                yield self._value()
                continue
            line = self.line
            self.at += 1
            items = self._items()
            if (opening := next(items, None)) is None:
                continue
            if _is_message(opening.raw):
                yield Record(self.file, line, b"[%s]" % b",".join(item.raw for item in chain([opening], items)))
            else:
                yield from chain([opening], items)

    def _items(self) -> Iterator[Record]:
        while (opener := self._peek()) != b"]":
            if not opener:
                raise Gemma4Error(f"{self.file} ends at line {self.line}, before its list does. Was it cut short?")
            yield (item := self._value())
            if item.fault:
                return
        self.at += 1

    def _peek(self) -> bytes:
        while True:
            gap = _GAP.match(self.buffer, self.at)
            assert gap is not None
            self._take(gap.end())
            if self.at < len(self.buffer) or not self._fill():
                return self.buffer[self.at : self.at + 1]

    def _value(self) -> Record:
        line, depth, scanned = self.line, 0, 0
        pattern = _UP_TO_BRACKET if self.buffer[self.at] in b"[{" else _SCALAR
        while True:
            while match := pattern.match(self.buffer, self.at + scanned):
                scanned = match.end() - self.at
                if pattern is _UP_TO_BRACKET:
                    depth += 1 if match[1] in b"[{" else -1
                if not depth:
                    return Record(self.file, line, self._take(match.end()))
            if len(self.buffer) - self.at > MAX_RECORD_BYTES:
                raise Gemma4Error(f"{self.file}:{line}: {too_large()} Or is a bracket or a quote left open?")
            if not self._fill():
                message = "The record that starts here never ends: a bracket or a quote is left open."
                return Record(self.file, line, self._take(len(self.buffer)), RecordStopped(INVALID_JSON, message))

    def _take(self, end: int) -> bytes:
        taken, self.at = self.buffer[self.at : end], end
        self.line += taken.count(self.newline)
        return taken

    def _fill(self) -> bool:
        """Read as much again as is waiting, so that a long record is not scanned over and over."""
        more = b"".join(islice(self.chunks, 1 + (len(self.buffer) - self.at) // _CHUNK))
        self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)


def _fields(raw: bytes) -> dict[str, msgspec.Raw]:
    try:
        return msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return {}


def _is_message(raw: bytes) -> bool:
    """A list of messages is one record."""
    keys = {key.lower() for key in _fields(raw)}
    return {"role", "content"} <= keys or {"from", "value"} <= keys or {"role", "parts"} <= keys


def _unwrapped(record: Record) -> Iterator[Record]:
    """The records of a file that is one object around their list, such as `{"data": [...]}`."""
    fields = _fields(record.raw)
    lists = {key: bytes(value) for key, value in fields.items() if re.match(rb"\[\s*\{", value)}
    names = [key for key in lists if key.lower() in _WRAPPERS]
    if len(names) != 1 or len(lists) != 1:
        yield record
        return
    scanner = _Scanner(iter([lists[names[0]]]), b"\n", record.file)
    scanner.line = record.line + record.raw.count(b"\n", 0, record.raw.find(lists[names[0]][:200]))
    yield from scanner.records()
