"""Conversations in one string, with a label before each turn: raw Glaive, and Anthropic's HH-RLHF."""

import json
import re

from gemma4_ft.conversation import Json
from gemma4_ft.read.draft import Draft, Role
from gemma4_ft.read.values import embedded

_GLAIVE = re.compile(r"(?:^|(?<=\s)|(?<=\|>))(USER|ASSISTANT|FUNCTION RESPONSE|SYSTEM):")
_HH = re.compile(r"(?:^|\n\n)(Human|Assistant):")
_OPENING = re.compile(r"\s*(USER|SYSTEM|ASSISTANT|Human):")
_ROLES: dict[str, Role] = {
    "SYSTEM": "system",
    "USER": "user",
    "HUMAN": "user",
    "ASSISTANT": "model",
    "FUNCTION RESPONSE": "tool",
}
_QUOTED_ARGUMENTS = re.compile(r'\{\s*"name":\s*"([^"]*)",\s*"arguments":\s*\'(.*)\'\s*\}', re.DOTALL)
_DECLARATION = re.compile(r'\{\s*"name"')
_BOILERPLATE = re.compile(
    r",?\s*with access to the following functions\. Use them if required|[^.\n]*\bfunctions?\b[^.\n]*\.?(?=[\s:-]*$)"
)


def is_transcript(text: str) -> bool:
    return bool(_OPENING.match(text)) and ("ASSISTANT:" in text or "\n\nAssistant:" in text)


def read_transcript(text: str, draft: Draft) -> None:
    _, *pieces = (_GLAIVE if "ASSISTANT:" in text else _HH).split(text.strip())
    for label, body in zip(pieces[::2], pieces[1::2], strict=True):
        draft.next_message()
        role, body = _ROLES[label.upper()], body.strip().removesuffix("<|endoftext|>").strip()
        if role == "system":
            body = read_system(body, draft)
        said, *calls = body.split("<functioncall>") if role == "model" else [body]
        draft.say(role, said.strip())
        for call in calls:
            _call(call.replace("<|endoftext|>", "").strip(), draft)


def read_system(text: str, draft: Draft) -> str:
    """Take the declarations out of Glaive's system prompt, with the sentence that introduces them."""
    text = text.strip().removeprefix("SYSTEM:").strip()
    kept, at = [], 0
    while opening := _DECLARATION.search(text, at):
        kept.append(text[at : opening.start()])
        declaration: Json
        try:
            declaration, at = json.JSONDecoder().raw_decode(text, opening.start())
        except ValueError:
            declaration, at = text[opening.start() :], len(text)  # Reported as a declaration that is not JSON.
        draft.tools.append(declaration)
    if not kept:
        return text
    draft.notes.counts["tool prompts replaced by declarations"] += 1
    head, tail = kept[0][:-300], _BOILERPLATE.sub("", kept[0][-300:], count=1)
    rest = [(head + tail).rstrip(" \n:-"), *kept[1:], text[at:]]
    return "\n\n".join(piece.strip() for piece in rest if piece.strip(" \n,"))


def _call(text: str, draft: Draft) -> None:
    """Glaive puts the JSON of the arguments between single quotes, and escapes nothing but, at times, those."""
    if match := _QUOTED_ARGUMENTS.fullmatch(text):
        arguments = embedded(match[2])
        draft.call(match[1], arguments.replace("\\'", "'") if isinstance(arguments, str) else arguments)
    else:
        draft.calls(text)
