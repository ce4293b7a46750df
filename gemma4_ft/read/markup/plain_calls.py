"""Calls without tags: ReAct's labels, and bare JSON or Python. They count only if they name a declared tool."""

import re
from collections.abc import Mapping
from itertools import islice

from gemma4_ft.conversation import Json, Tool
from gemma4_ft.read.columns import first, folded
from gemma4_ft.read.draft import Draft
from gemma4_ft.read.markup.mentions import outside_code
from gemma4_ft.read.markup.tagged_calls import properties_of, python_calls
from gemma4_ft.read.prose import ARGUMENT_KEYS, CALL_NAME_KEYS
from gemma4_ft.read.values import embedded

REACT = ("ReAct", "calls")

_LABEL = re.compile(
    r"^[ \t]*\**(Thought|(?:Action|Tool)[ _]Input|Action|Tool|Observation|Final Answer|Answer)(?: ?\d+)?\**:\**",
    re.MULTILINE | re.IGNORECASE,
)
_INLINE_INPUT = re.compile(r"([\w.-]+)\[(.*)\]", re.DOTALL)
_FENCED = re.compile(r"```\w*\s*(.*?)\s*```", re.DOTALL)
_BARE_OPENING = re.compile(r"\A\s*[\w.]+\(|^[ \t]*(```|[\[{])", re.MULTILINE)
_BLOCK = re.compile(r"^(```\w*\n|[\[{<]|[\w ]{1,20}: ?[\[{])", re.MULTILINE)
_WRAPPED = re.compile(r"<([\w-]+)>(?P<tagged>.+)</\1>|(?i:(tool|function|api)?[ _]?call):(?P<labelled>.+)", re.DOTALL)
_CALLING_LINE = re.compile(
    r"^[ \t]*(?:(?:[\w ]{1,20}: ?|>>>)?([\w.-]+)(?:\(\{|\n?\{)|<([\w.-]+)>(?=\s*<)"
    r'|\[?\{\s*"(?:name|tool)":\s*"([\w.-]+)",\s*"(?:arguments|args|parameters)")',
    re.MULTILINE,
)
_MOST_BLOCKS = 20


def may_call(text: str) -> bool:
    """A quick test that spares nearly all answers the rest."""
    if "{" in text or ("<" in text and (text.lstrip().startswith("<") or "\n<" in text)):
        return True
    if ":" in text and any(word in text for word in ("Action", "Tool:", "action:", "ACTION")) and _LABEL.search(text):
        return True
    return text.rstrip()[-1:] in "])`" and _BARE_OPENING.search(text) is not None


def read_react(text: str, draft: Draft, tools: Mapping[str, Tool]) -> str | None:
    labels = list(outside_code(_LABEL, text))
    ends = [*(label.start() for label in labels[1:]), len(text)]
    lines = [
        (label[1].lower().replace("tool", "action"), text[label.end() : end].strip())
        for label, end in zip(labels, ends, strict=False)
    ]
    calls_declared = any(name == "action" and _names_tool(_action(body, tools), tools) for name, body in lines)
    if not (calls_declared or (lines and REACT in draft.uses and not text[: labels[0].start()].strip())):
        return None
    draft.uses.append(REACT)
    opening = text[: labels[0].start()].strip()
    draft.say("model", opening)
    for at, (name, body) in enumerate(lines):
        if name == "thought":
            draft.think(body)
        elif name == "observation":
            if body:  # Otherwise it is only where the generation was stopped.
                draft.result(body)
        elif name == "action":
            calls = _action(body, tools)
            if at + 1 < len(lines) and lines[at + 1][0].endswith("input"):
                calls[0]["arguments"] = _arguments(lines[at + 1][1], tools.get(calls[0].get("name"), {}))
            _call_or_finish(calls, draft, tools)
        elif name.endswith("answer"):  # It runs to the end, whatever labels it holds.
            draft.say("model", text[labels[at].end() :].strip())
            break
    for turn in draft.turns[-2 * len(lines) - 1 :]:
        if turn.role == "model":
            turn.parts = [part for part in turn.parts if part != ""]
    return ""


def read_bare(text: str, draft: Draft, tools: Mapping[str, Tool]) -> str | None:
    """Calls that end the text. A remark may stand before them, and a label or a pair of tags around them."""
    text = text.strip()
    for start in [0, *(block.start() for block in islice(_BLOCK.finditer(text), _MOST_BLOCKS))]:
        wrapped = _WRAPPED.fullmatch(text, start)
        calls = _structured_calls(
            (wrapped["tagged"] or wrapped["labelled"] if wrapped else text[start:]).strip(), tools
        )
        if _names_tool(calls, tools):
            draft.uses.append(("JSON or Python in an answer", "calls"))
            draft.say("model", text[:start].strip())
            draft.calls(calls)
            return ""
    return None


def unread_call(text: str, tools: Mapping[str, Tool]) -> str | None:
    """The start of a line that calls a declared tool in a way that nothing here reads."""
    for found in outside_code(_CALLING_LINE, text):
        if found[found.lastindex or 0] in tools:
            return found[0].strip()
    return None


def _structured_calls(text: str, tools: Mapping[str, Tool]) -> list[Json]:
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    value = python_calls(text, tools) or embedded(text)
    if isinstance(value, str):
        lines = [line.strip() for line in text.splitlines() if line.strip()]  # perhaps one call a line
        value = list(map(embedded, lines)) if all(line.endswith("}") for line in lines) else []
    elif isinstance(value, dict) and len(value) == 1:
        ((key, inner),) = value.items()
        if key in tools and isinstance(inner, dict):
            value = {"name": key, "arguments": inner}
        elif key in ("tool_calls", "function_calls", "calls", "tool_uses"):
            value = inner
    items = value if isinstance(value, list) else [value]
    return items if all(isinstance(item, dict) for item in items) else []


def _names_tool(calls: list[Json], tools: Mapping[str, Tool]) -> bool:
    for call in map(folded, calls):
        fields = folded(first(call, ("function", "function_call", "tool_call"))) or call
        name = first(fields, CALL_NAME_KEYS)
        is_declaration = "description" in fields
        # `{"name": "search", "rank": 1}` is data that happens to hold the word.
        is_data = "name" in fields and len(fields) > 1 and fields.keys().isdisjoint((*ARGUMENT_KEYS, "id", "type"))
        if isinstance(name, str) and name in tools and not (is_declaration or is_data):
            return True
    return False


def _action(body: str, tools: Mapping[str, Tool]) -> list[Json]:
    """What follows `Action:` is a name, `name[input]`, or a whole call."""
    if calls := _structured_calls(body, tools):
        return calls
    if inline := _INLINE_INPUT.fullmatch(body):
        return [{"name": inline[1], "arguments": _arguments(inline[2], tools.get(inline[1], {}))}]
    return [{"name": body.strip("`*\"' "), "arguments": {}}]


def _arguments(written: str, tool: Tool) -> Json:
    """Plain words are the value of a tool's only parameter."""
    if fenced := _FENCED.fullmatch(written):
        written = fenced[1]
    properties = properties_of(tool)
    if written.startswith("{") or len(properties) != 1:
        return "" if written.lower() in ("none", "null") else written
    ((key, schema),) = properties.items()
    values = embedded(f"[{written}]")
    is_text = folded(schema).get("type") == "string" and not written.startswith('"')
    return {key: values[0] if not is_text and isinstance(values, list) and len(values) == 1 else written}


def _call_or_finish(calls: list[Json], draft: Draft, tools: Mapping[str, Tool]) -> None:
    """Some agents give their answer as one more action."""
    fields = folded(calls[0])
    name, answer = str(first(fields, CALL_NAME_KEYS)), first(fields, ARGUMENT_KEYS)
    if name not in tools and name.lower() in ("finish", "final answer") and isinstance(answer, str):
        draft.say("model", answer)
    else:
        draft.calls(calls)
