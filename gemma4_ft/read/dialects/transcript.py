"""Conversations in one string, with a label before each turn: raw Glaive, and Anthropic's HH-RLHF."""

import re

from gemma4_ft.read.draft import Draft, Role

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


def is_transcript(text: str) -> bool:
    opening = _OPENING.match(text)
    return opening is not None and ("\n\nAssistant:" if opening[1] == "Human" else "ASSISTANT:") in text


def read_transcript(text: str, draft: Draft) -> None:
    text = text.strip()
    _, *pieces = (_HH if text.startswith("Human:") else _GLAIVE).split(text)
    for label, body in zip(pieces[::2], pieces[1::2], strict=True):
        draft.next_message()
        draft.say(_ROLES[label.upper()], body.strip().removesuffix("<|endoftext|>").strip())
