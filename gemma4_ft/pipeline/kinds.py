"""The kinds of output that are lines of JSON. Each refuses a record that it cannot represent."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from gemma4_ft.conversation import Conversation, Json, Model
from gemma4_ft.encode.masks import step_texts
from gemma4_ft.findings import Notes, RecordStopped
from gemma4_ft.format.clean import clean_record, has_structured_results
from gemma4_ft.format.control import SPELLED
from gemma4_ft.format.gemma3 import UNREPRESENTABLE, render_gemma3
from gemma4_ft.format.options import Author
from gemma4_ft.format.render import Span, render_whole, text_of
from gemma4_ft.pipeline.job import Prepared


def _steps(number: int, prepared: Prepared, notes: Notes) -> Iterator[Json]:
    for step in prepared.steps:
        _refuse_spelled_controls(step.spans)
        if placeholders := sum(span.media is not None for span in step.spans):
            notes.counts["images and audio clips written as bare placeholders"] += placeholders
    for prompt, completion in step_texts(prepared.steps):
        yield {"record": number, "prompt": prompt, "completion": completion}


def _messages(number: int, prepared: Prepared, notes: Notes) -> Iterator[Json]:
    messages = prepared.conversation.messages
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if isinstance(message, Model) and has_structured_results(message):
            if any(result.media for result in message.results):
                raise RecordStopped(UNREPRESENTABLE, "A structured result cannot hold media. Try --results strings.")
            if message.text and not isinstance(following, Model):
                problem = "Text beside a call would be read as the answer to its results. Try --results strings."
                raise RecordStopped(UNREPRESENTABLE, problem)
    yield clean_record(prepared.unopened or prepared.conversation)


def _text(number: int, prepared: Prepared, notes: Notes) -> Iterator[Json]:
    conversation, style = prepared.conversation, prepared.style
    _refuse_weights(conversation)
    spans = render_whole(conversation, replace(style, every_turn=style.empty_thought))
    _refuse_spelled_controls(spans)
    if any(span.media for span in spans):
        raise RecordStopped(UNREPRESENTABLE, "The record has media, which this text cannot hold.")
    shown = {span.message for span in spans if span.author is Author.THOUGHT}
    if lost := sum(bool(step.thought) for step in conversation.steps) - len(shown):
        notes.counts["thoughts of earlier turns lost"] += lost
    yield {"text": text_of(spans)}


def _gemma3(number: int, prepared: Prepared, notes: Notes) -> Iterator[Json]:
    _refuse_weights(prepared.conversation)
    text = render_gemma3(prepared.conversation)
    _refuse_spelling(text.removeprefix("<bos>"))
    yield {"text": text}


def _refuse_weights(conversation: Conversation) -> None:
    if not all(step.trained for step in conversation.steps):
        raise RecordStopped(UNREPRESENTABLE, "A model message is switched off, and plain text would train it.")


def _refuse_spelled_controls(spans: Iterable[Span]) -> None:
    _refuse_spelling("".join([span.text for span in spans]))


def _refuse_spelling(marked: str) -> None:
    if found := SPELLED.search(marked):
        raise RecordStopped(UNREPRESENTABLE, f"The data spells {found[0]}, which in plain text would be the token.")


LINE_KINDS: dict[str, Callable[[int, Prepared, Notes], Iterator[Json]]] = {
    "steps": _steps,
    "messages": _messages,
    "text": _text,
    "gemma3": _gemma3,
}
TABLE_KINDS = ("tokens", "tree")
KINDS = (*TABLE_KINDS, *LINE_KINDS)


def json_lines(values: Iterable[Json]) -> bytes:
    return "".join([json.dumps(value, ensure_ascii=False) + "\n" for value in values]).encode()
