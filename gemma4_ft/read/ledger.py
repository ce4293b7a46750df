"""The one place that accounts for every key that no dialect took.

Such a key is *ignored* if `--ignore` names it, *bookkeeping* if it cannot be part of the conversation, and a *repeat*
if the conversation already says the same. Anything else is *unread*, which is an error. What a name implies is
decided once and cached; only a key with an unknown name has its value looked at.
"""

import re
import shlex
from functools import lru_cache
from typing import Literal

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, Reading
from gemma4_ft.read.columns import CONTENT_KEYS, NAMES, fold, is_filled
from gemma4_ft.read.draft import TEXT, Draft
from gemma4_ft.read.fields import Columns, Fields
from gemma4_ft.read.prose import could_be_content, names_bookkeeping, texts_in
from gemma4_ft.read.values import embedded, scalar

UNREAD_COLUMN = Code("unread-column", "error", "In a recipe, map and ignore are keys of a source.")
UNREAD_KEY = Code("unread-key", "error", "In a recipe, ignore is a key of a source.")

_Rule = Literal["bookkeeping", "content", "by value"]

_OPTION = re.compile(
    r"[a-j]|op[a-e]|(option|choice|opt|answer|ans|alternative|ending|sol|distractor)_?([a-j]|\d)"
    r"|(answer_)?(choices|options)|endings|alternatives|distractors"
)
_SECOND_ANSWER = ("response", "completion", "output", "answer", "solution", "reply", "response_body")
_CALL_PARTS = (*NAMES["calls"], *NAMES["result"])
# However short its value is, a key with one of these names is no tag.
_CONTENT_OF_TABLE = frozenset({*_SECOND_ANSWER, *_CALL_PARTS, *NAMES["arguments"][:7], "system_prompt", "history"})
_PASSAGE = re.compile(r"(\w+_)?(contexts?|sentence|premise|hypothesis|story|hint)\d?")
_CONTENT_OF_MESSAGE = frozenset(
    {*CONTENT_KEYS, *_CALL_PARTS, *NAMES["thought"], *NAMES["images"], *NAMES["audios"], "parts", "arguments"}
    | {*NAMES["arguments"][:6], "tools", "tool_uses"}
    | {"context", "documents", "attachments", "files", "video", "videos", "invalid_tool_calls", "tool_responses"}
)
# Beside a whole conversation, only these may still belong to it.
_MAY_EXTEND_WHOLE = frozenset(
    {*NAMES["context"], *NAMES["system"], *NAMES["thought"], *NAMES["history"], *NAMES["calls"], *NAMES["messages"]}
    | {"response", "completion", "output", "reply", "response_body"}
)
_SAID_ELSEWHERE = frozenset({"artifact", "tool_use_result", "details", "encrypted_content", "result_display"})
_FREE_FORM = frozenset({"info", "extra_info", "extra", "extras", "additional_info", "provenance", "config", "stats"})


def settle(draft: Draft, record: Columns, classes: tuple[tuple[str, str], ...]) -> Reading:
    """Report what is unread, and return the account of the record."""
    if record or record.aside:
        _settle_record(record, draft)
    return settle_messages(draft, _reading(draft.dialect, record.keys_given, tuple(record.uses), classes))


def settle_messages(draft: Draft, reading: Reading) -> Reading:
    """Add the keys of messages, parts and calls to the account of the columns."""
    for fields in draft.opened:
        if fields:
            _settle_inner(fields, draft)
    if not draft.uses and draft.dialect == reading.dialect:
        return reading
    return _reading(draft.dialect, (), reading.uses + tuple(dict.fromkeys(draft.uses)), reading.classes)


@lru_cache(maxsize=1024)
def _reading(
    dialect: str, keys: tuple[str, ...], uses: tuple[tuple[str, str], ...], classes: tuple[tuple[str, str], ...]
) -> Reading:
    """Records of one shape share one object, which then travels between processes only once."""
    return Reading(dialect, tuple((_spelled(name, keys), use) for name, use in uses), classes)


@lru_cache(maxsize=4096)
def _spelled(name: str, keys: tuple[str, ...]) -> str:
    return next((key for key in keys if fold(key) == name), name)


def _settle_record(record: Columns, draft: Draft) -> None:
    unread = {}
    for name, value in (record | record.aside if record.aside else record).items():
        if not is_filled(value):
            continue
        rule = column_rule(name, record.is_whole or record.is_request)
        if name in NAMES["prompt"][:5] and not any(turn.role == "user" for turn in draft.turns):
            rule = "content"  # Messages without a question are no whole conversation.
        if name == "source" and ("target", "response") in record.uses:  # the two sides of a translation
            rule = "by value"
        if rule == "content" and _PASSAGE.fullmatch(name) and not isinstance(scalar(value), str | list | dict):
            rule = "bookkeeping"  # the number of a passage
        if draft.options.kept and name in map(fold, draft.options.kept):
            rule = "bookkeeping"
        if use := _use(name, value, rule, draft):
            record.uses.append((name, use))
        else:
            unread[name] = value
    if not unread:
        return
    options = [name for name in unread if _OPTION.fullmatch(name)]
    if len(options) == 1 and not isinstance(embedded(unread[options[0]]), list | dict):
        if not could_be_content(unread[options[0]]):  # One letter alone is no set of options.
            del unread[options[0]]
            record.uses.append((options[0], "bookkeeping"))
        options = []
    if options:
        _report_options({name: unread.pop(name) for name in options}, record, draft)
    for name, value in unread.items():
        _report_column(name, value, record, draft)


def _settle_inner(fields: Fields, draft: Draft) -> None:
    uses = draft.uses
    place = fields.place.removesuffix(" without arguments")
    for name, value in fields.items():
        if not is_filled(value):
            continue
        key = _spelled(name, fields.keys_given)
        if use := _use(name, value, _inner_rule(name, fields.place), draft):
            uses.append((f"{place}.{key}", use))
            continue
        uses.append((f"{place}.{key}", "not read"))
        holder = f"Message {fields.number}" if place == "message" else f"A {place} of message {fields.number}"
        remedy = "Put it under arguments" if place == "call" else "Move it into content, reasoning or tool_calls"
        message = (
            f"{holder} has the key {key!r:.80}, which is not read: {value!r:.200}. {remedy}, or pass"
            f" {_flag('ignore', key)} if the model should not see it."
        )
        draft.notes.add(UNREAD_KEY, message, subject=f"{place}.{name}")


def _use(name: str, value: Json, rule: _Rule, draft: Draft) -> str | None:
    """What the account calls a key, or None if it is unread."""
    if name in draft.ignored or name.rpartition(".")[2] in draft.ignored:
        return "ignored"
    if rule == "bookkeeping" or isinstance(value, bool) or value == {}:
        return "bookkeeping"
    if rule == "by value" and (not could_be_content(value) or (name in _FREE_FORM and isinstance(value, dict))):
        return "bookkeeping"
    return "repeats" if _is_said(value, draft) else None


@lru_cache(maxsize=4096)
def column_rule(name: str, beside_whole: bool) -> _Rule:
    if beside_whole:
        return "by value" if name in _MAY_EXTEND_WHOLE else "bookkeeping"
    if name in _CONTENT_OF_TABLE or _OPTION.fullmatch(name) or _PASSAGE.fullmatch(name):
        return "content"
    return "bookkeeping" if any(map(names_bookkeeping, name.split("."))) else "by value"


@lru_cache(maxsize=4096)
def _inner_rule(name: str, place: str) -> _Rule:
    if place == "call without arguments":  # Whatever else it has may be the arguments.
        return "bookkeeping" if name in ("index", "status", "state", "metadata", "caller", "namespace") else "content"
    if name in _CONTENT_OF_MESSAGE:
        return "content"
    return "bookkeeping" if names_bookkeeping(name) or name == "name" or name in _SAID_ELSEWHERE else "by value"


def _is_said(value: Json, draft: Draft) -> bool:
    """Whether the conversation has all the text of a value, or the value is a formatted copy of the conversation."""
    pieces = []
    for turn in draft.turns:
        pieces += [turn.text, turn.thought, *texts_in(None if turn.value is TEXT else turn.value)]
        for drafted in turn.calls or ():
            pieces += [drafted.call.name, *texts_in(drafted.call.arguments)]
    said = "\n".join(pieces)
    if all(_has_phrase(said, text) for text in texts_in(value)):
        return True
    if not isinstance(value, str) or len(draft.turns) < 2:
        return False
    parts = (part for turn in draft.turns if turn.role != "system" for part in turn.parts)
    return all(part.strip() in value for part in parts if isinstance(part, str))


def _has_phrase(text: str, phrase: str) -> bool:
    """As whole words: 42 is not in 1420."""
    if len(phrase) > 20 or not phrase.isascii():
        return phrase in text
    return phrase in text and re.search(rf"(?<!\w){re.escape(phrase)}(?!\w)", text, re.ASCII) is not None


def _report_column(name: str, value: Json, record: Columns, draft: Draft) -> None:
    key = _spelled(name, record.keys_given)
    ways = f"Pass {_flag('ignore', key)} if the model should not see it"
    if name in NAMES["response"] and not record.is_whole:
        ways = f"It is a second answer: choose one with --map response=COLUMN, or pass {_flag('ignore', key)}"
    elif name in ("explanation", "steps", "analysis", "justification", "working") and not record.is_whole:
        ways += f", or {_flag('map', f'thought={key}')} if it leads to the answer"
    elif not any(turn.role == "model" for turn in draft.turns):
        ways += f", or {_flag('map', f'response={key}')} if it is the answer"
    elif record.is_whole or record.is_request:
        ways += ", or write it into the messages"
    elif prompt := _prompt_template(record):
        ways += f", or {_flag('map', f'prompt={prompt}\\n{{{key}}}')} if it belongs to the question"
    record.uses.append((name, "not read"))
    draft.notes.add(UNREAD_COLUMN, f"The column {key!r:.80} is not read: {value!r:.200}. {ways}.", subject=name)


def _report_options(options: dict[str, Json], record: Columns, draft: Draft) -> None:
    keys = [_spelled(name, record.keys_given) for name in options]
    paths = keys
    if len(options) == 1:
        listed = embedded(next(iter(options.values())))
        if isinstance(listed, dict) and isinstance(listed.get("text"), list):
            paths = [f"{keys[0]}.text.{index}" for index in range(len(listed["text"]))]
        else:
            paths = [f"{keys[0]}.{item}" for item in (listed if isinstance(listed, dict) else range(len(listed)))]
    lines = "".join(f"\\n{letter}. {{{path}}}" for letter, path in zip("ABCDEFGHIJ", paths, strict=False))
    record.uses += [(name, "not read") for name in options]
    message = (
        f"The options in {', '.join(map(repr, keys))} are not read, so the model would answer without seeing them."
        f" Write them into the question with {_flag('map', f'prompt={_prompt_template(record)}{lines}')}, or pass"
        f" {_flag('ignore', ','.join(keys))}."
    )
    draft.notes.add(UNREAD_COLUMN, message, subject="options")


def _prompt_template(record: Columns) -> str:
    """A template for the question as it is read now."""
    names = [_spelled(name, record.keys_given) for name, use in record.uses if use in ("prompt", "context")]
    return "\\n".join(name if "{" in name else f"{{{name}}}" for name in names)


def _flag(option: str, value: str) -> str:
    return f"--{option} {shlex.quote(value)}"
