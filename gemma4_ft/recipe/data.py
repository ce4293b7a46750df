"""Training data as tables of trees, whether it comes raw or converted."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, concatenate_datasets

from gemma4_ft.conversation import Json
from gemma4_ft.encode import store
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.files import atomic
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.pipeline.convert import convert_data
from gemma4_ft.pipeline.summary import Summary
from gemma4_ft.recipe import stored_media
from gemma4_ft.recipe.cache import cached_trees
from gemma4_ft.recipe.source import Source
from gemma4_ft.recipe.trees import Trees, column_of, dataset_of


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
        source = replace(source, options=source.options.settled("both"))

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
    try:
        table = Dataset.from_file(str(folder / store.TREE_FILE))
    except (OSError, pa.ArrowException) as error:
        raise Gemma4Error(f"{folder} is damaged ({error}). Convert the data again.") from error
    name = str(source.data) if source.path else "<dataset>"
    fingerprint = stored_media.content_fingerprint(table)
    trees = Trees(name, table, source.weight, store.read_manifest(folder) or {}, fingerprint)
    return trees if "tree_keys" in table.column_names else _upgraded(trees)


def _upgraded(trees: Trees) -> Trees:
    """A `tree` of format 1, with the columns that came later added in memory."""
    whole, added = trees.table.data.table, list(store.TREE_SCHEMA)[len(store.FIRST_TREE_SCHEMA) :]
    cells = [store.tree_rows(0, tree).cells[0][-len(added) :] for tree in trees.trees()]
    for field, column in zip(added, store.batch_of(cells, pa.schema(added)).columns, strict=True):
        whole = whole.append_column(field, column)
    return replace(trees, table=dataset_of(whole))


def join(parts: Sequence[Trees]) -> tuple[Dataset, np.ndarray]:
    """All conversations in one table, and the weight of each."""
    weights = np.repeat([part.weight for part in parts], [len(part.table) for part in parts])
    return concatenate_datasets([part.table for part in parts]), weights


def longest_step(tables: Iterable[Dataset]) -> int:
    return max(int(column_of(table, "tree_longest").to_numpy().max(initial=0)) for table in tables)


def _check_converted(source: Source, manifest: dict[str, Json], checkpoint: Checkpoint, group_by: str | None) -> None:
    made_with = FormatOptions(**manifest["format"])
    same_format = manifest["template_has_empty_thought"] == checkpoint.has_empty_thought(made_with)
    if manifest["tokenizer"] != checkpoint.tokenizer.fingerprint or not same_format:
        raise Gemma4Error(
            f"{source.data} was converted for {manifest['model']}, whose tokenizer or format differs from that of"
            f" {checkpoint.name}. Convert it again, or train on the raw data."
        )
    defaults = FormatOptions(), FormatOptions().settled("both")
    for name, value in asdict(source.options).items():
        if value not in [getattr(options, name) for options in (*defaults, made_with)]:
            raise UsageError(f"{source.data} was converted with another value of {name}. Train on the raw data.")
    reading = source.reading
    if reading.where or reading.map or reading.ignore or group_by not in (None, manifest["group_by"]):
        raise UsageError(f"{source.data} has lost the columns for where, map, ignore and eval_group. Use the raw data.")


def _write_trees(tokens: Path, manifest: dict[str, Json], folder: Path) -> None:
    any_by_tokens = False
    with atomic(folder) as new:
        with closing(store.TableWriter(new, "tree")) as writer:
            for record, tree, keys, by_tokens in store.trees_of_tokens(tokens):
                writer.write(store.tree_rows(record, tree, keys))
                any_by_tokens |= by_tokens
        store.write_manifest(new, {**manifest, "kind": "tree", "keyed_by_tokens": any_by_tokens})
