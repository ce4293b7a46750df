"""Calls and results, against the declarations and against what servers can do."""

from gemma4_ft.conversation import Conversation, Json, Model
from gemma4_ft.findings import Code, Notes
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.read.draft import BAD_ARGUMENTS
from gemma4_ft.validate.arguments import argument_faults
from gemma4_ft.validate.declarations import (
    OLLAMA_DIFFERS,
    UNPARSABLE_KEY,
    UNPARSABLE_NAME,
    is_parsable_name,
    sorts_differently_with_case,
)
from gemma4_ft.validate.places import listed, numbered, short

UNDECLARED_TOOL = Code(
    "undeclared-tool", "warning", "Declare it in the record's tools; --tools FILE serves records that have none."
)
TEXT_BESIDE_CALL = Code(
    "text-beside-call",
    "warning",
    "gemma4-ft train covers both servers' prompts. For other trainers, pass --call-text drop.",
)
STRUCTURED_RESULT = Code(
    "structured-result", "warning", "Pass --results strings for such a server, or --results objects if yours differs."
)


def check_calls(conversation: Conversation, options: FormatOptions, notes: Notes) -> None:
    unread = bool(notes.findings) and any(finding.code == BAD_ARGUMENTS.name for finding in notes.findings)
    schemas = None
    number = 0
    undeclared: dict[str, None] = {}
    with_text, structured, rewritten = [], [], []
    for step in conversation.messages:
        if not isinstance(step, Model):
            continue
        number += 1
        if not step.calls:
            continue
        if schemas is None:
            schemas = {tool["name"]: tool.get("parameters") or {} for tool in conversation.tools}
        keys = _Keys()
        for call in step.calls:
            keys.visit(call.arguments)
            if call.name not in schemas:
                undeclared[call.name] = None
                continue
            if not call.arguments and unread:
                continue  # they could not be read, and that is already reported
            for code, fault in argument_faults(call.arguments, schemas[call.name]):
                notes.add(code, f"The call of {short(call.name)!r} in step {number} {fault}")
        if keys.unparsable:
            found = listed([repr(short(key)) for key in dict.fromkeys(keys.unparsable)])
            notes.add(
                UNPARSABLE_KEY, f"Step {number} has the key {found}. Keys are not quoted, so servers may drop it."
            )
        if keys.rewritten_by_ollama and step.results:
            rewritten.append(number)
        if step.text.strip():
            with_text.append(number)
        for result in step.results:
            if not isinstance(result.value, str):
                structured.append(number)
                break
    if undeclared:
        _report_undeclared(list(undeclared), notes)
    if with_text and options.call_text != "both":
        notes.add(
            TEXT_BESIDE_CALL,
            f"Text comes with the call of {numbered('step', with_text)}. The template moves it behind the result and"
            " closes the turn, so the next step is trained outside any turn.",
        )
    if structured and options.results == "keep":
        notes.add(
            STRUCTURED_RESULT,
            f"The result in {numbered('step', structured)} is not a string. OpenAI-style servers only pass strings,"
            " which the template writes differently.",
        )
    if rewritten:
        notes.add(
            OLLAMA_DIFFERS,
            f"Ollama feeds the call of {numbered('step', rewritten)} back changed: it sorts keys with case, and writes"
            " 1.0 as 1.",
        )


def _report_undeclared(names: list[str], notes: Notes) -> None:
    found = listed([repr(short(name)) for name in names])
    notes.add(UNDECLARED_TOOL, f"The record calls {found} with no declaration. The model would learn to invent tools.")
    for name in names:
        if not is_parsable_name(name):
            notes.add(UNPARSABLE_NAME, f"Names are not quoted, so servers may not recognise a call of {short(name)!r}.")


class _Keys:
    """What servers make of the arguments of one step."""

    def __init__(self) -> None:
        self.unparsable: list[str] = []
        self.rewritten_by_ollama = False

    def visit(self, value: Json) -> None:
        if isinstance(value, dict):
            if len(value) > 1 and sorts_differently_with_case(value):
                self.rewritten_by_ollama = True
            for key, item in value.items():
                if not key.isidentifier():
                    self.unparsable.append(key)
                if not isinstance(item, str):
                    self.visit(item)
        elif isinstance(value, list):
            for item in value:
                self.visit(item)
        elif isinstance(value, float) and value.is_integer():
            self.rewritten_by_ollama = True
