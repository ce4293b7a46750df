"""A short cut for the commonest shapes of record: messages, or a question and an answer, beside plain bookkeeping.

What each key is follows from the keys alone, so that is decided once for each shape. A record takes the short cut
only if its values are as plain as its keys, and then gives just what the dialects and the ledger would give.
"""

from functools import lru_cache

from msgspec import Struct

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Reading
from gemma4_ft.read import endings, ledger, media
from gemma4_ft.read.columns import NAMES, fold
from gemma4_ft.read.dialects import chat, logs, pairs
from gemma4_ft.read.draft import Draft, Turn
from gemma4_ft.read.fields import Columns
from gemma4_ft.read.options import ReadOptions
from gemma4_ft.read.prose import could_be_content, names_bookkeeping
from gemma4_ft.read.selection import classes, drop_if_failed, telling_names

_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "q")
_ANSWERS = ("response", "completion", "output", "answer", "a")
_KNOWN = frozenset({name for names in NAMES.values() for name in names} | {"answers", "b", "result"}) - {"label"}
_Classes = tuple[tuple[str, str], ...]
_SCALARS = frozenset({str, int, float, bool, type(None)})


class _Shape(Struct, frozen=True, cache_hash=True):
    """The record's own keys. Of `others`, `tags` must hold no prose, and `verdicts` may say that the record failed."""

    messages: str | None
    question: str
    context: str | None
    answer: str
    others: tuple[str, ...]
    tags: tuple[str, ...]
    verdicts: tuple[str, ...]


def read_plain_record(record: dict[str, Json], draft: Draft) -> Reading | None:
    """Draft the record and return its account, or return None and leave the draft as it is. Raises `RecordStopped`."""
    shape = _shape(tuple(record))
    if shape is None:
        return None
    filled: tuple[str, ...] = ()
    for key in shape.others:
        if type(value := record[key]) not in _SCALARS and not _is_plain_structure(key, value):
            return None
        if value is not None and value != "" and value != []:
            filled += (key,)
    for key in shape.tags:
        if could_be_content(record[key]):
            return None
    marks: _Classes = ()
    if shape.verdicts:
        values = [record[key] if type(record[key]) in _SCALARS else None for key in shape.verdicts]
        marks = _judge(shape.verdicts, draft.options.where, *values)
    if shape.messages:
        return _messages(record, shape, filled, marks, draft)
    question, answer = record[shape.question], record[shape.answer]
    context = record[shape.context] if shape.context else ""
    if not (type(question) is type(answer) is type(context) is str and question and answer):
        return None
    # These may spell messages, a formatted prompt or a logged response.
    if question[0] in "[{< \t\r\n" or answer.startswith(logs.OPENINGS) or context.isspace():
        return None
    endings.check_answer_text(answer)
    draft.dialect, draft.number = "table", 2
    draft.turns += (Turn("user", 1, [question, context] if context else [question]), Turn("model", 2, [answer]))
    return _reading(shape, filled, bool(context), marks)


def _is_plain_structure(key: str, value: Json) -> bool:
    """A list of tags, or an object such as `metadata` that holds no verdict on the record."""
    return names_bookkeeping(fold(key)) and not (isinstance(value, dict) and _verdict_keys(tuple(value)))


@lru_cache(maxsize=1024)
def _verdict_keys(keys: tuple[str, ...]) -> tuple[str, ...]:
    telling = {*telling_names(tuple(map(fold, keys))), *endings.KEYS, "block_reason", "native_finish_reason"}
    return tuple(key for key in keys if fold(key) in telling)


@lru_cache(maxsize=4096, typed=True)
def _judge(keys: tuple[str, ...], where: tuple[str, ...], *values: Json) -> _Classes:
    """Verdicts take few values, so each combination is judged once. Raises `RecordStopped`."""
    columns, options = Columns(dict(zip(keys, values, strict=True))), ReadOptions(where)
    drop_if_failed(columns, options)
    endings.check_ending(columns, "The record", is_column=True)
    return classes(columns, options)


def _messages(
    record: dict[str, Json], shape: _Shape, filled: tuple[str, ...], marks: _Classes, draft: Draft
) -> Reading | None:
    messages = record[shape.messages or ""]
    if type(messages) is not list or not messages or type(messages[0]) is list:
        return None
    if tools := record.get("tools"):
        draft.tools.append(tools)
    chat.read_messages(messages, draft)
    return _reading(shape, filled, bool(tools), marks)


@lru_cache(maxsize=1024)
def _shape(keys: tuple[str, ...]) -> _Shape | None:
    by_name = {fold(key): key for key in keys}
    if len(by_name) < len(keys):
        return None

    def take(*names: str) -> str | None:
        return next((by_name.pop(name) for name in names if name in by_name), None)

    question = context = answer = None
    if messages := take("messages", "conversations"):
        if "tools" in keys:
            take("tools")
    else:
        question, context, answer = take(*_QUESTIONS), take("input"), take(*_ANSWERS)
        if not (question and answer):
            return None
    names = tuple(by_name)
    is_known = any(not each.isdisjoint(names) for each in (_KNOWN, logs.KEYS, media.COLUMNS))
    rules = {key: ledger.column_rule(name, beside_whole=bool(messages)) for name, key in by_name.items()}
    if is_known or pairs.may_be_pair(names) or "content" in rules.values():
        return None
    tags = tuple(key for key, rule in rules.items() if rule == "by value")
    return _Shape(messages, question or "", context, answer or "", tuple(rules), tags, _verdict_keys(tuple(rules)))


@lru_cache(maxsize=1024)
def _reading(shape: _Shape, filled: tuple[str, ...], has_more: bool, marks: _Classes) -> Reading:
    """`has_more` is whether the tools or the context are filled."""
    if shape.messages:
        uses = [("tools", "tools")] * has_more + [(shape.messages, "messages")]
    else:
        uses = [(shape.question, "prompt"), *[(str(shape.context), "context")] * has_more, (shape.answer, "response")]
    uses += [(key, "bookkeeping") for key in filled]
    return Reading("messages" if shape.messages else "table", tuple(uses), marks)
