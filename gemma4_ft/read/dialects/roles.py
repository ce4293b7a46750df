"""Whether a value is a message, and who speaks in it."""

from gemma4_ft.conversation import Json
from gemma4_ft.read.columns import NAMES, ROLE_KEYS, first, fold, folded
from gemma4_ft.read.dialects import envelopes, responses
from gemma4_ft.read.draft import Role

_SPELLINGS: dict[Role, str] = {
    "system": "system developer",
    "user": "user human prompter",
    "model": "assistant model gpt chatgpt chat_gpt bot ai bard bing chatbot chat_bot gemini ai_message_chunk",
    "tool": "tool function observation tool_response tool_result function_response function_result ipython",
}
ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
ANSWER_KEYS = (*NAMES["response"], "ai", "model", "agent")


def is_message(value: Json) -> bool:
    if not isinstance(value, dict):
        return False
    if "role" in value or "parts" in value or responses.is_item(value) or envelopes.is_envelope(value):
        return True
    return any(fold(key) in ("role", "from") for key in value) or role_of(value) is not None


def role_of(message: Json) -> Role | None:
    """The role that a message has under one of its usual names."""
    return ROLES.get(role_name(first(folded(message), (*ROLE_KEYS, "type"))) or "")


def is_exchange(value: Json) -> bool:
    """A question and its answer in one object, under the names of a table's columns."""
    keys = {fold(key) for key in value} if isinstance(value, dict) else set()
    return not keys.isdisjoint(NAMES["prompt"]) and not keys.isdisjoint(ANSWER_KEYS)


def role_name(name: Json) -> str | None:
    return None if name is None else fold(str(name.get("role") if isinstance(name, dict) else name))
