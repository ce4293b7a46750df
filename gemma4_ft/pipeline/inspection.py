"""What the model sees of single records, and figures about a whole dataset."""

from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from gemma4_ft.encode.masks import ID_BYTES, MarkedStep, StepSize
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.findings import Finding, Notes
from gemma4_ft.format.options import Author, FormatOptions
from gemma4_ft.format.render import Span
from gemma4_ft.pipeline.job import Job, Prepared
from gemma4_ft.pipeline.stream import Outcome, attempt, process
from gemma4_ft.pipeline.summary import Summary
from gemma4_ft.pipeline.validation import Checker, Facts, Tally, job_for
from gemma4_ft.read import ReadOptions, Record, decode_record, read_records
from gemma4_ft.validate.lengths import Lengths
from gemma4_ft.validate.tokens import Row, is_tokenised

_FIRST_SHOWN, _EXAMPLES, _MOST_SHOWN = 12, 3, 100
_MOST_TOOLS, _MOST_REMEMBERED = 5000, 100_000


@dataclass
class RecordView:
    """`number` counts from 0 in input order. A tokenised row is one step whose spans have no known author."""

    number: int
    record: Record
    status: str
    findings: list[Finding]
    steps: list[MarkedStep]
    tokenised: bool = False

    def source(self, limit: int) -> str:
        """The start of the record as it was read."""
        raw = self.record.raw
        return raw[:limit].decode(errors="replace") if isinstance(raw, bytes) else str(raw)[:limit]


@dataclass
class Inspection:
    """Sizes are in `unit`: tokens with a model, else characters. `volume` counts shared prefixes once."""

    setting: str
    unit: str
    summary: Summary
    lengths: Lengths = field(default_factory=Lengths)
    volume: Counter[tuple[Author, bool]] = field(default_factory=Counter)
    called: Counter[str] = field(default_factory=Counter)
    declared: Counter[str] = field(default_factory=Counter)
    records: list[RecordView] = field(default_factory=list)


class _Figures(NamedTuple):
    length: int
    volume: Counter[tuple[Author, bool]]
    called: list[str]
    declared: list[str]


class Inspector:
    def __init__(
        self,
        data: Any,
        model: str | Path | None = None,
        options: FormatOptions | None = None,
        reading: ReadOptions | None = None,
    ) -> None:
        self.data = data
        self.job: Job = job_for(data, model, options, reading)
        self._checker = Checker(self.job)

    @property
    def setting(self) -> str:
        """A sentence on whose format is shown."""
        if self.job.checkpoint is not None:
            return f"Shown for {self.job.checkpoint.name}."
        return "No --model, so this assumes E2B or E4B. The larger sizes add an empty thought channel."

    def record(self, row: int | None = None, line: int | None = None) -> RecordView:
        """The record of that number or at that line, or else the first that `--where` lets through."""
        number = -1
        for number, record in enumerate(read_records(self.data)):
            if row in (None, number) and line in (None, record.line):
                view = self._view(number, record)
                if view.status != "filtered" or (row, line) != (None, None):
                    return view
        raise _not_found(row, line, number + 1)

    def dataset(
        self, row: int | None = None, line: int | None = None, workers: int | None = None, progress: bool = False
    ) -> Inspection:
        """One pass over all records. It keeps the one asked for, the first, the longest and examples of each fault."""
        result = Inspection(self.setting, "tokens" if self.job.tokenizer else "characters", Summary(_EXAMPLES))
        summary, chosen = result.summary, dict[int, Record]()
        asked = longest = None
        seen, copies = set[int](), 0
        with closing(Tally(summary)) as tally:
            for number, wrapped in enumerate(process(self.data, self._measure, workers, progress)):
                assert wrapped.value is not None
                record, outcome, figures = wrapped.value
                examples = len(summary.findings)
                tally.add(outcome)
                wanted = len(summary.findings) > examples or (figures and summary.kept <= _FIRST_SHOWN)
                if (
                    asked is None
                    and (row, line) != (None, None)
                    and row in (None, number)
                    and line in (None, record.line)
                ):
                    asked = number, record
                if figures and outcome.value:
                    longest = (number, record) if figures.length > result.lengths.longest else longest
                    _add_figures(result, figures, record)
                    # Duplicates are reported at the end, when the records are gone, so early ones are kept on sight.
                    if copies < _EXAMPLES and outcome.value.content in seen:
                        wanted, copies = True, copies + 1
                    elif len(seen) < _MOST_REMEMBERED:
                        seen.add(outcome.value.content)
                if wanted and len(chosen) < _MOST_SHOWN:
                    chosen[number] = record
            tally.end_source(self.data)
            tally.finish()
        if asked is None and (row, line) != (None, None):
            raise _not_found(row, line, summary.records)
        shown = dict([*([asked] if asked else []), *sorted((chosen | dict([longest] if longest else [])).items())])
        result.records = [self._view(number, record, summary) for number, record in shown.items()]
        return result

    def _view(self, number: int, record: Record, summary: Summary | None = None) -> RecordView:
        view = RecordView(number, record, "", [], [])

        def work(number: int, record: Record, notes: Notes) -> None:
            data = decode_record(record)
            view.tokenised = is_tokenised(data)
            # A record with errors is shown too, if it can be rendered: that is when people look.
            checked = self._checker.check(number, data, notes) or self.job.check(data, Notes(record.file))
            view.steps = self._steps(checked)

        outcome: Outcome[None] = attempt(work, number, record)
        here = [each for each in (summary.findings if summary else []) if (each.file, each.line) == record[:2]]
        return replace(view, status=outcome.status, findings=list(dict.fromkeys([*outcome.notes.findings, *here])))

    def _measure(self, number: int, record: Record, _: Notes) -> tuple[Record, Outcome[Facts], _Figures | None]:
        figures = None

        def work(number: int, record: Record, notes: Notes) -> Facts | None:
            nonlocal figures
            data = decode_record(record)
            if (checked := self._checker.check(number, data, notes)) is None:
                return None
            figures = _figures(checked, self._steps(checked))
            return self._checker.facts(data, checked)

        outcome = attempt(work, number, record)
        return record, outcome, figures

    def _steps(self, checked: Prepared | Row) -> list[MarkedStep]:
        if isinstance(checked, Prepared):
            if not checked.steps:
                self.job.render(checked, Notes())
            return checked.steps
        assert self.job.tokenizer is not None
        step = MarkedStep(0, [], [], 0, size=StepSize(0, 0, len(checked.ids)))
        for trained, run in groupby(zip(checked.ids, checked.trained, strict=True), lambda token: token[1]):
            ids = array("i", [number for number, _ in run])
            step.spans.append(Span(Author.ANSWER if trained else Author.HEADER, self.job.tokenizer.decode(ids)))
            step.trained.append(trained)
            step.ids.append(ids.tobytes())
        return [step]


def _figures(checked: Prepared | Row, steps: list[MarkedStep]) -> _Figures:
    volume, ends, longest = Counter[tuple[Author, bool]](), [0], 0
    for step in steps:
        del ends[step.shared + 1 :]
        for span, trained, size in zip(step.spans, step.trained, _sizes(step), strict=True):
            volume[span.author, trained] += size
            ends.append(ends[-1] + size)
        longest = max(longest, ends[-1])
    if isinstance(checked, Row):
        return _Figures(longest, volume, [], [])
    called = [call.name for step in checked.conversation.steps for call in step.calls]
    return _Figures(longest, volume, called, [tool["name"] for tool in checked.conversation.tools])


def _sizes(step: MarkedStep) -> Iterator[int]:
    return (len(ids) // ID_BYTES for ids in step.ids) if step.ids else (len(span.text) for span in step.spans)


def _add_figures(result: Inspection, figures: _Figures, record: Record) -> None:
    result.lengths.add(figures.length, record.file, record.line)
    result.volume.update(figures.volume)
    for counter, names in ((result.called, figures.called), (result.declared, figures.declared)):
        counter.update(name for name in names if name in counter or len(counter) < _MOST_TOOLS)


def _not_found(row: int | None, line: int | None, records: int) -> Gemma4Error:
    if not records or (row, line) == (None, None):
        return Gemma4Error("There is no record to show. Check the path and --where.")
    if line is not None:
        return UsageError(f"No record starts at line {line:,}. Give a line that a finding names, or use --row.")
    return UsageError(f"There is no row {row:,}. The rows run from 0 to {records - 1:,}.")
