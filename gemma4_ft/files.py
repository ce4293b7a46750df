"""Where the toolkit keeps things, and how it writes them: whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from hashlib import file_digest
from itertools import chain, count
from pathlib import Path
from typing import Any

import xxhash

from gemma4_ft.errors import Gemma4Error

_PACKAGE = Path(__file__).parent


def bundled(folder: str) -> Path:
    """`recipes` or `configs`: inside an installed wheel, or beside the package in a checkout."""
    installed = _PACKAGE / "bundled" / folder
    return installed if installed.is_dir() else _PACKAGE.parent / folder


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gemma4-ft"
    return Path(os.environ.get("GEMMA4_FT_CACHE") or default)


@contextmanager
def atomic(target: Path, ours: Callable[[Path], bool] = lambda path: True) -> Iterator[Path]:
    """Yield a path at which to create a file or folder. It replaces `target` only if the block succeeds.

    What is not `ours` in an earlier folder moves over into the new one.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.partial-", dir=target.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        yield new
        if target.is_dir():
            theirs = [path.name for path in target.iterdir() if not ours(path)]
            target.rename(old)
            new.rename(target)
            for name in theirs:
                (old / name).rename(free_name(target / name))
            old.rename(scratch / "outdated")
        else:
            new.replace(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        if not old.exists():  # else the swap was cut short, and the user's files may still be in it
            shutil.rmtree(scratch, ignore_errors=True)


def named(*patterns: str) -> Callable[[Path], bool]:
    """Tells the files whose name matches any of these glob patterns."""
    return lambda path: any(fnmatchcase(path.name, pattern) for pattern in patterns)


def free_name(path: Path) -> Path:
    """`path` if nothing has that name, and else the first of `name.2.ext`, `name.3.ext`, … that is free."""
    numbered = (path.with_stem(f"{path.stem}.{number}") for number in count(2))
    return next(each for each in chain([path], numbered) if not os.path.lexists(each))


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxhash.xxh3_128).hexdigest()


def write_text(target: Path, text: str) -> None:
    with atomic(target) as path:
        path.write_text(text, "utf-8")


def read_json(path: Path, remedy: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise Gemma4Error(f"{path} is not valid JSON ({error}). {remedy}") from error
