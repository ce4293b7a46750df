"""Mistakes that a user can mend. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class Gemma4Error(Exception):
    """The data or the run is at fault. The message names the cause and a way out."""

    exit_status = 1


class UsageError(Gemma4Error):
    """The request itself is wrong: an option, a recipe key or a path."""

    exit_status = 2


def nearest(word: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid word that was probably meant, or else all of them."""
    choices = sorted(valid)
    if close := get_close_matches(word, choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}."
