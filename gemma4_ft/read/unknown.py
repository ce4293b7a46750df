"""What to tell someone whose record is in no dialect."""

import shlex

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.assemble import EMPTY_ANSWER
from gemma4_ft.read.columns import NAMES, fold
from gemma4_ft.read.dialects.chat import is_message
from gemma4_ft.read.values import describe, embedded

UNKNOWN_RECORD = Code("unknown-record", "error", "Name the columns with --map PART=COLUMN.")
NO_QUESTION = Code("no-question", "error", "Fill it in, or remove the row.")
NOT_A_CONVERSATION = Code("not-a-conversation", "error", "Train on data that has questions and the model's answers.")

_SCHEMA_KEYS = {"parameters", "inputSchema", "input_schema"}


def unknown_record(data: Json) -> RecordStopped:
    if not isinstance(data, dict) or not data:
        return RecordStopped(NOT_A_CONVERSATION, f"The record is {describe(data)}, which holds no conversation.")
    prompt, response = _named(data, "prompt"), _named(data, "response")
    if prompt and data[prompt] in (None, "") and response:
        return RecordStopped(NO_QUESTION, f"The record's {prompt} is empty.")
    if prompt and response and data[response] is None:
        return RecordStopped(EMPTY_ANSWER, f"The record's {response} is null.")
    texts = [key for key, value in data.items() if isinstance(value, str) and _may_be_turn(key)]
    if ("name" in data and data.keys() & _SCHEMA_KEYS) or (data.keys() & {"tools", "function"} and not texts):
        return RecordStopped(NOT_A_CONVERSATION, "The record holds tools but no conversation: use it with --tools.")
    found = f"The record is {describe(data)}"
    for key, value in data.items():
        if isinstance(value := embedded(value), list) and value and is_message(value[0]):
            return RecordStopped(UNKNOWN_RECORD, f"{found}, which is no known dialect. Try {_option('messages', key)}.")
    if len(texts) < 2:
        lack = "an answer" if prompt else "a question" if response else "messages, or a question and an answer"
        return RecordStopped(NOT_A_CONVERSATION, f"{found}. It holds no conversation, for it lacks {lack}.")
    longest = sorted(texts, key=lambda key: len(data[key]))[-2:]
    guesses = [key for key in texts if key in longest]
    prompt = prompt or next(key for key in guesses if key != response)
    response = response or next(key for key in reversed(guesses) if key != prompt)
    options = f"{_option('prompt', prompt)} {_option('response', response)}"
    return RecordStopped(UNKNOWN_RECORD, f"{found}, which is no known dialect. Try {options}.")


def _named(data: dict[str, Json], part: str) -> str | None:
    return next((key for name in NAMES[part] for key in data if fold(key) == name), None)


def _may_be_turn(key: str) -> bool:
    return fold(key) not in ("id", "uuid", *NAMES["system"]) and not fold(key).endswith("_id")


def _option(part: str, column: str) -> str:
    return f"--map {shlex.quote(f'{part}={column}')}"
