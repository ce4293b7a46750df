"""The Python API for single records and for reading without converting."""

import warnings
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from gemma4_ft.conversation import Conversation, Json
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.masks import step_texts
from gemma4_ft.findings import Notes
from gemma4_ft.format.clean import clean_record
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.pipeline.job import Job, Prepared
from gemma4_ft.pipeline.stream import Outcome, attempt, process
from gemma4_ft.pipeline.summary import InvalidData, Summary
from gemma4_ft.read import ReadOptions, Record, check_sources, decode_record, read_conversation

_checkpoint = lru_cache(8)(Checkpoint)


class TextStep(NamedTuple):
    prompt: str
    completion: str


def read_conversations(data: Any, reading: ReadOptions | None = None) -> Iterator[Conversation]:
    """Yield each record as a conversation. A faulty one raises `InvalidData`; a dropped one gives a warning."""
    options = reading or ReadOptions()
    summary = Summary(examples=3)
    for finding in check_sources(data):
        summary.add_finding(finding)
    if summary.errors:
        raise InvalidData("Nothing was read.", summary)
    for finding in summary.findings:
        warnings.warn(str(finding), stacklevel=2)
    for outcome in process(data, lambda _, record, notes: read_conversation(decode_record(record), notes, options), 1):
        summary.add(outcome)
        if (conversation := _unwrap(outcome)) is not None:
            yield conversation
    if summary.end_source():
        raise InvalidData("Only the whole source shows this, so its records were yielded.", summary)


def render(record: Conversation | Json, model: str | Path, options: FormatOptions | None = None) -> list[TextStep]:
    """The prompt and completion of each trained step of one record, in any dialect."""
    job = Job(_checkpoint(str(model)), options, tokenize=False)

    def prepare(number: int, record: Record, notes: Notes) -> Prepared:
        prepared = job.check(decode_record(record), notes)
        job.render(prepared, notes)
        return prepared

    data = clean_record(record) if isinstance(record, Conversation) else record
    prepared = _unwrap(attempt(prepare, 0, Record("<record>", 1, data)))
    return [TextStep(*texts) for texts in step_texts(prepared.steps)] if prepared else []


def _unwrap(outcome: Outcome[Any]) -> Any:
    if outcome.status == "rejected":
        summary = Summary()
        summary.add(outcome)
        raise InvalidData("validate_data lists every fault of a dataset.", summary)
    if outcome.status == "dropped":
        warnings.warn(str(outcome.notes.findings[-1]), stacklevel=3)
    return outcome.value
