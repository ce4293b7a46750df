"""The keys of a record, message, part or call that nothing has read yet.

A dialect *takes* each key that it reads, which removes it. `ledger.py` judges all that is left, so a key that a
dialect forgets is reported and not lost.
"""

from functools import lru_cache
from typing import Literal

from gemma4_ft.conversation import Json
from gemma4_ft.findings import RecordStopped
from gemma4_ft.read.columns import NAMES, fold, is_filled
from gemma4_ft.read.values import DUPLICATE_KEY

Place = Literal["record", "message", "part", "call", "call without arguments"]


class Fields(dict[str, Json]):
    """Values under their folded names. `keys_given` has the data's own spelling, and `number` is the message's."""

    __slots__ = ("keys_given", "number", "place")

    def __init__(self, given: dict[str, Json], place: Place, number: int = 0) -> None:
        self.keys_given, self.place, self.number = tuple(given), place, number
        super().__init__(zip(_folded_names(self.keys_given), given.values(), strict=True))
        if len(self) < len(given):
            self._merge_spellings(given)

    def take(self, *names: str) -> Json:
        """The value of the first of these keys that is filled. Any other stays, to be accounted for."""
        for name in names:
            if name in self and is_filled(self[name]):
                return self.pop(name)
        return None

    def discard(self, *names: str) -> None:
        """These keys belong to the dialect's own plumbing."""
        for name in names:
            self.pop(name, None)

    def _merge_spellings(self, given: dict[str, Json]) -> None:
        filled: dict[str, str] = {}
        for key, value in given.items():
            if is_filled(value):
                earlier = filled.setdefault(fold(key), key)
                if given[earlier] != value:
                    raise RecordStopped(DUPLICATE_KEY, f"The keys {earlier!r} and {key!r} are one name, and differ.")
                self[fold(key)] = value


class Columns(Fields):
    """The fields of a record, which also remember what each one became.

    `parts` has the names that this record has for each part of a conversation. `aside` holds what `--map` or an
    envelope put out of the dialects' reach, and `mapped` what `--map` gave for each part. `is_request` marks a logged
    request, and `is_whole` any record that has its conversation in one piece: other keys are then mostly settings.
    """

    __slots__ = ("aside", "is_request", "is_whole", "mapped", "parts", "uses")

    def __init__(self, given: dict[str, Json]) -> None:
        super().__init__(given, "record")
        self.uses: list[tuple[str, str]] = []
        self.aside: dict[str, Json] = {}
        self.mapped: dict[str, str] = {}
        self.is_request = self.is_whole = False
        self.find_parts()

    def find_parts(self) -> None:
        """Call this again after adding columns."""
        self.parts = _parts(tuple(self))

    def names(self, part: str) -> tuple[str, ...]:
        """The columns for a part that are not taken yet, in order of preference. Some may be empty."""
        return tuple(filter(self.__contains__, self.parts[part])) if part in self.parts else ()

    def use(self, name: str, use: str) -> Json:
        """Take a column, and note for the account what it became."""
        self.uses.append((self.mapped.get(name, name), use))
        return self.pop(name)

    def use_part(self, part: str) -> Json:
        for name in self.parts.get(part, ()):
            if is_filled(self.get(name)):
                return self.use(name, part)
        return None


@lru_cache(maxsize=1024)
def _folded_names(keys: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(fold, keys))


@lru_cache(maxsize=1024)
def _parts(columns: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    found = {part: tuple(name for name in names if name in columns) for part, names in NAMES.items()}
    if "b" in columns and "a" in columns:  # Beside B, A is an option and no answer.
        found["response"] = tuple(name for name in found["response"] if name != "a")
    return {part: names for part, names in found.items() if names}
