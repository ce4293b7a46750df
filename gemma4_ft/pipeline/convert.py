"""Convert a dataset: stream it through a job into a file or folder that appears whole or not at all."""

__lazy_modules__ = ["gemma4_ft.pipeline.choosing"]

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.keys import DEFAULT_SEED
from gemma4_ft.errors import UsageError, nearest
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.pipeline.choosing import Chooser, Fate
from gemma4_ft.pipeline.converter import KEPT_COLUMN, Converter
from gemma4_ft.pipeline.job import Job
from gemma4_ft.pipeline.kinds import KINDS, OWN_COLUMNS, TABLE_KINDS
from gemma4_ft.pipeline.outputs import Output, check_output, describe_output, held_out_path
from gemma4_ft.pipeline.rejects import Rejects
from gemma4_ft.pipeline.stream import process
from gemma4_ft.pipeline.summary import InvalidData, Summary
from gemma4_ft.read import ReadOptions, check_sources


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
    targets = [Path(output)] if split is None else [Path(output), held_out_path(Path(output), to)]
    for target in targets:
        check_output(target, data, to, overwrite)
    reading = replace(reading or ReadOptions(), kept=tuple(keep))
    job = Job(model, options, reading, tokenize=to in TABLE_KINDS)
    summary = Converted(examples=20)
    for finding in check_sources(data):
        summary.add_finding(finding)
    if summary.errors:
        raise InvalidData("Nothing was written.", summary)

    chooses = dedupe or sample is not None or split is not None
    converter = Converter(job, to, keep, group_by if to == "tree" or split else None, chooses)
    with ExitStack() as stack:
        outputs = [Output(target, to, keep, stack) for target in targets]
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
                describe_output(each, to, job, summary, converter.group_by)
    rejects.remove_outdated()
    summary.rejected_file, summary.held_out_output = rejects.path, targets[1] if split else None
    return summary


def _write_chosen(chooser: Chooser, outputs: list[Output], summary: Summary) -> None:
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
        if not summary.counts[KEPT_COLUMN.format(name)]:
            raise UsageError(f"No record has the column {name!r}, so nothing was written. Check --keep.")
