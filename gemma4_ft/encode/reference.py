"""The ids that `tokenizers` gives, to check the fast encoder against.

Loading all of Gemma 4's vocabulary there takes two seconds. But BPE can only apply a merge whose result stands in the
text, so a tokenizer with just those merges gives the same ids, and is built in a fraction of that time.
"""

import msgspec
import numpy as np
import tokenizers

from gemma4_ft.conversation import Json

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


class _Merge(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """There are half a million, which as tuples would keep the garbage collector busy."""

    left: str
    right: str


class Reference:
    def __init__(self, parts: dict[str, msgspec.Raw], vocabulary: dict[str, int]) -> None:
        """`parts` are the top-level entries of a tokenizer.json without special tokens, padding or truncation."""
        self._parts, self._vocabulary = parts, vocabulary
        self._model = msgspec.json.decode(parts["model"], type=dict[str, msgspec.Raw])
        self._added = msgspec.json.decode(parts["added_tokens"])
        self._longest = max(map(len, vocabulary))
        self._splitter = self._build({}, [], [])
        merges: list[Json] = msgspec.json.decode(self._model["merges"], type=list[_Merge | str])
        if merges and isinstance(merges[0], str):  # older files join each pair with a space
            merges = [_Merge(*merge.split(" ")) for merge in merges]
        self._merge_hashes = np.fromiter(map(hash, merges), np.int64, len(merges))  # in the order of their rank

    def ids(self, texts: list[str]) -> list[list[int]]:
        whole = "\0".join(texts)
        added = [token for token in self._added if token["content"] in whole]
        entries = {*_BYTES, "<unk>"}
        for text in texts:
            entries |= self._substrings(text)
        vocabulary = {entry: self._vocabulary[entry] for entry in entries if entry in self._vocabulary}
        merges = self._merges_within(vocabulary)
        vocabulary |= {token["content"]: token["id"] for token in added}
        tokenizer = self._build(vocabulary, merges, added)
        return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]

    def _merges_within(self, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
        """Those whose parts and result are all in this vocabulary, by rank."""
        pairs = [(entry[:cut], entry[cut:]) for entry in vocabulary for cut in range(1, len(entry))]
        by_hash = {hash(_Merge(*pair)): pair for pair in pairs if pair[0] in vocabulary and pair[1] in vocabulary}
        known = self._merge_hashes[np.isin(self._merge_hashes, list(by_hash))]
        return [by_hash[each] for each in known.tolist()]

    def _substrings(self, text: str) -> set[str]:
        """Of the text as BPE sees it, after normalising and splitting."""
        normalizer, splitter = self._splitter.normalizer, self._splitter.pre_tokenizer
        if normalizer:
            text = normalizer.normalize_str(text)
        if splitter:
            text = "".join(word for word, _ in splitter.pre_tokenize_str(text))
        return {text[start : start + size] for start in range(len(text)) for size in range(1, self._longest + 1)}

    def _build(self, vocabulary: dict[str, int], merges: list[tuple[str, str]], added: list[Json]) -> Json:
        model = {**self._model, "vocab": vocabulary, "merges": merges}
        definition = msgspec.json.encode({**self._parts, "model": model, "added_tokens": added})
        return tokenizers.Tokenizer.from_buffer(definition)
