"""The steps to evaluate: each one's prompt as a server would build it, and what the data says comes next."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from gemma4_ft.conversation import Conversation, Json, Model
from gemma4_ft.encode.masks import ID_BYTES, MarkedStep
from gemma4_ft.encode.store import read_manifest
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.findings import Notes
from gemma4_ft.format.control import THOUGHT_OPEN
from gemma4_ft.format.render import Style, render_prompt, render_steps
from gemma4_ft.model.served import Served, serving_style
from gemma4_ft.pipeline.job import Job, Prepared
from gemma4_ft.pipeline.media import has_media
from gemma4_ft.pipeline.stream import Outcome, attempt
from gemma4_ft.pipeline.summary import InvalidData, Summary
from gemma4_ft.read import ReadOptions, Record, decode_record, read_records

Numbered = tuple[int, Record]
Attempt = tuple[Record, Outcome[Prepared]]


@dataclass(frozen=True, slots=True)
class Case:
    """One step. `before` is the conversation up to it, and `conversation` numbers the conversation that it is from."""

    conversation: int
    place: str
    before: Conversation
    style: Style
    prompt: list[int]
    thought_opened: bool
    expected: Model
    expected_tokens: int


@dataclass
class Cases:
    """`trained` holds each conversation's steps as training sees them, for the loss."""

    steps: list[Case] = field(default_factory=list)
    trained: list[list[MarkedStep]] = field(default_factory=list)
    summary: Summary = field(default_factory=lambda: Summary(examples=20))
    with_media: int = 0


def load_cases(
    served: Served,
    data: Any = None,
    reading: ReadOptions | None = None,
    changes: dict[str, Json] | None = None,
    limit: int | None = None,
    skip_invalid: bool = False,
) -> Cases:
    """Without `data`, the rows that the run held out. `changes` overrule the run's format options."""
    cases, changes = Cases(), changes or {}
    if data is not None:
        job = Job(served.checkpoint, replace(served.options, **changes), reading)
        _add(cases, job, _outcomes(job, _records(data)), limit)
    elif reading and reading != ReadOptions():
        raise UsageError("--where and --map choose from DATA. Name the data, or leave them out.")
    else:
        _add_held_out(cases, served, changes, limit)
    if cases.summary.errors and not skip_invalid:
        raise InvalidData("Nothing was evaluated. Mend the records, or pass --skip-invalid.", cases.summary)
    if not cases.steps and cases.with_media:
        raise Gemma4Error("Every record has images or audio, and eval scores text only. Name data without media.")
    if not cases.steps:
        raise InvalidData("There is no step to evaluate. Check the data and the options.", cases.summary)
    return cases


def _add_held_out(cases: Cases, served: Served, changes: dict[str, Json], limit: int | None) -> None:
    recipe, parts = served.recipe, served.run.record["eval_data"]
    if not parts:
        raise UsageError(f"{served.run.folder} held no data out. Name the data: gemma4-ft eval RUN DATA")
    sources = iter(recipe.eval_data if isinstance(recipe.eval_data, list) else recipe.data)
    for part in parts:
        source, wanted = next(each for each in sources if each.path == part["name"]), set(part["records"])
        options, reading = served.run.options_of(part), ReadOptions(tuple(source.where), source.map)
        records = [pair for pair in _records(served.run.locate(source.path)) if pair[0] in wanted]
        job = Job(served.checkpoint, options, reading)
        outcomes: Iterable[Attempt] = list(_outcomes(job, records))
        if _has_changed(job, outcomes, part["trained_tokens"]):
            raise Gemma4Error(
                f"{source.path} has changed since training, so the held-out rows are no longer known."
                " Restore it, or name the data: gemma4-ft eval RUN DATA"
            )
        if changes:
            job = Job(served.checkpoint, replace(options, **changes), reading)
            outcomes = _outcomes(job, records)
        _add(cases, job, outcomes, limit)


def _has_changed(job: Job, outcomes: Iterable[Attempt], trained_tokens: dict[str, int]) -> bool:
    """All held-out rows count, under the options of training, whatever part of them is then evaluated."""
    kept = [outcome.value for _, outcome in outcomes if outcome.value]
    if job.options.overlong == "drop" and any(has_media(each.conversation) for each in kept):
        return False  # which steps were dropped depends on the media, which is not opened here
    return _trained_tokens([each.steps for each in kept]) != trained_tokens


def _records(data: Any) -> Iterator[Numbered]:
    if isinstance(data, str | PathLike) and read_manifest(Path(data)):
        raise UsageError(f"{data} is converted data, which has no messages. Name raw data: gemma4-ft eval RUN DATA")
    return enumerate(read_records(data))


def _add(cases: Cases, job: Job, outcomes: Iterable[Attempt], limit: int | None) -> None:
    for record, outcome in outcomes:
        if len(cases.trained) == limit:
            return
        cases.summary.add(outcome)
        if outcome.value and has_media(outcome.value.conversation):
            cases.with_media += 1
        elif outcome.value:
            cases.steps += _steps(job, outcome.value, len(cases.trained), f"{record.file}:{record.line}")
            cases.trained.append(outcome.value.steps)


def _outcomes(job: Job, records: Iterable[Numbered]) -> Iterator[Attempt]:
    reader = Job(job.checkpoint, replace(job.options, max_length=None), job.reading, tokenize=False)  # opens no media

    def prepare(number: int, record: Record, notes: Notes) -> Prepared | None:
        prepared = reader.check(decode_record(record), notes)
        if notes.rejected:
            return None
        job.render(prepared, notes)
        return prepared

    return ((record, attempt(prepare, number, record)) for number, record in records)


def _steps(job: Job, prepared: Prepared, number: int, place: str) -> Iterator[Case]:
    """A step without a thought gets no empty channel here, since no server knows that none is coming."""
    assert job.tokenizer is not None
    conversation, style, ids = prepared.conversation, serving_style(prepared.style), cache(job.tokenizer.ids)
    for count, (expected, step) in enumerate(
        zip(conversation.steps, render_steps(conversation, style), strict=True), 1
    ):
        if not expected.trained:
            continue
        before = Conversation(conversation.messages[: step.message], conversation.tools)
        spans = render_prompt(before, style)
        prompt = list(chain.from_iterable(ids(span.text) for span in spans))
        length = sum(len(ids(span.text)) for span in step.completion)
        if len(prompt) + length <= job.max_length:
            opened = spans[-1].text == THOUGHT_OPEN
            yield Case(number, f"{place}, step {count}", before, style, prompt, opened, expected, length)


def _trained_tokens(conversations: list[list[MarkedStep]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for step in chain.from_iterable(conversations):
        for span, trained, ids in zip(step.spans, step.trained, step.ids, strict=True):
            counts[span.author.name.lower()] += trained * len(ids) // ID_BYTES
    return +counts
