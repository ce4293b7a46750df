"""The regular expressions of a tool's schema, which come with the data, in bounded time and memory."""

__lazy_modules__ = ["regex"]

import re
from functools import lru_cache
from typing import Any

import regex

_SECONDS, _MOST_SIZE = 0.1, 20_000
_TOKEN = re.compile(r"\\[pPN]\{[^}]*\}|\\.|\{(\d+)(?:,\d*)?\}|.", re.DOTALL)
_SET = re.compile(r"\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]", re.DOTALL)
# No part of JSON Schema's dialect: recursion, comments, and flags that change how the pattern is parsed.
_FOREIGN = re.compile(r"(?<!\\)(?:\\\\)*\(\?(?![:=!]|<[=!\w]|P<|[ims]+[:)])")


def matches(pattern: str, text: str) -> bool:
    """Raises if the pattern is invalid or costs too much."""
    return _compiled(pattern).search(text, timeout=_SECONDS) is not None


@lru_cache(64)
def _compiled(pattern: str) -> Any:
    if len(pattern) > _MOST_SIZE or _unrolled_size(pattern) > _MOST_SIZE:
        raise ValueError("a pattern repeats too much")
    if _FOREIGN.search(_SET.sub("a", pattern)):
        raise ValueError("a pattern has a group that JSON Schema lacks")
    return regex.compile(pattern, cache_pattern=False)


def _unrolled_size(pattern: str) -> int:
    """`regex` writes out the least count of each repeat while it compiles, so `(a{1000}){1000}` takes gigabytes."""
    sizes, last, at = [0], 0, 0  # the size of each open group, and of the item that a count would repeat
    while token := _SET.match(pattern, at) or _TOKEN.match(pattern, at):
        at = token.end()
        if token[0] == "(":
            sizes.append(0)
        elif token[0] == ")" and len(sizes) > 1:
            last = sizes.pop() + 1
            sizes[-1] += last
        elif token[0] == "+" or (token.lastindex and token[1]):
            copies = 1 if token[0] == "+" else int(token[1][:9])  # besides the one that stands for the loop
            sizes[-1] += last * copies
            last *= copies + 1
        elif token[0] not in "*?":
            last = len(token[0]) if token[0].startswith("[") else 1
            sizes[-1] += last
        if sizes[-1] > _MOST_SIZE:
            break
    return sum(sizes)
