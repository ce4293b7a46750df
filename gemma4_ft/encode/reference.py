"""The ids that `tokenizers` gives, to check the fast encoder against.

Loading all of Gemma 4's vocabulary there takes two seconds. But BPE can only apply a merge whose result stands in the
text, so a tokenizer with just those merges gives the same ids, and is built in a fraction of that time.
"""

from collections.abc import Iterator
from itertools import batched

import msgspec
import numpy as np
import tokenizers

from gemma4_ft.conversation import Json

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


class _Merge(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """There are half a million, which as tuples would keep the garbage collector busy."""

    left: str
    right: str


def _merges(listed: msgspec.Raw) -> Iterator[_Merge]:
    """Decoded a few at a time, which is faster than holding them all."""
    for batch in batched(msgspec.json.decode(listed, type=list[msgspec.Raw]), 2048):
        merges: list[Json] = msgspec.json.decode(b"[" + b",".join(batch) + b"]", type=list[_Merge | str])
        if isinstance(merges[0], str):  # older files join each pair with a space
            merges = [_Merge(*merge.split(" ")) for merge in merges]
        yield from merges


class Reference:
    def __init__(self, parts: dict[str, Json], model: dict[str, msgspec.Raw], vocabulary: dict[str, int]) -> None:
        """`parts` are the top-level entries of a tokenizer.json without special tokens, padding or truncation."""
        self._parts, self._model, self._vocabulary = parts, model, vocabulary
        self._splitter = self._build({}, [], [])
        hashes = np.fromiter(map(hash, _merges(model["merges"])), np.int64)
        self._ranks = hashes.argsort()
        self._sorted_hashes = hashes[self._ranks]

    def ids(self, texts: list[str]) -> list[list[int]]:
        whole = "\0".join(texts)
        added = [token for token in self._parts["added_tokens"] if token["content"] in whole]
        words = [self._as_bpe_sees(text) for text in texts]
        merges = self._by_rank(list({pair for text in words for pair in self._possible_merges(text)}))
        entries = {*_BYTES, "<unk>", *"".join(words)}
        for left, right in merges:
            entries.update((left, right, left + right))
        vocabulary = {entry: self._vocabulary[entry] for entry in entries if entry in self._vocabulary}
        vocabulary |= {token["content"]: token["id"] for token in added}
        tokenizer = self._build(vocabulary, merges, added)
        return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]

    def _as_bpe_sees(self, text: str) -> str:
        normalizer, splitter = self._splitter.normalizer, self._splitter.pre_tokenizer
        if normalizer:
            text = normalizer.normalize_str(text)
        if splitter:
            text = "".join(word for word, _ in splitter.pre_tokenize_str(text))
        return text

    def _possible_merges(self, text: str) -> Iterator[tuple[str, str]]:
        """The neighbours that together spell an entry. Each is a character, or itself made of two such neighbours."""
        ends: dict[int, list[int]] = {len(text): []}  # of the pieces that start at each place
        for start in reversed(range(len(text))):
            ends[start] = found = [start + 1]
            for middle in found:  # which grows as it is read
                for end in ends[middle]:
                    if text[start:end] in self._vocabulary:
                        yield text[start:middle], text[middle:end]
                        if end not in found:
                            found.append(end)

    def _by_rank(self, pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Those of the pairs that are merges, in the tokenizer's order."""
        hashes = np.array([hash(_Merge(*pair)) for pair in pairs], np.int64)
        starts, ends = self._sorted_hashes.searchsorted(hashes), self._sorted_hashes.searchsorted(hashes, "right")
        ranked = {}
        for pair, start, end in zip(pairs, starts.tolist(), ends.tolist(), strict=True):
            for place in range(start, end):  # none if the pair is no merge
                ranked[self._ranks.item(place)] = pair
        return [ranked[rank] for rank in sorted(ranked)]

    def _build(self, vocabulary: dict[str, int], merges: list[tuple[str, str]], added: list[Json]) -> Json:
        model = {**self._model, "vocab": vocabulary, "merges": merges}
        definition = msgspec.json.encode({**self._parts, "model": model, "added_tokens": added})
        return tokenizers.Tokenizer.from_buffer(definition)
