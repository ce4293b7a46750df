"""The cache of trees. An entry is found by all that its trees depend on, so none is ever served stale.

A damaged entry is built again, and those used longest ago make room for new ones.
"""

import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import xxhash
from datasets import Dataset
from filelock import FileLock, Timeout

from gemma4_ft.conversation import Json
from gemma4_ft.encode import store
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.media import TOWERS
from gemma4_ft.errors import UsageError
from gemma4_ft.files import cache_folder, digest_of_file, write_text
from gemma4_ft.pipeline.job import Job
from gemma4_ft.pipeline.rejects import rejected_path
from gemma4_ft.read import source_files
from gemma4_ft.recipe import stored_media
from gemma4_ft.recipe.source import Source

_MEDIA_FOLDERS = ".media-folders.json"
_LIMIT_VARIABLE, _DEFAULT_LIMIT = "GEMMA4_FT_CACHE_LIMIT", "20GB"


@contextmanager
def cached_trees(
    source: Source, checkpoint: Checkpoint, settings: Json, write: Callable[[Path], None], launch: str | None = None
) -> Iterator[Path]:
    """A folder that stays as it is within the block. Of many processes, one calls `write` and the others wait."""
    content = _content(source.data)
    key = _cache_key(content or str(source.path), source, checkpoint, settings)
    folder, stamp = cache_folder() / "trees" / key, cache_folder() / "trees" / f"{key}.stamp"
    # Data that cannot be hashed is converted anew, once for all the processes of this launch.
    wanted = "by content" if content else launch or uuid4().hex
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        stale = not _is_whole(folder, stamp, wanted) or (content and _media_differs(folder, source, checkpoint))
        if stale:
            _remove(folder)
            write(folder)
            write_text(folder / _MEDIA_FOLDERS, _media_folders(source))
            write_text(stamp, _stamp(folder, wanted))
            _shrink(folder.parent, spare=folder)
        stamp.touch()  # its time tells when the entry was last used
        yield folder


def _stamp(folder: Path, wanted: str) -> str:
    return json.dumps([wanted, *map(digest_of_file, sorted(folder.iterdir()))])


def _is_whole(folder: Path, stamp: Path, wanted: str) -> bool:
    try:
        return stamp.read_bytes() == _stamp(folder, wanted).encode()
    except OSError:
        return False


def _paths(entry: Path) -> list[Path]:
    """All that belongs to an entry but its lock, and what a killed conversion has left of it."""
    paths = [entry, *entry.parent.glob(f"{entry.name}.*"), *entry.parent.glob(f".{entry.name}.*")]
    return [path for path in paths if path.suffix != ".lock"]


def _remove(entry: Path) -> None:
    for path in _paths(entry):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _shrink(cache: Path, spare: Path) -> None:
    """Remove the entries that were used longest ago. A job that has one open keeps reading it."""
    sizes: Counter[str] = Counter()
    used: dict[str, float] = {}
    for path in cache.rglob("*"):
        key = path.relative_to(cache).parts[0].lstrip(".").partition(".")[0]
        with suppress(FileNotFoundError):  # other processes use the cache too
            if path.is_file() and path.suffix != ".lock":
                sizes[key] += path.stat().st_size
                used[key] = max(used.get(key, 0), path.stat().st_mtime)
    excess = sizes.total() - _limit()
    for key in sorted(used.keys() - {spare.name}, key=used.__getitem__):
        if excess > 0:
            with suppress(Timeout), FileLock(cache / f"{key}.lock", timeout=0):
                _remove(cache / key)
                excess -= sizes[key]


def _limit() -> float:
    """In bytes."""
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT
    try:
        return float(text.upper().removesuffix("GB")) * 1e9
    except ValueError:
        raise UsageError(f"{_LIMIT_VARIABLE} cannot be {text!r}. Write it like {_DEFAULT_LIMIT}.") from None


def _media_folders(source: Source) -> str:
    """The folders that the source's media paths start from."""
    folders = [file.parent for file in source_files(source.data) or []] or [Path()]
    return json.dumps([str(Path(folder).resolve()) for folder in (*folders, source.reading.media_root or folders[0])])


def _media_differs(folder: Path, source: Source, checkpoint: Checkpoint) -> bool:
    """The cache's key covers the records. The files that they name can change without them."""
    table = Dataset.from_file(str(folder / store.TREE_FILE))
    mendable = stored_media.has_mendable((store.read_manifest(folder) or {})["findings"])
    if not (mendable or stored_media.longest_media([table])):
        return False
    if (folder / _MEDIA_FOLDERS).read_text() != _media_folders(source) or stored_media.changed_file(table):
        return True
    rejected = rejected_path(folder)
    return rejected.exists() and stored_media.any_mended(rejected, Job(checkpoint, source.options, source.reading))


def _content(data: Any) -> Json:
    """A digest of the data, or None for a stream."""
    if isinstance(data, Dataset):
        return None if data.format["type"] == "custom" else _table_digest(data)  # a transform may give anything
    files = source_files(data)
    return None if files is None else [(file.suffixes, digest_of_file(file)) for file in files]


def _cache_key(content: Json, source: Source, checkpoint: Checkpoint, settings: Json) -> str:
    """Everything that the trees depend on."""
    options = source.options
    model = checkpoint.template(options), checkpoint.context, digest_of_file(checkpoint.file("tokenizer.json"))
    declared = Path(options.tools or "").expanduser()
    tools = digest_of_file(declared) if declared.is_file() else None
    senses = [bool(checkpoint.config.get(tower)) for tower in TOWERS.values()]
    processor = digest_of_file(path) if (path := checkpoint.folder / "processor_config.json").is_file() else None
    key = [content, model, senses, processor, asdict(options), tools, repr(source.reading), settings, _code_digest()]
    return xxhash.xxh3_128_hexdigest(json.dumps(key).encode())


def _table_digest(dataset: Dataset) -> str:
    digest = xxhash.xxh3_128(repr(dataset.features).encode())
    view = copy(dataset)  # `with_format` would make a deep copy
    view.set_format("arrow")
    for table in view.iter(1000):
        for batch in table.to_batches():
            digest.update(batch.serialize())
    return digest.hexdigest()


@cache
def _code_digest() -> list[str]:
    """A change to the converter is a change to its output, with or without a new version number."""
    package = Path(__file__).parents[1]
    stages = ("read", "format", "validate", "encode", "pipeline")
    return [digest_of_file(file) for stage in stages for file in sorted((package / stage).rglob("*.py"))]
