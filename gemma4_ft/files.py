"""Where the toolkit keeps things, and how it writes them: whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path at which to create a file or folder. It replaces `target` only if the block succeeds."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.partial-", dir=target.parent))
    try:
        yield scratch / "new"
        if target.is_dir():
            target.rename(scratch / "old")
        (scratch / "new").replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(target: Path, text: str) -> None:
    with atomic(target) as path:
        path.write_text(text, "utf-8")


def read_json(path: Path, remedy: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise Gemma4Error(f"{path} is not valid JSON ({error}). {remedy}") from error
