"""Where `convert` writes, and what it may replace there."""

__lazy_modules__ = ["gemma4_ft.encode", "gemma4_ft.encode.store"]

from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

from gemma4_ft.encode import store
from gemma4_ft.encode.store import TableWriter, read_manifest, write_manifest
from gemma4_ft.errors import UsageError
from gemma4_ft.files import atomic, named
from gemma4_ft.pipeline.job import Job
from gemma4_ft.pipeline.kinds import LINE_KINDS, TABLE_KINDS
from gemma4_ft.pipeline.rejects import rejected_path
from gemma4_ft.pipeline.summary import Summary
from gemma4_ft.read import source_files
from gemma4_ft.version import VERSION


class Output:
    """A file or folder that gets its name when `stack` closes. `elsewhere` counts what a split wrote to the other."""

    def __init__(self, target: Path, kind: str, keep: list[str], stack: ExitStack) -> None:
        self.elsewhere: Counter[str] = Counter()
        self.records_elsewhere = 0
        self.writer: Any
        if kind in LINE_KINDS:
            self.path = stack.enter_context(atomic(target))
            self.writer = stack.enter_context(self.path.open("wb"))
        else:
            self.path = stack.enter_context(atomic(target, named(*store.OUR_FILES)))
            self.writer = stack.enter_context(closing(TableWriter(self.path, kind, keep)))


def held_out_path(output: Path, kind: str) -> Path:
    """`out.eval.jsonl` beside `out.jsonl`, and `out.eval` beside the folder `out`."""
    if kind in LINE_KINDS:
        return output.with_name(f"{output.stem}.eval{output.suffix}")
    folder = output if output.name else output.resolve()
    return folder.with_name(f"{folder.name}.eval")


def check_output(output: Path, data: Any, kind: str, overwrite: bool) -> None:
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


def describe_output(output: Output, kind: str, job: Job, summary: Summary, group_by: str | None) -> None:
    assert job.checkpoint and job.tokenizer and job.template
    write_manifest(
        output.path,
        {
            "kind": kind,
            "written_by": f"gemma4-ft {VERSION}",
            "model": job.checkpoint.name,
            "tokenizer": job.tokenizer.fingerprint,
            "template": xxhash.xxh3_64_hexdigest(job.template.encode()),
            "template_has_empty_thought": job.empty_thought,
            "format": asdict(job.options),
            "group_by": group_by,
            "records": dict(summary.statuses) | {"kept": summary.kept - output.records_elsewhere},
            "findings": dict(summary.codes),
            "counts": dict(summary.counts - output.elsewhere),
            "account": summary.account.details(),
        },
    )
