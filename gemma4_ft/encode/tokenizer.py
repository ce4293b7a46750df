"""Marked text to ids, several times as fast as the library alone and with the same result.

Gemma's tokenizer runs BPE over whole texts. Yet no entry of its vocabulary crosses the start of a word or the edge of
a run of newlines, so text can be cut there and each word looked up in a cache. Loading proves this of the vocabulary.
"""

import re
from array import array
from collections.abc import Callable, Iterable
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import msgspec
import tokenizers
import xxhash

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.format.control import MARKS, SPELLINGS

_SPACE = "▁"
_CACHED_WORDS, _LONGEST_CACHED_WORD = 400_000, 48
_PIECE = re.compile(f"[{MARKS}]|\n+|[^\n{MARKS}]+")
_ID = attrgetter("id")


class _Bpe(msgspec.Struct):
    vocab: dict[str, int]


class _File(msgspec.Struct):
    model: _Bpe


class _Cache(dict[str, bytes]):
    """Ids by word. `lead` is what stood before each word, and was cut off."""

    def __init__(self, lead: str, tokenize: Callable[[str], Iterable[int]], pieces: "_Cache | None" = None) -> None:
        self.lead, self.tokenize, self.pieces = lead, tokenize, self if pieces is None else pieces
        self.controls: dict[str, bytes] = {}

    def __missing__(self, word: str) -> bytes:
        text = self.lead + word
        if word.isprintable():  # so it has neither newline nor control mark
            ids = array("i", self.tokenize(text)).tobytes()
        elif len(pieces := _PIECE.findall(text)) > 1:
            ids = b"".join(map(self.pieces.__getitem__, pieces))
        else:
            ids = self.controls.get(text) or array("i", self.tokenize(text)).tobytes()
        if len(word) <= _LONGEST_CACHED_WORD:
            if len(self) >= _CACHED_WORDS:
                self.clear()
            self[word] = ids
        return ids


class Tokenizer:
    """`fingerprint` is equal for tokenizers that give equal ids, whatever their settings for BOS and padding."""

    def __init__(self, path: Path) -> None:
        self.path, content = path, path.read_bytes()
        try:
            vocabulary = msgspec.json.decode(content, type=_File).model.vocab
            self.library = tokenizers.Tokenizer.from_buffer(content)
        except (msgspec.DecodeError, ValueError) as error:
            raise Gemma4Error(f"{path} is not a BPE tokenizer ({error}). Download it again.") from error
        self.library.no_padding()
        self.library.no_truncation()
        self.library.encode_special_tokens = True
        self.control_ids = {mark: self._control_id(spelling) for mark, spelling in SPELLINGS.items()}
        self._marks = {number: mark for mark, number in self.control_ids.items()}

        added = self.library.get_added_tokens_decoder()
        vocabulary |= {token.content: number for number, token in added.items()}
        entries = "\0".join(sorted(vocabulary, key=vocabulary.__getitem__))
        self.fingerprint = xxhash.xxh3_64_hexdigest(entries.encode())
        self._joiners = self._joiners_of(entries)
        plain = all(token.special for token in added.values())
        self._first_words = _Cache("", self._bpe() if plain else self._with_added_tokens)
        self._first_words.controls = {mark: array("i", [number]).tobytes() for mark, number in self.control_ids.items()}
        self._words = _Cache(_SPACE, self._first_words.tokenize, self._first_words)

    def encode(self, marked: str) -> bytes:
        """The bytes of an int32 array."""
        for joiner in self._joiners:  # a space that must not be cut gets the spelling that the vocabulary has for it
            marked = marked.replace(f"{joiner} ", joiner + _SPACE)
        words = marked.split(" ")
        first = self._first_words[words[0]]
        del words[0]
        return first + b"".join(map(self._words.__getitem__, words))

    def ids(self, marked: str) -> list[int]:
        return array("i", self.encode(marked)).tolist()

    def decode(self, ids: Iterable[int]) -> str:
        """Marked text: control tokens stay distinct from text that spells them."""
        return "".join(
            "".join(self._marks[number] for number in run) if control else self.library.decode(list(run), False)
            for control, run in groupby(ids, self._marks.__contains__)
        )

    def _joiners_of(self, entries: str) -> list[str]:
        """The characters that some entry joins to a following space."""
        if mixed := re.search(r"\n(?:[^\n\0]|(?<=[^\n\0]\n))| ", entries):
            entry = entries[entries.rfind("\0", 0, mixed.start()) + 1 :].partition("\0")[0]
            raise Gemma4Error(f"{self.path} has the entry {entry!r}, which Gemma 4 lacks. Use the published tokenizer.")
        return [" ", *{*re.findall(f"{_SPACE}(?<=([^\0]){_SPACE})", entries)}]

    def _bpe(self) -> Callable[[str], Iterable[int]]:
        tokenize = self.library.model.tokenize
        return lambda text: map(_ID, tokenize(text))

    def _with_added_tokens(self, text: str) -> list[int]:
        return self.library.encode(text, add_special_tokens=False).ids

    def _control_id(self, spelling: str) -> int:
        number = self.library.token_to_id(spelling)
        if number is None:
            raise Gemma4Error(f"{self.path} has no token {spelling}, so it is not Gemma 4's. Name a Gemma 4 model.")
        return int(number)
