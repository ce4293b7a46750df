"""The account of how each file was read, and the faults of a column that only all of its rows can show."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gemma4_ft.findings import Code, Finding, Notes, Reading

AMBIGUOUS_LABEL = Code(
    "ambiguous-label", "error", "Say which it is. In a recipe, where and ignore are keys of a source."
)
MIXED_SPLIT_ROWS = Code("mixed-split-rows", "error", "In a recipe, where and ignore are keys of a source.")

_MOST_SHAPES, _MOST_REASONS, _MOST_NAMES, _MOST_GROUPS = 1000, 8, 12, 6
_NOT_READ = ("bookkeeping", "ignored", "repeats", "not trained", "not read")


@dataclass
class _File:
    readings: Counter[Reading] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)


class Account:
    def __init__(self) -> None:
        self._files: dict[str, _File] = {}
        self._first_with_class: dict[tuple[str, str], tuple[str, int]] = {}

    def add(self, notes: Notes, dropped: bool) -> None:
        if (file := self._files.get(notes.file)) is None:
            file = self._files[notes.file] = _File()
        if dropped:
            last = notes.findings[-1]
            reason = last.message.rstrip(".") if len(file.dropped) < _MOST_REASONS else last.code
            file.dropped[reason] += 1
        if (reading := notes.reading) is None:
            return
        if len(file.readings) >= _MOST_SHAPES and reading not in file.readings:
            reading = Reading(
                reading.dialect, (), reading.classes
            )  # Keys that differ in every row must not fill the memory.
        file.readings[reading] += 1
        for column_and_class in reading.classes:
            self._first_with_class.setdefault(column_and_class, (notes.file, notes.line))

    def end_source(self) -> list[Finding]:
        """The errors in the label and split columns of all records since the last call."""
        seen, self._first_with_class = self._first_with_class, {}
        findings = []
        for (column, kind), place in seen.items():
            if kind == "zero" and (column, "other") not in seen:
                message = (
                    f"The column {column!r} holds only 0 and 1. If 0 marks a bad answer, pass --where '{column}=1'."
                    f" If it is a class, pass --ignore {column}."
                )
                findings.append(AMBIGUOUS_LABEL.at(*place, message))
            elif kind == "held out":
                training = [other.removeprefix("training:") for name, other in seen if name == column and ":" in other]
                if training:
                    message = (
                        f"The column {column!r} marks this row as held-out data, and others as training data. Choose"
                        f" with --where '{column}={training[0]}', or pass --ignore {column} to train on all of them."
                    )
                    findings.append(MIXED_SPLIT_ROWS.at(*place, message))
        return findings

    def details(self) -> list[str]:
        """The account of all files together, without their names."""
        return list(_details(self._files.values()))

    def lines(self) -> list[str]:
        """A few lines for each file. Files of the same dialects and columns, such as shards, share theirs."""
        groups: dict[frozenset[tuple[str, str]], list[str]] = {}
        for name, file in self._files.items():
            read = {(each.dialect, key) for each in file.readings for key, use in each.uses if use not in _NOT_READ}
            if file.readings or file.dropped:
                groups.setdefault(frozenset(read), []).append(name)
        shown = list(groups.values())
        if len(shown) > _MOST_GROUPS:
            shown[_MOST_GROUPS - 1 :] = [[name for names in shown[_MOST_GROUPS - 1 :] for name in names]]
        lines = []
        for names in shown:
            others = f" and {len(names) - 1:,} more files were" if len(names) > 2 else " was"
            subject = f"{names[0]} and {names[1]} were" if len(names) == 2 else names[0] + others
            lines.append(f"How {subject} read:")
            lines += [f"  {line}" for line in _details([self._files[name] for name in names])]
        return lines


def _details(files: Iterable[_File]) -> Iterator[str]:
    records, dropped = Counter[str](), Counter[str]()
    read: dict[str, dict[str, None]] = {}
    not_read: dict[str, dict[str, None]] = {use: {} for use in _NOT_READ}
    for file in files:
        dropped += file.dropped
        for reading, count in file.readings.items():
            records[reading.dialect] += count
            columns = read.setdefault(reading.dialect, {})
            for key, use in reading.uses:
                if use in not_read:
                    not_read[use][key] = None
                else:
                    columns[key if key == use else f"{key} as {use}"] = None
    for dialect, count in records.most_common():
        yield f"{dialect} ({count:,}): {_names(read[dialect])}".removesuffix(": ")
    for use, keys in not_read.items():
        if keys:
            yield f"{use}: {_names(keys)}"
    for reason, count in dropped.most_common():
        yield f"dropped ({count:,}): {reason}"


def _names(names: Iterable[str]) -> str:
    listed = [name[:80] for name in names]
    more = f" and {len(listed) - _MOST_NAMES:,} more" if len(listed) > _MOST_NAMES else ""
    return ", ".join(listed[:_MOST_NAMES]) + more
