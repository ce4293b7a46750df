"""A message of the model, with the thought, calls and results that it may hold."""

from gemma4_ft.conversation import Json
from gemma4_ft.read.columns import CONTENT_KEYS, NAMES, first
from gemma4_ft.read.dialects.parts import read_content, read_parts
from gemma4_ft.read.dialects.roles import role_of
from gemma4_ft.read.draft import BAD_MESSAGE, HIDDEN_THOUGHT, UNSUPPORTED_CONTENT, Draft
from gemma4_ft.read.endings import check_ending
from gemma4_ft.read.fields import Fields
from gemma4_ft.read.values import as_text, describe, embedded

_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "thoughts")
BODY_KEYS = (*CONTENT_KEYS, "body")


def read_model_message(message: Fields, following: Json, draft: Draft) -> None:
    """In Google's shape, content beside calls and their results is the answer, unless a model message follows."""
    if draft.trained:
        check_ending(message, f"Message {draft.number}")
    calls = embedded(message.take(*NAMES["calls"]))
    if calls is None and message.get("tool_name") and not message.keys().isdisjoint(NAMES["arguments"]):
        calls = {"name": message.take("tool_name"), "arguments": message.take(*NAMES["arguments"])}
    results = embedded(message.take("tool_responses"))
    turn = draft.turn("model") if calls or not results else None
    if calls:
        _forget_copied_thought(message, draft)
    _thought(message, draft)
    if message.take("audio"):
        draft.fault(UNSUPPORTED_CONTENT, "is a spoken answer, and Gemma 4 writes only text")
    if parts := message.take("parts"):
        read_parts("model", parts, draft)
        message.discard("tool_invocations")  # Vercel's older copy of the parts
    content = None if parts else message.take(*BODY_KEYS, "refusal", "tool_plan")
    if ("channel" in message or "recipient" in message) and _read_channel(message, content, draft):
        content = None
    if invocations := message.take("tool_invocations"):
        draft.calls(invocations)
    beside = not results or (calls and role_of(embedded(following)) == "model")
    if beside:
        read_content("model", content, draft)
    if calls and turn:
        stated = len(turn.calls or ())
        draft.calls(calls)
        draft.forget_restated_calls(turn, stated)
    if results:
        read_tool_responses(results, draft)
    if not beside and not (isinstance(content, str) and content.isspace()):
        read_content("model", content, draft)
    if "thought_summary" in message and draft.turns and draft.turns[-1].role == "model":
        draft.turns[-1].summary = as_text(message.take("thought_summary") or "")


def read_call_message(message: Fields, draft: Draft) -> None:
    """A message whose whole content is calls. A thought or a remark may stand before them, if they are in markup."""
    content = message.take(*BODY_KEYS, "tool_calls")
    if content is None and "name" in message:
        content = dict(message)
        message.clear()
    if isinstance(content, str) and content.lstrip().startswith("<think>") and "</think>" in content:
        thought, _, content = content.lstrip().removeprefix("<think>").partition("</think>")
        draft.think(thought)
    if isinstance(content, str) and isinstance(embedded(content), str):
        draft.say("model", content)
        draft.turn("model").must_call = True
    else:
        draft.calls(content)


def read_tool_responses(results: Json, draft: Draft) -> None:
    for given in results if isinstance(results, list) else [results]:
        if isinstance(given := embedded(given), dict) and "response" in given:
            result = draft.open(given, "part")
            draft.result(result.pop("response"), result.take("id", "tool_call_id"), result.take("name"))
        else:
            draft.fault(BAD_MESSAGE, f"has a tool response that is {describe(given)}, not a name and a response")


def bare_tool_name(name: Json) -> Json:
    """Harmony puts the name in a namespace."""
    return name.removeprefix("functions.") if isinstance(name, str) else name


def _forget_copied_thought(message: Fields, draft: Draft) -> None:
    """Agent logs copy the text beside a call into a key of their own. `reasoning_content` is always meant."""
    text = first(message, BODY_KEYS)
    for key in _THOUGHT_KEYS[1:]:
        if isinstance(text, str) and isinstance(message.get(key), str) and message[key].strip() == text.strip():
            del message[key]
            draft.notes.counts["thoughts that repeat the text beside a call removed"] += 1


def _thought(message: Fields, draft: Draft) -> None:
    details = message.take("reasoning_details", "thinking_blocks")  # Where there is a plain thought, they repeat it.
    if (thought := message.take(*_THOUGHT_KEYS)) is not None:
        draft.think(thought)
    elif details is not None:
        read_content("model", details, draft)
    elif message.take("reasoning_signature"):
        draft.fault(HIDDEN_THOUGHT, "has a thought that its vendor encrypted")


def _read_channel(message: Fields, content: Json, draft: Draft) -> bool:
    """Harmony: a message with a recipient is a call, and one on the analysis channel a thought."""
    channel, recipient = message.take("channel"), message.take("recipient")
    is_call = recipient not in (None, "all", "user", "assistant")
    if not is_call and channel not in ("analysis", "thought", "thinking", "reasoning"):
        return False
    draft.saw("Harmony")
    turn = draft.turn("model")
    read_content("model", content, draft)
    text, turn.parts = turn.text, []
    if is_call:
        draft.call(bare_tool_name(recipient), text)
    else:
        draft.think(text)
    return True
