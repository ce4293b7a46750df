"""The conditions of `--where`."""

import operator
import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from gemma4_ft.conversation import Json
from gemma4_ft.errors import UsageError, nearest
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import ABSENT, look_up
from gemma4_ft.read.values import scalar

FILTERED = Code("filtered", "warning", "Loosen --where to keep it.")
NOT_COMPARABLE = Code("where-not-applicable", "warning", "The record is left out. Check the column that --where names.")

_OPERATORS: dict[str, Callable[[Json, Json], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
_CONDITION = re.compile(rf"([^<>=!]*[^<>=!\s])\s*({'|'.join(_OPERATORS)})\s*([^<>=\s].*)", re.DOTALL)


class Condition(NamedTuple):
    column: str
    compare: Callable[[Json, Json], bool]
    value: Json


@cache
def parse_condition(text: str) -> Condition:
    if (match := _CONDITION.fullmatch(text.strip())) is None:
        raise UsageError(
            f"--where {text!r} is not a condition. Write a column, one of {' '.join(_OPERATORS)} and a value,"
            " in quotes so that the shell leaves it alone: --where 'reward>=1'"
        )
    column, sign, value = match.groups()
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1]
    return Condition(column, _OPERATORS[sign], scalar(value))


def apply_where(data: Json, conditions: tuple[str, ...]) -> None:
    for text in conditions:
        column, compare, wanted = parse_condition(text)
        if (found := look_up(data, column)) is ABSENT:
            hint = nearest(column, map(str, data)) if isinstance(data, dict) and data else ""
            raise RecordStopped(NOT_COMPARABLE, f"The record has no {column!r}. {hint}".strip())
        found = scalar(found)
        try:
            kept = compare(found, wanted)
        except TypeError:
            if found is not None:
                raise RecordStopped(NOT_COMPARABLE, f"{found!r:.60} cannot be compared as in {text!r}.") from None
            kept = False
        if not kept:
            raise RecordStopped(FILTERED, f"The record does not meet {text!r}.")
