"""Marked text to ids and back. Control tokens enter by id, and the text between them can never become one.

Encoding is gigatoken's, which gives the ids of `tokenizers` several times as fast.
"""

__lazy_modules__ = ["gemma4_ft.encode.reference", "tokenizers"]

import re
from array import array
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

import gigatoken
import msgspec
import tokenizers
import xxhash

from gemma4_ft.conversation import Json
from gemma4_ft.encode.reference import Reference
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.format.control import MARKS, SPELLINGS

_RUNS = re.compile(f"([{MARKS}])")
_RENEWED_AFTER = 1 << 28
"""Characters. The encoder caches every word that it meets, so it is replaced before that grows large."""


class Tokenizer:
    """`fingerprint` is equal for tokenizers that give equal ids, whatever their settings for BOS and padding."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            parts = msgspec.json.decode(path.read_bytes(), type=dict[str, msgspec.Raw])
            self._model = msgspec.json.decode(parts["model"], type=dict[str, msgspec.Raw])
            self._vocabulary = msgspec.json.decode(self._model["vocab"], type=dict[str, int])
            added = msgspec.json.decode(parts["added_tokens"])
        except (msgspec.DecodeError, KeyError) as error:
            raise Gemma4Error(f"{path} is not a BPE tokenizer ({error}). Download it again.") from error
        vocabulary = self._vocabulary | {token["content"]: token["id"] for token in added}
        entries = "\0".join(sorted(vocabulary, key=vocabulary.__getitem__))
        self._check(vocabulary, entries)
        self.size = max(vocabulary.values()) + 1
        self.fingerprint = xxhash.xxh3_64_hexdigest(entries.encode())
        self.control_ids = {mark: vocabulary[spelling] for mark, spelling in SPELLINGS.items()}
        self._marks = {number: mark for mark, number in self.control_ids.items()}
        self._controls = {"": b""} | {mark: array("i", [number]).tobytes() for mark, number in self.control_ids.items()}

        # Without its special tokens, the tokenizer takes their spelling for ordinary characters.
        ordinary = [token for token in added if not token["special"] and token["content"] not in SPELLINGS.values()]
        unused = dict.fromkeys(("post_processor", "padding", "truncation"))
        self._parts: dict[str, Json] = {**parts, **unused, "added_tokens": ordinary}
        self._renew()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process reads the file itself."""
        return Tokenizer, (self.path,)

    def encode(self, marked: str) -> bytes:
        """The bytes of an int32 array."""
        self._encoded += len(marked)
        if self._encoded > _RENEWED_AFTER:
            self._renew()
        controls, encode = self._controls, self._encode
        return b"".join([controls[run] if run in controls else encode(run) for run in _RUNS.split(marked)])

    def compare(self, texts: Iterable[str]) -> None:
        """Raise unless the ids of these marked texts are those of `tokenizers`, which transformers and vLLM run."""
        runs = [run for marked in texts for run in _RUNS.split(marked) if run not in self._controls]
        for run, theirs in zip(runs, self._reference.ids(runs), strict=True):
            if (ours := self.ids(run)) != theirs:
                at = next(n for n, (one, other) in enumerate(zip_longest(ours, theirs)) if one != other)
                raise Gemma4Error(
                    f"Our fast encoder and `tokenizers` disagree on {self.path}. At {self.decode(theirs[at:][:8])!r},"
                    f" ours gives {ours[at:][:4]} and theirs {theirs[at:][:4]}. Use the published tokenizer."
                )

    def ids(self, marked: str) -> list[int]:
        return array("i", self.encode(marked)).tolist()

    def decode(self, ids: Iterable[int]) -> str:
        """Marked text: control tokens stay distinct from text that spells them."""
        return "".join(
            "".join(self._marks[number] for number in run) if control else self._decoder.decode(list(run), False)
            for control, run in groupby(ids, self._marks.__contains__)
        )

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._parts, self._model, self._vocabulary)

    @cached_property
    def _decoder(self) -> Any:
        return tokenizers.Tokenizer.from_file(str(self.path))

    def _renew(self) -> None:
        self._encode: Callable[[str], Any] = gigatoken.Tokenizer.from_json(msgspec.json.encode(self._parts)).encode
        self._encoded = 0

    def _check(self, vocabulary: dict[str, int], entries: str) -> None:
        for spelling in SPELLINGS.values():
            if spelling not in vocabulary:
                raise Gemma4Error(f"{self.path} has no {spelling}, so it is not Gemma 4's. Name a Gemma 4 model.")
        # Spans are tokenised one by one, which is exact only if no entry crosses the edge of a run of newlines.
        if mixed := re.search(r"\n(?:[^\n\0]|(?<=[^\n\0]\n))", entries):
            entry = entries[entries.rfind("\0", 0, mixed.start()) + 1 :].partition("\0")[0]
            raise Gemma4Error(f"{self.path} has the entry {entry!r}, which Gemma 4 lacks. Use the published tokenizer.")
