"""One decoded record to a conversation: select it, find its dialect, and assemble what that drafts."""

import msgspec

from gemma4_ft.conversation import Conversation, Json, Media
from gemma4_ft.findings import Notes
from gemma4_ft.read import media
from gemma4_ft.read.assemble import assemble
from gemma4_ft.read.columns import NAMES, first, folded, mapped
from gemma4_ft.read.dialects import chat, hermes, logs, table, text, transcript
from gemma4_ft.read.draft import Draft
from gemma4_ft.read.padding import remove_padding
from gemma4_ft.read.records import ReadOptions
from gemma4_ft.read.selection import apply_where, drop_if_labelled_bad
from gemma4_ft.read.tools import read_padded_tools
from gemma4_ft.read.unknown import unknown_record
from gemma4_ft.read.values import lone_surrogate, too_deep

_DEFAULTS = ReadOptions()
_CLEAN_KEYS = frozenset({"messages", "tools"})
_encode = msgspec.json.Encoder().encode


def read_conversation(data: Json, notes: Notes, options: ReadOptions = _DEFAULTS) -> Conversation:
    """Faults go to `notes`, and the conversation is fit to use only if none is an error. Raises `RecordStopped`."""
    try:
        apply_where(data, options.where)
        conversation = _assemble(data, Draft(notes), options)
        # Lone surrogates mark control tokens in rendered text, so none may get past here. UTF-8 cannot hold them.
        _encode(conversation.messages)
    except UnicodeEncodeError as error:
        raise lone_surrogate(error) from None
    except RecursionError:
        raise too_deep() from None
    return conversation


def _assemble(data: Json, draft: Draft, options: ReadOptions) -> Conversation:
    record = {"messages": data} if isinstance(data, list) else {"text": data} if text.is_formatted(data) else data
    if not isinstance(record, dict):
        raise unknown_record(data)
    listed: list[Media] = []
    if options.map or not (_CLEAN_KEYS.issuperset(record) and isinstance(record.get("messages"), list)):
        record = logs.open_request(mapped(record, options.map) if options.map else folded(record))
        drop_if_labelled_bad(record)
        if not media.COLUMNS.isdisjoint(record):
            listed = media.media_columns(record)
    if tools := first(record, NAMES["tools"]):
        draft.tools.append(tools)
    if not _draft(record, listed, draft, text_first="text" in options.map):
        raise unknown_record(data)

    has_media, has_tags = bool(listed), False
    for turn in draft.turns:
        for part in turn.parts:
            if not isinstance(part, str):
                has_media = True
            elif "<" in part and "</tool" in part:
                has_tags = True
    if has_tags:
        hermes.read_tags(draft)
    if has_media:
        media.place_media(draft, listed, markers_optional=first(record, NAMES["messages"]) is None)
    tools, padded = read_padded_tools(draft.tools, draft.notes) if draft.tools else ([], False)
    if padded or draft.padded:
        remove_padding(draft, tools)
    return Conversation(assemble(draft.turns, draft.notes), tools)


def _draft(record: dict[str, Json], listed: list[Media], draft: Draft, text_first: bool) -> bool:
    """Whether some dialect knows the record."""
    if _CLEAN_KEYS.issuperset(record) and "messages" in record:
        chat.read_messages(record["messages"], draft)
        return True
    if isinstance(system := record.get("system"), str) and system.lstrip().startswith("SYSTEM:"):
        record = {**record, "system": transcript.read_system(system, draft)}
    if text.is_formatted(prompt := record.get("prompt")) and first(record, NAMES["messages"]) is None:
        completion = first(record, (*table.CHOSEN, *NAMES["response"]))
        if isinstance(completion, str):
            return text.read_text(text.joined(str(prompt), completion), listed, draft)
    if not text_first and table.read_table(record, draft):
        return True
    return isinstance(record.get("text"), str) and text.read_text(record["text"], listed, draft)
