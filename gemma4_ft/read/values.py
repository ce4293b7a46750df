"""JSON values: their limits, and the forms in which they hide inside strings."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress

import msgspec

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped

TOO_DEEP = Code("too-deep", "error", "Flatten the value, or store it as a string.")
NOT_JSON_VALUE = Code("not-json-value", "error", "Write it as a string, a finite number or null.")
LONE_SURROGATE = Code("lone-surrogate", "error", "Remove it or complete the character: an emoji was probably cut.")
DUPLICATE_KEY = Code("duplicate-key", "error", "Keep one of the two, or rename one.")

MAX_DEPTH = 64
_MAX_PYTHON_LITERAL = 1_000_000  # Python's parser needs some hundred times the memory of its input.

_ESCAPED_COLON = re.compile(rb"\\u003[aA]")
_WORDS = {"true": True, "false": False, "null": None, "": None}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
_OPENS_STRUCTURE = re.compile(r"\s*[\[{]")


class Spelled(float):
    """A number that the file spells in another way than Python would, such as `3.10`."""

    text: str


def spelled_float(text: str) -> float:
    if repr(number := float(text)) == text or not math.isfinite(number):
        return number
    spelled = Spelled(text)
    spelled.text = text
    return spelled


def plain_float(value: object) -> float:
    """A hook for msgspec, which encodes no subclass of float."""
    if not isinstance(value, Spelled):
        raise TypeError(f"a {type(value).__name__} has no JSON form")
    return float(value)


def too_deep() -> RecordStopped:
    return RecordStopped(TOO_DEEP, f"The record nests lists and objects more than {MAX_DEPTH} levels deep.")


def lone_surrogate(error: UnicodeEncodeError) -> RecordStopped:
    before, half = error.object[max(error.start - 30, 0) : error.start], error.object[error.start]
    return RecordStopped(LONE_SURROGATE, f"After {before!r} comes {half!r}, which is only half of a character.")


def refuse_repeats(raw: bytes, written_again: bytes) -> None:
    """Raise if a key stands twice in one object of `raw`, given its decoded value encoded once more.

    The decoder keeps one of the two, and the other's colon goes with it. Counting colons is far cheaper than Python's
    parser, which alone can name the key. A colon that `raw` escapes could make up for a lost one.
    """
    if written_again.count(b":") != raw.count(b":") or (b"\\" in raw and _ESCAPED_COLON.search(raw)):
        json.loads(raw, object_pairs_hook=without_repeats, parse_int=str)


def without_repeats(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    fields: dict[str, Json] = {}
    for key, value in pairs:
        if key in fields:
            raise RecordStopped(DUPLICATE_KEY, f"The key {key!r:.80} stands twice in one object, so one would be lost.")
        fields[key] = value
    return fields


def parse(text: str) -> Json:
    """JSON, or the Python literal that `str()` of a dict or a list leaves in a dataset. Raises `ValueError`."""
    try:
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError:
            value = _parse_loosely(text)
            json.dumps(value, ensure_ascii=False).encode()  # An escape may have spelled a lone surrogate.
            return value
    except UnicodeEncodeError as error:
        raise lone_surrogate(error) from None
    except RecursionError:
        raise too_deep() from None


def parse_strictly(text: str) -> Json:
    """As `parse`, but a key that stands twice raises `RecordStopped`."""
    value = parse(text)
    if isinstance(value, dict) and text.count(":") > len(value):
        with suppress(ValueError):  # It is a Python literal.
            json.loads(text, strict=False, object_pairs_hook=without_repeats)
    return value


def _parse_loosely(text: str) -> Json:
    try:
        return json.loads(text, strict=False)
    except ValueError as error:
        if len(text) > _MAX_PYTHON_LITERAL or not _OPENS_STRUCTURE.match(text):
            raise
        try:
            with warnings.catch_warnings(action="ignore"):
                return json.loads(json.dumps(ast.literal_eval(text.strip())))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise error from None


def embedded(value: Json) -> Json:
    """The list or object that a string spells. Anything else comes back as it is."""
    if isinstance(value, str) and _OPENS_STRUCTURE.match(value):
        try:
            return parse(value)
        except ValueError:
            pass
    return value


def scalar(value: Json) -> Json:
    """The number, truth value or null that a cell spells, for tables hold only text."""
    if not isinstance(value, str):
        return None if isinstance(value, float) and math.isnan(value) else value
    word = value.strip().lower()
    if word in _WORDS:
        return _WORDS[word]
    if len(word) > 40 or not _NUMBER.fullmatch(word):
        return value
    return int(word) if word.lstrip("+-").isdigit() else float(word)


def check_plain(value: Json, depth: int = 0) -> None:
    """Refuse what the format cannot write."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise RecordStopped(NOT_JSON_VALUE, f"The key {key!r:.60} is not a string.")
        value = value.values()
    elif not isinstance(value, list):
        if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
            return
        raise RecordStopped(NOT_JSON_VALUE, f"A call, result or declaration holds {value!r:.60}, which JSON lacks.")
    if depth >= MAX_DEPTH:
        raise too_deep()
    for item in value:
        if type(item) is not str:
            check_plain(item, depth + 1)


def as_text(value: Json) -> str:
    if isinstance(value, str):
        return value
    check_plain(value)
    return _json_text(value)


def _json_text(value: Json) -> str:
    """As `json.dumps` writes it, but each number as the file spelled it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json_text(key)}: {_json_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json_text, value)) + "]"
    return value.text if isinstance(value, Spelled) else json.dumps(value, ensure_ascii=False)


def describe(value: Json) -> str:
    """A value in a few words, for a message."""
    if isinstance(value, dict):
        return f"an object with the keys {', '.join(map(repr, value)):.200}" if value else "an empty object"
    if isinstance(value, list):
        return f"a list of {len(value)}"
    return "null" if value is None else f"{value!r:.80}"
