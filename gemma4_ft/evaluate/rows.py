"""The records to evaluate: those that the user names, or those that a run held out."""

__lazy_modules__ = ["gemma4_ft.recipe.run_data"]

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from gemma4_ft.conversation import Json
from gemma4_ft.encode.keys import Keys
from gemma4_ft.encode.store import read_manifest
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.findings import Notes, RecordStopped
from gemma4_ft.model.served import Served
from gemma4_ft.pipeline.job import Job, Prepared
from gemma4_ft.pipeline.media import has_media
from gemma4_ft.pipeline.stream import Outcome, attempt
from gemma4_ft.read import Record, decode_record, read_records
from gemma4_ft.recipe.run import Run
from gemma4_ft.recipe.run_data import source_as_trained


class Row(NamedTuple):
    """A rendered record. One with media is not scored, so it is not rendered, and its `keys` mean nothing."""

    job: Job
    place: str
    prepared: Prepared
    keys: Keys


Numbered = tuple[int, Record]
Attempt = Outcome[Row]
_NO_KEYS = Keys([], [], 0, 0)


def numbered_records(data: Any) -> Iterator[Numbered]:
    if isinstance(data, str | PathLike) and read_manifest(Path(data)):
        raise UsageError(f"{data} is converted data, which has no messages. Name raw data: gemma4-ft eval RUN DATA")
    return enumerate(read_records(data))


def attempts(job: Job, records: Iterable[Numbered]) -> Iterator[Attempt]:
    reader = _reader(job)

    def prepare(number: int, record: Record, notes: Notes) -> Row | None:
        prepared, place = reader.check(decode_record(record), notes), f"{record.file}:{record.line}"
        if notes.rejected:
            return None
        if has_media(prepared.conversation):
            return Row(job, place, prepared, _NO_KEYS)
        job.render(prepared, notes)
        return Row(job, place, prepared, job.keys(prepared, notes))

    return (attempt(prepare, number, record) for number, record in records)


def held_out_attempts(served: Served, changes: dict[str, Json]) -> Iterator[Attempt]:
    """`changes` overrule the format options of training. All rows are found first, whatever part is then scored."""
    run = served.run
    if run is None or not run.record["eval_data"]:
        name = run.folder if run else served.checkpoint.name
        raise UsageError(f"{name} held no data out. Name the data: gemma4-ft eval RUN DATA")
    recipe, found = run.recipe, []
    sources = iter(recipe.eval_data if isinstance(recipe.eval_data, list) else recipe.data)
    for entry in run.record["eval_data"]:
        source = next(each for each in sources if each.path == entry["name"])
        job = Job(served.checkpoint, replace(run.options_of(entry), **changes), run.reading_of(source))
        records = _find(run, entry, job)
        if records is None:
            raise Gemma4Error(
                f"{source.path} has changed since training, so the held-out rows are no longer known."
                " Restore it, or name the data: gemma4-ft eval RUN DATA"
            )
        found.append(attempts(job, records))
    return chain.from_iterable(found)


def _find(run: Run, entry: dict[str, Json], job: Job) -> list[Numbered] | None:
    """The held-out records of one source: where they were, or else wherever their content now is."""
    path, numbers = run.locate(entry["name"]), set(entry["records"])
    in_place = [pair for pair in numbered_records(path) if pair[0] in numbers]
    if run.record["format_version"] == 1:  # no keys, so the whole source must be as it was
        assert job.checkpoint is not None
        return in_place if source_as_trained(run, entry, job.checkpoint) else None
    key_of = partial(_content_key, _reader(job))
    if list(map(key_of, in_place)) == entry["keys"]:
        return in_place
    wanted: Counter[str | None] = Counter(entry["keys"])
    moved = []
    for pair in numbered_records(path):
        key = key_of(pair)
        if wanted[key]:
            wanted[key] -= 1
            moved.append(pair)
    return None if wanted.total() else moved


def _content_key(reader: Job, numbered: Numbered) -> str | None:
    """As `RunData.facts` records it: None for a record with media. One that cannot be read has an empty key."""
    notes = Notes(numbered[1].file, numbered[1].line)
    try:
        prepared = reader.check(decode_record(numbered[1]), notes)
    except RecordStopped:
        return ""
    if has_media(prepared.conversation):
        return None
    return f"{reader.keys(prepared, notes).content:x}" if prepared.conversation.steps else ""


def _reader(job: Job) -> Job:
    """The same job, but that it opens no media."""
    return Job(job.checkpoint, replace(job.options, max_length=None), job.reading, tokenize=False)
