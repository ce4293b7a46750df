"""What the names in a folder, archive or workbook show: a test split that would leak, or files that are not read."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from gemma4_ft.findings import Code, Finding
from gemma4_ft.read.columns import fold
from gemma4_ft.read.containers.files import contents, is_data_file, is_hidden, is_metadata, stem
from gemma4_ft.read.selection import HELD_OUT_SPLITS, TRAINING_SPLITS
from gemma4_ft.read.sources import named_globs, named_paths

MIXED_SPLITS = Code(
    "mixed-splits",
    "error",
    "Name the training files, as in 'FOLDER/train*'. 'FOLDER/**' takes all. Unpack an archive or a workbook first.",
)
SKIPPED_FILE = Code("skipped-file", "warning", "If it is data, name it on its own, or give it a suffix such as .jsonl.")

_HELD_OUT = "|".join(sorted(HELD_OUT_SPLITS | {"tests", "evals", "devtest", "unseen"}, key=len, reverse=True))
# Words that say nothing of what a file is about, so that `test_data` is a split and `dev_ops` is not.
_FILLERS = "data|dataset|sets?|split|files?|samples?|examples?|records?|rows|cases|part|shard|of|sft|final|clean|v"
_HELD_OUT_WORD = re.compile(rf"(?:{_FILLERS})?(?:{_HELD_OUT})(?:{_FILLERS})?")
_TRAINING_WORD = re.compile(rf"(?:{_FILLERS})?(?:{'|'.join(TRAINING_SPLITS)})(?:{_FILLERS})?")
_NO_DATA = re.compile(
    r"(readme|licen[sc]e|notice|changelog|citation|thumbs\.db|desktop\.ini).*"
    r"|.*\.(md|rst|py|pyc|ipynb|sh|ya?ml|toml|lock|png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|opus|m4a|mp4)",
    re.IGNORECASE,
)
_MOST_NAMED = 5


def check_sources(sources: Any) -> Iterator[Finding]:
    """What the names of the files show, before any is read."""
    for path in named_paths(sources):
        files = _folder_contents(path) if path.is_dir() else contents(path)
        if found := _leak([file for file, is_read in files.items() if is_read]):
            yield MIXED_SPLITS.at(str(path), 1, found)
        yield from _skipped(str(path), [file for file, is_read in files.items() if not is_read])
    for pattern in named_globs(sources):
        matches = [Path(name) for name in glob.glob(pattern, recursive=True) if Path(name).is_file()]  # noqa: PTH207
        if any(map(is_data_file, matches)):  # Otherwise all of them are read.
            yield from _skipped(pattern, sorted(file for file in matches if not is_data_file(file)))


def _folder_contents(folder: Path) -> dict[PurePath, bool]:
    files: dict[PurePath, bool] = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if not (path.is_dir() or is_hidden(name)):
            files[name] = is_data_file(name)
            if files[name] and len(sheets := contents(path)) > 1:
                files |= {name / sheet: is_read for sheet, is_read in sheets.items()}
    return files


def _skipped(source: str, files: list[Any]) -> Iterator[Finding]:
    names = [str(file) for file in files if not (_NO_DATA.fullmatch(file.name) or is_metadata(file))]
    if names:
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        yield SKIPPED_FILE.at(source, 1, f"These are not read: {', '.join(names[:_MOST_NAMED])}{more}.")


def _leak(files: list[PurePath]) -> str | None:
    names = {file: [_words(part) for part in (*file.parts[:-1], stem(file))] for file in files}
    has_training = any(_TRAINING_WORD.fullmatch(word) for each in names.values() for word in each[-1])
    plain = {_without_split(each[-1]) for each in names.values() if not any(map(_HELD_OUT_WORD.fullmatch, each[-1]))}
    held_out = [file for file in files if _is_held_out(names[file], has_training, plain)]
    if held_out and len(held_out) < len(files):
        other = min(set(files) - set(held_out))
        return f"It holds {held_out[0]} beside {other}, so held-out data would be trained on."
    return None


def _is_held_out(parts: list[list[str]], has_training: bool, plain: set[str]) -> bool:
    """The innermost name that speaks of a split decides: `training_data/test.jsonl` is test data.

    Without a file that is called train, `dev_ops` is no split, though `chats_dev` is, and `dev_chats` beside `chats`.
    """
    for words in reversed(parts):
        if any(map(_TRAINING_WORD.fullmatch, words)):
            return False
        if any(map(_HELD_OUT_WORD.fullmatch, words)):
            telling = [word for word in words if not re.fullmatch(_FILLERS, word)]
            is_plain = has_training or _without_split(words) in plain or "holdout" in words or "heldout" in words
            if is_plain or _HELD_OUT_WORD.fullmatch(telling[-1]) or telling[0] not in ("dev", "val", "valid"):
                return True
    return False


def _without_split(words: list[str]) -> str:
    return " ".join(word for word in words if not _HELD_OUT_WORD.fullmatch(word))


def _words(name: str) -> list[str]:
    """Without the numbers of a shard such as test-00000-of-00002."""
    return re.findall("[a-z]+", re.sub(r"(hold|held)_out", r"\1out", fold(name)))
