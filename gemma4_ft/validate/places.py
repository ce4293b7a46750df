"""Words for where in a conversation a fault lies.

Messages are counted within their kind, because the readers join and split the messages of a record.
"""

import json
from collections.abc import Iterator, Sequence

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code

Fault = tuple[Code, str]

_LONGEST_QUOTE, _MOST_LISTED = 80, 10


def child(path: str, key: str | int) -> str:
    """The JSON path of a field or item."""
    if isinstance(key, int):
        return f"{path}[{key}]"
    if key.lstrip("$").isidentifier():
        return f"{path}.{short(key)}"
    return f"{path}[{json.dumps(short(key), ensure_ascii=False)}]"


def strings(value: Json) -> Iterator[str]:
    """Every string in a JSON value, keys included."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            yield from value
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value


def short(text: str, limit: int = _LONGEST_QUOTE) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def listed(items: Sequence[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


def numbered(kind: str, numbers: Sequence[int]) -> str:
    """For instance "step 2" or "steps 2, 5"."""
    return f"{kind}{'s' * (len(numbers) > 1)} {listed([str(number) for number in numbers])}"
