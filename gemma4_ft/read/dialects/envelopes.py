"""Messages inside something else: LangChain's serialised classes, and the event logs of coding agents."""

from gemma4_ft.conversation import Json
from gemma4_ft.read.columns import first, folded
from gemma4_ft.read.draft import BAD_CALL, Draft
from gemma4_ft.read.fields import Fields

_LANGCHAIN_CLASSES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "tool"}
# Events that steer the program, or that repeat a message for its screen.
_SIDE_EVENTS = frozenset(
    {"summary", "file-history-snapshot", "queue-operation", "progress", "result", "custom-title", "last-prompt"}
    | {"session", "session_meta", "turn_context", "event_msg", "stream_event", "rate_limit_event"}
    | {"model_change", "thinking_level_change"}
)


def is_envelope(value: dict[str, Json]) -> bool:
    kind = value.get("type")
    if not isinstance(kind, str):
        return False
    if kind in _SIDE_EVENTS or (kind == "system" and "subtype" in value):
        return "role" not in value
    inner = first(value, ("message", "payload", "kwargs", "data"))
    return isinstance(inner, dict) and not inner.keys().isdisjoint(("role", "content", "type"))


def unwrap(outer: Fields, draft: Draft) -> Fields | None:
    """The message in an envelope, or a bare message itself. None if the event is no part of the conversation."""
    message = outer
    if is_envelope(outer) or "role" in folded(outer.get("message")):
        if _is_skipped(outer, draft):
            outer.clear()
            return None
        kind, path = outer.take("type"), outer.take("id")
        inner = outer.take("message", "payload", "kwargs", "data")
        if not isinstance(inner, dict):
            return outer
        message = draft.open(inner, "message")
        if kind == "constructor" and isinstance(path, list):
            kind = _LANGCHAIN_CLASSES.get(str(path[-1]).lower().partition("message")[0])
        draft.saw("LangChain" if path and isinstance(path, list) else "events")
        if not message.get("role") and not message.get("type"):
            message["role"] = kind
        # The envelope may say how its message ended or was rated.
        for key in [key for key in outer if key not in message]:
            message[key] = outer.pop(key)
    if "additional_kwargs" in message:
        _merge_langchain(message, draft)
    return message


def _is_skipped(event: Fields, draft: Draft) -> bool:
    kind = event.get("type")
    if kind == "session_meta":
        instructions = first(folded(event.get("payload")), ("base_instructions", "instructions"))
        if isinstance(text := folded(instructions).get("text", instructions), str):
            draft.say("system", text)
    if event.get("is_api_error_message") is True or folded(event.get("message")).get("model") == "<synthetic>":
        reason = "error notices of an agent's log left out"
    elif event.get("is_sidechain") is True and draft.turns and not draft.in_side_chain:
        reason = "events of a sub-agent left out"
    elif str(kind) in _SIDE_EVENTS or (kind == "system" and "subtype" in event):
        reason = "events that are no messages left out"
    else:
        draft.in_side_chain |= event.get("is_sidechain") is True  # The whole log is a sub-agent's own.
        return False
    draft.notes.counts[reason] += 1
    return True


def _merge_langchain(message: Fields, draft: Draft) -> None:
    """`additional_kwargs` has the vendor's own fields: its spelling of the calls, and perhaps the thought."""
    draft.saw("LangChain")
    if message.take("invalid_tool_calls"):
        draft.fault(BAD_CALL, "has invalid_tool_calls, which the model wrote and LangChain could not parse")
    message.discard("tool_call_chunks", "lc")
    for key, value in folded(message.pop("additional_kwargs")).items():
        restates_calls = key in ("tool_calls", "function_call") and message.get("tool_calls")
        if not restates_calls:
            message[f"additional_kwargs.{key}" if message.get(key) else key] = value
