"""Draft turns to a conversation. Whatever the dialect, the rules of order are applied here."""

from itertools import groupby

from gemma4_ft.conversation import Media, Message, Model, System, User
from gemma4_ft.findings import Code, Notes
from gemma4_ft.read.draft import UNSUPPORTED_CONTENT, DraftCall, Turn
from gemma4_ft.read.pairing import pair, report_unanswered

NO_ANSWER = Code("no-answer", "error", "Add the model's answer. If it is in another column, name that with --map.")
EMPTY_ANSWER = Code("empty-answer", "error", "Write the answer, or remove the message.")
EMPTY_QUESTION = Code("empty-question", "warning", "Restore what the user said, or remove the exchange.")
UNANSWERED = Code("unanswered-message", "warning", "Add the answer if it should be trained.")
MIXED_WEIGHTS = Code("mixed-weights", "warning", "Give the messages of one step the same weight.")


def assemble(turns: list[Turn], notes: Notes) -> list[Message]:
    end = len(turns)
    while end and turns[end - 1].role in ("user", "system"):
        end -= 1
    if not end:
        if not notes.rejected:
            notes.add(NO_ANSWER, "The record has no message from the model, so there is nothing to train.")
        return [_input(turn, notes) for turn in turns]
    if end < len(turns):
        notes.add(UNANSWERED, f"Nothing answers message {turns[end].number}, so the record is read up to there.")
    messages: list[Message] = []
    at = 0
    while at < end:
        turn = turns[at]
        if turn.role == "user" or turn.role == "system":
            messages.append(said := _input(turn, notes))
            if isinstance(said, User) and isinstance(said.content, str) and not said.content.strip():
                notes.add(EMPTY_QUESTION, f"Message {turn.number} is from the user and says nothing.")
            at += 1
            continue
        if _is_plain_answer(turn) and (at + 1 == end or turns[at + 1].role == "user"):
            messages.append(Model(turn.text, turn.thought, [], [], turn.summary, turn.trained))
            at += 1
            continue
        start = at
        while at < end and turns[at].role == "model":
            at += 1
        middle = at
        while at < end and turns[at].role == "tool":
            at += 1
        if start == middle:
            pair([], turns[middle:at], notes)
            continue
        step, calls = _step(turns[start:middle], notes)
        if calls or middle < at:
            step.results, unanswered = pair(calls, turns[middle:at], notes)
            if unanswered and at < end:
                report_unanswered(unanswered, turns[middle - 1].number, turns[at].number, notes)
        messages.append(step)
    return messages


def _is_plain_answer(turn: Turn) -> bool:
    """One text and no calls, as most steps are. `_step` gives the same for it."""
    if turn.role != "model" or turn.calls or len(turn.parts) != 1:
        return False
    return type(text := turn.parts[0]) is str and text != "" and not text.isspace()


def _input(turn: Turn, notes: Notes) -> System | User:
    if turn.role == "system":
        return System(_text(turn, notes), turn.trained, turn.thinking)
    if len(turn.parts) == 1 and isinstance(turn.parts[0], str):
        return User(turn.parts[0], turn.trained)
    parts: list[str | Media] = []
    for is_text, run in groupby(turn.parts, key=lambda part: isinstance(part, str)):
        items = list(run)
        parts += ["\n".join(map(str, items))] if is_text else items
    if len(parts) == 1 and isinstance(parts[0], str):
        return User(parts[0], turn.trained)
    return User(tuple(part for part in parts if part != "") or "", turn.trained)


def _text(turn: Turn, notes: Notes) -> str:
    if len(turn.parts) == 1 and isinstance(text := turn.parts[0], str):
        return text
    if any(isinstance(part, Media) for part in turn.parts):
        notes.add(UNSUPPORTED_CONTENT, f"Message {turn.number} has media, which only users and tools can give.")
    return turn.text


def _step(turns: list[Turn], notes: Notes) -> tuple[Model, list[DraftCall]]:
    """Consecutive model messages are one step."""
    step = Model()
    calls: list[DraftCall] = []
    thoughts: list[str] = []
    texts: list[str] = []
    for turn in turns:
        text = _text(turn, notes)
        if turn.thought:
            thoughts.append(turn.thought)
        if text and not text.isspace():
            texts.append(text)
        if turn.calls:
            calls += turn.calls
            step.calls += [drafted.call for drafted in turn.calls]
        step.summary = turn.summary or step.summary
        step.trained &= turn.trained
    step.thought = "\n\n".join(thoughts)
    step.text = texts[0] if len(texts) == 1 else "\n\n".join(map(str.strip, texts))
    number = turns[-1].number
    if not step.trained and any(turn.trained for turn in turns):
        notes.add(MIXED_WEIGHTS, f"Messages {turns[0].number} to {number} are one step. Part is off, so all of it is.")
    if not (step.text or calls):
        lack = "a thought but no answer" if step.thought else "neither text nor a call"
        notes.add(EMPTY_ANSWER, f"Message {number} has {lack}. The model would learn to say nothing.")
    return step, calls
