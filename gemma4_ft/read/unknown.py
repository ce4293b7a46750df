"""What to tell someone whose record is in no dialect. A mapping is offered only where one reading is likely."""

import re
import shlex

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import NAMES, WORSE_ANSWER, fold, is_filled
from gemma4_ft.read.dialects.roles import is_exchange, is_message
from gemma4_ft.read.prose import is_prose, names_bookkeeping
from gemma4_ft.read.values import describe, embedded

UNKNOWN_RECORD = Code("unknown-record", "error", "Name the columns with --map PART=COLUMN.")
NO_HEADER = Code("no-header", "error", "Add a first row that names the columns, such as question,answer.")
NO_QUESTION = Code("no-question", "error", "Fill it in, or remove the row.")
NOT_A_CONVERSATION = Code("not-a-conversation", "error", "Train on data that has questions and the model's answers.")

_SCHEMA_KEYS = {"parameters", "inputSchema", "input_schema"}
_ASKS = re.compile(r"question|prompt|query|instruction|input|request|customer|user|^text$|^sentence$|^src$|^source$")
_ANSWERS = re.compile(r"answer|response|reply|output|completion|summary|translation|target|agent|^label$|^tgt$")
_ONE_OF_SEVERAL = re.compile(r"((^|_)[a-d]|\d)$")


def unknown_record(data: Json) -> RecordStopped:
    if not isinstance(data, dict) or not data:
        return RecordStopped(NOT_A_CONVERSATION, f"The record is {describe(data)}, which holds no conversation.")
    prompt, response = _named(data, "prompt"), _named(data, "response")
    if response in ("a", "A") and "b" in map(fold, data):  # Beside B, A is an option.
        response = None
    if prompt and response and not is_filled(data[prompt]):
        return RecordStopped(NO_QUESTION, f"The record's {prompt} is empty.")
    if sentence := next((key for key in data if is_prose(str(key))), None):
        message = f"A column is called {sentence!r:.80}, so the table seems to begin with a row of data."
        return RecordStopped(NO_HEADER, message)
    texts = [key for key, value in data.items() if isinstance(value, str) and _may_be_turn(key, value)]
    if ("name" in data and data.keys() & _SCHEMA_KEYS) or (data.keys() & {"tools", "function"} and not texts):
        return RecordStopped(NOT_A_CONVERSATION, "The record holds tools but no conversation: use it with --tools.")
    found = f"The record is {describe(data)}"
    lists = [key for key, value in data.items() if _holds_messages(value) and not WORSE_ANSWER.search(fold(key))]
    if len(texts) < 2 and not lists:
        lack = "an answer" if prompt else "a question" if response else "messages, or a question and an answer"
        return RecordStopped(NOT_A_CONVERSATION, f"{found}. It holds no conversation, for it lacks {lack}.")
    if lists:
        guess = {"messages": lists[0]} if len(lists) == 1 else {}
    else:
        guess = _likely_columns(data, texts, prompt, response)
    options = " ".join(f"--map {shlex.quote(f'{part}={column}')}" for part, column in guess.items())
    return RecordStopped(UNKNOWN_RECORD, f"{found}, which is no known dialect." + f" Try {options}." * bool(guess))


def _likely_columns(
    data: dict[str, Json], texts: list[str], prompt: str | None, response: str | None
) -> dict[str, str]:
    if any(_ONE_OF_SEVERAL.search(fold(key)) for key in texts):
        return {}
    prompt = prompt or _only([key for key in texts if _ASKS.search(fold(key)) and key != response])
    response = response or _only([key for key in texts if _ANSWERS.search(fold(key)) and key != prompt])
    others = [key for key in texts if key not in (prompt, response)]
    wanted = [prompt, response].count(None)
    if len(others) > wanted:
        others = [key for key in others if is_prose(data[key])]
    if wanted and len(others) != wanted:
        return {}
    others.sort(key=lambda key: not data[key].rstrip().endswith("?"))
    return {"prompt": prompt or others.pop(0), "response": response or others.pop(0)}


def _only(keys: list[str]) -> str | None:
    return keys[0] if len(keys) == 1 else None


def _holds_messages(value: Json) -> bool:
    value = embedded(value)
    return isinstance(value, list) and bool(value) and (is_message(value[0]) or is_exchange(value[0]))


def _named(data: dict[str, Json], part: str) -> str | None:
    return next((key for name in NAMES[part] for key in data if fold(key) == name), None)


def _may_be_turn(key: str, value: str) -> bool:
    name = fold(key)
    if name in NAMES["system"] or WORSE_ANSWER.search(name) or "negative" in name:
        return False
    return not names_bookkeeping(name) or (name == "source" and is_prose(value))
