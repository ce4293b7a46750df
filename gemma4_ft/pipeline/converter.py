"""One record's way to the rows or lines that `convert` writes."""

__lazy_modules__ = ["gemma4_ft.encode", "gemma4_ft.encode.store"]

from dataclasses import dataclass
from typing import Any, NamedTuple

from gemma4_ft.conversation import Json
from gemma4_ft.encode import store, tree
from gemma4_ft.encode.keys import Keys
from gemma4_ft.findings import Code, Notes, RecordStopped
from gemma4_ft.pipeline.job import Job
from gemma4_ft.pipeline.kinds import LINE_KINDS, json_lines
from gemma4_ft.read import Record, decode_record

MISSING_GROUP = Code("missing-group", "error", "Give every record this column, or leave eval_group out.")
KEPT_COLUMN = "records with the column {!r}"


class _Converted(NamedTuple):
    """One record: what to write, and what a `Chooser` needs."""

    rows: Any
    keys: Keys | None
    group: str | None


@dataclass
class Converter:
    """The work on one record, which may run in another process."""

    job: Job
    kind: str
    keep: list[str]
    group_by: str | None
    chooses: bool

    def __call__(self, number: int, record: Record, notes: Notes) -> _Converted | None:
        data = decode_record(record)
        kept = self._kept(data, notes)
        prepared = self.job.check(data, notes)
        if notes.rejected:
            return None
        group = self._group(data)
        self.job.render(prepared, notes)
        self.job.compare_sample(number, prepared)
        if self.kind in LINE_KINDS:
            lines = json_lines(line | kept for line in LINE_KINDS[self.kind](number, prepared, notes))
            return _Converted(lines, self.job.keys(prepared, notes) if self.chooses else None, group)

        encoded, keys = tree.build_tree(prepared.steps), self.job.keys(prepared, notes)
        notes.counts["trained tokens"] += sum(encoded.trained_tokens().tolist()[1:])
        if self.kind == "tokens":
            rows = store.token_rows(number, encoded, keys, [_as_text(value) for value in kept.values()])
        else:
            rows = store.tree_rows(number, encoded, keys, group)
        return _Converted(rows, keys if self.chooses else None, group)

    def _kept(self, data: Json, notes: Notes) -> dict[str, Json]:
        kept = {}
        for name in self.keep:
            kept[name] = data.get(name) if isinstance(data, dict) else None
            notes.counts[KEPT_COLUMN.format(name)] += kept[name] is not None
        return kept

    def _group(self, data: Json) -> str | None:
        if self.group_by is None:
            return None
        if not isinstance(data, dict) or data.get(self.group_by) is None:
            raise RecordStopped(MISSING_GROUP, f"The record has no value in the column {self.group_by!r}.")
        return str(data[self.group_by])


def _as_text(value: Json) -> str | None:
    """A column of a table has one type, which a stream does not tell in advance."""
    if value is None or isinstance(value, str):
        return value
    return json_lines([value]).decode().rstrip()
