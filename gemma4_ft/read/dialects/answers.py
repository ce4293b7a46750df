"""The answer of a record where it stands in columns: text, a logged reply, calls, and the thought behind it."""

from gemma4_ft.conversation import Json
from gemma4_ft.findings import RecordStopped
from gemma4_ft.read.assemble import EMPTY_ANSWER
from gemma4_ft.read.columns import NAMES, first, folded, is_filled
from gemma4_ft.read.dialects import chat, logs
from gemma4_ft.read.dialects.pairs import SEVERAL_ANSWERS
from gemma4_ft.read.draft import BAD_MESSAGE, Draft, Turn
from gemma4_ft.read.endings import check_answer_text
from gemma4_ft.read.fields import Columns
from gemma4_ft.read.mapping import is_template
from gemma4_ft.read.prose import is_prose
from gemma4_ft.read.values import as_text, describe, embedded

_CALL_PARTS = frozenset({"calls", "tool_name", "arguments"})
_LOGGED_REPLIES = ("response", "response_body", "output", "outputs", "completion", "result", "message")


def read_reply_to_messages(record: Columns, draft: Draft) -> None:
    if not record or not draft.turns:
        return
    if response := logs.take_own_response(record):
        _append_reply(logs.reply_in(response, draft, is_logged=True) or [], draft)
        return
    is_waiting = draft.turns[-1].role != "model"
    for name in _LOGGED_REPLIES:
        is_logged = record.is_request and (name != "result" or "type" in folded(record.get(name)))
        if name in record and (reply := logs.reply_in(logs.parse_logged(record[name]), draft, is_logged)):
            record.use(name, "response")
            _append_reply(reply, draft)
            return
    is_prefilled = not is_waiting and (record.is_request or "completion" in record) and "response" in record.parts
    if is_waiting or (is_prefilled and first(record, NAMES["response"]) is not None):
        read_answer_columns(record, draft)
    if "thought" in record.parts and draft.turns[-1].role == "model":
        steps = [turn for turn in draft.turns if turn.role == "model"]
        if len(steps) == 1 and not steps[0].thought and "</think" not in steps[0].text:
            read_thought_column(record, steps[0])


def read_answer_columns(record: Columns, draft: Draft) -> None:
    if "choices" in record and (response := logs.take_own_response(record)):
        _append_reply(logs.reply_in(response, draft, is_logged=True) or [], draft)
        return
    start = len(draft.turns)
    has_called = not _CALL_PARTS.isdisjoint(record.parts) and _calls(record, draft)
    if (name := _answer_column(record)) is not None:
        if is_filled(record[name]) or not has_called:
            read_answer(record.use(name, "response"), name, record, draft)
    elif is_filled(answers := embedded(record.get("answers"))):
        record.use("answers", "response")
        if isinstance(answers, list) and isinstance(answers[0], dict) and "text" not in answers[0]:
            draft.next_message()
            draft.calls(answers)
        else:  # SQuAD lists the wordings that count as right.
            texts = answers.get("text") if isinstance(answers, dict) else answers
            best = texts[0] if isinstance(texts, list) and texts else texts or ""
            read_answer(folded(best).get("text", best), "answers", record, draft)
    if "thought" in record.parts and len(draft.turns) > start and draft.turns[start].role == "model":
        read_thought_column(record, draft.turns[start])


def read_answer(answer: Json, name: str, record: Columns, draft: Draft) -> None:
    if answer is None:
        raise RecordStopped(EMPTY_ANSWER, f"The record's {record.mapped.get(name, name)} is null.")
    if not is_template(record.mapped.get(name, "")):
        response = logs.parse_logged(answer)
        if isinstance(response, str):
            check_answer_text(response, record.is_request)
        elif reply := logs.reply_in(response, draft, is_logged=record.is_request and response is answer):
            _append_reply(reply, draft)
            return
        elif record.is_request and isinstance(answer, dict):
            raise RecordStopped(BAD_MESSAGE, f"The response is {describe(answer)}, in which no answer is found.")
    if isinstance(answer, list) and not all(isinstance(part, dict) and "type" in part for part in answer):
        answer = _listed_answer(answer, name, record)
    start = len(draft.turns)
    chat.read_plain("model", answer, draft)
    if record.is_whole:
        draft.join_prefill(start)


def read_thought_column(record: Columns, turn: Turn) -> None:
    for name in record.names("thought"):
        steps = record[name] if isinstance(record[name], list) else [record[name]]
        if all(isinstance(step, str) for step in steps) and (thought := "\n".join(steps).strip()):
            if not record.is_request or is_prose(thought):  # In a request it is a setting, such as `high`.
                record.use(name, "thought")
                turn.thought = thought if turn.thought in ("", thought) else f"{turn.thought}\n{thought}"
            return


def shared_turns(turns: list[Turn], others: list[Turn]) -> int:
    """How many turns two conversations begin with alike."""
    for count, (turn, other) in enumerate(zip(turns, others, strict=False)):
        if _said(turn) != _said(other):
            return count
    return min(len(turns), len(others))


def _said(turn: Turn) -> tuple[object, ...]:
    return turn.role, turn.text.strip(), turn.thought, turn.value, [drafted.call for drafted in turn.calls or ()]


def _append_reply(reply: list[Json], draft: Draft) -> None:
    """A reply may repeat the conversation so far, or its last message, or go on from a prefill."""
    before, draft.turns = draft.turns, []
    chat.read_messages(reply, draft)
    added = draft.turns
    if added and added[0].role in ("system", "user"):
        opening = 1 if before and before[0].role == "system" != added[0].role else 0
        before = before[:opening] if shared_turns(before[opening:], added) else before
    elif added and shared_turns(before[-len(added) :], added) == len(added):
        added = []
    draft.turns = before + added
    draft.join_prefill(len(before))


def _calls(record: Columns, draft: Draft) -> bool:
    """A column of calls, or one for the name and one for the arguments. Another may hold the result."""
    name = next((name for name in record.names("calls") if isinstance(embedded(record[name]), list | dict)), None)
    if name and embedded(record[name]) and not record.is_request:
        draft.next_message()
        draft.calls(record.use(name, "calls"))
    elif record.names("arguments") and not record.is_request:
        name = next((name for name in (*NAMES["tool_name"], "function", "name") if is_filled(record.get(name))), None)
        if name is None:
            return False
        draft.next_message()
        draft.call(record.use(name, "tool_name"), record.use_part("arguments"))
    elif is_filled(first(record, NAMES["tool_name"])) and not record.names("response"):
        draft.next_message()
        draft.call(record.use_part("tool_name"), None)
    else:
        return False
    if (result := record.use_part("result")) is not None:
        draft.result(result)
    return True


def _answer_column(record: Columns) -> str | None:
    """The first by preference, even if it is empty: a missing answer is not made up from another column."""
    names = record.names("response")
    if len(names) < 2:
        return names[0] if names else None
    # Where rows of two dialects share a table, each has nulls under the other's names, for the question too.
    if any(record[name] is None for name in record.names("prompt")):
        names = tuple(name for name in names if record[name] is not None) or names
    if names[0] == "answer":  # A worked solution has the short answer in it, and the ledger makes sure of that.
        worked = [name for name in names if name.endswith(("solution", "long_answer"))]
        return max(["answer", *worked], key=lambda name: len(str(record[name] or "")))
    return names[0]


def _listed_answer(items: list[Json], name: str, record: Columns) -> str:
    if all(isinstance(item, str) for item in items) and len(items) == 1:
        return str(items[0])
    if all(isinstance(item, str) for item in items) and name not in record.mapped and name not in NAMES["chosen"]:
        raise RecordStopped(
            SEVERAL_ANSWERS,
            f"The column {name!r} is {describe(items)} texts. If they are ranked, --map response={name}.0 takes the"
            f" first. If the list is the answer, --map response={name} writes it as JSON.",
        )
    return as_text(items)
