"""Checks of a dataset as a whole, in memory that does not grow with it."""

import sqlite3
from collections.abc import Iterator, Mapping

from msgspec.json import encode
from xxhash import xxh3_64_intdigest

from gemma4_ft.conversation import Conversation, Json, Model, User
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.findings import Code, Finding
from gemma4_ft.validate.declarations import encode_tools
from gemma4_ft.validate.places import listed, short

DUPLICATE = Code("duplicate-record", "warning", "Remove the copy, unless it is meant to count twice.")
EVAL_OVERLAP = Code("eval-overlap", "warning", "Remove it from one of the two sets.")
UNUSED_SCORE = Code("unused-score", "warning", "Select the good rows with --where, for instance --where 'reward>=1'.")

_BATCH, _MOST_COLUMNS = 4096, 32


def fingerprint(value: Conversation | Json) -> int:
    """Equal for equal content, whatever dialect it came in. It fits a signed 64-bit column."""
    if isinstance(value, Conversation):
        seed = xxh3_64_intdigest(encode_tools(value.tools)) if value.tools else 0
        return xxh3_64_intdigest(encode(value.messages), seed) >> 1
    return xxh3_64_intdigest(encode(value)) >> 1


def prompt_fingerprint(conversation: Conversation) -> int:
    """Equal for conversations that ask the same, whatever the answers, the letter case and the spacing."""
    if not any(isinstance(message, User) for message in conversation.messages):
        return fingerprint(conversation)
    parts = [
        part
        for message in conversation.messages
        if not isinstance(message, Model)
        for part in (message.parts if isinstance(message, User) else (message.text,))
    ]
    return fingerprint([part.casefold().split() if isinstance(part, str) else part for part in parts])


class Repeats:
    """Fingerprints in a temporary database, which sorts them on disk."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE seen (content, prompt, held_out, file, line)")
        self._files: dict[str, int] = {}
        self._pending: list[tuple[int, int | None, int, int, int]] = []

    def add(self, content: int, prompt: int | None, held_out: bool, file: str, line: int) -> None:
        self._pending.append((content, prompt, int(held_out), self._files.setdefault(file, len(self._files)), line))
        if len(self._pending) >= _BATCH:
            self._flush()

    def findings(self) -> Iterator[Finding]:
        self._flush()
        files = list(self._files)
        copies = "SELECT content, held_out, min(rowid) id, file, line FROM seen GROUP BY 1, 2 HAVING count(*) > 1"
        for file, line, first_file, first_line in self._matches(copies, "USING (content, held_out)", "seen.rowid > id"):
            message = f"The record repeats {files[first_file]}:{first_line}."
            yield DUPLICATE.at(files[file], line, message)
        trained = "SELECT prompt, min(rowid), file, line FROM seen WHERE prompt NOT NULL AND NOT held_out GROUP BY 1"
        for file, line, first_file, first_line in self._matches(trained, "USING (prompt)", "held_out"):
            message = f"{files[first_file]}:{first_line} trains on the same input, so evaluation would reward recall."
            yield EVAL_OVERLAP.at(files[file], line, message)

    def close(self) -> None:
        self._database.close()

    def _matches(self, firsts: str, join: str, condition: str) -> Iterator[tuple[int, int, int, int]]:
        try:
            yield from self._database.execute(
                f"SELECT seen.file, seen.line, earliest.file, earliest.line FROM seen CROSS JOIN ({firsts}) earliest"
                f" {join} WHERE {condition} ORDER BY seen.rowid"
            )
        except sqlite3.OperationalError as error:
            raise _no_room(error) from error

    def _flush(self) -> None:
        try:
            self._database.executemany("INSERT INTO seen VALUES (?, ?, ?, ?, ?)", self._pending)
        except sqlite3.OperationalError as error:
            raise _no_room(error) from error
        self._pending.clear()


def _no_room(error: Exception) -> Gemma4Error:
    return Gemma4Error(f"The search for duplicates failed: {error}. Set TMPDIR to a folder with free space.")


class Scores:
    """Score columns that no option uses. One that varies probably tells good episodes from failed ones."""

    def __init__(self) -> None:
        self._first: dict[str, Json] = {}
        self._varying: dict[str, Finding] = {}

    def add(self, scores: Mapping[str, Json], file: str, line: int) -> None:
        for column, value in scores.items():
            if column not in self._first:
                if len(self._first) < _MOST_COLUMNS:
                    self._first[column] = value
            elif column not in self._varying and value != self._first[column]:
                values = listed([short(str(self._first[column])), short(str(value)), "…"])
                message = f"The column {short(column)!r} varies ({values}) but is unused, so bad rows are trained too."
                self._varying[column] = UNUSED_SCORE.at(file, line, message)

    def findings(self) -> Iterator[Finding]:
        return iter(self._varying.values())
