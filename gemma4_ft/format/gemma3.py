"""The format of Gemma 1 to 3, which has only user and model turns."""

import re

from gemma4_ft.conversation import Conversation, Model, System, User
from gemma4_ft.findings import Code, Notes, RecordStopped

UNBALANCED_TURN = Code("unbalanced-turn", "error", "Open and close every turn exactly once.")
WRONG_BOS = Code("wrong-bos", "error", "Start the text with one <bos>, or with its first turn.")
DOUBLED_BOS = Code("doubled-bos", "warning", "One is used here. If another tool trains on this text, remove the rest.")
UNREPRESENTABLE = Code("unrepresentable", "error", "Convert to tokens or tree, or leave it out with --skip-invalid.")

GEMMA3_TOKEN = re.compile("<start_of_turn>|<end_of_turn>")
_TURN = re.compile(r"<start_of_turn>(system|user|model)\n(.*?)<end_of_turn>\s*(?:<eos>\s*)?", re.DOTALL)
_LEAD = re.compile(r"\s*((?:<bos>\s*)*)")


def strip_bos(text: str, opener: str, notes: Notes) -> str:
    """The text from its first turn on. Many tools leave BOS to the tokenizer, so it may be missing."""
    lead = _LEAD.match(text)
    assert lead is not None
    if (count := lead[1].count("<bos>")) > 1:
        notes.add(DOUBLED_BOS, f"The text starts with {count} <bos> tokens. A server sends exactly one.")
    text = text[lead.end() :]
    if not text.startswith(opener):
        raise RecordStopped(WRONG_BOS, f"The text starts with {text.partition(opener)[0][:40]!r}, not with a turn.")
    return text


def parse_gemma3(text: str, notes: Notes | None = None) -> Conversation:
    """A system prompt that was folded into the first user turn stays there: nothing marks where it ends."""
    text = strip_bos(text, "<start_of_turn>", notes or Notes())
    conversation, at = Conversation([]), 0
    while at < len(text):
        turn = _TURN.match(text, at)
        if turn is None or GEMMA3_TOKEN.search(turn[2]):
            raise RecordStopped(UNBALANCED_TURN, f"No complete user or model turn starts at {text[at : at + 60]!r}.")
        conversation.messages.append({"system": System, "user": User, "model": Model}[turn[1]](turn[2].strip()))
        at = turn.end()
    return conversation


def render_gemma3(conversation: Conversation) -> str:
    if conversation.tools or any(step.calls for step in conversation.steps):
        raise RecordStopped(UNREPRESENTABLE, "The record has tools, and Gemma 1 to 3 have none.")
    if any(step.thought for step in conversation.steps):
        raise RecordStopped(UNREPRESENTABLE, "The record has thoughts, which Gemma 1 to 3 lack. Try --thinking off.")
    messages, preface = conversation.messages, ""
    if isinstance(messages[0], System):
        preface, messages = messages[0].text.strip(), messages[1:]
    turns = ["<bos>"]
    for number, message in enumerate(messages):
        if isinstance(message, System) or isinstance(message, Model) != bool(number % 2):
            raise RecordStopped(UNREPRESENTABLE, "Gemma 1 to 3 need user and model turns to alternate, user first.")
        text = message.text if isinstance(message, Model) else message.content
        if not isinstance(text, str):
            raise RecordStopped(UNREPRESENTABLE, "The record has media, which this text cannot hold.")
        text = f"{preface}\n\n{text.strip()}" if preface and not number else text.strip()
        if token := GEMMA3_TOKEN.search(text):
            raise RecordStopped(UNREPRESENTABLE, f"The text spells {token[0]}, which would be read as the token.")
        turns.append(f"<start_of_turn>{'model' if number % 2 else 'user'}\n{text}<end_of_turn>\n")
    return "".join(turns)
