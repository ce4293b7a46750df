"""What to tell someone whose record is in no dialect."""

import shlex

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import NAMES, fold
from gemma4_ft.read.dialects.chat import is_message
from gemma4_ft.read.values import describe

UNKNOWN_RECORD = Code("unknown-record", "error", "Name the columns with --map PART=COLUMN.")
NOT_A_CONVERSATION = Code("not-a-conversation", "error", "Train on data that has questions and the model's answers.")

_SCHEMA_KEYS = {"parameters", "inputSchema", "input_schema"}


def unknown_record(data: Json) -> RecordStopped:
    if not isinstance(data, dict) or not data:
        return RecordStopped(NOT_A_CONVERSATION, f"The record is {describe(data)}, which holds no conversation.")
    texts = [key for key, value in data.items() if isinstance(value, str) and not _is_id(key)]
    if ("name" in data and data.keys() & _SCHEMA_KEYS) or (data.keys() & {"tools", "function"} and not texts):
        return RecordStopped(
            NOT_A_CONVERSATION, "The record holds tools and no conversation: give its file to --tools."
        )
    found = f"The record is {describe(data)}"
    for key, value in data.items():
        if isinstance(value, list) and value and is_message(value[0]):
            return RecordStopped(UNKNOWN_RECORD, f"{found}, which is no known dialect. Try {_option('messages', key)}.")
    if len(texts) < 2:
        return RecordStopped(
            NOT_A_CONVERSATION, f"{found}, and holds no conversation: no turns, no question and answer."
        )
    longest = sorted(texts, key=lambda key: len(data[key]))[-2:]
    guesses = [key for key in texts if key in longest]
    response = next((key for key in texts if fold(key) in NAMES["response"]), None)
    prompt = next((key for key in texts if fold(key) in NAMES["prompt"]), None)
    prompt = prompt or next(key for key in guesses if key != response)
    response = response or next(key for key in reversed(guesses) if key != prompt)
    options = f"{_option('prompt', prompt)} {_option('response', response)}"
    return RecordStopped(UNKNOWN_RECORD, f"{found}, which is no known dialect. Try {options}.")


def _is_id(key: str) -> bool:
    return fold(key) in ("id", "uuid") or fold(key).endswith("_id")


def _option(part: str, column: str) -> str:
    return f"--map {shlex.quote(f'{part}={column}')}"
