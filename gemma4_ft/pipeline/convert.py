"""Convert a dataset: stream it through a job into a file or folder that appears whole or not at all."""

__lazy_modules__ = ["gemma4_ft.encode", "gemma4_ft.encode.store"]

import json
from contextlib import ExitStack, closing
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import xxhash

from gemma4_ft.conversation import Json
from gemma4_ft.encode import store, tree
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.store import TableWriter, read_manifest, write_manifest
from gemma4_ft.errors import UsageError, nearest
from gemma4_ft.files import atomic
from gemma4_ft.findings import Code, Notes, RecordStopped
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.pipeline.job import Job
from gemma4_ft.pipeline.kinds import KINDS, LINE_KINDS, TABLE_KINDS, json_lines
from gemma4_ft.pipeline.stream import Outcome, process
from gemma4_ft.pipeline.summary import InvalidData, Summary
from gemma4_ft.read import ReadOptions, Record, decode_record, mixed_splits, source_files

MISSING_GROUP = Code("missing-group", "error", "Give every record this column, or leave eval_group out.")


def convert_data(
    data: Any,
    output: str | Path,
    model: str | Path | Checkpoint | None = None,
    to: str = "tokens",
    options: FormatOptions | None = None,
    reading: ReadOptions | None = None,
    *,
    skip_invalid: bool = False,
    overwrite: bool = False,
    group_by: str | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Summary:
    """Write `data` to `output` as the kind `to`.

    Any error raises `InvalidData` and writes nothing, unless `skip_invalid` sends such records to `rejected_path`.
    `group_by` names a column that a `tree` keeps, so that a held-out split can keep its groups together.
    """
    output = Path(output)
    if to not in KINDS:
        raise UsageError(f"There is no output kind {to!r}. {nearest(to, KINDS)}")
    if model is None and to not in ("messages", "gemma3"):
        raise UsageError(f"--to {to} depends on the model. Add --model, for instance google/gemma-4-E2B-it.")
    _check_output(output, data, to, overwrite)
    job = Job(model, options, reading, tokenize=to in TABLE_KINDS)
    summary = Summary(examples=20)
    for finding in mixed_splits(data):
        summary.add_finding(finding)
    if summary.errors:
        raise InvalidData("Nothing was written.", summary)
    with ExitStack() as stack:
        path = stack.enter_context(atomic(output))
        rejected: IO[bytes] | None = None
        with closing(_open_writer(path, to)) as writer:
            for outcome in process(data, _Converter(job, to, group_by), workers, progress):
                summary.add(outcome)
                if outcome.status == "rejected" and skip_invalid:
                    if rejected is None:
                        rejected = stack.enter_context(stack.enter_context(atomic(rejected_path(output))).open("wb"))
                    rejected.write(_rejection(outcome))
                elif outcome.status == "kept" and (skip_invalid or not summary.errors):
                    writer.write(outcome.value)
        _check_result(summary, skip_invalid)
        if to in TABLE_KINDS:
            _write_manifest(path, to, job, summary, group_by)
    if rejected is None:
        rejected_path(output).unlink(missing_ok=True)
    return summary


def rejected_path(output: Path) -> Path:
    return output.resolve().with_name(f"{output.resolve().name}.rejected.jsonl")


class _Converter:
    def __init__(self, job: Job, kind: str, group_by: str | None) -> None:
        self.job, self.kind, self.group_by = job, kind, group_by

    def __call__(self, number: int, record: Record, notes: Notes) -> Any:
        data = decode_record(record)
        prepared = self.job.check(data, notes)
        if notes.rejected:
            return None
        group = self._group(data) if self.kind == "tree" else None
        self.job.render(prepared, notes)
        self.job.compare_sample(number, prepared)
        if self.kind in LINE_KINDS:
            return json_lines(LINE_KINDS[self.kind](number, prepared, notes))

        encoded = tree.build_tree(prepared.steps)
        notes.counts["trained tokens"] += len(encoded.trained) - encoded.trained.tobytes().count(0)
        if self.kind == "tokens":
            return store.token_rows(number, encoded)
        return store.tree_rows(number, encoded, group)

    def _group(self, data: Json) -> str | None:
        if self.group_by is None:
            return None
        if not isinstance(data, dict) or data.get(self.group_by) is None:
            raise RecordStopped(MISSING_GROUP, f"The record has no value in the column {self.group_by!r}.")
        return str(data[self.group_by])


def _open_writer(path: Path, kind: str) -> Any:
    if kind in LINE_KINDS:
        return path.open("wb")

    return TableWriter(path, kind)


def _check_output(output: Path, data: Any, kind: str, overwrite: bool) -> None:
    """Refuse to replace anything by accident, and anything but our own output on purpose."""
    inputs = [file.resolve() for file in source_files(data) or []]
    for target in (output.resolve(), rejected_path(output)):
        if any(file.is_relative_to(target) for file in inputs):
            raise UsageError(f"Writing {target} would replace the input. Choose another output.")
    if output.is_dir():
        if kind in LINE_KINDS:
            raise UsageError(f"{output} is a folder, and --to {kind} writes a file. Name a file, such as out.jsonl.")
        if not any(output.iterdir()):
            return
        if read_manifest(output) is None:
            raise UsageError(f"{output} holds files that are not converted data. Choose a new or empty folder.")
    elif not output.exists():
        return
    elif kind in TABLE_KINDS or not output.is_file():
        raise UsageError(f"{output} exists and is not what --to {kind} writes. Choose another output.")
    elif not output.stat().st_size:
        return
    if not overwrite:
        raise UsageError(f"{output} already exists. Pass --overwrite to replace it, or choose another output.")


def _check_result(summary: Summary, skip_invalid: bool) -> None:
    if not summary.kept:
        reason = f"None of the {summary.records:,} records can be used" if summary.records else "There are no records"
        raise InvalidData(f"{reason}, so nothing was written. Check the data and the options.", summary)
    if summary.errors and not skip_invalid:
        raise InvalidData(
            f"{summary.statuses['rejected']:,} of {summary.records:,} records have errors, so nothing was written."
            " Mend them, or pass --skip-invalid (in a recipe: skip_invalid=true) to use the rest.",
            summary,
        )


def _rejection(outcome: Outcome[Any]) -> bytes:
    assert outcome.rejected_record is not None
    file, line, raw = outcome.rejected_record[:3]
    reasons = [{"code": finding.code, "message": finding.message} for finding in outcome.notes.findings]
    record = raw.decode(errors="backslashreplace").strip() if isinstance(raw, bytes) else repr(raw)
    if isinstance(raw, dict | list):
        record = json.dumps(raw, ensure_ascii=False, default=repr, skipkeys=True)
    entry = json.dumps({"file": file, "line": line, "reasons": reasons, "record": record}, ensure_ascii=False)
    return f"{entry}\n".encode(errors="backslashreplace")


def _write_manifest(folder: Path, kind: str, job: Job, summary: Summary, group_by: str | None) -> None:

    assert job.checkpoint and job.tokenizer and job.template
    write_manifest(
        folder,
        {
            "kind": kind,
            "written_by": f"gemma4-ft {version('gemma4-ft')}",
            "model": job.checkpoint.name,
            "tokenizer": job.tokenizer.fingerprint,
            "template": xxhash.xxh3_64_hexdigest(job.template.encode()),
            "template_has_empty_thought": job.empty_thought,
            "format": asdict(job.options),
            "group_by": group_by,
            "records": dict(summary.statuses),
            "findings": dict(summary.codes),
            "counts": dict(summary.counts),
        },
    )
