"""Harmony, the format of gpt-oss: messages with a channel and a recipient, and tools declared as TypeScript."""

import re

from gemma4_ft.conversation import Json
from gemma4_ft.findings import RecordStopped
from gemma4_ft.format.gemma3 import UNBALANCED_TURN
from gemma4_ft.read.draft import Draft
from gemma4_ft.read.tools import BAD_DECLARATION

OPENING = re.compile(r"\s*(<\|start\|>\w|(to=[\w.]+\s*)?<\|channel\|>(analysis|commentary|final)\b)")

_MESSAGE = re.compile(r"\s*(.{0,200}?)<\|message\|>(.*?)(?:<\|(?:end|call|return)\|>\s*|\Z)", re.DOTALL)
_ROLE, _CHANNEL = re.compile(r"<\|start\|>([\w.-]+)"), re.compile(r"<\|channel\|>(\w+)")
_RECIPIENT = re.compile(r"to=([\w.-]+)")
_NAMESPACE = re.compile(r"(?:# Tools\s+## functions\s+)?namespace functions \{(.*)\} // namespace functions", re.DOTALL)
_FUNCTION = re.compile(r"\s*((?://.*\n)*)type ([\w.-]+) = \((?:_: \{([^{}]*)\})?\) => any;\s*")
_PARAMETER = re.compile(r"\s*((?://.*\n\s*)*)(\w+)(\??): (.+?),?(?: // default: .*)?(?:\n|\Z)\s*")


def messages_in(text: str, draft: Draft) -> list[dict[str, Json]]:
    """A text that begins in the middle of the model's header, as a completion does, begins with its message."""
    messages, at = [], 0
    text = text.rstrip().removesuffix("<|start|>assistant")
    while at < len(text):
        found = _MESSAGE.match(text, at)
        if found is None or "<|message|>" in found[2]:
            raise RecordStopped(UNBALANCED_TURN, f"No complete Harmony message starts at {text[at : at + 60]!r}.")
        at = found.end()
        role, channel, recipient = (pattern.search(found[1]) for pattern in (_ROLE, _CHANNEL, _RECIPIENT))
        message = {"role": role[1] if role else "assistant", "content": found[2].strip()}
        if message["role"] == "assistant":
            message |= {"channel": channel and channel[1], "recipient": recipient and recipient[1]}
        elif message["role"] == "system" and "# Valid channels" in found[2]:
            draft.notes.counts["Harmony system headers removed"] += 1  # They name ChatGPT and explain the channels.
            continue
        elif message["role"] == "developer":
            message["content"] = _instructions(found[2], draft)
        if message["content"] or message["role"] != "developer":
            messages.append(message)
    return messages


def _instructions(text: str, draft: Draft) -> str:
    if namespace := _NAMESPACE.search(text):
        draft.tools = draft.tools or _declarations(namespace[1].strip())
        draft.notes.counts["tool prompts replaced by declarations"] += 1
        text = text[: namespace.start()] + text[namespace.end() :]
    return text.strip().removeprefix("# Instructions").strip()


def _declarations(text: str) -> list[Json]:
    tools = []
    for comment, name, body in _all_of(_FUNCTION, text):
        properties, required = {}, []
        for remark, key, optional, kind in _all_of(_PARAMETER, (body or "").strip()):
            properties[key] = _described(remark) | _schema(kind)
            required += [] if optional else [key]
        schema = {"type": "object", "properties": properties, "required": required}
        tools.append({"name": name, **_described(comment), "parameters": schema})
    return tools


def _all_of(pattern: re.Pattern[str], text: str) -> list[tuple[str, ...]]:
    items, at = [], 0
    while at < len(text):
        if (found := pattern.match(text, at)) is None:
            problem = f"Harmony's declaration at {text[at : at + 60]!r} cannot be read. Add a column of tools."
            raise RecordStopped(BAD_DECLARATION, problem)
        items.append(found.groups())
        at = found.end()
    return items


def _described(comment: str) -> dict[str, str]:
    lines = [line.strip().removeprefix("//").strip() for line in comment.strip().splitlines()]
    return {"description": "\n".join(lines)} if lines else {}


def _schema(kind: str) -> dict[str, Json]:
    if kind.endswith("[]"):
        return {"type": "array", "items": _schema(kind.removesuffix("[]"))}
    if kind.startswith('"'):
        return {"type": "string", "enum": re.findall(r'"([^"]*)"', kind)}
    return {"type": kind}
