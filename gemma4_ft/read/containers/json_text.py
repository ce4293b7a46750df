"""JSON and JSONL, told apart by content. Records are cut out as bytes and decoded elsewhere."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

import msgspec

from gemma4_ft.conversation import Json
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.findings import RecordStopped
from gemma4_ft.read.columns import NAMES, fold, folded
from gemma4_ft.read.containers.message_rows import conversation_key, is_message_row
from gemma4_ft.read.decode import INVALID_JSON, MAX_RECORD_BYTES, too_large
from gemma4_ft.read.records import Record
from gemma4_ft.read.selection import HELD_OUT_SPLITS

_CHUNK = 2**20
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+([\[\]{}])', re.DOTALL)
_GAP = re.compile(rb"[\s,]*+")
_SCALAR = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[^\s,"\[\]{}]++(?=[\s,"\[\]{}])|[\]}]', re.DOTALL)
_WRAPPERS = ("data", "records", "rows", "examples", "instances", "items", "samples", "dataset", "train")
_ABOUT_THE_FILE = ("name", "title", "description", "about", "info", "notes", "readme", "features", "schema", "canary")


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
    """A list of messages is one record, unless they say which conversation each belongs to."""
    return is_message_row(row := _decoded(raw)) and conversation_key(row) is None


def _decoded(raw: bytes) -> Json:
    try:
        return msgspec.json.decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _unwrapped(record: Record) -> Iterator[Record]:
    """The records of a file that is one object around their list, such as `{"data": [...]}`.

    The object's other keys, such as a system prompt or tools, hold for every record, so each record gains them.
    """
    fields = _fields(record.raw)
    name = _list_of_records(fields, record.file)
    if name is None:
        yield record
        return
    listed = bytes(fields.pop(name))
    shared = {key: value for key, value in fields.items() if fold(key) not in _ABOUT_THE_FILE}
    scanner = _Scanner(iter([listed]), b"\n", record.file)
    scanner.line = record.line + record.raw.count(b"\n", 0, record.raw.find(listed[:200]))
    for item in scanner.records():
        yield item._replace(raw=_with_keys(item.raw, shared)) if shared and not item.fault else item


def _list_of_records(fields: dict[str, msgspec.Raw], file: str) -> str | None:
    lists = [key for key, value in fields.items() if re.match(rb"\[\s*(\[\s*)?\{", value)]
    if splits := [key for key in lists if fold(key) in HELD_OUT_SPLITS and len(lists) > 1]:
        raise Gemma4Error(f"{file} holds the split {splits[0]!r} beside other data. Save each in a file of its own.")
    names = [key for key in lists if fold(key) in _WRAPPERS]
    if not names and not any(fold(key) in NAMES["prompt"] for key in fields):
        names = [key for key in lists if _holds_records(key, bytes(fields[key]))]
    has_own_messages = any(fold(key) == "messages" and key not in names for key in fields)
    return names[0] if len(names) == 1 and not has_own_messages else None


def _holds_records(key: str, listed: bytes) -> bool:
    opening = next(_Scanner(iter([listed]), b"\n", key).records(), None)
    item = folded(_decoded(opening.raw)) if opening else {}
    if any(isinstance(item.get(name), list) for name in NAMES["messages"]):
        return True
    # Under these names, questions and answers are the turns of one conversation.
    may_be_turns = fold(key) in (*NAMES["messages"], *NAMES["history"]) or "turn" in fold(key) or "exchange" in key
    has_answer = not item.keys().isdisjoint((*NAMES["response"], *NAMES["chosen"]))
    return has_answer and not item.keys().isdisjoint(NAMES["prompt"]) and not may_be_turns


def _with_keys(raw: bytes, shared: dict[str, msgspec.Raw]) -> bytes:
    """A record's own key outranks the file's. Its bytes stay, so that the decoder still sees all of their faults."""
    if raw.startswith(b"["):
        raw = b'{"messages":%s}' % raw
    own = {fold(key) for key in _fields(raw)}
    added = {key: value for key, value in shared.items() if fold(key) not in own}
    return msgspec.json.encode(added)[:-1] + b"," + raw[1:] if added and own else raw
