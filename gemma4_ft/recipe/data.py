"""Training data as tables of trees, whether it comes raw or converted."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, concatenate_datasets

from gemma4_ft.conversation import Json
from gemma4_ft.encode import store
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.files import atomic
from gemma4_ft.format.options import Author, FormatOptions
from gemma4_ft.pipeline.convert import convert_data
from gemma4_ft.pipeline.summary import Summary
from gemma4_ft.recipe import stored_media
from gemma4_ft.recipe.cache import cached_trees
from gemma4_ft.recipe.source import Source


@dataclass(frozen=True)
class Trees:
    """One source's conversations. `fingerprint` changes whenever a token, a mark or the content of its media does."""

    name: str
    table: Dataset
    weight: float
    manifest: dict[str, Json]
    fingerprint: str

    def column(self, name: str) -> np.ndarray:
        return _column(self.table, name)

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
    launch: str | None = None,
) -> Trees:
    """Open converted data, or convert raw data into the cache. Processes that work together share a `launch` id."""
    if not (source.path and (manifest := store.read_manifest(source.path))):
        settings: dict[str, Any] = {"skip_invalid": skip_invalid, "group_by": group_by}

        def convert(folder: Path) -> None:
            arguments = source.data, folder, checkpoint, "tree", source.options, source.reading
            report(convert_data(*arguments, overwrite=True, progress=True, **settings))

        with cached_trees(source, checkpoint, settings, convert, launch) as folder:
            return _open(folder, source)

    _check_converted(source, manifest, checkpoint, group_by)
    if manifest["kind"] == "tree":
        trees = _open(source.path, source)
    else:
        with cached_trees(source, checkpoint, manifest, partial(_write_trees, source.path, manifest)) as folder:
            trees = _open(folder, source)
    if file := stored_media.changed_file(trees.table):
        raise Gemma4Error(f"{file} is gone or has changed since {source.data} was converted. Convert the data again.")
    return trees


def _open(folder: Path, source: Source) -> Trees:
    table = Dataset.from_file(str(folder / store.TREE_FILE))
    name = str(source.data) if source.path else "<dataset>"
    fingerprint = stored_media.content_fingerprint(table)
    return Trees(name, table, source.weight, store.read_manifest(folder) or {}, fingerprint)


def join(parts: Sequence[Trees]) -> tuple[Dataset, np.ndarray]:
    """All conversations in one table, and the weight of each."""
    weights = np.repeat([part.weight for part in parts], [len(part.table) for part in parts])
    return concatenate_datasets([part.table for part in parts]), weights


def longest_step(tables: Iterable[Dataset]) -> int:
    return max(int(_column(table, "tree_longest").max()) for table in tables)


def _column(table: Dataset, name: str) -> np.ndarray:
    """Through Arrow, since the numpy format of datasets 4.7 fails beside torchvision 0.26."""
    return table.with_format("arrow").select_columns(name)[:][name].to_numpy()


def _check_converted(source: Source, manifest: dict[str, Json], checkpoint: Checkpoint, group_by: str | None) -> None:
    made_with = FormatOptions(**manifest["format"])
    same_format = manifest["template_has_empty_thought"] == checkpoint.has_empty_thought(made_with)
    if manifest["tokenizer"] != checkpoint.tokenizer.fingerprint or not same_format:
        raise Gemma4Error(
            f"{source.data} was converted for {manifest['model']}, whose tokenizer or format differs from that of"
            f" {checkpoint.name}. Convert it again, or train on the raw data."
        )
    default = asdict(FormatOptions())
    for name, value in asdict(source.options).items():
        if value not in (default[name], getattr(made_with, name)):
            raise UsageError(f"{source.data} was converted with another value of {name}. Train on the raw data.")
    if source.reading.where or source.reading.map or group_by not in (None, manifest["group_by"]):
        raise UsageError(f"{source.data} has lost the columns for where, map and eval_group. Train on the raw data.")


def _write_trees(tokens: Path, manifest: dict[str, Json], folder: Path) -> None:
    with atomic(folder) as new:
        with closing(store.TableWriter(new, "tree")) as writer:
            for record, tree in store.trees_of_tokens(tokens):
                writer.write(store.tree_rows(record, tree))
        store.write_manifest(new, {**manifest, "kind": "tree"})
