"""The names under which datasets keep each part of a conversation, and `--map`, which gives any other."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from gemma4_ft.conversation import Json
from gemma4_ft.errors import UsageError, nearest
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.values import embedded

MISSING_COLUMN = Code("missing-column", "error", "Give --map PART=COLUMN a column that every record has.")

# In order of preference.
NAMES = {
    part: tuple(names.split())
    for part, names in {
        "messages": "messages conversations conversation contents traj trajectory dialog dialogue turns chat",
        "system": "system system_prompt system_message system_instruction systeminstruction",
        "prompt": "prompt instruction question query problem user human q input inputs input_text user_message",
        "context": "context input",
        "response": "response completion output answer assistant solution gpt bot a target targets outputs"
        " output_text assistant_message reply",
        "thought": "thought reasoning reasoning_content thinking complex_cot cot",
        "history": "history",
        "tools": "tools functions function available_tools",
        "images": "images image image_path image_url",
        "audios": "audios audio audio_path audio_url",
        "text": "text",
        "label": "label kto_tag",
    }.items()
}
_PART_OF = {name: part for part, names in reversed(NAMES.items()) for name in names} | {"input": "context"}

ABSENT = object()


def part_named(name: str) -> str:
    if (part := _PART_OF.get(fold(name))) is None:
        raise UsageError(f"--map knows no part of a conversation called {name!r}. {nearest(name, NAMES)}")
    return part


@lru_cache(maxsize=1024)
def fold(name: object) -> str:
    return "_".join(str(name).lower().split())


def folded(data: dict[str, Json]) -> dict[str, Json]:
    """The columns that hold something, under names in which letter case and spacing do not count."""
    return {fold(key): value for key, value in data.items() if value is not None and value == value}


def first(record: Mapping[str, Json], names: Iterable[str]) -> Json:
    """The value of the first of these columns that is filled."""
    for name in names:
        if name in record and (value := record[name]) is not None and value != "" and value != []:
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


def mapped(data: dict[str, Json], mapping: Mapping[str, str]) -> dict[str, Json]:
    """The folded record, with each mapped column under the name of its part and under no other."""
    parts = {part_named(name): column for name, column in mapping.items()}
    hidden = {fold(column) for column in parts.values()}
    hidden.update(name for part in parts for name in NAMES[part])
    if "prompt" in parts or "text" in parts:
        hidden.update(NAMES["messages"], NAMES["context"])
    if "response" in parts:
        hidden.update(("chosen", "answers"))
    record = {name: value for name, value in folded(data).items() if name not in hidden}
    for part, column in parts.items():
        if (value := look_up(data, column)) is ABSENT:
            raise RecordStopped(MISSING_COLUMN, f"The record has no {column!r}. {nearest(column, map(str, data))}")
        if value is not None:
            record[part] = value
    return record
