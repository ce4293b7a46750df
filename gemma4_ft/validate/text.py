"""Text that spells a token or a tag."""

import re
from collections.abc import Iterator

from msgspec.json import encode

from gemma4_ft.conversation import Json, Message, Model, System, User
from gemma4_ft.findings import Code, Notes
from gemma4_ft.format.control import SPELLED
from gemma4_ft.format.gemma3 import GEMMA3_TOKEN
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.validate.places import Fault, short, strings

CONTROL_IN_INPUT = Code("control-text-in-input", "warning", "Remove the spelling, here and in what the server is sent.")
CONTROL_IN_OUTPUT = Code(
    "control-text-in-output", "error", "Remove it, or pass --control-text literal if the characters are meant."
)
STRAY_THINK_TAG = Code("stray-think-tag", "warning", "Put the thought first or in reasoning_content, without the tag.")
FOREIGN_TOKEN = Code("foreign-token", "warning", "Remove it, and give each turn as a message of its own.")

_THINK_TAG = re.compile("</?think(?:ing)?>")
_FOREIGN = re.compile(
    rf"{GEMMA3_TOKEN.pattern}|<\|(?:im_start|im_end|endoftext|eot_id|start_header_id|end_header_id|begin_of_text)\|>"
)
_SUSPECT_TEXT = re.compile("|".join([SPELLED.pattern, _THINK_TAG.pattern, _FOREIGN.pattern]))
# JSON writes the quote token with a backslash.
_SUSPECT = re.compile(rf'{_SUSPECT_TEXT.pattern}|<\|\\"\|>'.encode())


def check_text(messages: list[Message], options: FormatOptions, notes: Notes) -> None:
    if not any(map(_may_have_fault, messages)):
        return
    for place, value, by_model in _places(messages):
        text = "\n".join(strings(value))
        for code, message in _output_faults(place, text) if by_model else input_faults(place, text):
            if code is CONTROL_IN_INPUT or (code is CONTROL_IN_OUTPUT and options.control_text == "literal"):
                notes.counts["control-token spellings kept as text"] += len(SPELLED.findall(text))
                if by_model:
                    continue
            notes.add(code, message)


def _may_have_fault(message: Message) -> bool:
    """A quick test that spares nearly all records the walk. Text is searched in place, as encoding it costs more."""
    if not isinstance(message, Model):
        content = message.text if isinstance(message, System) else message.content
        return not isinstance(content, str) or ("<" in content and _SUSPECT_TEXT.search(content) is not None)
    for text in (message.text, message.thought, message.summary):
        if "<" in text and _SUSPECT_TEXT.search(text):
            return True
    return bool(message.calls) and is_suspect(encode((message.calls, message.results)))


def is_suspect(json: bytes) -> bool:
    """False if no string in this JSON can have a fault."""
    return b"<" in json and _SUSPECT.search(json) is not None


def input_faults(place: str, text: str) -> Iterator[Fault]:
    if found := SPELLED.search(text):
        consequence = "It is trained as ordinary characters, but a server will take it for the control token."
        yield CONTROL_IN_INPUT, f"{place} spells {found[0]}. {consequence}"
    if found := _FOREIGN.search(text):
        yield FOREIGN_TOKEN, f"{place} has {found[0]}, a token of another format. Gemma 4 reads it as plain text."


def _output_faults(place: str, text: str) -> Iterator[Fault]:
    if found := SPELLED.search(text):
        yield CONTROL_IN_OUTPUT, f"{place} spells {found[0]}, which could mean the token or its characters."
    if found := _THINK_TAG.search(text):
        yield STRAY_THINK_TAG, f"{place} has a stray {found[0]}. The model would learn to write the tag as text."
    if found := _FOREIGN.search(text):
        yield FOREIGN_TOKEN, f"{place} has {found[0]}, a token of another format. The model would learn to spell it."


def _places(messages: list[Message]) -> Iterator[tuple[str, Json, bool]]:
    """The name and content of each piece of a conversation, and whether the model writes it."""
    users = steps = 0
    for index, message in enumerate(messages):
        if isinstance(message, System):
            yield "A later system message" if index else "The system prompt", message.text, False
        elif isinstance(message, User):
            users += 1
            yield f"User message {users}", message.parts, False
        else:
            steps += 1
            yield f"The thought of step {steps}", message.thought, True
            yield f"The text of step {steps}", message.text, True
            yield f"The thought summary of step {steps}", message.summary, True
            for call in message.calls:
                yield f"The call of {short(call.name)!r} in step {steps}", (call.name, call.arguments), True
            for result in message.results:
                yield f"The result of {short(result.name)!r} in step {steps}", (result.name, result.value), False
