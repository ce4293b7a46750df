"""Checkpoint folders. One that has its name is whole: it is renamed into place, and away before it is deleted."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from safetensors import SafetensorError, safe_open

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.files import digest_of_file

STAGING = ".saving"
_ADAPTER = "adapter_model.safetensors"
_CHECKSUM = ".adapter-checksum"  # safetensors has none of its own


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first."""
    steps = {path.name.removeprefix("checkpoint-"): path for path in run.glob("checkpoint-*")}
    return [steps[step] for step in sorted(filter(str.isdigit, steps), key=int)]


def step_of(checkpoint: str | Path) -> int:
    return int(Path(checkpoint).name.removeprefix("checkpoint-"))


def last_whole(checkpoints: list[Path], tell: Callable[[str], object]) -> Path | None:
    """The last checkpoint from which a run can continue. A copy or a full disk may have damaged later ones."""
    for checkpoint in reversed(checkpoints):
        if (file := damaged_file(checkpoint)) is None:
            return checkpoint
        tell(f"warning: {checkpoint} is skipped, since its {file} is missing or damaged.")
    return None


def damaged_file(checkpoint: Path) -> str | None:
    """`Trainer` would go on without the optimizer's or the random state, in silence, and end with another adapter."""
    random_states = [path.name for path in checkpoint.glob("rng_state*.pth")] or ["rng_state.pth"]
    for name in (_ADAPTER, "trainer_state.json", "optimizer.pt", "scheduler.pt", *random_states):
        if not is_sound(checkpoint / name):
            return name
    return None


def is_sound(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            return "global_step" in json.loads(file.read_bytes())
        if file.suffix == ".safetensors":
            checksum = file.with_name(_CHECKSUM)
            with safe_open(file, "np"):
                return not checksum.exists() or checksum.read_text("ascii") == digest_of_file(file)
        with ZipFile(file) as archive:  # what `torch.save` writes
            return archive.testzip() is None
    except (OSError, ValueError, EOFError, NotImplementedError, BadZipFile, SafetensorError):
        return False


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
    (staged / _CHECKSUM).write_text(digest_of_file(staged / _ADAPTER), "ascii")
    for file in staged.iterdir():
        with file.open("r+b") as written:
            os.fsync(written.fileno())
    if (run / staged.name).exists():
        (run / staged.name).rename(staged.with_name("replaced"))
    staged.rename(run / staged.name)
    kept = {run / staged.name, *([Path(best)] if best else [])}
    others = [path for path in checkpoints_in(run) if path not in kept]
    # Any after this one were skipped as damaged, so they go first.
    others.sort(key=lambda path: step_of(path) < step_of(staged))
    excess = max(len(others) + len(kept) - limit, 0) if limit else 0
    discard(others[:excess], run)


def discard(folders: list[Path], run: Path) -> None:
    (run / STAGING).mkdir(exist_ok=True)
    for folder in folders:
        folder.rename(Path(tempfile.mkdtemp(dir=run / STAGING)) / folder.name)
    shutil.rmtree(run / STAGING)
