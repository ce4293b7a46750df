"""Tools written into the text as Glaive does: declarations in the system prompt, and calls after `<functioncall>`."""

import json
import re

from gemma4_ft.conversation import Json
from gemma4_ft.read.draft import Draft, Turn
from gemma4_ft.read.values import embedded

_CALL = re.compile(r"<functioncall>\s*(?=\{)")
_QUOTED_ARGUMENTS = re.compile(r'\{\s*"name":\s*"([^"]*)",\s*"arguments":\s*\'(.*)\'\s*\}', re.DOTALL)
_DECLARATION = re.compile(r'\{\s*"name"')
_INTRODUCTION = "with access to the following functions. Use them if required"
_BOILERPLATE = re.compile(rf"[, ]*{re.escape(_INTRODUCTION)}[\s:-]*$|[^.\n]*\bfunctions?\b[^.\n]*\.?[\s:-]*$")


def introduces_tools(turn: Turn) -> bool:
    return turn.role == "system" and any(isinstance(part, str) and _INTRODUCTION in part for part in turn.parts)


def has_call(draft: Draft) -> bool:
    return any(turn.role == "model" and _CALL.search(turn.text) for turn in draft.turns)


def read_markup(draft: Draft, is_raw: bool) -> None:
    """`is_raw` says that the record has Glaive's own columns, so its markup is certainly markup."""
    turns = draft.turns
    calling = [turn for turn in turns if turn.role == "model" and _CALL.search(turn.text)]
    system = turns[0] if turns and turns[0].role == "system" else None
    if system and not draft.tools and (is_raw or calling or introduces_tools(system)):
        system.parts = [_read_declarations(system.text, draft)]
    draft.turns = []
    for turn in turns:
        if turn is not system or turn.text:
            draft.turns.append(turn)
        if turn.role == "model" and calling and not turn.calls:
            draft.number = turn.number
            said, *calls = _CALL.split(turn.text.replace("<|endoftext|>", ""))
            turn.parts = [said.strip()]
            for call in calls:
                _call(call.strip().removesuffix("</functioncall>").strip(), draft)


def _read_declarations(text: str, draft: Draft) -> str:
    """The prompt without the declarations and the words that introduce them."""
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
    head, tail = kept[0][:-300], kept[0][-300:].rstrip("[ \n")
    tail = _BOILERPLATE.sub("." if _INTRODUCTION in tail else "", tail, count=1)
    return "\n\n".join(piece.strip() for piece in [head + tail, *kept[1:], text[at:]] if piece.strip(" \n,]"))


def _call(text: str, draft: Draft) -> None:
    """Glaive puts the JSON of the arguments between single quotes, and escapes nothing but, at times, those."""
    if match := _QUOTED_ARGUMENTS.fullmatch(text):
        arguments = embedded(match[2])
        draft.call(match[1], arguments.replace("\\'", "'") if isinstance(arguments, str) else arguments)
    else:
        draft.calls(text)
