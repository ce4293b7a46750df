"""Lists of messages: OpenAI chat, Gemma's own, ShareGPT, and the shapes of ms-swift and LlamaFactory."""

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import first, fold, folded
from gemma4_ft.read.dialects import gemini, responses
from gemma4_ft.read.dialects.parts import read_content, read_result
from gemma4_ft.read.draft import BAD_MESSAGE, HIDDEN_THOUGHT, UNSUPPORTED_CONTENT, Draft, Role, Turn
from gemma4_ft.read.media import media_from
from gemma4_ft.read.values import as_text, describe, embedded, scalar

UNKNOWN_ROLE = Code("unknown-role", "error", "Use system, user, assistant or tool.")
WEIGHT_IGNORED = Code("weight-ignored", "warning", "A message is trained or not: use 1 or 0.")

_SPELLINGS: dict[Role, str] = {
    "system": "system developer",
    "user": "user human prompter",
    "model": "assistant model gpt chatgpt bot ai bard bing chatbot",
    "tool": "tool function observation tool_response tool_result function_response function-response ipython",
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_CALLERS = ("function_call", "function-call", "tool_call", "tool_calls")
_ROLE_KEYS = ("role", "from", "speaker", "author", "type")
_CONTENT_KEYS = ("content", "value", "text", "message")
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_WEIGHT_KEYS = frozenset({"weight", "loss", "loss_weight", "loss_scale", "train", "training", "trainable"})
_ASKER_KEYS, _ANSWERER_KEYS = ("human", "user", "input"), ("assistant", "gpt", "output")
_RESULT_KEYS = frozenset({"role", "content", "name", "tool_call_id"})
_CALLER_KEYS = frozenset({"role", "content", "tool_calls"})
_BASIC_KEYS = frozenset({"role", "content", "from", "value", "name", "tool_call_id"})


def is_message(value: Json) -> bool:
    return isinstance(value, dict) and (
        any(fold(key) in ("role", "from") for key in value) or responses.is_item(value) or "parts" in value
    )


def read_messages(messages: Json, draft: Draft) -> None:
    messages = embedded(messages)
    if isinstance(messages, dict):
        messages = _rows(messages)
    if not isinstance(messages, list):
        raise RecordStopped(BAD_MESSAGE, f"The messages are {describe(messages)}, not a list or valid JSON for one.")
    for index, message in enumerate(messages):
        if type(message) is dict and _read_usual(message, draft):
            continue
        message = embedded(message)
        if isinstance(message, dict):
            _message(message, messages[index + 1] if index + 1 < len(messages) else None, draft)
        elif isinstance(message, list) and all(map(is_message, message)):
            read_messages(message, draft)
        elif isinstance(message, list) and len(message) == 2:
            read_exchange(message[0], message[1], draft)
        else:
            draft.next_message()
            draft.fault(BAD_MESSAGE, f"is {describe(message)}, with no role")


def read_exchange(question: Json, answer: Json, draft: Draft) -> None:
    read_plain("user", question, draft)
    read_plain("model", answer, draft)


def read_plain(role: Role, content: Json, draft: Draft) -> None:
    draft.next_message()
    draft.turn(role)
    read_content(role, content, draft)


def _read_usual(message: dict[str, Json], draft: Draft) -> bool:
    """A short cut for the shapes that nearly all messages have. `_message` gives the same for them."""
    name, text = message.get("role") or message.get("from"), message.get("content") or message.get("value")
    role = _ROLES.get(name) if type(name) is str else None
    if role and type(text) is str and len(message) == 2:
        draft.turns.append(Turn(role, draft.number + 1, [text]))
    elif role == "tool" and type(text) is str and _RESULT_KEYS.issuperset(message):
        key, tool = message.get("tool_call_id"), message.get("name")
        draft.turns.append(Turn(role, draft.number + 1, [text], id=key, name=tool))
    elif role == "model" and not text and message.get("tool_calls") and _CALLER_KEYS.issuperset(message):
        draft.next_message()
        draft.calls(message["tool_calls"])
        draft.turn("model")
        return True
    else:
        return False
    draft.number += 1
    return True


def _rows(columns: dict[str, Json]) -> list[Json]:
    """One message, or several stored as a list for each field, as `datasets.Sequence` does."""
    if not all(isinstance(column, list) for column in columns.values()) or len(set(map(len, columns.values()))) > 1:
        return [columns]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _role_name(message: Json) -> str | None:
    name = first(message, _ROLE_KEYS) if isinstance(message, dict) else None
    return None if name is None else fold(str(name.get("role") if isinstance(name, dict) else name))


def _message(given: dict[str, Json], following: Json, draft: Draft) -> None:
    message = given if "role" in given and "content" in given else folded(given)
    if "type" in message and responses.is_item(message):
        responses.read_item(message, draft)
        return
    name = _role_name(message)
    if name is None and message.keys() & _ASKER_KEYS and message.keys() & _ANSWERER_KEYS:
        if message.get("system"):
            read_plain("system", message["system"], draft)
        read_exchange(first(message, _ASKER_KEYS), first(message, _ANSWERER_KEYS), draft)
        return
    draft.next_message()
    if not _BASIC_KEYS.issuperset(message):
        draft.trained = _is_trained(message, draft)
    role = _ROLES.get(name or "")
    content = first(message, _CONTENT_KEYS)
    if role == "user" and given.get("tool_calls", ()) is None:
        draft.padded = True
    if message.get("parts") is not None and (role or name is None):
        gemini.read_parts("model" if role == "model" else "system" if role == "system" else "user", message, draft)
    elif role == "model":
        _model(message, content, following, draft)
    elif role and message.get("tool_responses"):
        _responses(message["tool_responses"], draft)
        read_content("user", content, draft)
    elif role == "tool":
        content = message.get("content", content)
        read_result(content, first(message, ("tool_call_id", "call_id")), first(message, ("name", "tool_name")), draft)
    elif role:
        _input(role, message, content, draft)
    elif name in _CALLERS:
        _caller(content if content is not None else message.get("tool_calls"), draft)
    elif name is None:
        draft.fault(BAD_MESSAGE, f"has no role: it is {describe(given)}")
    else:
        draft.fault(UNKNOWN_ROLE, f"has the role {name!r:.40}, which Gemma 4 does not know")


def _input(role: Role, message: dict[str, Json], content: Json, draft: Draft) -> None:
    if first(message, ("tool_calls", "function_call")):
        draft.fault(BAD_MESSAGE, f"is from the {role}, but only the model can call tools")
    if tools := first(message, ("tools", "functions")):
        draft.tools.append(tools)
    if isinstance(images := message.get("images"), list):
        for image in images:
            draft.say(role, media_from("image", image))
    if content is not None:
        read_content(role, content, draft)
    elif message.keys() - _BASIC_KEYS and not (tools or images or message.keys() & _CONTENT_KEYS):
        draft.fault(BAD_MESSAGE, f"has no content: it is {describe(message)}")
    elif not tools:
        draft.turn(role)


def _model(message: dict[str, Json], content: Json, following: Json, draft: Draft) -> None:
    """In Google's shape, content beside calls and their results is the answer, unless a model message follows."""
    calls = embedded(first(message, ("tool_calls", "function_call", "function_calls")))
    results = embedded(message.get("tool_responses"))
    if calls or not results:
        draft.turn("model")
    if (thought := first(message, _THOUGHT_KEYS)) is not None:
        draft.think(thought)
    elif isinstance(details := first(message, ("reasoning_details", "thinking_blocks")), list):
        read_content("model", details, draft)
    elif message.get("reasoning_signature"):
        draft.fault(HIDDEN_THOUGHT, "has a thought that its vendor encrypted")
    if message.get("audio"):
        draft.fault(UNSUPPORTED_CONTENT, "is a spoken answer, and Gemma 4 writes only text")
    if content is None:
        content = first(message, ("refusal", "tool_plan"))
    beside = not results or (calls and _ROLES.get(_role_name(embedded(following)) or "") == "model")
    if beside:
        read_content("model", content, draft)
    if calls:
        draft.calls(calls)
    if results:
        _responses(results, draft)
    if not beside and not (isinstance(content, str) and content.isspace()):
        read_content("model", content, draft)
    if (summary := message.get("thought_summary")) and draft.turns and draft.turns[-1].role == "model":
        draft.turns[-1].summary = as_text(summary)


def _responses(results: Json, draft: Draft) -> None:
    for result in results if isinstance(results, list) else [results]:
        if isinstance(result := embedded(result), dict) and "response" in result:
            draft.result(result["response"], first(result, ("id", "tool_call_id")), result.get("name"))
        else:
            draft.fault(BAD_MESSAGE, f"has a tool response that is {describe(result)}, not a name and a response")


def _caller(content: Json, draft: Draft) -> None:
    """A message whose whole content is calls. LlamaFactory lets a thought stand before them."""
    if isinstance(content, str) and content.lstrip().startswith("<think>") and "</think>" in content:
        thought, _, content = content.lstrip().removeprefix("<think>").partition("</think>")
        draft.think(thought)
    if isinstance(content, str) and content.lstrip().startswith("<tool_call>"):
        draft.say("model", content)
    else:
        draft.calls(content)


def _is_trained(message: dict[str, Json], draft: Draft) -> bool:
    trained = scalar(message.get("masked")) is not True
    for key in sorted(_WEIGHT_KEYS.intersection(message)):
        weight = scalar(message[key])
        if weight == 0:
            trained = False
        elif weight is not None and weight != 1:
            draft.fault(WEIGHT_IGNORED, f"has {key} {describe(weight)}, which is read as 1")
    if first(message, ("train_detail", "training_detail")):
        draft.fault(WEIGHT_IGNORED, "has weights for parts of its text, which are not used")
    return trained
