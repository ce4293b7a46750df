"""Convert a dataset: stream it through a job into a file or folder that appears whole or not at all."""

__lazy_modules__ = ["gemma4_ft.encode", "gemma4_ft.encode.store", "gemma4_ft.pipeline.choosing"]

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import xxhash

from gemma4_ft.conversation import Json
from gemma4_ft.encode import store, tree
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.keys import DEFAULT_SEED, Keys
from gemma4_ft.encode.store import TableWriter, read_manifest, write_manifest
from gemma4_ft.errors import UsageError, nearest
from gemma4_ft.files import atomic, named
from gemma4_ft.findings import Code, Notes, RecordStopped
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.pipeline.choosing import Chooser, Fate
from gemma4_ft.pipeline.job import Job
from gemma4_ft.pipeline.kinds import KINDS, LINE_KINDS, OWN_COLUMNS, TABLE_KINDS, json_lines
from gemma4_ft.pipeline.rejects import Rejects, rejected_path
from gemma4_ft.pipeline.stream import process
from gemma4_ft.pipeline.summary import InvalidData, Summary
from gemma4_ft.read import ReadOptions, Record, check_sources, decode_record, source_files
from gemma4_ft.version import VERSION

MISSING_GROUP = Code("missing-group", "error", "Give every record this column, or leave eval_group out.")

_KEPT_COLUMN = "records with the column {!r}"


@dataclass
class Converted(Summary):
    """Also tells where the rejected records and the held-out side were written, if there are any."""

    rejected_file: Path | None = None
    held_out_output: Path | None = None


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
    dedupe: bool = False,
    sample: int | None = None,
    keep: Sequence[str] | str = (),
    split: float | None = None,
    seed: int = DEFAULT_SEED,
    group_by: str | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Converted:
    """Write `data` to `output` as the kind `to`.

    Any error raises `InvalidData` and writes nothing, unless `skip_invalid` sends such records to a file of their own.
    `dedupe` leaves out exact repeats, `sample` draws so many records, `keep` copies columns, and `split` writes that
    share to a second output, by the trainer's rule. Rows with one value of the column `group_by` stay on one side,
    in that split or in the trainer's split of a `tree`.
    """
    keep = [keep] if isinstance(keep, str) else list(dict.fromkeys(keep))
    options = (options or FormatOptions()).settled("both" if to == "tree" else "keep")
    _check_request(model, to, options, sample, keep, split)
    targets = [Path(output)] if split is None else [Path(output), _held_out_path(Path(output), to)]
    for target in targets:
        _check_output(target, data, to, overwrite)
    reading = replace(reading or ReadOptions(), kept=tuple(keep))
    job = Job(model, options, reading, tokenize=to in TABLE_KINDS)
    summary = Converted(examples=20)
    for finding in check_sources(data):
        summary.add_finding(finding)
    if summary.errors:
        raise InvalidData("Nothing was written.", summary)

    chooses = dedupe or sample is not None or split is not None
    converter = _Converter(job, to, keep, group_by if to == "tree" or split else None, chooses)
    with ExitStack() as stack:
        outputs = [_Output(target, to, keep, stack) for target in targets]
        rejects, chooser = Rejects(targets[0], stack), None
        if chooses:
            spool = stack.enter_context(TemporaryFile(dir=outputs[0].path.parent))
            chooser = Chooser(dedupe, sample, split, seed, spool)
        for outcome in stack.enter_context(closing(process(data, converter, workers, progress))):
            summary.add(outcome)
            if outcome.status == "rejected" and skip_invalid:
                rejects.add(outcome)
            elif outcome.value and (skip_invalid or not summary.errors):
                rows, keys, group = outcome.value
                if chooser and keys:
                    chooser.add((rows, outcome.notes.counts), keys, group)
                else:
                    outputs[0].writer.write(rows)
        _check_result(summary, skip_invalid, keep)
        if chooser:
            _write_chosen(chooser, outputs, summary)
        rejects.finish()
        for each in outputs:
            each.writer.close()  # before any output gets its name, since this may find the disk full
            if to in TABLE_KINDS:
                _write_manifest(each, to, job, summary, converter.group_by)
    rejects.remove_outdated()
    summary.rejected_file, summary.held_out_output = rejects.path, targets[1] if split else None
    return summary


class _Converted(NamedTuple):
    """One record: what to write, and what a `Chooser` needs."""

    rows: Any
    keys: Keys | None
    group: str | None


@dataclass
class _Converter:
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
            notes.counts[_KEPT_COLUMN.format(name)] += kept[name] is not None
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


class _Output:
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


def _write_chosen(chooser: Chooser, outputs: list[_Output], summary: Summary) -> None:
    fates: Counter[Fate] = Counter()
    for fate, (rows, counts) in chooser.replay():
        fates[fate] += 1
        if fate in (Fate.REPEAT, Fate.NOT_SAMPLED):
            summary.counts.subtract(counts)
            summary.statuses.update(kept=-1, dropped=1)
            continue
        outputs[fate].writer.write(rows)
        if chooser.split is not None:
            outputs[1 - fate].elsewhere.update(counts)
            outputs[1 - fate].records_elsewhere += 1
    summary.counts["repeats left out"] = fates[Fate.REPEAT]
    summary.counts["records outside the sample"] = fates[Fate.NOT_SAMPLED]
    summary.counts["records held out"] = fates[Fate.HELD_OUT]
    summary.counts = +summary.counts  # without those that are 0


def _held_out_path(output: Path, kind: str) -> Path:
    """`out.eval.jsonl` beside `out.jsonl`, and `out.eval` beside the folder `out`."""
    if kind in LINE_KINDS:
        return output.with_name(f"{output.stem}.eval{output.suffix}")
    folder = output if output.name else output.resolve()
    return folder.with_name(f"{folder.name}.eval")


def _check_request(
    model: Any, kind: str, options: FormatOptions, sample: int | None, keep: list[str], split: float | None
) -> None:
    if kind not in KINDS:
        raise UsageError(f"There is no output kind {kind!r}. {nearest(kind, KINDS)}")
    if model is None and kind not in ("messages", "gemma3"):
        raise UsageError(f"--to {kind} depends on the model. Add --model, for instance google/gemma-4-E2B-it.")
    if options.call_text == "both" and kind != "tree":
        raise UsageError(f"--call-text both needs half weights, which --to {kind} cannot hold. Use keep or drop.")
    if sample is not None and sample < 1:
        raise UsageError(f"--sample cannot be {sample}. Give the number of records to draw.")
    if split is not None and not 0 < split < 1:
        raise UsageError(f"--split cannot be {split}. Give the share to hold out, such as 0.05.")
    if keep and kind == "tree":
        raise UsageError("A tree has no room for other columns. Leave --keep out; --group-by keeps one for the split.")
    if taken := [name for name in keep if name in OWN_COLUMNS.get(kind, ())]:
        raise UsageError(f"--to {kind} writes a column {taken[0]!r} of its own, so --keep cannot copy that one.")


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


def _check_result(summary: Summary, skip_invalid: bool, keep: list[str]) -> None:
    if summary.end_source():
        raise InvalidData("Nothing was written.", summary)
    if not summary.kept:
        reason = f"None of the {summary.records:,} records can be used" if summary.records else "There are no records"
        raise InvalidData(f"{reason}, so nothing was written. Check the data and the options.", summary)
    if summary.errors and not skip_invalid:
        raise InvalidData(
            f"{summary.statuses['rejected']:,} of {summary.records:,} records have errors, so nothing was written."
            " Mend them, or pass --skip-invalid (in a recipe: skip_invalid=true) to use the rest.",
            summary,
        )
    for name in keep:
        if not summary.counts[_KEPT_COLUMN.format(name)]:
            raise UsageError(f"No record has the column {name!r}, so nothing was written. Check --keep.")


def _write_manifest(output: _Output, kind: str, job: Job, summary: Summary, group_by: str | None) -> None:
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
