"""What a model wrote in one step, in one form whether it came from here or from a server."""

from dataclasses import dataclass

from gemma4_ft.conversation import Call, Model
from gemma4_ft.findings import RecordStopped
from gemma4_ft.format import control as c
from gemma4_ft.format.parse import parse_marked_completion


@dataclass(frozen=True, slots=True)
class Reply:
    """`step` is None if `text` does not parse. `calls` is None if a call was begun and cannot be read.

    Calls are read apart from the rest, so that a fault elsewhere is not counted against them.
    """

    text: str
    stopped: bool
    step: Model | None
    calls: list[Call] | None
    thought: str = ""
    stray_channel: bool = False
    prompt_tokens: int | None = None
    failure: str | None = None
    """Why a server gave no reply."""


def read_reply(marked: str, thinking: bool, thought_opened: bool) -> Reply:
    """Only a step with thinking on has a channel, and then one, at its start."""
    whole = c.THOUGHT_OPEN + marked if thought_opened else marked
    thought, rest = "", whole
    if whole.startswith(c.THOUGHT_OPEN):
        thought, _, rest = whole.removeprefix(c.THOUGHT_OPEN).partition(c.CHANNEL_END)
    stray = c.CHANNEL in thought + rest or c.CHANNEL_END in rest or (rest != whole and not thinking)
    calls: list[Call] | None = []
    if c.CALL in whole:
        called = _parse(rest[rest.index(c.CALL) :]) if c.CALL in rest else None
        calls = called.calls if called else None
    return Reply(c.spell(marked), marked.endswith(c.STOPS), _parse(whole), calls, thought.strip(), stray)


def _parse(marked: str) -> Model | None:
    try:
        return parse_marked_completion(marked, thought_opened=False)
    except (RecordStopped, RecursionError):
        return None
