"""The order of messages, and the thoughts that it leaves unused."""

from gemma4_ft.conversation import Message, Model, User
from gemma4_ft.findings import Code, Notes
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.validate.places import numbered

LATE_SYSTEM = Code("late-system-message", "warning", "Merge it into the first system message or the next user message.")
NO_USER = Code("no-user-message", "warning", "Add the user's message, or give the opening step weight 0.")
CONSECUTIVE_USERS = Code("consecutive-user-messages", "warning", "Join them, or restore the answer between them.")
THOUGHT_DROPPED = Code("thought-dropped", "warning", "Train these steps too, if their reasoning is to be learnt.")
SUMMARY_UNUSED = Code("summary-unused", "warning", "Put thought_summary on a final answer that a later turn follows.")


def check_turns(messages: list[Message], options: FormatOptions, notes: Notes) -> None:
    users, late_systems, repeated = 0, 0, []
    unprompted = unused = summaries = False
    previous = None
    for message in messages:
        if isinstance(message, Model):
            if not users and message.trained:
                unprompted = True
            if message.thought and not message.trained:
                unused = True
            if message.summary:
                summaries = True
        elif isinstance(message, User):
            users += 1
            if isinstance(previous, User):
                repeated.append(users)
        elif previous is not None:
            late_systems += 1
        previous = message
    if late_systems:
        which = "A system message comes" if late_systems == 1 else f"{late_systems} system messages come"
        notes.add(LATE_SYSTEM, f"{which} after the first message. Gemma 4 expects one system turn, at the start.")
    if unprompted:
        notes.add(NO_USER, "A step is trained before any user message. The model would learn to speak unasked.")
    if repeated:
        notes.add(
            CONSECUTIVE_USERS,
            f"No answer comes before user {numbered('message', repeated)}, so two user turns follow each other.",
        )
    if unused or summaries:
        _check_thoughts(messages, options, notes)


def _check_thoughts(messages: list[Message], options: FormatOptions, notes: Notes) -> None:
    """Walk backwards, to know which trained steps are still to come."""
    number = sum(isinstance(message, Model) for message in messages)
    dropped, misplaced, idle = [], [], []
    trained_in_turn = trained_in_later_turn = summary_used = False
    for message in reversed(messages):
        if isinstance(message, User):
            trained_in_turn, trained_in_later_turn = False, trained_in_later_turn or trained_in_turn
        elif isinstance(message, Model):
            trained_in_turn |= message.trained
            preserved = options.preserve_thinking and message.calls and trained_in_later_turn
            if message.thought and not (trained_in_turn or preserved):
                dropped.append(number)
            if message.summary and message.calls:
                misplaced.append(number)
            elif message.summary:
                idle.append(number)
                summary_used |= trained_in_later_turn
            number -= 1
    if dropped:
        notes.counts["thoughts of untrained steps dropped"] += len(dropped)
        where = numbered("step", dropped[::-1])
        notes.add(THOUGHT_DROPPED, f"The thought of {where} is not trained, and no trained step has it in its prompt.")
    if misplaced:
        where = numbered("step", misplaced[::-1])
        notes.add(SUMMARY_UNUSED, f"The thought summary of {where} comes with a call, not with the turn's answer.")
    # Data with a summary on every turn has one on the last turn too, which is no fault.
    if idle and not summary_used:
        where = numbered("step", idle[::-1])
        notes.add(
            SUMMARY_UNUSED, f"No trained turn follows the thought summary of {where}, so the model never sees it."
        )
