"""Marked text to ids, several times as fast as the library alone and with the same result.

Gemma's tokenizer runs BPE over whole texts. Yet no entry of its vocabulary crosses the start of a word or the edge of
a run of newlines, so text can be cut there and each piece looked up in a cache. Loading proves this of the vocabulary.
"""

import re
from array import array
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import groupby
from pathlib import Path

import tokenizers
import xxhash

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.format.control import MARKS, SPELLINGS

_SPACE = "▁"
_CACHED_WORDS, _LONGEST_CACHED_WORD = 400_000, 48


class _Cache(dict[str, bytes]):
    def __init__(self, encode: Callable[[str], bytes]) -> None:
        self.encode = encode

    def __missing__(self, word: str) -> bytes:
        ids = self.encode(word)
        if len(word) <= _LONGEST_CACHED_WORD:
            if len(self) >= _CACHED_WORDS:
                self.clear()
            self[word] = ids
        return ids


class Tokenizer:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.library = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise Gemma4Error(f"{path} is not a tokenizer ({error}). Download it again.") from error
        self.library.no_padding()
        self.library.no_truncation()
        self.library.encode_special_tokens = True
        self.control_ids = {mark: self._control_id(spelling) for mark, spelling in SPELLINGS.items()}
        self._marks = {number: mark for mark, number in self.control_ids.items()}

        entries = "\0".join(self.library.get_vocab()).replace(" ", _SPACE)
        if mixed := re.search(r"\n(?:[^\n\0]|(?<=[^\n\0]\n))", entries):
            entry = entries[entries.rfind("\0", 0, mixed.start()) + 1 :].partition("\0")[0]
            raise Gemma4Error(f"{path} has the entry {entry!r}, which Gemma 4 lacks. Use the published tokenizer.")
        joiners = re.escape("".join({" ", *re.findall(f"{_SPACE}(?<=([^\0]){_SPACE})", entries)}))
        body = f"[^ \n{MARKS}]*"
        self._piece = re.compile(f"[{MARKS}]|\n+|(?=[^\n]) *{body}(?:(?<=[{joiners}]) +{body})*")
        self._joined_space = re.compile(f" (?<=[{joiners}] )")
        self._pieces, self._words = _Cache(self._encode_piece), _Cache(lambda word: self._encode_pieces(f" {word}"))
        self._added = any(not token.special for token in self.library.get_added_tokens_decoder().values())

    def encode(self, marked: str) -> bytes:
        if self._joined_space.search(marked):
            return self._encode_pieces(marked)
        first, *words = marked.split(" ")
        return self._encode_pieces(first) + b"".join(map(self._words.__getitem__, words))

    def ids(self, marked: str) -> list[int]:
        return array("i", self.encode(marked)).tolist()

    def decode(self, ids: Iterable[int]) -> str:
        """Marked text: control tokens stay distinct from text that spells them."""
        return "".join(
            "".join(self._marks[number] for number in run) if control else self.library.decode(list(run), False)
            for control, run in groupby(ids, self._marks.__contains__)
        )

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give equal ids, whatever their settings for BOS and padding."""
        vocabulary = self.library.get_vocab()
        return xxhash.xxh3_64_hexdigest("\0".join(sorted(vocabulary, key=vocabulary.__getitem__)).encode())

    def _encode_pieces(self, marked: str) -> bytes:
        return b"".join(map(self._pieces.__getitem__, self._piece.findall(marked)))

    def _encode_piece(self, piece: str) -> bytes:
        if piece in self.control_ids:
            ids = [self.control_ids[piece]]
        elif self._added or len(piece) > _LONGEST_CACHED_WORD:
            ids = self.library.encode(piece, add_special_tokens=False).ids
        else:
            ids = [token.id for token in self.library.model.tokenize(piece.replace(" ", _SPACE))]
        return array("i", ids).tobytes()

    def _control_id(self, spelling: str) -> int:
        number = self.library.token_to_id(spelling)
        if number is None:
            raise Gemma4Error(f"{self.path} has no token {spelling}, so it is not Gemma 4's. Name a Gemma 4 model.")
        return int(number)
