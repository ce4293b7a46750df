"""A position in marked text, and the grammar of the values inside calls, results and declarations."""

import re
from collections.abc import Callable

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.format.control import MARK, MARKS, QUOTE, spell

MALFORMED_TEXT = Code("malformed-text", "error", "Mend the text, or give the conversation as messages.")
JSON_QUOTES = Code("json-quotes", "error", 'Put <|"|> on both sides of each string, and leave keys bare.')

MAX_DEPTH = 100

_STRING = re.compile(f"{QUOTE}([^{MARKS}]*){QUOTE}")
# Keys are bare and may hold colons, so a key ends at the first colon that a value follows.
_KEY = re.compile(
    rf"([^{MARKS}]*?):(?=\s*(?:[{QUOTE}{{\[\"']|(?:true|false|null|-?\d[\d.eE+-]*)\s*[,}}]))",
)
_NUMBER = re.compile(r"-?\d{1,4000}(\.\d+)?([eE][+-]?\d{1,3})?", re.ASCII)
_CONSTANTS = {"true": True, "false": False, "null": None}
_SPACE = re.compile(r"\s*")


class Cursor:
    def __init__(self, marked: str) -> None:
        self.text, self.at = marked, 0

    @property
    def ended(self) -> bool:
        return self.at >= len(self.text)

    def sees(self, *options: str) -> bool:
        return self.text.startswith(options, self.at)

    def take(self, literal: str) -> bool:
        found = self.sees(literal)
        self.at += found * len(literal)
        return found

    def expect(self, literal: str, code: Code = MALFORMED_TEXT) -> None:
        if not self.take(literal):
            raise self.fault(f"Expected {spell(literal)!r}", code)

    def match(self, pattern: re.Pattern[str], expected: str) -> re.Match[str]:
        found = pattern.match(self.text, self.at)
        if found is None:
            raise self.fault(f"Expected {expected}")
        self.at = found.end()
        return found

    def plain(self) -> str:
        """The text up to the next control token."""
        control = MARK.search(self.text, self.at)
        start, self.at = self.at, control.start() if control else len(self.text)
        return self.text[start : self.at]

    def skip_space(self) -> None:
        self.match(_SPACE, "white space")

    def fault(self, problem: str, code: Code = MALFORMED_TEXT) -> RecordStopped:
        before, after = spell(self.text[max(self.at - 30, 0) : self.at]), spell(self.text[self.at : self.at + 30])
        return RecordStopped(code, f"{problem} after {before!r}, but found {repr(after) if after else 'the end'}.")

    def string(self) -> str:
        self._refuse_json_quotes()
        return self.match(_STRING, 'a string between two <|"|>')[1]

    def value(self, depth: int = 0) -> Json:
        self.skip_space()
        if self.sees("{"):
            return self.fields(depth)
        if self.sees("["):
            items: list[Json] = []
            self._separated("[", "]", lambda: items.append(self.value(depth + 1)), depth)
            return items
        if self.sees(QUOTE, '"', "'"):
            return self.string()
        for word, constant in _CONSTANTS.items():
            if self.take(word):
                return constant
        number = self.match(_NUMBER, "a value")
        return float(number[0]) if number[1] or number[2] else int(number[0])

    def fields(self, depth: int = 0) -> dict[str, Json]:
        found: dict[str, Json] = {}

        def field() -> None:
            key = self.key()
            if key in found:
                raise self.fault(f"Expected the key {key!r} only once")
            found[key] = self.value(depth + 1)

        self._separated("{", "}", field, depth)
        return found

    def key(self) -> str:
        self._refuse_json_quotes()
        if not self.sees(QUOTE):
            return self.match(_KEY, "a key, a colon and a value")[1]
        key = self.string()
        self.expect(":")
        return key

    def _separated(self, opener: str, closer: str, item: Callable[[], None], depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self.fault(f"Expected at most {MAX_DEPTH} levels of nesting")
        self.expect(opener)
        self.skip_space()
        while not self.take(closer):
            item()
            self.skip_space()
            if not self.sees(closer):
                self.expect(",")
            self.skip_space()

    def _refuse_json_quotes(self) -> None:
        if self.sees('"', "'"):
            raise self.fault("Expected Gemma 4's own way of quoting", JSON_QUOTES)
