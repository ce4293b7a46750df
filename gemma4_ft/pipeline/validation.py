"""Validate a dataset: run the code that `convert` runs, and keep only the findings."""

from pathlib import Path
from typing import Any

from gemma4_ft.findings import Notes
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.pipeline.job import Job
from gemma4_ft.pipeline.stream import process
from gemma4_ft.pipeline.summary import Summary
from gemma4_ft.read import ReadOptions, Record, decode_record


def validate_data(
    data: Any,
    model: str | Path | None = None,
    options: FormatOptions | None = None,
    reading: ReadOptions | None = None,
    *,
    examples: int | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Summary:
    """Find every fault in one pass. Lengths are checked if there is a `model`."""
    job = Job(model, options, reading)

    def check(number: int, record: Record, notes: Notes) -> None:
        prepared = job.check(decode_record(record), notes)
        if not notes.rejected:
            job.render(prepared, notes)

    summary = Summary(examples)
    for outcome in process(data, check, workers, progress):
        summary.add(outcome)
    return summary
