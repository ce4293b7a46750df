"""Labels that call an answer bad, and scores that nothing uses."""

import re
from functools import lru_cache

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import NAMES, fold
from gemma4_ft.read.conditions import parse_condition
from gemma4_ft.read.options import ReadOptions
from gemma4_ft.read.values import scalar

LABELLED_BAD = Code("labelled-bad", "warning", "It is left out, since training would teach the bad answer.")
_SCORE = re.compile(r"(^|_)(rewards?|scores?|ratings?|accuracy|correct|success|resolved|passed|completed)$")


def drop_if_labelled_bad(record: dict[str, Json]) -> None:
    """Only `false` counts: a label of 0 is as often the number of a class."""
    for name in NAMES["label"]:
        if name in record and scalar(record[name]) is False:
            raise RecordStopped(LABELLED_BAD, f"The record's {name} is false.")


def unused_scores(data: Json, options: ReadOptions) -> dict[str, Json]:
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
