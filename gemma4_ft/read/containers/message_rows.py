"""Files with one message a row. A conversation is the rows of one id, or those up to the next system prompt."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby
from operator import itemgetter

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import CONTENT_KEYS, NAMES, ROLE_KEYS, first, fold, folded, is_filled
from gemma4_ft.read.decode import SpelledRecord, decode_record
from gemma4_ft.read.dialects import envelopes, responses
from gemma4_ft.read.dialects.roles import role_of
from gemma4_ft.read.prose import could_be_content
from gemma4_ft.read.records import Record
from gemma4_ft.read.selection import judges_record
from gemma4_ft.read.values import scalar

BRANCHING = Code("branching-messages", "error", "Write each path through the tree as a conversation of its own.")

_CONVERSATIONS = ("conversation", "conv", "session", "thread", "chat", "dialogue", "dialog", "message_tree", "ticket")
_ID_KEYS = (*(f"{name}_id" for name in _CONVERSATIONS), *_CONVERSATIONS, "episode_id", "trace_id")
_ORDER_KEYS = ("turn", "turn_id", "turn_index", "turn_number", "message_index", "position", "seq", "order", "index")
_OF_A_TABLE = frozenset({*NAMES["response"], *NAMES["chosen"], "prompt", "instruction", "question", "messages"})
_OF_A_MESSAGE = frozenset({*ROLE_KEYS, *CONTENT_KEYS, *NAMES["thought"], *NAMES["calls"], "type", "name", "parts"})

_Row = tuple[Record, Json]  # and what it decodes to, or why it does not


def is_message_row(row: Json) -> bool:
    fields = folded(row)
    if not fields or not _OF_A_TABLE.isdisjoint(fields):
        return False
    if envelopes.is_envelope(fields) or responses.is_item(fields) or role_of(fields.get("message")):
        return True
    has_role = role_of(fields) is not None or not fields.keys().isdisjoint(("role", "from", "speaker", "sender"))
    return has_role and not fields.keys().isdisjoint((*CONTENT_KEYS, "parts"))


def conversation_key(row: Json) -> str | None:
    fields = folded(row)
    return next((name for name in _ID_KEYS if isinstance(fields.get(name), str | int)), None)


def grouped(records: Iterable[Record]) -> Iterator[Record]:
    """The records as they are, unless the first is a single message."""
    records = iter(records)
    if (opening := next(records, None)) is None:
        return
    row = _decoded(opening)
    if not is_message_row(row):
        yield opening
        yield from records
        return
    rows = ((record, _decoded(record)) for record in chain([opening], records))
    key = conversation_key(row)
    for conversation in _by_id(rows, key) if key else _by_system_prompt(rows):
        yield _record(conversation)


def _decoded(record: Record) -> Json:
    try:
        row = decode_record(record)
    except RecordStopped as stop:
        return stop
    if isinstance(row, SpelledRecord):  # Such a number stays as written if it is the whole message.
        texts = {key: getattr(row.as_written[key], "text", row[key]) for key in row if fold(key) in CONTENT_KEYS}
        return dict(row) | texts
    return row


def _by_system_prompt(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    conversation: list[_Row] = []
    is_answered = False
    for row in rows:
        fields = folded(row[1])
        role = None if envelopes.is_envelope(fields) else role_of(fields)
        if role == "system" and is_answered:
            yield conversation
            conversation, is_answered = [], False
        conversation.append(row)
        is_answered |= role == "model"
    yield conversation


def _by_id(rows: Iterable[_Row], key: str) -> Iterator[list[_Row]]:
    """The rows of several conversations may be interleaved, so they are sorted on disk."""
    with closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.execute("CREATE TABLE rows (id, row)")
        database.executemany("INSERT INTO rows VALUES (?, ?)", _with_ids(rows, key))
        in_order = "SELECT id, row FROM rows ORDER BY min(rowid) OVER (PARTITION BY id), rowid"
        for _, conversation in groupby(database.execute(in_order), key=itemgetter(0)):
            yield [pickle.loads(row) for _, row in conversation]


def _with_ids(rows: Iterable[_Row], key: str) -> Iterator[tuple[str, bytes]]:
    """A row without an id belongs to the one before, as in a sheet that gives it only once."""
    last = ""
    for row in rows:
        if is_filled(given := folded(row[1]).get(key)):
            last = repr(given)
        yield last, pickle.dumps(row)


def _record(rows: list[_Row]) -> Record:
    file, line = rows[0][0][:2]
    for record, row in rows:
        if isinstance(row, RecordStopped):  # Without one of its messages, the conversation would mean something else.
            return Record(record.file, record.line, [each.raw for each, _ in rows], row)
    messages = _in_order([row for _, row in rows])
    parents = [repr(parent) for row in messages if (parent := first(folded(row), ("parent_id", "parent_message_id")))]
    if len(set(parents)) < len(parents):
        fault = RecordStopped(BRANCHING, "Several of these messages answer the same one, so they are no single chat.")
        return Record(file, line, messages, fault)
    columns = _columns(messages)
    messages = [
        {k: v for k, v in row.items() if k not in columns} if isinstance(row, dict) else row for row in messages
    ]
    return Record(file, line, columns | {"messages": messages})


def _in_order(messages: list[Json]) -> list[Json]:
    for key in _ORDER_KEYS:
        if key in folded(messages[0]):
            places = [scalar(folded(message).get(key)) for message in messages]
            if all(isinstance(place, int) for place in places):
                return [messages[at] for at in sorted(range(len(messages)), key=places.__getitem__)]
    return messages


def _columns(messages: list[Json]) -> dict[str, Json]:
    """The ids, tags and verdicts that all rows agree on belong to the conversation, where `--where` can test them."""
    if not all(isinstance(message, dict) for message in messages):
        return {}
    columns = {}
    for key in dict.fromkeys(chain.from_iterable(messages)):
        values = [message[key] for message in messages if is_filled(message.get(key))]
        is_shared = len(values) == len(messages) > 1 or judges_record(fold(key)) or fold(key) in _ID_KEYS
        if not (values and is_shared) or fold(key) in _OF_A_MESSAGE or any(value != values[0] for value in values):
            continue
        if fold(key) in (*NAMES["system"], *NAMES["tools"]) or not could_be_content(values[0]):
            columns[key] = values[0]
    return columns
