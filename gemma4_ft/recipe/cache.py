"""The cache of trees. An entry is found by all that its trees depend on, so none is ever served stale."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from hashlib import file_digest
from pathlib import Path
from typing import Any
from uuid import uuid4

import xxhash
from datasets import Dataset
from filelock import FileLock

from gemma4_ft.conversation import Json
from gemma4_ft.encode import store
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.media import TOWERS
from gemma4_ft.files import cache_folder, write_text
from gemma4_ft.pipeline.convert import rejected_path
from gemma4_ft.pipeline.job import Job
from gemma4_ft.read import source_files
from gemma4_ft.recipe import stored_media
from gemma4_ft.recipe.source import Source

_MEDIA_FOLDERS = ".media-folders.json"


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
        fresh = folder.exists() and stamp.exists() and stamp.read_text() == wanted
        if not fresh or (content and _media_differs(folder, source, checkpoint)):
            write(folder)
            write_text(folder / _MEDIA_FOLDERS, _media_folders(source))
            write_text(stamp, wanted)
        yield folder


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
        return _table_digest(data)
    files = source_files(data)
    return None if files is None else [(file.suffixes, _digest(file)) for file in files]


def _cache_key(content: Json, source: Source, checkpoint: Checkpoint, settings: Json) -> str:
    """Everything that the trees depend on."""
    options = source.options
    model = checkpoint.template(options), checkpoint.context, _digest(checkpoint.file("tokenizer.json"))
    declared = Path(options.tools or "").expanduser()
    tools = _digest(declared) if declared.is_file() else None
    senses = [bool(checkpoint.config.get(tower)) for tower in TOWERS.values()]
    processor = _digest(path) if (path := checkpoint.folder / "processor_config.json").is_file() else None
    key = [content, model, senses, processor, asdict(options), tools, repr(source.reading), settings, _code_digest()]
    return xxhash.xxh3_128_hexdigest(json.dumps(key).encode())


def _table_digest(dataset: Dataset) -> str:
    digest = xxhash.xxh3_128(repr(dataset.features).encode())
    for table in dataset.with_format("arrow").iter(1000):
        for batch in table.to_batches():
            digest.update(batch.serialize())
    return digest.hexdigest()


@cache
def _code_digest() -> list[str]:
    """A change to the converter is a change to its output, with or without a new version number."""
    package = Path(__file__).parents[1]
    stages = ("read", "format", "validate", "encode", "pipeline")
    return [_digest(file) for stage in stages for file in sorted((package / stage).rglob("*.py"))]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxhash.xxh3_128).hexdigest()
