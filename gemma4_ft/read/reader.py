"""One decoded record to a conversation: select it, draft it in its dialect, account for its keys, and assemble it."""

from collections.abc import Sequence

import msgspec

from gemma4_ft.conversation import Conversation, Json, Media, Tool
from gemma4_ft.findings import Notes
from gemma4_ft.read import ledger, media
from gemma4_ft.read.assemble import assemble
from gemma4_ft.read.conditions import apply_where
from gemma4_ft.read.decode import SpelledRecord
from gemma4_ft.read.dialects import exports, logs, table, text
from gemma4_ft.read.dialects.speech import Speech, as_chat
from gemma4_ft.read.draft import Draft
from gemma4_ft.read.endings import check_ending
from gemma4_ft.read.fields import Columns
from gemma4_ft.read.mapping import apply_map
from gemma4_ft.read.markup.rewrite import read_markup
from gemma4_ft.read.options import ReadOptions
from gemma4_ft.read.padding import remove_padding
from gemma4_ft.read.selection import classes, drop_if_failed
from gemma4_ft.read.shortcut import read_plain_record
from gemma4_ft.read.tools import read_padded_tools
from gemma4_ft.read.unknown import unknown_record
from gemma4_ft.read.values import lone_surrogate, plain_float, too_deep

_DEFAULTS = ReadOptions()
_encode = msgspec.json.Encoder(enc_hook=plain_float).encode


def read_conversation(
    data: Json,
    notes: Notes,
    options: ReadOptions = _DEFAULTS,
    speech: Speech | None = None,
    *,
    literal: bool = False,
    tools: Sequence[Tool] = (),
) -> Conversation:
    """Faults go to `notes`, and the conversation is fit to use only if none is an error. Raises `RecordStopped`.

    `data` comes from `decode_record`, which has refused values that are no valid JSON or Unicode. With `literal`,
    other models' markup stays text. `tools` are the declarations for a record that has none.
    """
    try:
        apply_where(data, options.where)
        is_spelled = isinstance(data, SpelledRecord)
        draft = Draft(notes, options)
        _draft(data.as_written if is_spelled else data, draft, speech, literal, tools)
        conversation = _assemble(draft)
        if is_spelled:
            _forget_spellings(conversation)
        # Lone surrogates mark control tokens in rendered text, so none may get past here. Decoding refuses them, so
        # only markup with escapes in it, or an option, can have brought one. UTF-8 cannot hold them.
        if draft.has_markup or options.map or speech:
            _encode(conversation.messages)
    except UnicodeEncodeError as error:
        raise lone_surrogate(error) from None
    except RecursionError:
        raise too_deep() from None
    return conversation


def _draft(data: Json, draft: Draft, speech: Speech | None, literal: bool, tools: Sequence[Tool]) -> None:
    given = {"messages": data} if isinstance(data, list) else {"text": data} if isinstance(data, str) else data
    if not isinstance(given, dict):
        raise unknown_record(data)
    options = draft.options
    is_usual = not (options.map or options.ignore or options.first_format or speech)
    if is_usual and (reading := read_plain_record(given, draft)):
        if read_markup(draft, [], reading.dialect == "table", literal, tools):
            media.place_media(draft, [], markers_optional=False)
        draft.notes.reading = ledger.settle_messages(draft, reading)
        return
    record = _open_record(given, draft, speech)
    listed = [] if media.COLUMNS.isdisjoint(record) else media.media_columns(record)
    if not _read_columns(record, listed, draft):
        raise unknown_record(data)
    if read_markup(draft, listed, not record.is_whole, literal, tools):
        media.place_media(draft, listed, markers_optional=not record.is_whole or draft.dialect.endswith("text"))
    draft.notes.reading = ledger.settle(draft, record, classes(record, options))


def _open_record(given: dict[str, Json], draft: Draft, speech: Speech | None) -> Columns:
    """The columns that are left for the dialects, after the options and envelopes, if the record is to be trained."""
    record, options = Columns(given), draft.options
    _remove_ignored(record, options)
    if options.names.columns:
        apply_map(record, given, options.names)
    if logs.open_request(record) or exports.open_export(record, draft):
        _remove_ignored(record, options)
    drop_if_failed(record, options)
    check_ending(record, "The record", is_column=True)
    if speech:
        as_chat(record, speech, draft)
    return record


def _remove_ignored(record: Columns, options: ReadOptions) -> None:
    if options.ignore:
        for name in options.ignored.intersection(record).difference(record.mapped):
            record.use(name, "ignored")
        record.find_parts()


def _read_columns(record: Columns, listed: list[Media], draft: Draft) -> bool:
    """Whether some dialect knows the record."""
    if "tools" in record.parts or "tool_config" in record:
        table.read_tools_column(record, draft)
    if "text" not in record.mapped and table.read_table(record, listed, draft):
        return True
    if not (isinstance(record.get("text"), str) and text.read_text(record["text"], listed, draft)):
        return False
    record.use("text", "messages")
    record.is_whole = True
    table.read_system(record, draft)
    return True


def _assemble(draft: Draft) -> Conversation:
    tools, padded = read_padded_tools(draft.tools, draft.notes) if draft.tools else ([], False)
    if padded or draft.padded:
        remove_padding(draft, tools)
    return Conversation(assemble(draft.turns, draft.notes), tools)


def _forget_spellings(conversation: Conversation) -> None:
    """In arguments and results a number stays a number, which the template spells in its own way."""
    for step in conversation.steps:
        for call in step.calls:
            call.arguments = msgspec.json.decode(_encode(call.arguments))
        for result in step.results:
            result.value = msgspec.json.decode(_encode(result.value))
