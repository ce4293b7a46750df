"""Validate a dataset: run the code that `convert` runs, keep the findings, and check the set as a whole."""

__lazy_modules__ = ["gemma4_ft.encode.store"]

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from gemma4_ft.conversation import Json
from gemma4_ft.encode.store import read_manifest
from gemma4_ft.errors import UsageError
from gemma4_ft.findings import Code, Finding, Notes
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.pipeline.job import Job, Prepared
from gemma4_ft.pipeline.media import by_content
from gemma4_ft.pipeline.stream import Outcome, process
from gemma4_ft.pipeline.summary import Summary
from gemma4_ft.read import ReadOptions, Record, check_sources, decode_record, unused_scores
from gemma4_ft.validate.dataset import Repeats, Scores, fingerprint, prompt_fingerprint
from gemma4_ft.validate.tokens import Auditor, Row, is_tokenised

NO_RECORDS = Code("no-usable-records", "error", "Check the path, --where and --train-on.")


def validate_data(
    data: Any,
    model: str | Path | None = None,
    options: FormatOptions | None = None,
    reading: ReadOptions | None = None,
    *,
    eval_data: Any = None,
    examples: int | None = None,
    on_finding: Callable[[Finding], object] | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Summary:
    """Find every fault in one pass. Lengths are checked if there is a `model`.

    `eval_data` is checked too, and searched for inputs that `data` trains on. To keep memory flat, limit the
    `examples` of each code that the summary keeps, and take the findings from `on_finding` as they come.
    """
    summary = Summary(examples, on_finding=on_finding)
    checker = Checker(job_for(data, model, options, reading), overlap=eval_data is not None)
    with closing(Tally(summary)) as tally:
        for source, held_out in [(data, False), *([(eval_data, True)] if eval_data is not None else [])]:
            for outcome in process(source, checker, workers, progress):
                tally.add(outcome, held_out)
            tally.end_source(source)
        tally.finish()
    return summary


def job_for(data: Any, model: str | Path | None, options: FormatOptions | None, reading: ReadOptions | None) -> Job:
    """A `tokens` folder is held to the model and the options that it was made with, unless others are given."""
    folder = data[0] if isinstance(data, list | tuple) and len(data) == 1 else data
    if isinstance(folder, str | Path) and Path(folder).is_dir() and (manifest := read_manifest(Path(folder))):
        if manifest["kind"] != "tokens":
            raise UsageError(f"{folder} is the trainer's cache. Name the data that it was made from.")
        model = model or manifest["model"]
        if options in (None, FormatOptions()):
            options = FormatOptions(**manifest["format"] | {"tools": None})
    return Job(model, options, reading)


class Facts(NamedTuple):
    """What the checks of the whole set need of a record. `length` is its longest step, or 0 without a model."""

    content: int
    prompt: int | None
    length: int
    scores: Mapping[str, Json]


class Checker:
    """The work on one record, which may run in another process."""

    def __init__(self, job: Job, overlap: bool = False) -> None:
        self.job, self.overlap = job, overlap

    def __call__(self, number: int, record: Record, notes: Notes) -> Facts | None:
        data = decode_record(record)
        checked = self.check(number, data, notes)
        return self.facts(data, checked) if checked else None

    def check(self, number: int, data: Json, notes: Notes) -> Prepared | Row | None:
        if is_tokenised(data):
            notes.counts["tokenised rows audited"] += 1
            return self._auditor.audit(data, notes)
        prepared = self.job.check(data, notes)
        if notes.findings and notes.rejected:
            return None
        self.job.judge(prepared, notes)
        self.job.compare_sample(number, prepared)
        return prepared

    def facts(self, data: Json, checked: Prepared | Row) -> Facts:
        if isinstance(checked, Row):
            prompt = checked.ids[: checked.trained.index(True)] if True in checked.trained else checked.ids
            content = fingerprint((checked.ids, checked.trained))
            return Facts(content, fingerprint(prompt) if self.overlap else None, len(checked.ids), {})
        conversation = by_content(checked.conversation) if checked.unopened else checked.conversation
        return Facts(
            fingerprint(conversation),
            prompt_fingerprint(conversation) if self.overlap else None,
            max(step.size.length for step in checked.steps) if checked.steps else 0,
            unused_scores(data, self.job.reading),
        )

    @cached_property
    def _auditor(self) -> Auditor:
        if (tokenizer := self.job.tokenizer) is None:
            raise UsageError(
                "The data is already tokenised. Add --model, so that its tokenizer can say what the ids are."
            )
        vocabulary = tokenizer.size
        return Auditor(tokenizer.control_ids, tokenizer.ids, vocabulary, self.job.options, self.job.empty_thought)


class Tally:
    """Gathers outcomes in a summary, and adds the findings about the whole set."""

    def __init__(self, summary: Summary) -> None:
        self.summary, self._repeats, self._scores = summary, Repeats(), Scores()
        self._before = summary.statuses.copy()

    def add(self, outcome: Outcome[Any], held_out: bool = False) -> None:
        self.summary.add(outcome)
        if (facts := outcome.value) is None:
            return
        file, line = outcome.notes.file, outcome.notes.line
        self._repeats.add(facts.content, facts.prompt, held_out, file, line)
        if facts.length:
            self.summary.lengths.add(facts.length, file, line)
        if facts.scores and not held_out:
            self._scores.add(facts.scores, file, line)

    def end_source(self, source: Any) -> None:
        """`convert` refuses a source that leaves nothing, so that is an error even if no record has one."""
        for found in check_sources(source):
            self.summary.add_finding(found)
        self.summary.end_source()
        statuses, self._before = self.summary.statuses - self._before, self.summary.statuses.copy()
        if not (statuses["kept"] or statuses["rejected"]):
            first = source[0] if isinstance(source, list | tuple) and source else source
            problem = (
                f"None of the {statuses.total():,} records is left to use." if statuses else "There are no records."
            )
            name = str(first) if isinstance(first, str | Path) else "<data>"
            self.summary.add_finding(NO_RECORDS.at(name, 1, problem))

    def finish(self) -> None:
        for found in chain(self._repeats.findings(), self._scores.findings(), self.summary.lengths.findings()):
            self.summary.add_finding(found)

    def close(self) -> None:
        self._repeats.close()
