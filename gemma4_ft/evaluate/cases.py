"""The steps to evaluate: each one's prompt as a server would build it, and what the data says comes next."""

__lazy_modules__ = ["gemma4_ft.recipe.run_data"]

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from typing import Any

from gemma4_ft.conversation import Conversation, Json, Model
from gemma4_ft.encode.masks import MarkedStep
from gemma4_ft.encode.requests import Request, repeated_steps
from gemma4_ft.encode.store import token_keys
from gemma4_ft.encode.tree import build_tree
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.evaluate.rows import Attempt, Row, attempts, held_out_attempts, numbered_records
from gemma4_ft.format.control import THOUGHT_OPEN
from gemma4_ft.format.render import Style, render_prompt, render_steps
from gemma4_ft.model.served import Served, serving_style
from gemma4_ft.pipeline.job import Job
from gemma4_ft.pipeline.media import has_media
from gemma4_ft.pipeline.summary import InvalidData, Summary
from gemma4_ft.read import ReadOptions
from gemma4_ft.recipe.run import TrainedSteps
from gemma4_ft.recipe.run_data import steps_trained_by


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
    trained_lengths: frozenset[int] = frozenset()
    """Those of its prompts, if training gave it two."""

    def differs_from(self, prompt_tokens: int | None) -> bool | None:
        """Whether a server that counts so many tokens gives the step a prompt that training did not."""
        if prompt_tokens is None:
            return None
        return prompt_tokens not in {len(self.prompt), *self.trained_lengths}


@dataclass
class Cases:
    """`trained` holds each conversation's steps as training sees them, for the loss."""

    steps: list[Case] = field(default_factory=list)
    trained: list[list[MarkedStep]] = field(default_factory=list)
    summary: Summary = field(default_factory=lambda: Summary(examples=20))
    with_media: int = 0
    trained_on: int = 0
    """Steps that are left out because the model was trained on them."""
    training_unknown: bool = False


def load_cases(
    served: Served,
    data: Any = None,
    reading: ReadOptions | None = None,
    changes: dict[str, Json] | None = None,
    limit: int | None = None,
    skip_invalid: bool = False,
    include_trained: bool = False,
) -> Cases:
    """Without `data`, the rows that the run held out. `changes` overrule the run's format options."""
    cases, changes = Cases(), changes or {}
    if data is not None:
        options = replace(served.options, **changes)
        found = attempts(Job(served.checkpoint, options, reading), numbered_records(data))
    elif reading and reading != ReadOptions():
        raise UsageError("--where and --map choose from DATA. Name the data, or leave them out.")
    else:
        found = held_out_attempts(served, changes)
    trained = None
    if served.run and not include_trained:
        trained = _steps_trained(served)
        cases.training_unknown = trained is None
    rows = _unseen_rows(cases, found, trained, limit)
    repeats = repeated_steps(Request(row.keys.steps, row.keys.last_step) for row, _ in rows)
    for (row, seen), repeated in zip(rows, repeats, strict=True):
        steps = list(zip(row.prepared.steps, seen, repeated, strict=True))
        cases.trained_on += len({step.number for step, is_seen, is_repeat in steps if is_seen and not is_repeat})
        _add(cases, row, {step.number for step, is_seen, is_repeat in steps if not (is_seen or is_repeat)})
    if cases.summary.errors and not skip_invalid:
        raise InvalidData("Nothing was evaluated. Mend the records, or pass --skip-invalid.", cases.summary)
    if not cases.steps and cases.trained_on:
        raise Gemma4Error(
            f"The model was trained on all {cases.trained_on:,} steps, so its scores would flatter."
            " Name other data, or pass --include-trained."
        )
    if not cases.steps and cases.with_media:
        raise Gemma4Error("Every record has images or audio, and eval scores text only. Name data without media.")
    if not cases.steps:
        raise InvalidData("There is no step to evaluate. Check the data and the options.", cases.summary)
    return cases


def _steps_trained(served: Served) -> TrainedSteps | None:
    assert served.run is not None
    return served.run.trained_steps or steps_trained_by(served.run, served.checkpoint)  # the latter is slow to import


def _unseen_rows(
    cases: Cases, found: Iterable[Attempt], trained: TrainedSteps | None, limit: int | None
) -> list[tuple[Row, list[bool]]]:
    """The rows without media, until `limit` of them have a step to score, and which of their steps were trained."""
    rows, scored = [], 0
    for outcome in found:
        if scored == limit:
            break
        cases.summary.add(outcome)
        if (row := outcome.value) is None:
            continue
        if has_media(row.prepared.conversation):
            cases.with_media += 1
            continue
        seen = _seen(row, trained)
        rows.append((row, seen))
        scored += not all(seen)
    return rows


def _seen(row: Row, trained: TrainedSteps | None) -> list[bool]:
    steps = row.prepared.steps
    if trained is None:
        return [False] * len(steps)
    seen = trained.has([step.key for step in row.keys.steps])
    if trained.by_tokens:
        seen |= trained.has([step.key for step in token_keys(build_tree(steps)).steps])
    numbers = {step.number for step, is_seen in zip(steps, seen, strict=True) if is_seen}  # in either context
    return [step.number in numbers for step in steps]


def _add(cases: Cases, row: Row, scored: set[int]) -> None:
    """`scored` numbers the model messages to evaluate. The others stay as context."""
    if not scored:
        return
    cases.steps += _steps(row, scored, len(cases.trained))
    cases.trained.append([step if step.number in scored else _as_context(step) for step in row.prepared.steps])


def _as_context(step: MarkedStep) -> MarkedStep:
    return replace(step, trained=[False] * len(step.trained), completion_spans=0)


def _steps(row: Row, scored: set[int], conversation_number: int) -> Iterator[Case]:
    """A step without a thought gets no empty channel here, since no server knows that none is coming."""
    assert row.job.tokenizer is not None
    conversation, style = row.prepared.conversation, serving_style(row.prepared.style)
    ids, expected_steps = cache(row.job.tokenizer.ids), conversation.steps
    for number, step in enumerate(render_steps(conversation, style)):
        if number not in scored:
            continue
        before = Conversation(conversation.messages[: step.message], conversation.tools)
        spans = render_prompt(before, style)
        contexts = [each.size.prompt for each in row.prepared.steps if each.number == number]
        yield Case(
            conversation_number,
            f"{row.place}, step {number + 1}",
            before,
            style,
            prompt=list(chain.from_iterable(ids(span.text) for span in spans)),
            thought_opened=spans[-1].text == THOUGHT_OPEN,
            expected=expected_steps[number],
            expected_tokens=sum(len(ids(span.text)) for span in step.completion),
            trained_lengths=frozenset(contexts if len(contexts) > 1 else ()),
        )
