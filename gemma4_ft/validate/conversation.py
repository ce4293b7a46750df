"""Checks of one conversation, after the options are applied and before it is rendered."""

from gemma4_ft.conversation import Conversation
from gemma4_ft.findings import Notes
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.validate.calls import check_calls
from gemma4_ft.validate.declarations import check_declarations
from gemma4_ft.validate.text import check_text
from gemma4_ft.validate.turns import check_turns


def check_conversation(conversation: Conversation, options: FormatOptions, notes: Notes) -> None:
    """Add every fault to `notes`."""
    check_text(conversation.messages, options, notes)
    check_turns(conversation.messages, options, notes)
    if conversation.tools:
        check_declarations(conversation.tools, notes)
    check_calls(conversation, options, notes)
