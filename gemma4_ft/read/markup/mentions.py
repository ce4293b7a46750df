"""Whether a text uses a piece of markup or only mentions it."""

import re
from collections.abc import Iterator

from gemma4_ft.findings import Code

FOREIGN_MARKUP = Code(
    "foreign-markup", "error", "Rewrite it as messages, or pass --control-text literal if the characters are meant."
)

_CODE = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)
_RUNS_IN = re.compile(r"""([\w,] |["'`(\u201c\u2018])\Z""")
_RUNS_ON = re.compile(r""" [a-z]+\b[ ,]|[,)"'`\u201d\u2019]""")


def outside_code(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """The matches that are not in a code span or a fenced block."""
    spans = (code.span() for code in _CODE.finditer(text))
    start = end = 0
    for found in pattern.finditer(text):
        while end <= found.start():
            start, end = next(spans, (len(text), len(text) + 1))
        if not start <= found.start() < end:
            yield found


def runs_in(found: re.Match[str]) -> bool:
    """Whether a sentence leads up to the match, as in "close it with </think>"."""
    return _RUNS_IN.search(found.string[max(found.start() - 2, 0) : found.start()]) is not None


def runs_on(found: re.Match[str]) -> bool:
    """Whether a sentence goes on from the match, as in "<think> is a tag"."""
    return _RUNS_ON.match(found.string, found.end()) is not None


def first_use(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return next((found for found in outside_code(pattern, text) if not (runs_in(found) or runs_on(found))), None)
