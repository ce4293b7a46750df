"""Which call each result answers."""

from itertools import groupby

from msgspec.structs import replace

from gemma4_ft.conversation import Json, Media, Result
from gemma4_ft.findings import Code, Notes
from gemma4_ft.read.draft import TEXT, DraftCall, Turn
from gemma4_ft.read.values import as_text, check_plain, embedded

RESULT_WITHOUT_CALL = Code("result-without-call", "error", "Add the call, or remove the result.")
CALL_WITHOUT_RESULT = Code("call-without-result", "error", "Add the result, or end the conversation at the call.")

_PAYLOAD_KEYS = ("content", "response", "result", "results", "output")


def pair(calls: list[DraftCall], turns: list[Turn], notes: Notes) -> tuple[list[Result], list[DraftCall]]:
    """The results in the order of the data, and the calls that none of them answers."""
    if len(turns) == 1 < len(calls) and not turns[0].id:
        turns = _split(turns[0], calls)
    waiting, results = list(calls), []
    for turn in turns:
        if (index := _answered(turn, waiting)) is None:
            notes.add(RESULT_WITHOUT_CALL, f"Message {turn.number} is a tool result, but {_why_not(turn, calls)}.")
        else:
            results.append(_result(waiting.pop(index).call.name, turn))
    return results, waiting


def report_unanswered(calls: list[DraftCall], number: int, following: int, notes: Notes) -> None:
    names = ", ".join(drafted.call.name for drafted in calls[:5])
    notes.add(CALL_WITHOUT_RESULT, f"Message {number} calls {names}, but message {following} comes before any result.")


def unwrap(item: Json, names: list[str]) -> tuple[Json, Json, Json]:
    """The value, call id and tool name in an envelope such as `{"name": ..., "content": ...}`, or else the item."""
    if isinstance(item, dict) and (item.get("name") in names or item.get("tool_call_id")):
        rest = item.keys() - {"name", "tool_call_id", "role"}
        if len(rest) == 1 and (key := rest.pop()) in _PAYLOAD_KEYS:
            return item[key], item.get("tool_call_id"), item.get("name")
    return item, None, None


def _answered(turn: Turn, waiting: list[DraftCall]) -> int | None:
    """By id, else by name, else in order. Where ids repeat, the name decides between them."""
    if waiting and turn.id in (None, waiting[0].id) and turn.name in (None, waiting[0].call.name):
        return 0
    same_id = [index for index, drafted in enumerate(waiting) if turn.id and drafted.id == turn.id]
    for index in same_id or range(len(waiting)):
        if waiting[index].call.name == turn.name:
            return index
    if same_id:
        return same_id[0]
    if turn.name:
        return None
    return next((index for index, drafted in enumerate(waiting) if not (turn.id and drafted.id)), None)


def _why_not(turn: Turn, calls: list[DraftCall]) -> str:
    if not calls:
        return "the message before it calls no tool. Gemma 4 would never see this result"
    if turn.id or turn.name:
        return f"no call that waits for one has the {'id' if turn.id else 'name'} {turn.id or turn.name!r:.80}"
    return "every call before it already has one"


def _split(turn: Turn, calls: list[DraftCall]) -> list[Turn]:
    """One message that holds a result for each of several calls, as its parts or as a list."""
    if turn.value is TEXT and len(turn.parts) != 1:
        one_each = len(turn.parts) == len(calls) and all(isinstance(part, str) for part in turn.parts)
        return [replace(turn, parts=[part]) for part in turn.parts] if one_each else [turn]
    items = embedded(turn.parts[0]) if turn.value is TEXT else turn.value
    if turn.name or not isinstance(items, list) or len(items) != len(calls):
        return [turn]
    check_plain(items)
    names, split = [drafted.call.name for drafted in calls], []
    for item in items:
        value, key, name = unwrap(item, names)
        split.append(replace(turn, parts=[], id=key, name=name, value=as_text(value) if turn.value is TEXT else value))
    return split


def _result(name: str, turn: Turn) -> Result:
    if turn.value is TEXT and len(turn.parts) == 1 and isinstance(turn.parts[0], str):
        return Result(name, turn.parts[0])
    media = tuple(part for part in turn.parts if isinstance(part, Media))
    if turn.value is not TEXT:
        return Result(name, turn.value, media)
    runs = groupby(turn.parts, key=lambda part: isinstance(part, str))
    return Result(name, "".join("\n".join(map(str, run)) for is_text, run in runs if is_text), media)
