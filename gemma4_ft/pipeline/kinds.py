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
    conversation = _without_dropped_steps(prepared.unopened or prepared.conversation, prepared)
    messages = conversation.messages
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if isinstance(message, Model) and has_structured_results(message):
            if any(result.media for result in message.results):
                raise RecordStopped(UNREPRESENTABLE, "A structured result cannot hold media. Try --results strings.")
            if message.text and not isinstance(following, Model):
                problem = "Text beside a call would be read as the answer to its results. Try --results strings."
                raise RecordStopped(UNREPRESENTABLE, problem)
    yield clean_record(conversation, spell_thinking=True)


def _text(number: int, prepared: Prepared, notes: Notes) -> Iterator[Json]:
    conversation, style = _without_dropped_steps(prepared.conversation, prepared), prepared.style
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
    conversation = _without_dropped_steps(prepared.conversation, prepared)
    _refuse_weights(conversation)
    text = render_gemma3(conversation)
    _refuse_spelling(text.removeprefix("<bos>"))
    yield {"text": text}


def _without_dropped_steps(conversation: Conversation, prepared: Prepared) -> Conversation:
    """After `--overlong drop`, it ends with its last kept step. One dropped before that is history, switched off."""
    if len(prepared.steps) == sum(step.trained for step in conversation.steps):
        return conversation
    places = [index for index, message in enumerate(conversation.messages) if isinstance(message, Model)]
    kept = [places[step.number] for step in prepared.steps]
    messages = conversation.messages[: kept[-1]]
    for index in set(places).difference(kept):
        if index < kept[-1]:
            messages[index] = replace(messages[index], trained=False)
    last = replace(conversation.steps[prepared.steps[-1].number], results=[])
    return Conversation([*messages, last], conversation.tools)


def _refuse_weights(conversation: Conversation) -> None:
    if not all(step.trained for step in conversation.steps):
        raise RecordStopped(
            UNREPRESENTABLE, "A model message is switched off or over-long, and plain text would train it."
        )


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
OWN_COLUMNS = {
    "tokens": ("record", "input_ids", "labels", "images", "audios"),
    "steps": ("record", "prompt", "completion"),
    "messages": ("messages", "tools"),
    "text": ("text",),
    "gemma3": ("text",),
}


def json_lines(values: Iterable[Json]) -> bytes:
    return "".join([json.dumps(value, ensure_ascii=False, default=str) + "\n" for value in values]).encode(
        errors="backslashreplace"
    )
