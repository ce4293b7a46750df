"""Checks of one conversation, after the options are applied and before it is rendered."""

from gemma4_ft.conversation import Conversation
from gemma4_ft.findings import Notes
from gemma4_ft.format.options import FormatOptions


def check_conversation(conversation: Conversation, options: FormatOptions, notes: Notes) -> None:
    """Add every fault to `notes`."""
