"""A conversation spread over columns: Alpaca, prompt and completion, question and answer, preference pairs, xLAM.

A list of messages is the simplest such record, so every record but formatted text is read from here.
"""

import re

from gemma4_ft.conversation import Json, Media
from gemma4_ft.findings import Notes, RecordStopped
from gemma4_ft.read.assemble import EMPTY_ANSWER
from gemma4_ft.read.columns import NAMES, first, folded, is_filled
from gemma4_ft.read.dialects import chat, logs, text
from gemma4_ft.read.dialects.pairs import SEVERAL_ANSWERS, Pair, take_pair
from gemma4_ft.read.dialects.parts import read_parts
from gemma4_ft.read.draft import BAD_MESSAGE, Draft, Turn
from gemma4_ft.read.endings import check_answer_text
from gemma4_ft.read.fields import Columns
from gemma4_ft.read.mapping import is_template
from gemma4_ft.read.prose import is_prose, texts_in
from gemma4_ft.read.values import as_text, describe, embedded

_SPEAKER_NAMES = ("user", "human")  # As often as the question, these hold who asked it.
_MORE_QUESTION = frozenset({*NAMES["prompt"], *NAMES["context"], "text"}).difference(_SPEAKER_NAMES)
_IDENTIFIER = re.compile(r"[\w/:-]*[\d_/][\w/:.-]*|[\w-]+\.\w{2,4}", re.ASCII)
_ANSWER_PARTS = frozenset({"response", "calls", "tool_name"})
_CALL_PARTS = frozenset({"calls", "tool_name", "arguments"})
_LOGGED_REPLIES = ("response", "response_body", "output", "outputs", "completion", "result", "message")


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
            _reply_to_messages(record, draft)
    elif _question(record, pair, draft):
        if not (pair and pair.chosen is not None):
            _table_answer(record, draft)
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
        if name in ("messages", "conversations") or (isinstance(value, dict) and chat.is_message(value)):
            return record.use(name, "messages")
        if isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("[")):
            return record.use(name, "messages")
        if isinstance(value, str) and text.is_conversation(value):
            return record.use(name, "messages")
    return None


def _as_messages(value: Json) -> list[Json] | None:
    value = embedded(value)
    items = value[0] if isinstance(value, list) and value and isinstance(value[0], list) else value
    return value if isinstance(items, list) and items and chat.is_message(embedded(items[0])) else None


def _is_whole(answer: Json) -> bool:
    """Whether an answer comes with its prompt."""
    if messages := _as_messages(answer):
        return chat.role_of(embedded(messages[0])) in ("system", "user")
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
    if _shared(earlier, rest) == len(earlier) or _shared(earlier, rest[opening:]) == len(earlier):
        earlier = []
    draft.turns = rest[:opening] + earlier + rest[opening:]


def _question(record: Columns, pair: Pair | None, draft: Draft) -> bool:
    names = [name for name in record.names("prompt") if is_filled(record[name])]
    if len(names) > 1 and names[0] in _SPEAKER_NAMES and _is_speaker(record, names):
        del names[0]
    elif names and names[0] in _SPEAKER_NAMES and "text" in record and not is_prose(as_text(record[names[0]])):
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
    if not _MORE_QUESTION.isdisjoint(record) and not text.is_formatted(question):
        _more_question(record, draft)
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


def _more_question(record: Columns, draft: Draft) -> None:
    """Alpaca's input and Dolly's context follow the question, and then any other such column in the data's order."""
    names = [name for name in record if name in _MORE_QUESTION and is_filled(record[name])]
    names.sort(key=lambda name: (name != "input", name != "context"))
    turn = draft.turn("user")
    for name in names:
        value = record[name]
        if record.is_request and not isinstance(value, str):
            continue  # a setting, such as the `text` of OpenAI's Responses
        if name not in ("input", "context", "question", "query") and _is_tag(value):
            continue  # such as the number or the file name of a document
        if name == "text" and isinstance(value, str) and turn.text.strip() in value:
            continue  # The whole example once more, formatted. The ledger makes sure.
        more = [passage for passage in _passages(value, name) if passage.strip()]
        if more and (name == "input" or not all(passage in turn.text for passage in more)):
            record.use(name, "context")
            turn.parts += more
        else:
            record.use(name, "repeats" if more else "context")


def _is_tag(value: Json) -> bool:
    if not isinstance(value, str):
        return not isinstance(value, list | dict)
    return _IDENTIFIER.fullmatch(value) is not None


def _passages(value: Json, name: str) -> list[str]:
    """A list of passages gives a line each, with its title before it. Any other structure is written as JSON."""
    if name in ("input", "inputs"):
        return [as_text(value)]
    items = embedded(value) if name.endswith("s") else value
    if not isinstance(items, list):
        return [as_text(value)]
    is_passage = [isinstance(item, str) or folded(item).keys() & {"text", "content", "page_content"} for item in items]
    return list(texts_in([_text_fields(item) for item in items])) if all(is_passage) else [as_text(value)]


def _text_fields(passage: Json) -> Json:
    if not isinstance(passage, dict):
        return passage
    fields = folded(passage)
    return {"title": fields.pop("title", None)} | {key: item for key, item in fields.items() if isinstance(item, str)}


def _reply_to_messages(record: Columns, draft: Draft) -> None:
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
        _table_answer(record, draft)
    if "thought" in record.parts and draft.turns[-1].role == "model":
        steps = [turn for turn in draft.turns if turn.role == "model"]
        if len(steps) == 1 and not steps[0].thought and "</think" not in steps[0].text:
            _thought(record, steps[0])


def _append_reply(reply: list[Json], draft: Draft) -> None:
    """A reply may repeat the conversation so far, or its last message, or go on from a prefill."""
    before, draft.turns = draft.turns, []
    chat.read_messages(reply, draft)
    added = draft.turns
    if added and added[0].role in ("system", "user"):
        opening = 1 if before and before[0].role == "system" != added[0].role else 0
        before = before[:opening] if _shared(before[opening:], added) else before
    elif added and _shared(before[-len(added) :], added) == len(added):
        added = []
    draft.turns = before + added
    draft.join_prefill(len(before))


def _table_answer(record: Columns, draft: Draft) -> None:
    if "choices" in record and (response := logs.take_own_response(record)):
        _append_reply(logs.reply_in(response, draft, is_logged=True) or [], draft)
        return
    start = len(draft.turns)
    has_called = not _CALL_PARTS.isdisjoint(record.parts) and _calls(record, draft)
    if (name := _answer_column(record)) is not None:
        if is_filled(record[name]) or not has_called:
            _answer(record.use(name, "response"), name, record, draft)
    elif is_filled(answers := embedded(record.get("answers"))):
        record.use("answers", "response")
        if isinstance(answers, list) and isinstance(answers[0], dict) and "text" not in answers[0]:
            draft.next_message()
            draft.calls(answers)
        else:  # SQuAD lists the wordings that count as right.
            texts = answers.get("text") if isinstance(answers, dict) else answers
            best = texts[0] if isinstance(texts, list) and texts else texts or ""
            _answer(folded(best).get("text", best), "answers", record, draft)
    if "thought" in record.parts and len(draft.turns) > start and draft.turns[start].role == "model":
        _thought(record, draft.turns[start])


def _thought(record: Columns, turn: Turn) -> None:
    for name in record.names("thought"):
        steps = record[name] if isinstance(record[name], list) else [record[name]]
        if all(isinstance(step, str) for step in steps) and (thought := "\n".join(steps).strip()):
            if not record.is_request or is_prose(thought):  # In a request it is a setting, such as `high`.
                record.use(name, "thought")
                turn.thought = thought if turn.thought in ("", thought) else f"{turn.thought}\n{thought}"
            return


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


def _answer(answer: Json, name: str, record: Columns, draft: Draft) -> None:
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
        _answer(pair.chosen, "chosen", record, draft)
        if "thought" in record.parts and draft.turns[-1].role == "model":
            _thought(record, draft.turns[-1])
    elif _is_whole(pair.rejected):
        other = Draft(Notes(), draft.options)
        _read_whole(pair.rejected, [], other)
        prompt_end = _shared(turns, other.turns)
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


def _shared(turns: list[Turn], others: list[Turn]) -> int:
    """How many turns two conversations begin with alike."""
    for count, (turn, other) in enumerate(zip(turns, others, strict=False)):
        if _said(turn) != _said(other):
            return count
    return min(len(turns), len(others))


def _said(turn: Turn) -> tuple[object, ...]:
    return turn.role, turn.text.strip(), turn.thought, turn.value, [drafted.call for drafted in turn.calls or ()]
