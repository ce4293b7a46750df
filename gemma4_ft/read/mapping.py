"""`--map`: a column or a template for each part of a conversation, and other names for roles and message keys."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gemma4_ft.conversation import Json
from gemma4_ft.errors import UsageError, nearest
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import ABSENT, NAMES, fold, look_up
from gemma4_ft.read.fields import Columns
from gemma4_ft.read.values import as_text, embedded

MISSING_COLUMN = Code("missing-column", "error", "Give --map PART=COLUMN a column that every record has.")

_PART_OF = {name: part for part, names in reversed(NAMES.items()) for name in names} | {"input": "context"}
_ROLE_OF = {"system": "system", "user": "user", "human": "user", "assistant": "model", "model": "model", "tool": "tool"}
_MESSAGE_KEYS = ("role", "content")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\\[nt\\]|\{([^{}\"\n]+)\}")
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}


class Names(NamedTuple):
    """What `--map` says, sorted by kind.

    `user=customer` may name a column or a role, so it is in both `columns` and `roles`, and each record decides.
    """

    columns: dict[str, str]
    roles: dict[str, str]
    message_keys: dict[str, str]


def parse_map(mapping: Mapping[str, str]) -> Names:
    names = Names({}, {}, {})
    for given, source in mapping.items():
        name = fold(given)
        if name in _MESSAGE_KEYS:
            names.message_keys[fold(source)] = name
            continue
        if name in _ROLE_OF and not is_template(source):
            names.roles.update({fold(spelling): _ROLE_OF[name] for spelling in source.split("|")})
        part = "response" if name == "model" else _PART_OF.get(name)
        if part is None:
            hint = nearest(given, [*NAMES, *_MESSAGE_KEYS])
            if fold(source) in _ROLE_OF and not hint.startswith("Did"):
                hint = f"Our name comes first: --map {source}={given}"
            raise UsageError(f"--map knows no part of a conversation called {given!r}. {hint}")
        names.columns[part] = source
    return names


def is_template(source: str) -> bool:
    return "{" in source and any(found[1] for found in _PLACEHOLDER.finditer(source))


def apply_map(record: Columns, data: Json, names: Names) -> None:
    """Put each mapped value under the name of its part, and the part's usual columns out of the dialects' reach."""
    values, paths = {}, []
    for part, source in names.columns.items():
        if is_template(source):
            values[part] = _PLACEHOLDER.sub(lambda found: _filled(found, data), source)
            paths += [found[1] for found in _PLACEHOLDER.finditer(source) if found[1]]
        elif look_up(data, source) is ABSENT and _names_role(source, record, names):
            continue
        else:
            values[part] = _value(data, source)
            paths.append(source)
    _remove_paths(record, [fold(path) for path in paths])
    rivals = [name for part in values for name in NAMES[part]]
    if "prompt" in values or "text" in values:
        rivals += [*NAMES["messages"], *NAMES["context"], "text"]
    if "response" in values:
        rivals += [*NAMES["chosen"], "answers"]
    for name in rivals:
        if name not in record:
            continue
        if name in (*NAMES["prompt"], *NAMES["context"], "text") and "text" not in values:
            record.aside[name] = record.pop(name)  # It may be more of the question, so the ledger judges it.
        else:
            record.use(name, "ignored")
    record.update(values)
    record.mapped = {part: names.columns[part].replace("\n", "\\n") for part in values}
    record.find_parts()


def _names_role(source: str, record: Columns, names: Names) -> bool:
    lists = [record[name] for name in (*record.names("messages"), *record.names("prompt"), *record.names("chosen"))]
    has_messages = "messages" in names.columns or any(isinstance(embedded(each), list | dict) for each in lists)
    return fold(source.partition("|")[0]) in names.roles and (has_messages or "text" in record or record.is_request)


def _value(data: Json, path: str) -> Json:
    if (value := look_up(data, path)) is ABSENT:
        raise RecordStopped(MISSING_COLUMN, f"The record has no {path!r}. {nearest(path, map(str, data))}")
    return value


def _filled(found: re.Match[str], data: Json) -> str:
    if not found[1]:
        return _ESCAPES[found[0]]
    value = _value(data, found[1])
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return "" if value is None else as_text(value)


def _remove_paths(record: Columns, paths: list[str]) -> None:
    """A path into an object reads one of its keys. The others are still to be accounted for."""
    for path in paths:
        head = path if path in record else path.partition(".")[0]
        inner = embedded(record.pop(head, None))
        if head == path or not isinstance(inner, dict):
            continue
        for key, value in inner.items():
            sibling = f"{head}.{fold(key)}"
            if not any(each in (head, sibling) or each.startswith(f"{sibling}.") for each in paths):
                record.aside[sibling] = value
