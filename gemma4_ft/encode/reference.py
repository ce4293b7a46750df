"""The ids that `tokenizers` gives, to check the fast encoder against.

Loading all of Gemma 4's vocabulary there takes two seconds. But BPE can only apply a merge whose result stands in the
text, so a tokenizer with just those merges gives the same ids, and is built in a fraction of that time.
"""

from itertools import count
from pathlib import Path

import msgspec
import tokenizers

from gemma4_ft.conversation import Json

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


class Reference:
    def __init__(self, path: Path) -> None:
        self._parts = msgspec.json.decode(path.read_bytes(), type=dict[str, msgspec.Raw])
        self._model = msgspec.json.decode(self._parts["model"], type=dict[str, msgspec.Raw])
        self._vocabulary: dict[str, int] = msgspec.json.decode(self._model["vocab"])
        merges = msgspec.json.decode(self._model["merges"], type=list[tuple[str, str] | str])
        if merges and isinstance(merges[0], str):  # older files join each pair with a space
            merges = [tuple(merge.split(" ")) for merge in merges]
        self._ranks: dict[tuple[str, str], int] = dict(zip(merges, count()))
        self._added = msgspec.json.decode(self._parts["added_tokens"])
        self._longest = max(map(len, self._vocabulary))
        self._splitter = self._build({}, [], [])

    def ids(self, texts: list[str]) -> list[list[int]]:
        """Special tokens that a text spells stay ordinary characters."""
        whole = "\0".join(texts)
        added = [token for token in self._added if not token["special"] and token["content"] in whole]
        entries = {*_BYTES, "<unk>"}
        for text in texts:
            entries |= self._substrings(text)
        vocabulary = {entry: self._vocabulary[entry] for entry in entries if entry in self._vocabulary}
        pairs = {(entry[:cut], entry[cut:]) for entry in vocabulary for cut in range(1, len(entry))}
        pairs = {(left, right) for left, right in pairs if left in vocabulary and right in vocabulary}
        merges = sorted(filter(self._ranks.__contains__, pairs), key=self._ranks.__getitem__)
        vocabulary |= {token["content"]: token["id"] for token in added}
        tokenizer = self._build(vocabulary, merges, added)
        return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]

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
        unused = dict.fromkeys(("post_processor", "padding", "truncation"))
        definition = msgspec.json.encode({**self._parts, **unused, "model": model, "added_tokens": added})
        return tokenizers.Tokenizer.from_buffer(definition)
