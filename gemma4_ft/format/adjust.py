"""The options that change a conversation before it is rendered. Whatever they remove is counted."""

import json
from dataclasses import replace

import msgspec

from gemma4_ft.conversation import Conversation, Json, Model, System, Tool, User
from gemma4_ft.findings import Notes
from gemma4_ft.format.options import FormatOptions


def adjust(conversation: Conversation, options: FormatOptions, tools: list[Tool], notes: Notes) -> Conversation:
    """A copy with the options applied. `tools` are the declarations for a conversation that has none."""
    messages = list(conversation.messages)
    if options.system:
        if messages and isinstance(first := messages[0], System):
            messages[0] = replace(first, text=f"{options.system.strip()}\n\n{first.text.strip()}".strip())
        else:
            messages.insert(0, System(options.system.strip()))
    if options.thinking == "off" and messages and isinstance(first := messages[0], System) and first.thinking:
        messages[0] = replace(first, thinking=False)
    first_trained = 0
    if options.last_turn_only:
        first_trained = max((index for index, message in enumerate(messages) if isinstance(message, User)), default=0)
    for index, message in enumerate(messages):
        if isinstance(message, Model):
            step = _adjust_step(message, options, notes)
            messages[index] = replace(step, trained=False) if index < first_trained else step
    return Conversation(messages, conversation.tools or tools)


def _adjust_step(step: Model, options: FormatOptions, notes: Notes) -> Model:
    if options.thinking == "off" and step.thought:
        notes.counts["thoughts removed"] += 1
        step = replace(step, thought="")
    if options.call_text == "drop" and step.calls and step.text.strip():
        notes.counts["texts beside calls removed"] += 1
        step = replace(step, text="")
    if options.results != "keep" and step.results:
        convert = _as_object if options.results == "objects" else as_string
        step = replace(step, results=[replace(result, value=convert(result.value)) for result in step.results])
    return step


def as_string(value: Json) -> str:
    """A result as a client of an OpenAI-style server would pass it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_object(value: Json) -> Json:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError):
            pass
    return value
