"""Lists of messages: OpenAI chat, Gemma's own, Harmony's, ShareGPT, and the shapes of ms-swift and LlamaFactory."""

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import CONTENT_KEYS, NAMES, ROLE_KEYS, first, fold, folded
from gemma4_ft.read.dialects import envelopes, responses, vercel
from gemma4_ft.read.dialects.parts import read_content, read_parts, read_result
from gemma4_ft.read.draft import BAD_MESSAGE, HIDDEN_THOUGHT, UNSUPPORTED_CONTENT, Draft, Role, Turn
from gemma4_ft.read.endings import CUT_ANSWER, check_ending
from gemma4_ft.read.fields import Fields
from gemma4_ft.read.media import media_from
from gemma4_ft.read.selection import NEGATIVE_WEIGHT, says_failed
from gemma4_ft.read.values import as_text, describe, embedded, scalar

UNKNOWN_ROLE = Code("unknown-role", "error", "Say who it is, as in --map user=customer or --map assistant=advisor.")
WEIGHT_IGNORED = Code("weight-ignored", "warning", "A message is trained or not: use 1 or 0.")

_SPELLINGS: dict[Role, str] = {
    "system": "system developer",
    "user": "user human prompter",
    "model": "assistant model gpt chatgpt chat_gpt bot ai bard bing chatbot chat_bot gemini ai_message_chunk",
    "tool": "tool function observation tool_response tool_result function_response function_result ipython",
}
ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_CALLERS = ("function_call", "tool_call", "tool_calls")
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "thoughts")
_WEIGHT_KEYS = frozenset({"weight", "loss", "loss_weight", "loss_scale", "train", "training", "trainable"})
_VERDICT_KEYS = frozenset({"feedback", "user_feedback", "rating", "vote", "thumbs", "thumbs_up", "thumbs_down"})
_RESULT_KEYS = frozenset({"role", "content", "name", "tool_call_id"})
_MODEL_KEYS = frozenset({"role", "content", "tool_calls", "reasoning_content"})
_CONTENT_KEYS = (*CONTENT_KEYS, "body")
_ANSWER_KEYS = (*NAMES["response"], "ai", "model", "agent")


def is_message(value: Json) -> bool:
    if not isinstance(value, dict):
        return False
    if "role" in value or "parts" in value or responses.is_item(value) or envelopes.is_envelope(value):
        return True
    return any(fold(key) in ("role", "from") for key in value) or role_of(value) is not None


def role_of(message: Json) -> Role | None:
    """The role that a message has under one of its usual names."""
    return ROLES.get(_role_name(first(folded(message), (*ROLE_KEYS, "type"))) or "")


def is_exchange(value: Json) -> bool:
    """A question and its answer in one object, under the names of a table's columns."""
    keys = {fold(key) for key in value} if isinstance(value, dict) else set()
    return not keys.isdisjoint(NAMES["prompt"]) and not keys.isdisjoint(_ANSWER_KEYS)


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
        key, tool = message.get("tool_call_id"), _tool_name(message.get("name"))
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


def _role_name(name: Json) -> str | None:
    return None if name is None else fold(str(name.get("role") if isinstance(name, dict) else name))


def _tool_name(name: Json) -> Json:
    """Harmony puts the name in a namespace."""
    return name.removeprefix("functions.") if isinstance(name, str) else name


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
    name = _role_name(author)
    role = draft.options.names.roles.get(name or "") or ROLES.get(name or "")
    if isinstance(author, dict) and author.get("name"):
        message.setdefault("name", author["name"])
    elif isinstance(author, str) and author.startswith("functions."):
        role, message["name"] = "tool", author
    if len(message) > 1:
        draft.trained = _is_trained(message, draft)
    if role == "user" and message.get("tool_calls", ()) is None:
        draft.padded = True
    if role == "model":
        _model(message, following, draft)
    elif role and message.get("tool_responses"):
        _responses(message.pop("tool_responses"), draft)
        read_content("user", message.take(*_CONTENT_KEYS), draft)
    elif role == "tool" and not message.get("parts"):
        key, tool = message.take("tool_call_id", "call_id", "tool_use_id"), message.take("name", "tool_name")
        content = message.take(*_CONTENT_KEYS, "output", "result", "response", "error")
        read_result(message.get("content") if content is None else content, key, _tool_name(tool), draft)
    elif role or (name is None and message.get("parts")):
        _input("system" if role == "system" else "user", message, draft)
    elif name in _CALLERS:
        _caller(message, draft)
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
    read_plain("model", pair.take(*_ANSWER_KEYS), draft)
    draft.turn("model").trained = _is_trained(pair, draft)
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
    has_content_key = not message.keys().isdisjoint(_CONTENT_KEYS)
    if parts := message.take("parts"):
        read_parts(role, parts, draft)
    elif (content := message.take(*_CONTENT_KEYS)) is not None:
        read_content(role, content, draft)
    elif message.keys() - {"name", "parts"} and not (tools or images or has_content_key):
        keys = ", ".join(map(repr, message))
        draft.fault(BAD_MESSAGE, f"has no content, only {keys:.200}. --map content=KEY names the key that has it")
        message.clear()
    elif not tools:
        draft.turn(role)


def _model(message: Fields, following: Json, draft: Draft) -> None:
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
    content = None if parts else message.take(*_CONTENT_KEYS, "refusal", "tool_plan")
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
        _responses(results, draft)
    if not beside and not (isinstance(content, str) and content.isspace()):
        read_content("model", content, draft)
    if "thought_summary" in message and draft.turns and draft.turns[-1].role == "model":
        draft.turns[-1].summary = as_text(message.take("thought_summary") or "")


def _forget_copied_thought(message: Fields, draft: Draft) -> None:
    """Agent logs copy the text beside a call into a key of their own. `reasoning_content` is always meant."""
    text = first(message, _CONTENT_KEYS)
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
        draft.call(_tool_name(recipient), text)
    else:
        draft.think(text)
    return True


def _responses(results: Json, draft: Draft) -> None:
    for given in results if isinstance(results, list) else [results]:
        if isinstance(given := embedded(given), dict) and "response" in given:
            result = draft.open(given, "part")
            draft.result(result.pop("response"), result.take("id", "tool_call_id"), result.take("name"))
        else:
            draft.fault(BAD_MESSAGE, f"has a tool response that is {describe(given)}, not a name and a response")


def _caller(message: Fields, draft: Draft) -> None:
    """A message whose whole content is calls. A thought or a remark may stand before them, if they are in markup."""
    content = message.take(*_CONTENT_KEYS, "tool_calls")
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


def _is_trained(message: Fields, draft: Draft) -> bool:
    trained = scalar(message.take("masked")) is not True
    for key in sorted(_WEIGHT_KEYS.intersection(message)):
        weight = scalar(message.pop(key))
        if weight == 0:
            trained = False
        elif isinstance(weight, int | float) and weight < 0:
            draft.fault(NEGATIVE_WEIGHT, f"has {key} {weight}. Training would teach it, not push it away")
        elif weight is not None and weight != 1:
            draft.fault(WEIGHT_IGNORED, f"has {key} {describe(weight)}, which is read as 1")
    if message.take("train_detail", "training_detail"):
        draft.fault(WEIGHT_IGNORED, "has weights for parts of its text, which are not used")
    for key in _VERDICT_KEYS.intersection(message):
        if says_failed(key, scalar(message[key])):
            del message[key]
            draft.notes.counts["messages with a thumbs-down not trained"] += 1
            trained = False
    return trained
