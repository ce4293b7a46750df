"""What a record says of itself: that it failed, how it scored, and which label or split it has."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import NAMES, fold, folded
from gemma4_ft.read.fields import Columns
from gemma4_ft.read.options import ReadOptions
from gemma4_ft.read.values import scalar

LABELLED_BAD = Code("labelled-bad", "warning", "It is left out, since training would teach the bad answer.")
FAILED_EPISODE = Code("failed-episode", "warning", "It is left out. To train on it, name the column in --ignore.")
NEGATIVE_WEIGHT = Code("negative-weight", "error", "Use 0 to keep it as context and not train it, or 1 to train it.")

TRAINING_SPLITS = frozenset({"train", "training"})
HELD_OUT_SPLITS = frozenset(
    {"test", "testing", "valid", "validation", "val", "dev", "eval", "evaluation", "holdout", "heldout"}
)

_SCORE = re.compile(r"(^|_)(rewards?|scores?|ratings?|accuracy|correct|success|resolved|passed|completed)$")
_REWARD = re.compile(r"((final|total|episode|outcome|task)_)?reward")
_SUCCESS = re.compile(
    r"((is|was|task|tests?)_)?(resolved|success(ful)?|succeeded|completed|solved|passed|correct|thumbs?_?up|liked|helpful)"
)
_FAILURE = re.compile(r"((is|was|task)_)?(failed|thumbs?_?down|disliked|downvoted)")
_FEEDBACK = re.compile(r"((user|human)_)?(feedback|rating|vote|thumbs?|reaction)")
_OUTCOME = re.compile(r"outcome|verdict|result|status")
_THUMBS_DOWN = re.compile(r"thumbs?_?down|down(voted?)?|disliked?|\U0001f44e.?")
_HOLDERS = frozenset({"metadata", "meta", "info", "extra_info", "eval", "evaluation", "result", "feedback", "report"})
_SPLIT_COLUMNS = frozenset({"split", "data_split", "dataset_split", "set", "subset", "partition"})


def drop_if_failed(record: Columns, options: ReadOptions) -> None:
    """Unless the user has taken charge of the column, with `--where` or `--ignore`."""
    if not telling_names(tuple(record)):
        return
    for path, value in _telling(record, options):
        name = path.rpartition(".")[2]
        if name in NAMES["label"] and value is False:
            raise RecordStopped(LABELLED_BAD, f"The record's {path} is false.")
        if options.first_format:
            continue
        if name == "weight" and isinstance(value, int | float) and value < 0:
            raise RecordStopped(NEGATIVE_WEIGHT, f"The record's {path} is {value}. Training cannot push it away.")
        if says_failed(name, value) or (path == "weight" and value == 0):
            shown = str(value).lower() if isinstance(value, bool) else value
            raise RecordStopped(FAILED_EPISODE, f"The record's {path} is {shown}.")


def says_failed(name: str, value: Json) -> bool:
    if isinstance(value, dict):  # such as feedback: {rating: down}
        inner = folded(value) if _FEEDBACK.fullmatch(name) or _REWARD.fullmatch(name) else {}
        own = ("value", "type", "score") if _FEEDBACK.fullmatch(name) else ("value", "score", "total")
        return any(says_failed(name if key in own else key, item) for key, item in inner.items())
    if isinstance(value, str):
        word = fold(value)
        if _FEEDBACK.fullmatch(name):
            return word in ("negative", "bad") or bool(_THUMBS_DOWN.fullmatch(word))
        if _OUTCOME.fullmatch(name):
            return word in ("failed", "failure", "fail")
        return word == "no" if _SUCCESS.fullmatch(name) else name == "label" and word.startswith("thumbs_down")
    if not isinstance(value, int | float):
        return False
    if _REWARD.fullmatch(name):
        return value in (0, -1)
    if _FEEDBACK.fullmatch(name):
        return value == -1 or value is False or (value == 0 and "thumb" in name)
    if _SUCCESS.fullmatch(name):
        return value == 0
    if _FAILURE.fullmatch(name):
        return value == 1
    return value is (name == "rejected") and name in ("chosen", "accepted", "preferred", "rejected")


def classes(record: Columns, options: ReadOptions) -> tuple[tuple[str, str], ...]:
    """The class of each label and split that is left unread. `Account.end_source` draws the conclusions."""
    if not record or not telling_names(tuple(record)):
        return ()
    found = []
    for path, value in _telling(record, options):
        if path in NAMES["label"]:
            kind = "zero" if value == 0 else "one" if value == 1 else "other"
            found.append((record.mapped.get(path, path), kind))
        elif path.rpartition(".")[2] in _SPLIT_COLUMNS and isinstance(value, str):
            words = set(fold(value).replace("held_out", "heldout").replace("hold_out", "holdout").split("_"))
            if words & TRAINING_SPLITS:
                found.append((path, f"training:{value}"))
            elif words & HELD_OUT_SPLITS:
                found.append((path, "held out"))
    return tuple(found)


def _telling(record: Columns, options: ReadOptions) -> Iterator[tuple[str, Json]]:
    """The paths and values of the columns that may judge the record, also inside objects such as `metadata`."""
    has_options = bool(options.where or options.ignore)
    for name in telling_names(tuple(record)):
        inner: Mapping[str, Json] = folded(record[name]) if name in _HOLDERS else {}
        nested = [(f"{name}.{key}", inner[key]) for key in telling_names(tuple(inner)) if key != "weight"]
        for path, value in [(name, record[name]), *nested]:
            if has_options and _is_named(fold(record.mapped.get(path, path)), options):
                continue
            if (value := scalar(value)) is not None:
                yield path, value


def _is_named(path: str, options: ReadOptions) -> bool:
    """Whether an option names the column, a key inside it, or the object that holds it."""
    for named in options.tested | options.ignored:
        if named in (path, *path.split(".")) or named.startswith(f"{path}."):
            return True
    return False


@lru_cache(maxsize=1024)
def telling_names(names: tuple[str, ...]) -> tuple[str, ...]:
    known = {*NAMES["label"], *_HOLDERS, *_SPLIT_COLUMNS, "weight", "chosen", "accepted", "preferred", "rejected"}
    patterns = (_REWARD, _SUCCESS, _FAILURE, _FEEDBACK, _OUTCOME)
    return tuple(name for name in names if name in known or any(pattern.fullmatch(name) for pattern in patterns))


def unused_scores(data: Json, options: ReadOptions) -> dict[str, Json]:
    """The record's columns that look like a score of its answers, and that no option names."""
    if not isinstance(data, dict):
        return {}
    scores = {}
    for key in data:
        if not _is_score(key) or fold(key) in options.tested or fold(key) in options.ignored:
            continue
        if isinstance(value := scalar(data[key]), int | float):
            scores[key] = value
    return scores


@lru_cache(maxsize=1024)
def _is_score(key: str) -> bool:
    return bool(_SCORE.search(fold(key))) and "rejected" not in fold(key)


def judges_record(name: str) -> bool:
    """Whether a column of this name speaks of a whole episode, even where only its last message has it."""
    return name in _SPLIT_COLUMNS or bool(_REWARD.fullmatch(name) or _SUCCESS.fullmatch(name))
