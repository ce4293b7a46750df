"""Checkpoint folders. One that has its name is whole: it is renamed into place, and away before it is deleted."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from gemma4_ft.errors import Gemma4Error

STAGING = ".saving"


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first."""
    steps = {path.name.removeprefix("checkpoint-"): path for path in run.glob("checkpoint-*")}
    return [steps[step] for step in sorted(filter(str.isdigit, steps), key=int)]


@contextmanager
def saving(folder: Path) -> Iterator[None]:
    """torch and safetensors each report a full disk in a way of their own."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise Gemma4Error(
            f"Saving failed ({str(error).strip().splitlines()[0]}). Is the disk full? Free some space and run the same"
            " command: it continues from the last checkpoint."
        ) from error


def publish(staged: Path, run: Path, limit: int | None, best: str | None) -> None:
    """Give a staged checkpoint its name, then keep `limit` in all, and always this one and the best."""
    for file in staged.iterdir():
        with file.open("r+b") as written:
            os.fsync(written.fileno())
    if (run / staged.name).exists():
        (run / staged.name).rename(staged.with_name("replaced"))
    staged.rename(run / staged.name)
    kept = {run / staged.name, *([Path(best)] if best else [])}
    others = [path for path in checkpoints_in(run) if path not in kept]
    discard(others[: max(len(others) + len(kept) - limit, 0)] if limit else [], run)


def discard(folders: list[Path], run: Path) -> None:
    (run / STAGING).mkdir(exist_ok=True)
    for folder in folders:
        folder.rename(Path(tempfile.mkdtemp(dir=run / STAGING)) / folder.name)
    shutil.rmtree(run / STAGING)
