"""Lists of messages: OpenAI chat, Gemma's own, Harmony's, ShareGPT, and the shapes of ms-swift and LlamaFactory."""

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import NAMES, ROLE_KEYS, fold
from gemma4_ft.read.dialects import envelopes, responses, vercel
from gemma4_ft.read.dialects.model_message import (
    BODY_KEYS,
    bare_tool_name,
    read_call_message,
    read_model_message,
    read_tool_responses,
)
from gemma4_ft.read.dialects.parts import read_content, read_parts, read_result
from gemma4_ft.read.dialects.roles import ANSWER_KEYS, ROLES, is_exchange, is_message, role_name
from gemma4_ft.read.dialects.weights import is_trained
from gemma4_ft.read.draft import BAD_MESSAGE, Draft, Role, Turn
from gemma4_ft.read.endings import CUT_ANSWER, check_ending
from gemma4_ft.read.fields import Fields
from gemma4_ft.read.media import media_from
from gemma4_ft.read.values import as_text, describe, embedded

UNKNOWN_ROLE = Code("unknown-role", "error", "Say who it is, as in --map user=customer or --map assistant=advisor.")

_CALLERS = ("function_call", "tool_call", "tool_calls")
_RESULT_KEYS = frozenset({"role", "content", "name", "tool_call_id"})
_MODEL_KEYS = frozenset({"role", "content", "tool_calls", "reasoning_content"})


def read_messages(messages: Json, draft: Draft) -> None:
    messages = embedded(messages)
    if isinstance(messages, dict):
        messages = _rows(messages)
    if not isinstance(messages, list):
        raise RecordStopped(BAD_MESSAGE, f"The messages are {describe(messages)}, not a list or valid JSON for one.")
    is_usual = not (draft.options.map or draft.options.ignore)
    prefill_end = 0
    for index, message in enumerate(messages):
        if is_usual and not prefill_end and type(message) is dict and _read_usual(message, draft):
            continue
        _read_any(embedded(message), messages[index + 1] if index + 1 < len(messages) else None, draft)
        if prefill_end:
            draft.join_prefill(prefill_end)
        prefill_end = len(draft.turns) if isinstance(message, dict) and _is_prefill(message) else 0
    if prefill_end and draft.dialect == "messages":
        draft.fault(CUT_ANSWER, "is a prefill that nothing completes. The model would learn to stop there")


def read_plain(role: Role, content: Json, draft: Draft) -> None:
    draft.next_message()
    if type(content) is str:
        draft.turns.append(Turn(role, draft.number, [content]))
    else:
        draft.turn(role)
        read_content(role, content, draft)


def _is_prefill(message: dict[str, Json]) -> bool:
    return message.get("prefix") is True or message.get("partial") is True


def _read_usual(message: dict[str, Json], draft: Draft) -> bool:
    """A short cut for the shapes that nearly all messages have, and that have no other key to account for."""
    name, text = message.get("role") or message.get("from"), message.get("content") or message.get("value")
    role = ROLES.get(name) if type(name) is str else None
    if role and type(text) is str and len(message) == 2:
        draft.turns.append(Turn(role, draft.number + 1, [text]))
    elif role == "tool" and type(text) is str and _RESULT_KEYS.issuperset(message):
        key, tool = message.get("tool_call_id"), bare_tool_name(message.get("name"))
        draft.turns.append(Turn(role, draft.number + 1, [text], id=key, name=tool))
    elif role == "model" and _MODEL_KEYS.issuperset(message) and (text is None or type(text) is str):
        draft.next_message()
        draft.turns.append(Turn(role, draft.number, [text] if text else []))
        if thought := message.get("reasoning_content"):
            draft.think(thought)
        if (calls := message.get("tool_calls")) and (calls := embedded(calls)):
            draft.calls(calls)
        return True
    else:
        return False
    draft.number += 1
    return True


def _read_any(message: Json, following: Json, draft: Draft) -> None:
    if isinstance(message, dict):
        _message(message, following, draft)
    elif isinstance(message, list) and all(map(is_message, message)):
        read_messages(message, draft)
    elif isinstance(message, list) and len(message) == 2:
        opening, answer = message
        if isinstance(opening, str) and (opening in ROLES or fold(opening) in draft.options.names.roles):
            _message({"role": opening, "content": answer}, following, draft)  # LangChain's tuples
        else:
            read_plain("user", opening, draft)
            read_plain("model", answer, draft)
    else:
        draft.next_message()
        draft.fault(BAD_MESSAGE, f"is {describe(message)}, with no role")


def _rows(columns: dict[str, Json]) -> list[Json]:
    """One message, or several stored as a list for each field, as `datasets.Sequence` does."""
    if not all(isinstance(column, list) for column in columns.values()) or len(set(map(len, columns.values()))) > 1:
        return [columns]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _message(given: dict[str, Json], following: Json, draft: Draft) -> None:
    draft.next_message()
    message = draft.open(given, "message")
    if "role" not in message or "content" not in message or "additional_kwargs" in message:
        if (unwrapped := envelopes.unwrap(message, draft)) is None:
            return
        message = unwrapped
    for key, usual in draft.options.names.message_keys.items():
        if key in message:
            message[usual] = message.pop(key)
    if "type" in message and responses.is_item(message):
        responses.read_item(message, draft)
        return
    author = message.take(*ROLE_KEYS, "type")
    if author is None and (roles := draft.options.names.roles):  # They name the two halves of an exchange too.
        message.update(
            {roles[key].replace("model", "assistant"): message.pop(key) for key in list(message) if key in roles}
        )
    if author is None and is_exchange(message):
        _exchange(message, draft)
        return
    name = role_name(author)
    role = draft.options.names.roles.get(name or "") or ROLES.get(name or "")
    if isinstance(author, dict) and author.get("name"):
        message.setdefault("name", author["name"])
    elif isinstance(author, str) and author.startswith("functions."):
        role, message["name"] = "tool", author
    if len(message) > 1:
        draft.trained = is_trained(message, draft)
    if role == "user" and message.get("tool_calls", ()) is None:
        draft.padded = True
    if role == "model":
        read_model_message(message, following, draft)
    elif role and message.get("tool_responses"):
        read_tool_responses(message.pop("tool_responses"), draft)
        read_content("user", message.take(*BODY_KEYS), draft)
    elif role == "tool" and not message.get("parts"):
        key, tool = message.take("tool_call_id", "call_id", "tool_use_id"), message.take("name", "tool_name")
        content = message.take(*BODY_KEYS, "output", "result", "response", "error")
        read_result(message.get("content") if content is None else content, key, bare_tool_name(tool), draft)
    elif role or (name is None and message.get("parts")):
        _input("system" if role == "system" else "user", message, draft)
    elif name in _CALLERS:
        read_call_message(message, draft)
    else:
        message.clear()
        if name is None:
            draft.fault(BAD_MESSAGE, f"has no role: it is {describe(given)}. --map role=KEY names the key that has it")
        else:
            draft.fault(UNKNOWN_ROLE, f"has the role {name!r:.40}, which Gemma 4 does not know")


def _exchange(pair: Fields, draft: Draft) -> None:
    draft.number -= 1
    if system := pair.take("system"):
        read_plain("system", system, draft)
    read_plain("user", pair.take(*NAMES["prompt"]), draft)
    if context := pair.take("input", "context"):
        draft.say("user", as_text(context))
    check_ending(pair, f"Message {draft.number + 1}", is_column=True)
    read_plain("model", pair.take(*ANSWER_KEYS), draft)
    draft.turn("model").trained = is_trained(pair, draft)
    if thought := pair.take(*NAMES["thought"]):
        draft.think(thought)


def _input(role: Role, message: Fields, draft: Draft) -> None:
    if message.take("tool_calls", "function_call"):
        draft.fault(BAD_MESSAGE, f"is from the {role}, but only the model can call tools")
    if tools := message.take("tools", "functions"):
        draft.tools.append(tools)
    images = message.take("images", "image", "image_url") or []
    for image in images if isinstance(images, list) else [images]:
        draft.say(role, media_from("image", image))
    vercel.read_attachments(role, message, draft)
    has_content_key = not message.keys().isdisjoint(BODY_KEYS)
    if parts := message.take("parts"):
        read_parts(role, parts, draft)
    elif (content := message.take(*BODY_KEYS)) is not None:
        read_content(role, content, draft)
    elif message.keys() - {"name", "parts"} and not (tools or images or has_content_key):
        keys = ", ".join(map(repr, message))
        draft.fault(BAD_MESSAGE, f"has no content, only {keys:.200}. --map content=KEY names the key that has it")
        message.clear()
    elif not tools:
        draft.turn(role)
