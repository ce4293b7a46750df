"""Several answers to one prompt: chosen and rejected, a winner's index, or scores. Only the best one is trained."""

import re
from functools import lru_cache
from typing import NamedTuple

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.assemble import EMPTY_ANSWER
from gemma4_ft.read.columns import NAMES, WORSE_ANSWER, first, fold, folded, is_filled
from gemma4_ft.read.dialects.roles import is_message
from gemma4_ft.read.fields import Columns
from gemma4_ft.read.prose import names_bookkeeping
from gemma4_ft.read.values import embedded, scalar

SEVERAL_ANSWERS = Code("several-answers", "error", "Add a winner or scores column, or name the answer with --map.")
NO_WINNER = Code("no-winner", "warning", "It is left out, since neither answer is known to be good.")

_NUMBERED = re.compile(r"((?:model_)?(?:response|answer|output|completion|conversation|summary|candidate))_?([ab]|\d)")
_LISTS = ("responses", "completions", "generations", "outputs", "candidates", "summaries", "answers", "rollouts")
_RANKED = re.compile(r"(ranked|sorted)_\w+s|\w+s_ranked")
_WINNER = re.compile(
    r"(winner|winning|best|better|chosen|preferred|selected)(_(response|answer|output|model))?(_(id|idx|index))?"
    r"|preference|choice|label"
)
_WINNER_NAME = re.compile(r"(?:(?:model|response|answer|output|conversation|option)_?)?([ab]|\d+)")
_TIE = re.compile(r"(tie|draw|both|neither|equal)([_ ]\S{1,10})?")
_SCORES = ("scores", "rewards", "ratings", "score", "reward", "rating", "overall_score")
_RANKS = ("ranks", "rank", "ranking", "rankings")
_ANSWER_IN_ITEM = (*NAMES["response"], "text", "content", "messages")


class Pair(NamedTuple):
    """`chosen` is None where the record's ordinary answer is the chosen one."""

    chosen: Json
    rejected: Json


class _Shape(NamedTuple):
    worse: tuple[str, ...]
    numbered: dict[str, str]
    lists: tuple[str, ...]
    winners: tuple[str, ...]


def take_pair(record: Columns) -> Pair | None:
    """Raises `RecordStopped` if there are several answers and nothing says which is the best."""
    messages = record.get("messages")
    has_rollouts = type(messages) is list and bool(messages) and type(messages[0]) is list
    shape = _shape(tuple(record), has_rollouts)
    if shape is None:
        return None
    if "response" not in record.mapped and (pair := _take_ranked(record, shape)):
        return pair
    rejected = None
    for name in shape.worse:
        if isinstance(scalar(record[name]), str | list | dict) and is_filled(record[name]):
            worse = record.use(name, "not trained")
            rejected = rejected or worse
    names = [name for name in record.names("chosen") if not isinstance(scalar(record[name]), bool)]
    for name in names:
        if is_filled(record[name]):
            return Pair(record.use(name, "response"), rejected)
    if names and (rejected or not record.parts.keys() & {"response", "messages"}):
        raise RecordStopped(EMPTY_ANSWER, f"The record's {names[0]} is empty, and no other answer takes its place.")
    return Pair(None, rejected) if rejected else None


def may_be_pair(names: tuple[str, ...]) -> bool:
    return _shape(names, False) is not None


@lru_cache(maxsize=1024)
def _shape(names: tuple[str, ...], has_rollouts: bool) -> _Shape | None:
    """The columns that may belong to a pair, or None, as for most records."""
    worse = tuple(name for name in names if WORSE_ANSWER.search(name) and not names_bookkeeping(name))
    numbered = {found[2]: name for name in names if (found := _NUMBERED.fullmatch(name))}
    winners = tuple(name for name in names if _WINNER.fullmatch(name))
    lists = [name for name in names if name in _LISTS or _RANKED.fullmatch(name)] + ["messages"] * has_rollouts
    if winners or not set(names).isdisjoint((*_SCORES, *_RANKS)):
        lists += [name for name in ("response", "output", "completion") if name in names]
    if worse or len(numbered) > 1 or lists or not set(names).isdisjoint(NAMES["chosen"]):
        return _Shape(worse, numbered if len(numbered) > 1 else {}, tuple(lists), winners)
    return None


def _take_ranked(record: Columns, shape: _Shape) -> Pair | None:
    """Where the record names its answer in the usual way, other answers are only neighbours, for the ledger."""
    if any(name not in shape.lists for name in record.names("response")):
        return None
    chosen = [scalar(record[name]) for name in record.names("chosen")]
    if any(each and not isinstance(each, int) and not _WINNER_NAME.fullmatch(fold(str(each)[:40])) for each in chosen):
        return None
    if shape.numbered and not _is_whole_already(record):
        answers = {suffix: record[name] for suffix, name in shape.numbered.items()}
        best = _winner(record, shape, list(answers)) or _best_of_numbered(record, list(answers))
        if best is None:
            raise _unranked(", ".join(shape.numbered.values()))
        for suffix, name in shape.numbered.items():
            record.use(name, "response" if suffix == best else "not trained")
        return _pair(answers.pop(best), next(iter(answers.values())))
    for name in shape.lists:
        if name != "messages" and _is_whole_already(record):
            continue
        items = embedded(record[name])
        if not isinstance(items, list) or not _are_alternatives(name, items):
            continue
        if (index := _best_index(record, shape, name, items)) is not None:
            record.use(name, "ranked answers")
            return _pair(_answer_of(items[index]), _answer_of(items[index - 1]))
        if name not in ("answers", *NAMES["response"]):
            raise _unranked(name)
    return None


def _is_whole_already(record: Columns) -> bool:
    """Beside messages that end in an answer, a list of other generations is only a neighbour."""
    messages = record.get("messages")
    if not isinstance(messages, list) or not messages:
        return False
    return first(folded(messages[-1]), ("role", "from")) not in ("user", "human", "tool")


def _pair(chosen: Json, rejected: Json) -> Pair:
    if not is_filled(chosen):
        raise RecordStopped(EMPTY_ANSWER, "The best answer is empty, and no other answer takes its place.")
    return Pair(chosen, rejected)


def _unranked(names: str) -> RecordStopped:
    return RecordStopped(SEVERAL_ANSWERS, f"The record has several answers in {names}, and nothing says which is best.")


def _are_alternatives(name: str, items: list[Json]) -> bool:
    if name == "messages":  # Rollouts of one task begin alike. Other inner lists are the turns of one conversation.
        if len(items) < 2 or not all(isinstance(item, list) and item and is_message(item[0]) for item in items):
            return False
        return all(item[0] == items[0][0] for item in items)
    if name in NAMES["response"] and any(is_message(item) or "type" in folded(item) for item in items):
        return False
    if name == "candidates" and any("content" in folded(item) for item in items):  # Gemini's response
        return False
    return len(items) > (name in ("answers", *NAMES["response"]))


def _best_index(record: Columns, shape: _Shape, name: str, items: list[Json]) -> int | None:
    if _RANKED.fullmatch(name) or len(items) == 1:
        return 0
    is_quiz = name == "answers" and shape.winners == ("label",)
    if not is_quiz and (best := _winner(record, shape, list(map(str, range(len(items)))))) is not None:
        return int(best)
    for key in (*_RANKS, *_SCORES):
        marks = embedded(record.get(key))
        if isinstance(marks, list) and len(marks) == len(items):
            best_index = _best_mark(marks, lowest=key in _RANKS)
            # A ranking may give each answer's place, or list the answers' numbers from the best on.
            if key.startswith("ranking") and best_index is not None and marks[0] - min(marks) != best_index:
                return None
            record.use(key, "winner")
            return best_index
        if all(key in folded(item) for item in items):
            return _best_mark([folded(item)[key] for item in items], lowest=key in _RANKS)
    return None


def _winner(record: Columns, shape: _Shape, suffixes: list[str]) -> str | None:
    """The answer that a column names, as `1`, `B`, `model_b` or `response_1`."""
    for name in shape.winners:
        if not isinstance(value := scalar(record[name]), str | int | float) or isinstance(value, bool):
            continue
        if name == "label" and suffixes[0] == "1":  # It may count from 0 as well as from 1.
            continue
        word = fold(value if isinstance(value, str) else f"{value:g}")
        if _TIE.fullmatch(word):
            raise RecordStopped(NO_WINNER, f"The record's {name} is {value}.")
        named = found[1] if (found := _WINNER_NAME.fullmatch(word)) else None
        if named in ("a", "b") and suffixes == ["0", "1"]:
            named = str("ab".index(named))
        if named in suffixes:
            record.use(name, "winner")
            return named
    return None


def _best_of_numbered(record: Columns, suffixes: list[str]) -> str | None:
    """Each answer may have a column of its own, such as `score_a` or `winner_model_a`."""
    for pattern in ("winner_model_{}", "winner_{}", "score_{}", "score{}", "reward_{}", "rating_{}"):
        names = [pattern.format(suffix) for suffix in suffixes]
        if all(name in record for name in names):
            index = _best_mark([record.use(name, "winner") for name in names], lowest=False)
            return None if index is None else suffixes[index]
    return None


def _best_mark(marks: list[Json], lowest: bool) -> int | None:
    marks[:] = map(scalar, marks)
    if not all(isinstance(mark, int | float) for mark in marks):
        return None
    if len(set(marks)) == 1:
        raise RecordStopped(NO_WINNER, "All of the record's answers have the same score.")
    return marks.index(min(marks) if lowest else max(marks))


def _answer_of(item: Json) -> Json:
    """An answer that is listed with its score and its author."""
    if isinstance(item, dict) and not is_message(item):
        return first(folded(item), _ANSWER_IN_ITEM) or item
    return item
