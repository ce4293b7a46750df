"""One decoded record to a conversation: select it, find its dialect, and assemble what that drafts."""

from collections.abc import Sequence

import msgspec

from gemma4_ft.conversation import Conversation, Json, Media, Tool
from gemma4_ft.findings import Notes
from gemma4_ft.read import media
from gemma4_ft.read.assemble import assemble
from gemma4_ft.read.columns import NAMES, first, folded, mapped
from gemma4_ft.read.conditions import apply_where
from gemma4_ft.read.dialects import chat, glaive, hermes, logs, table, text
from gemma4_ft.read.dialects.speech import Speech, as_chat
from gemma4_ft.read.draft import Draft
from gemma4_ft.read.options import ReadOptions
from gemma4_ft.read.padding import remove_padding
from gemma4_ft.read.selection import drop_if_labelled_bad
from gemma4_ft.read.tools import read_padded_tools
from gemma4_ft.read.unknown import unknown_record
from gemma4_ft.read.values import lone_surrogate, too_deep

_DEFAULTS = ReadOptions()
_CLEAN_KEYS = frozenset({"messages", "tools"})
_encode = msgspec.json.Encoder().encode


def read_conversation(
    data: Json,
    notes: Notes,
    options: ReadOptions = _DEFAULTS,
    speech: Speech | None = None,
    *,
    literal: bool = False,
    tools: Sequence[Tool] = (),
) -> Conversation:
    """Faults go to `notes`, and the conversation is fit to use only if none is an error. Raises `RecordStopped`."""
    try:
        apply_where(data, options.where)
        conversation = _assemble(data, Draft(notes), options, speech)
        # Lone surrogates mark control tokens in rendered text, so none may get past here. UTF-8 cannot hold them.
        _encode(conversation.messages)
    except UnicodeEncodeError as error:
        raise lone_surrogate(error) from None
    except RecursionError:
        raise too_deep() from None
    return conversation


def _assemble(data: Json, draft: Draft, options: ReadOptions, speech: Speech | None) -> Conversation:
    record = {"messages": data} if isinstance(data, list) else {"text": data} if text.is_formatted(data) else data
    if not isinstance(record, dict):
        raise unknown_record(data)
    listed: list[Media] = []
    if not (options.map or speech) and _CLEAN_KEYS.issuperset(record) and isinstance(record.get("messages"), list):
        if record.get("tools"):
            draft.tools.append(record["tools"])
        chat.read_messages(record["messages"], draft)
    else:
        record = logs.open_request(mapped(record, options.map) if options.map else folded(record))
        drop_if_labelled_bad(record)
        if speech:
            record = as_chat(record, speech, draft.notes)
        if not media.COLUMNS.isdisjoint(record):
            listed = media.media_columns(record)
        if not _draft(record, listed, draft, text_only="text" in options.map and not speech):
            raise unknown_record(data)
    _read_markup(record, listed, draft)
    tools, padded = read_padded_tools(draft.tools, draft.notes) if draft.tools else ([], False)
    if padded or draft.padded:
        remove_padding(draft, tools)
    return Conversation(assemble(draft.turns, draft.notes), tools)


def _draft(record: dict[str, Json], listed: list[Media], draft: Draft, text_only: bool) -> bool:
    """Whether some dialect knows the record."""
    if tools := table.tools_column(record):
        draft.tools.append(tools)
    prompt = record.get("prompt")
    if text.is_formatted(prompt) and table.messages_column(record) is None:
        completion = first(record, (*table.CHOSEN, *NAMES["response"]))
        if isinstance(completion, str):
            return text.read_text(text.joined(str(prompt), completion), listed, draft)
    if not text_only and table.read_table(record, draft):
        return True
    return isinstance(record.get("text"), str) and text.read_text(record["text"], listed, draft)


def _read_markup(record: dict[str, Json], listed: list[Media], draft: Draft) -> None:
    """Tools and media that are written into the text, which any dialect may carry. Most records have none."""
    has_media, has_hermes = bool(listed), False
    is_raw_glaive = isinstance(record.get("chat"), str)
    has_glaive = is_raw_glaive or (bool(draft.turns) and glaive.introduces_tools(draft.turns[0]))
    for turn in draft.turns:
        for part in turn.parts:
            if not isinstance(part, str):
                has_media = True
            elif "<" in part:
                has_hermes |= "</tool" in part
                has_glaive |= glaive.CALL in part
    if has_hermes:
        hermes.read_markup(draft)
    if has_glaive and not has_media:
        glaive.read_markup(draft, is_raw_glaive)
    if has_media:
        media.place_media(draft, listed, markers_optional=table.messages_column(record) is None)
