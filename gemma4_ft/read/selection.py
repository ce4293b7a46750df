"""Which rows to train on: `--where`, labels that call an answer bad, and scores that nothing uses."""

import operator
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from gemma4_ft.conversation import Json
from gemma4_ft.errors import UsageError, nearest
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import ABSENT, NAMES, fold, look_up
from gemma4_ft.read.values import scalar

if TYPE_CHECKING:
    from gemma4_ft.read.records import ReadOptions

FILTERED = Code("filtered", "warning", "Loosen --where to keep it.")
NOT_COMPARABLE = Code("where-not-applicable", "warning", "The record is left out. Check the column that --where names.")
LABELLED_BAD = Code("labelled-bad", "warning", "It is left out, since training would teach the bad answer.")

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
_SCORE = re.compile(r"(^|_)(rewards?|scores?|ratings?|accuracy|correct|success|resolved|passed|completed)$")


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


def drop_if_labelled_bad(record: dict[str, Json]) -> None:
    """Only `false` counts: a label of 0 is as often the number of a class."""
    for name in NAMES["label"]:
        if name in record and scalar(record[name]) is False:
            raise RecordStopped(LABELLED_BAD, f"The record's {name} is false.")


def unused_scores(data: Json, options: "ReadOptions") -> dict[str, Json]:
    """The record's columns that look like a verdict on its answers, and that no condition tests."""
    if not isinstance(data, dict):
        return {}
    scores = {}
    for key in data:
        if _is_score(key) and isinstance(value := scalar(data[key]), int | float):
            if key == "label" and (isinstance(value, bool) or not data.keys() & {"messages", "completion"}):
                continue
            if all(fold(parse_condition(text).column) != fold(key) for text in options.where):
                scores[key] = value
    return scores


@lru_cache(maxsize=1024)
def _is_score(key: str) -> bool:
    return key == "label" or (bool(_SCORE.search(fold(key))) and "rejected" not in fold(key))
