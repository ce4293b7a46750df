"""A folder or archive often holds a dataset's test split beside its training data. Read whole, it would leak."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any
from zipfile import BadZipFile

from gemma4_ft.findings import Code, Finding
from gemma4_ft.read.containers.files import is_compressed, zip_members
from gemma4_ft.read.sources import folder_files, named_paths

MIXED_SPLITS = Code(
    "mixed-splits",
    "error",
    "Name the training files, as in 'FOLDER/train*'. 'FOLDER/**' takes all. Unpack a .zip first.",
)

_TRAINING = frozenset({"train", "training"})
_HELD_OUT = frozenset({"test", "testing", "valid", "validation", "val", "dev", "eval", "evaluation"})


def check_sources(sources: Any) -> Iterator[Finding]:
    """What the names of the files show, before any is read."""
    yield from mixed_splits(sources)


def mixed_splits(sources: Any) -> Iterator[Finding]:
    for path in named_paths(sources):
        files = _contents(path)
        words = [_words(file) for file in files]
        has_training = any(_TRAINING.intersection(each) for each in words)
        # Without a file that is called train, dev_ops.jsonl is no split, though chats_dev.jsonl and dev/1.csv are.
        held_out = {
            file
            for file, each in zip(files, words, strict=True)
            if _TRAINING.isdisjoint(each)
            and _HELD_OUT.intersection(each if has_training else [*each[-1:], *file.parts[:-1]])
        }
        if held_out and (rest := [file for file in files if file not in held_out]):
            message = f"It holds {min(held_out)} beside {rest[0]}, so held-out data would be trained on."
            yield MIXED_SPLITS.at(str(path), 1, message)


def _contents(path: Path) -> list[PurePath]:
    if path.is_dir():
        return [file.relative_to(path) for file in folder_files(path)]
    with suppress(OSError, BadZipFile):  # reading it will say what is wrong
        return list(map(PurePath, zip_members(path))) if path.suffix.lower() == ".zip" else []
    return []


def _words(file: PurePath) -> list[str]:
    """Without the suffixes, and the numbers of a shard such as test-00000-of-00002."""
    name = str(file).lower().removesuffix(file.suffix.lower() if is_compressed(file) else "").rpartition(".")[0]
    return [word for word in re.findall("[a-z]+", name) if word != "of"]
