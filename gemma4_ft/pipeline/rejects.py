"""The file of rejected records. Users mend records in it, so it is replaced only while it is as we wrote it."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import xxhash

from gemma4_ft.files import atomic, free_name
from gemma4_ft.pipeline.stream import Outcome

# The last line ends with a checksum of all that stands before it.
_SEAL = b', "checksum": "%s"}\n'
_SEAL_BYTES = len(_SEAL % (b"0" * 16))


def rejected_path(output: Path) -> Path:
    return output.resolve().with_name(f"{output.resolve().name}.rejected.jsonl")


class Rejects:
    """Its file appears when `stack` closes without an error. `path` is None until a record is added."""

    def __init__(self, output: Path, stack: ExitStack) -> None:
        self._usual, self._stack, self._digest = rejected_path(output), stack, xxhash.xxh3_64()
        self.path: Path | None = None
        self._file: IO[bytes] | None = None

    def add(self, outcome: Outcome[Any]) -> None:
        entry = _entry(outcome).removesuffix(b"}")  # left open, since the last one gets the checksum
        if self._file is None:
            self.path = self._usual if _is_ours(self._usual) else free_name(self._usual)
            self._file = self._stack.enter_context(self._stack.enter_context(atomic(self.path)).open("wb"))
        else:
            entry = b"}\n" + entry
        self._file.write(entry)
        self._digest.update(entry)

    def finish(self) -> None:
        if self._file is not None:
            self._file.write(_SEAL % self._digest.hexdigest().encode())

    def remove_outdated(self) -> None:
        if self.path is None and _is_ours(self._usual):
            self._usual.unlink(missing_ok=True)


def _is_ours(path: Path) -> bool:
    """Whether nothing of the user's is lost with it."""
    if not path.is_file():
        return not path.exists()
    digest, left = xxhash.xxh3_64(), path.stat().st_size - _SEAL_BYTES
    with path.open("rb") as file:
        while left > 0 and (block := file.read(min(left, 1 << 20))):
            digest.update(block)
            left -= len(block)
        return file.read() == _SEAL % digest.hexdigest().encode()


def _entry(outcome: Outcome[Any]) -> bytes:
    assert outcome.rejected_record is not None
    file, line, raw = outcome.rejected_record[:3]
    reasons = [{"code": finding.code, "message": finding.message} for finding in outcome.notes.findings]
    if isinstance(raw, bytes):
        record = raw.decode(errors="backslashreplace").strip()
    elif isinstance(raw, dict | list):
        record = json.dumps(raw, ensure_ascii=False, default=repr, skipkeys=True)
    else:
        record = repr(raw)
    entry = json.dumps({"file": file, "line": line, "reasons": reasons, "record": record}, ensure_ascii=False)
    return entry.encode(errors="backslashreplace")
