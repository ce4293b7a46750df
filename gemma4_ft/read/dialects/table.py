"""A conversation spread over columns: Alpaca, prompt and completion, question and answer, preference pairs, xLAM.

A list of messages is the simplest such record, so every record but formatted text is read from here.
"""

from gemma4_ft.conversation import Json, Media
from gemma4_ft.findings import Notes, RecordStopped
from gemma4_ft.read.assemble import EMPTY_ANSWER
from gemma4_ft.read.columns import NAMES, first, folded, is_filled
from gemma4_ft.read.dialects import chat, text
from gemma4_ft.read.dialects.answers import (
    read_answer,
    read_answer_columns,
    read_reply_to_messages,
    read_thought_column,
    shared_turns,
)
from gemma4_ft.read.dialects.context import CONTEXT_NAMES, SPEAKER_NAMES, read_context
from gemma4_ft.read.dialects.pairs import Pair, take_pair
from gemma4_ft.read.dialects.parts import read_parts
from gemma4_ft.read.dialects.roles import is_message, role_of
from gemma4_ft.read.draft import Draft
from gemma4_ft.read.fields import Columns
from gemma4_ft.read.prose import is_prose
from gemma4_ft.read.values import as_text, embedded

_ANSWER_PARTS = frozenset({"response", "calls", "tool_name"})


def read_table(record: Columns, listed: list[Media], draft: Draft) -> bool:
    """Whether the record holds a conversation."""
    pair = take_pair(record)
    if record.is_request:
        draft.dialect = "API log"
    if pair and _is_whole(pair.chosen):
        record.is_whole = True
        _read_whole(pair.chosen, listed, draft)
        pair = Pair(None, pair.rejected)
        for name in record.names("messages"):
            record.use(name, "not trained")
    elif (messages := _take_messages(record)) is not None:
        record.is_whole = True
        _read_whole(messages, listed, draft)
        _history(record, draft)
        if not (pair and pair.chosen is not None):
            read_reply_to_messages(record, draft)
    elif _question(record, pair, draft):
        if not (pair and pair.chosen is not None):
            read_answer_columns(record, draft)
    else:
        return any(record[name] == [] for name in record.names("messages"))
    if pair:
        _choose(pair, record, draft)
    read_system(record, draft)
    return True


def read_tools_column(record: Columns, draft: Draft) -> None:
    """A column called `function` as often holds source code, or the name of the tool that is called."""
    for name in record.names("tools"):
        if record[name] and (name == "tools" or isinstance(embedded(record[name]), list | dict)):
            draft.tools.append(record.use(name, "tools"))
            break
    if "tools" in folded(record.get("tool_config")):
        draft.tools.append(folded(record.use("tool_config", "tools"))["tools"])


def read_system(record: Columns, draft: Draft) -> None:
    """A system column goes first, unless the messages already say the same."""
    if "system" not in record.parts:
        return
    system = record.use_part("system")
    if isinstance(system, str) and ("chat", "messages") in record.uses:
        system = system.strip().removeprefix("SYSTEM:").strip()
        draft.saw("Glaive")
    if system is None or (isinstance(system, str) and not system.strip()):
        return
    if draft.turns and draft.turns[0].role == "system" and draft.turns[0].parts == [system]:
        return
    rest, number, draft.turns = draft.turns, draft.number, []
    draft.number = 0
    if isinstance(system, dict) and "parts" in system:
        draft.next_message()
        read_parts("system", system["parts"], draft)
    else:
        chat.read_plain("system", system, draft)
    if rest and rest[0].role == "system" and draft.turns:
        rest[0].parts[:0] = [*draft.turns.pop().parts, ""]
    draft.turns += rest
    draft.number = number


def _take_messages(record: Columns) -> Json:
    """Under the less telling names, a number or a word is something else: a count of turns, or an id."""
    for name in record.names("messages"):
        if not (value := record[name]):
            continue
        if name in ("messages", "conversations") or (isinstance(value, dict) and is_message(value)):
            return record.use(name, "messages")
        if isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("[")):
            return record.use(name, "messages")
        if isinstance(value, str) and text.is_conversation(value):
            return record.use(name, "messages")
    return None


def _as_messages(value: Json) -> list[Json] | None:
    value = embedded(value)
    items = value[0] if isinstance(value, list) and value and isinstance(value[0], list) else value
    return value if isinstance(items, list) and items and is_message(embedded(items[0])) else None


def _is_whole(answer: Json) -> bool:
    """Whether an answer comes with its prompt."""
    if messages := _as_messages(answer):
        return role_of(embedded(messages[0])) in ("system", "user")
    return isinstance(answer, str) and text.is_conversation(answer)


def _read_whole(messages: Json, listed: list[Media], draft: Draft) -> None:
    if not (isinstance(messages, str) and not _as_messages(messages) and text.read_text(messages, listed, draft)):
        chat.read_messages(messages, draft)


def _history(record: Columns, draft: Draft) -> None:
    """Earlier exchanges stand after the system prompt and before the rest, unless the messages have them too."""
    if "history" not in record.parts:
        return
    name = next((name for name in record.names("history") if isinstance(embedded(record[name]), list | dict)), None)
    if name is None:
        if isinstance(told := first(record, NAMES["history"]), str) and text.is_conversation(told):
            name = next(name for name in record.names("history") if record[name] is told)
        else:
            return
    rest, draft.turns = draft.turns, []
    _read_whole(record.use(name, "history"), [], draft)
    earlier = draft.turns
    opening = 1 if rest and rest[0].role == "system" else 0
    if shared_turns(earlier, rest) == len(earlier) or shared_turns(earlier, rest[opening:]) == len(earlier):
        earlier = []
    draft.turns = rest[:opening] + earlier + rest[opening:]


def _question(record: Columns, pair: Pair | None, draft: Draft) -> bool:
    names = [name for name in record.names("prompt") if is_filled(record[name])]
    if len(names) > 1 and names[0] in SPEAKER_NAMES and _is_speaker(record, names):
        del names[0]
    elif names and names[0] in SPEAKER_NAMES and "text" in record and not is_prose(as_text(record[names[0]])):
        names = ["text"]
    if not names or (names[0] == "message" and not isinstance(record["message"], str)):
        return False
    question = record[names[0]]
    if messages := _as_messages(question):
        record.use(names[0], "messages")
        record.is_whole = True
        chat.read_messages(messages, draft)
        _history(record, draft)
        return True
    if not ((pair and pair.chosen is not None) or record.is_request or _has_answer(record)):
        return False
    if not record.is_request:
        draft.dialect = "table"
    _history(record, draft)
    chat.read_plain("user", record.use(names[0], "prompt"), draft)
    if not CONTEXT_NAMES.isdisjoint(record) and not text.is_formatted(question):
        read_context(record, draft)
    return True


def _has_answer(record: Columns) -> bool:
    if not _ANSWER_PARTS.isdisjoint(record.parts):
        return True
    return "answers" in record or "model" in record or "choices" in record or "arguments" in record.parts


def _is_speaker(record: Columns, names: list[str]) -> bool:
    """Beside another column for the question, `user` is an id, unless it is a sentence or has an `input`."""
    if isinstance(record[names[0]], str) and is_prose(record[names[0]]):
        return False
    return names[1] != "input" or record.keys().isdisjoint(("assistant", "bot", "gpt"))


def _choose(pair: Pair, record: Columns, draft: Draft) -> None:
    """Add the chosen answer, and train nothing that both sides share: that is the prompt."""
    draft.is_pair = True
    draft.saw("preference pair")
    for name in record.names("response"):
        if is_filled(pair.rejected) and record[name] == pair.rejected:
            record.use(name, "not trained")
    turns = draft.turns
    after_user = max((at + 1 for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    if pair.chosen is not None:
        while turns and turns[-1].role == "model":  # The chosen answer repeats or replaces the last message.
            turns.pop()
        prompt_end = len(turns)
        read_answer(pair.chosen, "chosen", record, draft)
        if "thought" in record.parts and draft.turns[-1].role == "model":
            read_thought_column(record, draft.turns[-1])
    elif _is_whole(pair.rejected):
        other = Draft(Notes(), draft.options)
        _read_whole(pair.rejected, [], other)
        prompt_end = shared_turns(turns, other.turns)
        if prompt_end == len(turns) or not prompt_end:
            prompt_end = after_user
    else:
        prompt_end = after_user
        if turns and isinstance(pair.rejected, str) and turns[-1].text.strip() == pair.rejected.strip():
            raise RecordStopped(EMPTY_ANSWER, "The record's only answer is its rejected one.")
    for turn in draft.turns[:prompt_end]:
        if turn.role == "model" and not draft.options.first_format:
            turn.trained = False
            draft.notes.counts["model messages in the prompts of pairs not trained"] += 1
