"""A conversation spread over columns: Alpaca, prompt and completion, question and answer, preference pairs, xLAM.

A list of messages is the simplest such record, so every record but formatted text is read from here.
"""

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code
from gemma4_ft.read.columns import NAMES, first
from gemma4_ft.read.dialects import chat, gemini
from gemma4_ft.read.dialects.logs import reply_in
from gemma4_ft.read.dialects.transcript import is_transcript, read_transcript
from gemma4_ft.read.draft import Draft
from gemma4_ft.read.values import as_text, describe, embedded

UNUSED_COLUMN = Code("unused-column", "warning", "Write them into the question, or the model must answer without them.")

CHOSEN = ("chosen", "chosen_messages", "preferred_output", "chosen_response", "response_chosen")
_REPLIES = ("response", "completion", "output", "answer", "response_body")
_MESSAGE_MARKS = ('"assistant"', "'assistant'", '"gpt"', '"candidates"', '"function_call"')


def messages_column(record: dict[str, Json]) -> Json:
    """Under the less telling names, a number or a word is something else: a count of turns, or an id."""
    for name in NAMES["messages"]:
        if name in record and (value := record[name]):
            if name in ("messages", "conversations") or isinstance(value, list):
                return value
            if isinstance(value, dict) and chat.is_message(value):
                return value
            if isinstance(value, str) and (value.lstrip().startswith("[") or is_transcript(value)):
                return value
    return None


def tools_column(record: dict[str, Json]) -> Json:
    """A column called `function` as often holds source code."""
    other = first(record, NAMES["tools"])
    return record.get("tools") or (other if other and isinstance(embedded(other), list | dict) else None)


def read_table(record: dict[str, Json], draft: Draft) -> bool:
    """Whether the record holds a conversation."""
    messages, chosen = messages_column(record), first(record, CHOSEN)
    if chosen is not None and _is_whole(chosen):
        messages, chosen = chosen, None
    if messages is not None:
        _messages(messages, draft)
    elif not _question(record, draft):
        return any(record.get(name) == [] for name in NAMES["messages"])
    last = draft.turns[-1] if draft.turns else None
    if chosen is not None:
        if not (last and last.role == "model" and last.text == chosen):
            _answer(chosen, record, draft)
    elif reply := reply_in(_own_response(record), draft):
        chat.read_messages(reply, draft)
    elif messages is None:
        _table_answer(record, draft)
    elif last and last.role == "user" and (answer := first(record, _REPLIES)) is not None:
        _answer(answer, record, draft)
    elif reply := reply_in(embedded(first(record, ("response", "response_body"))), draft):
        chat.read_messages(reply, draft)
    _system(record, draft)
    return True


def _own_response(record: dict[str, Json]) -> Json:
    """A log may merge the response's fields with the request's."""
    if _has_choices(record):
        return {"choices": record["choices"]}
    return {"candidates": record["candidates"]} if "contents" in record and "candidates" in record else None


def _has_choices(record: dict[str, Json]) -> bool:
    """Those of an API's response, not those of a multiple-choice question."""
    choices = record.get("choices")
    return isinstance(choices, list) and any(isinstance(c, dict) and c.keys() & {"message", "index"} for c in choices)


def _as_messages(value: Json) -> list[Json] | None:
    value = embedded(value)
    items = value[0] if isinstance(value, list) and value and isinstance(value[0], list) else value
    return value if isinstance(items, list) and items and chat.is_message(embedded(items[0])) else None


def _is_whole(chosen: Json) -> bool:
    """Whether a chosen answer comes with its prompt."""
    if isinstance(chosen, str) and is_transcript(chosen):
        return True
    opening = (_as_messages(chosen) or [None])[0]
    return isinstance(opening, dict) and str(first(opening, ("role", "from"))).lower() in ("system", "user", "human")


def _messages(messages: Json, draft: Draft) -> None:
    if isinstance(messages, str) and is_transcript(messages):
        read_transcript(messages, draft)
    else:
        chat.read_messages(messages, draft)


def _question(record: dict[str, Json], draft: Draft) -> bool:
    name = next((name for name in NAMES["prompt"] if record.get(name) not in (None, "")), None)
    if name is None:
        return False
    if messages := _as_messages(record[name]):
        chat.read_messages(messages, draft)
        return True
    if not record.keys() & {*NAMES["response"], *CHOSEN, "answers", "choices", "model"}:
        return False
    if history := record.get("history"):
        chat.read_messages(history, draft)
    chat.read_plain("user", record[name], draft)
    # Alpaca's input follows its instruction. In Dolly it is called context, and in others it is the question itself.
    for extra in ("input", "context", "question", "query") if name == "instruction" else NAMES["context"]:
        if extra == name or record.get(extra) in (None, []):
            continue
        text = as_text(record[extra])
        if text.strip() and (extra == "input" or text not in draft.turn("user").text):
            draft.say("user", text)
    if isinstance(options := embedded(first(record, ("choices", "options"))), list | dict) and not _has_choices(record):
        draft.notes.add(UNUSED_COLUMN, f"The question has {describe(options)} as its options, which are not read.")
    return True


def _table_answer(record: dict[str, Json], draft: Draft) -> None:
    answer, answers = first(record, NAMES["response"]), embedded(record.get("answers"))
    if answer is None and isinstance(answers, list) and answers and not isinstance(answers[0], str):
        draft.next_message()
        draft.calls(answers)
    elif answer is None and answers:
        # SQuAD lists the wordings that count as right.
        texts = answers.get("text") if isinstance(answers, dict) else answers
        _answer(texts[0] if isinstance(texts, list) and texts else texts or "", record, draft)
    elif answer is not None or record.keys() & NAMES["response"]:
        _answer(answer, record, draft)


def _answer(answer: Json, record: dict[str, Json], draft: Draft) -> None:
    is_logged = (
        isinstance(answer, str) and answer.startswith(("{", "[")) and any(mark in answer for mark in _MESSAGE_MARKS)
    )
    if reply := reply_in(embedded(answer) if is_logged else answer, draft):
        chat.read_messages(reply, draft)
        return
    is_data = isinstance(answer, list) and not all(isinstance(part, dict) and "type" in part for part in answer)
    if is_data:
        answer = answer[0] if len(answer) == 1 and isinstance(answer[0], str) else as_text(answer)
    chat.read_plain("model", answer, draft)
    if isinstance(thought := first(record, NAMES["thought"]), str):
        draft.think(thought)


def _system(record: dict[str, Json], draft: Draft) -> None:
    """A system column goes first, unless the messages already say the same."""
    system = first(record, (*NAMES["system"], "instructions"))
    if isinstance(system, str) and "chat" in record:
        system = system.strip().removeprefix("SYSTEM:").strip()
    if system is None or (isinstance(system, str) and not system.strip()):
        return
    if draft.turns and draft.turns[0].role == "system" and draft.turns[0].parts == [system]:
        return
    head = Draft(draft.notes)
    if isinstance(system, dict) and "parts" in system:
        gemini.read_parts("system", system, head)
    else:
        chat.read_plain("system", system, head)
    if draft.turns and draft.turns[0].role == "system" and head.turns:
        draft.turns[0].parts[:0] = [*head.turns.pop().parts, ""]
    draft.turns[:0] = head.turns
