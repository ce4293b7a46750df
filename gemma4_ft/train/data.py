"""Training data as trees: converted once, cached, mixed by weight and split without leaks."""

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from hashlib import file_digest
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch.distributed as dist
import xxhash
from accelerate.utils import broadcast_object_list
from datasets import Dataset, concatenate_datasets
from filelock import FileLock

from gemma4_ft.conversation import Json
from gemma4_ft.encode import store
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.media import TOWERS
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.files import atomic, cache_folder, write_text
from gemma4_ft.format.options import Author, FormatOptions
from gemma4_ft.pipeline.convert import convert_data, rejected_path
from gemma4_ft.pipeline.job import Job
from gemma4_ft.pipeline.summary import Summary
from gemma4_ft.read import ReadOptions, source_files
from gemma4_ft.train.media import stored

_MEDIA_FOLDERS = ".media-folders.json"


@dataclass(frozen=True)
class Source:
    """`weight` is how often each of its conversations is seen in an epoch."""

    data: Any
    weight: float = 1.0
    options: FormatOptions = field(default_factory=FormatOptions)
    reading: ReadOptions = field(default_factory=ReadOptions)


@dataclass(frozen=True)
class Trees:
    """One source's conversations. `fingerprint` changes whenever a token, a mark or the content of its media does."""

    name: str
    table: Dataset
    weight: float
    manifest: dict[str, Json]
    fingerprint: str

    def column(self, name: str) -> np.ndarray:
        return self.table.with_format("arrow").select_columns(name)[:][name].to_numpy()

    def trained_tokens(self) -> Counter[str]:
        totals = np.zeros(len(Author), np.int64)
        for counts in self.column("tree_counts"):
            totals[: len(counts)] += counts
        return Counter({author.name.lower(): int(totals[author]) for author in Author if author and totals[author]})


def load_trees(
    source: Source,
    checkpoint: Checkpoint,
    skip_invalid: bool = False,
    group_by: str | None = None,
    report: Callable[[Summary], None] = lambda summary: None,
) -> Trees:
    """Open converted data, or convert raw data into the cache. Of many processes, one converts and the others wait."""
    data = source.data
    is_path = isinstance(data, str | os.PathLike)
    manifest = store.read_manifest(Path(data)) if is_path else None
    if manifest is not None:
        _check_converted(source, manifest, checkpoint, group_by)
    if manifest is not None and manifest["kind"] == "tree":
        trees = _open(Path(data), source)
    else:
        content = _content(data)
        key = _cache_key(content or (str(data) if is_path else None), source, checkpoint, skip_invalid, group_by)
        folder, stamp = cache_folder() / "trees" / key, cache_folder() / "trees" / f"{key}.stamp"
        # Data that cannot be hashed is converted anew, once for all the processes of this launch.
        wanted = "by content" if content else _launch_id()
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            fresh = folder.exists() and stamp.exists() and stamp.read_text() == wanted
            if not fresh or (content and _media_differs(folder, source, checkpoint)):
                if manifest is not None:
                    _trees_from_tokens(Path(data), folder, manifest)
                else:
                    settings: dict[str, Any] = {"skip_invalid": skip_invalid, "group_by": group_by, "overwrite": True}
                    options = source.options, source.reading
                    report(convert_data(data, folder, checkpoint, "tree", *options, progress=True, **settings))
                write_text(folder / _MEDIA_FOLDERS, _media_folders(source))
                write_text(stamp, wanted)
            trees = _open(folder, source)
    if manifest is not None and (file := stored.changed_file(trees.table)):
        raise Gemma4Error(f"{file} is gone or has changed since {data} was converted. Convert the data again.")
    return trees


def _media_folders(source: Source) -> str:
    """The folders that the source's media paths start from."""
    folders = [file.parent for file in source_files(source.data) or []] or [Path()]
    return json.dumps([str(Path(folder).resolve()) for folder in (*folders, source.reading.media_root or folders[0])])


def _media_differs(folder: Path, source: Source, checkpoint: Checkpoint) -> bool:
    """The cache's key covers the records. The files that they name can change without them."""
    table = Dataset.from_file(str(folder / store.TREE_FILE))
    mendable = stored.has_mendable((store.read_manifest(folder) or {})["findings"])
    if not (mendable or stored.longest_media([table])):
        return False
    if (folder / _MEDIA_FOLDERS).read_text() != _media_folders(source) or stored.changed_file(table):
        return True
    rejected = rejected_path(folder)
    return rejected.exists() and stored.any_mended(rejected, Job(checkpoint, source.options, source.reading))


def _open(folder: Path, source: Source) -> Trees:
    table = Dataset.from_file(str(folder / store.TREE_FILE))
    name = str(source.data) if isinstance(source.data, str | os.PathLike) else "<dataset>"
    fingerprint = stored.content_fingerprint(table)
    return Trees(name, table, source.weight, store.read_manifest(folder) or {}, fingerprint)


def join(parts: Sequence[Trees]) -> tuple[Dataset, np.ndarray]:
    """All conversations in one table, and the weight of each."""
    weights = np.repeat([part.weight for part in parts], [len(part.table) for part in parts])
    return concatenate_datasets([part.table for part in parts]), weights


def split(parts: Sequence[Trees], share: float, seed: int) -> tuple[list[Trees], list[Trees]]:
    """Hold out about `share` of the conversations. Duplicates, and rows of one group, stay on one side."""
    hashes = np.concatenate([part.column("tree_hash") for part in parts])
    groups = np.concatenate([part.column("tree_group") for part in parts])
    component = _components(hashes, groups)
    sizes = np.bincount(component)
    held, room = np.zeros(len(sizes), bool), max(round(share * len(component)), 1)
    for number in np.random.default_rng(seed).permutation(len(sizes)):
        if sizes[number] <= room:
            held[number], room = True, room - sizes[number]
    if not held.any():
        held[sizes.argmin()] = True
    if held.all():
        raise Gemma4Error("The data is too small or too uniform to hold any out. Set eval_data=null, or name a file.")
    masks = np.split(held[component], np.cumsum([len(part.table) for part in parts])[:-1])

    def side(wanted: bool) -> list[Trees]:
        chosen = [(part, np.flatnonzero(mask == wanted)) for part, mask in zip(parts, masks, strict=True)]
        return [replace(part, table=part.table.select(rows, keep_in_memory=True)) for part, rows in chosen if len(rows)]

    return side(False), side(True)


def _components(hashes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Numbers from 0, equal for rows that a chain of equal hashes or groups connects."""
    twins = np.unique(hashes, return_inverse=True)[1]
    leader = list(range(twins.max() + 1))

    def find(number: int) -> int:
        while leader[number] != number:
            leader[number] = leader[leader[number]]
            number = leader[number]
        return number

    first_of: dict[str, int] = {}
    for twin, group in zip(twins.tolist(), groups, strict=True):
        if isinstance(group, str):
            leader[find(twin)] = find(first_of.setdefault(group, twin))
    return np.unique([find(twin) for twin in twins.tolist()], return_inverse=True)[1]


def _check_converted(source: Source, manifest: dict[str, Json], checkpoint: Checkpoint, group_by: str | None) -> None:
    stored = FormatOptions(**manifest["format"])
    same_format = manifest["template_has_empty_thought"] == checkpoint.has_empty_thought(stored)
    if manifest["tokenizer"] != checkpoint.tokenizer.fingerprint or not same_format:
        raise Gemma4Error(
            f"{source.data} was converted for {manifest['model']}, whose tokenizer or format differs from that of"
            f" {checkpoint.name}. Convert it again, or train on the raw data."
        )
    default = asdict(FormatOptions())
    for name, value in asdict(source.options).items():
        if value not in (default[name], getattr(stored, name)):
            raise UsageError(f"{source.data} was converted with another value of {name}. Train on the raw data.")
    if source.reading.where or source.reading.map or group_by not in (None, manifest["group_by"]):
        raise UsageError(f"{source.data} has lost the columns for where, map and eval_group. Train on the raw data.")


def _trees_from_tokens(tokens: Path, folder: Path, manifest: dict[str, Json]) -> None:
    with atomic(folder) as new:
        with closing(store.TableWriter(new, "tree")) as writer:
            for record, tree in store.trees_of_tokens(tokens):
                writer.write(store.tree_rows(record, tree))
        store.write_manifest(new, {**manifest, "kind": "tree"})


def _launch_id() -> str:
    return str(broadcast_object_list([uuid4().hex])[0]) if dist.is_initialized() else uuid4().hex


def _content(data: Any) -> Json:
    """A digest of the data, or None for a stream."""
    if isinstance(data, Dataset):
        return _table_digest(data)
    files = source_files(data)
    return None if files is None else [(file.suffixes, _digest(file)) for file in files]


def _cache_key(content: Json, source: Source, checkpoint: Checkpoint, *settings: Any) -> str:
    """Everything that the trees depend on."""
    options = source.options
    model = checkpoint.template(options), checkpoint.context, _digest(checkpoint.file("tokenizer.json"))
    tools = _digest(Path(options.tools)) if options.tools and Path(options.tools).is_file() else None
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
