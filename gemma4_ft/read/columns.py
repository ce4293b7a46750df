"""The names under which datasets keep each part of a conversation."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from gemma4_ft.conversation import Json
from gemma4_ft.read.values import embedded

# In order of preference.
NAMES = {
    part: tuple(names.split())
    for part, names in {
        "messages": "messages conversations conversation contents traj trajectory dialog dialogue turns chat"
        " chat_messages",
        "system": "system system_prompt system_message system_instruction systeminstruction system_content preamble"
        " instructions",
        "prompt": "prompt instruction question query problem user human q input inputs input_text user_message"
        " user_content user_input user_prompt user_query message",
        "context": "context input contexts passage passages paragraph paragraphs document documents article background"
        " evidence retrieved_context retrieved_contexts ctxs knowledge "
        + " ".join(
            f"{name}{gap}{n}" for name in ("context", "passage", "document") for gap in ("", "_") for n in range(10)
        ),
        "response": "response completion output answer assistant solution gpt bot a target targets outputs"
        " output_text assistant_message assistant_content assistant_response bot_response model_response reply"
        " response_body worked_solution full_solution detailed_solution long_answer final_answer",
        "thought": "thought reasoning reasoning_content thinking complex_cot cot chain_of_thought rationale",
        "history": "history chat_history conversation_history",
        "tools": "tools functions function available_tools tool_definitions tool_schemas tool_specs tool_list",
        "calls": "tool_calls tool_call function_calls function_call calls",
        "tool_name": "tool_name function_name api_name tool",
        "arguments": "tool_arguments function_arguments tool_args function_args tool_input tool_parameters arguments"
        " args parameters params",
        "result": "tool_result tool_output tool_response function_result function_response function_output observation",
        "chosen": "chosen chosen_messages preferred_output chosen_response response_chosen chosen_answer chosen_output"
        " chosen_completion preferred preferred_response preferred_answer accepted accepted_answer good_response"
        " good_answer best_answer best_response winning_response",
        "images": "images image image_path image_url",
        "audios": "audios audio audio_path audio_url",
        "text": "text",
        "label": "label kto_tag",
    }.items()
}
ROLE_KEYS = ("role", "from", "speaker", "author", "sender")
CONTENT_KEYS = ("content", "value", "text", "message", "utterance")

WORSE_ANSWER = re.compile(r"reject|(non|dis|un|less)_?preferred|loser|losing|worse|(^|_)(bad|wrong|incorrect)(_|$)")
"""Finds the name of a column that holds the answer not to give."""

ABSENT = object()

_CAMEL_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z][A-Za-z])")


@lru_cache(maxsize=4096)
def fold(name: object) -> str:
    """One spelling for `toolCalls`, `Tool Calls` and `tool-calls`: `tool_calls`."""
    words = _CAMEL_HUMP.sub(" ", str(name)).replace("-", " ").lower().split()
    return "_".join(words)


def folded(data: Json) -> dict[str, Json]:
    """The keys of an object that hold something, under their folded names. Anything else has none."""
    if not isinstance(data, dict):
        return {}
    return {fold(key): value for key, value in data.items() if value is not None}


def is_filled(value: Json) -> bool:
    return value is not None and value != "" and value != []


def first(record: Mapping[str, Json], names: Iterable[str]) -> Json:
    """The value of the first of these columns that is filled."""
    for name in names:
        if name in record and is_filled(value := record[name]):
            return value
    return None


def look_up(data: Json, path: str) -> Json:
    """The value of a column, or of a path such as `info.scores.0`, or `ABSENT`."""
    if isinstance(data, dict):
        for key in (path, *data):
            if key in data and fold(key) == fold(path):
                return data[key]
    elif isinstance(data, list) and path.isdecimal() and int(path) < len(data):
        return data[int(path)]
    head, dot, rest = path.partition(".")
    if not dot or (inner := look_up(data, head)) is ABSENT:
        return ABSENT
    return None if inner is None else look_up(embedded(inner), rest)
