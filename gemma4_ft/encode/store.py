"""The `tokens` and `tree` folders on disk."""

import json
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from gemma4_ft.conversation import Json
from gemma4_ft.encode.masks import StepSize
from gemma4_ft.encode.tree import Tree, tree_of_rows
from gemma4_ft.errors import Gemma4Error

FORMAT_VERSION = 1
# `datasets` and pyarrow pass over hidden files, and would take any other JSON file in the folder for data.
MANIFEST = ".manifest.json"
TREE_FILE = "tree.arrow"

_IDS = pa.list_(pa.int32())
TOKENS_SCHEMA = pa.schema({"record": pa.int64(), "input_ids": _IDS, "labels": _IDS})
TREE_SCHEMA = pa.schema(
    {
        "record": pa.int64(),
        "tree_ids": _IDS,
        "tree_trained": pa.list_(pa.uint8()),
        "tree_steps": _IDS,  # shared, prompt and length of each step in turn
        "tree_longest": pa.int32(),
        "tree_counts": _IDS,  # trained tokens by author
        "tree_hash": pa.uint64(),
        "tree_group": pa.string(),
    }
)
_BATCH_BYTES, _FILE_BYTES = 8 << 20, 2 << 30


class Rows(NamedTuple):
    """Table rows in a form that is cheap to send between processes: a list column's cell is its raw bytes."""

    cells: list[tuple[Json, ...]]
    size: int


def token_rows(record: int, tree: Tree) -> Rows:
    cells = [(record, ids.tobytes(), labels.tobytes()) for ids, labels in tree.rows()]
    return Rows(cells, sum(2 * len(row[1]) for row in cells))


def tree_rows(record: int, tree: Tree, group: str | None = None) -> Rows:
    ids, steps = tree.ids.tobytes(), np.array(tree.steps, np.int32).tobytes()
    counts = np.bincount(tree.trained).astype(np.int32).tobytes()
    longest = max(step.length for step in tree.steps)
    row = (record, ids, tree.trained.tobytes(), steps, longest, counts, xxhash.xxh3_64_intdigest(ids), group)
    return Rows([row], len(ids))


def tree_of(row: pa.Table) -> Tree:
    """The tree in a table of one row."""
    ids, trained, steps = (row[name][0].values.to_numpy() for name in ("tree_ids", "tree_trained", "tree_steps"))
    return Tree(ids, trained, [StepSize(*step) for step in steps.reshape(-1, 3).tolist()])


class TableWriter:
    """Streams rows into a new folder: Parquet parts for `tokens`, one Arrow file to be memory-mapped for `tree`."""

    def __init__(self, folder: Path, kind: str) -> None:
        folder.mkdir()
        self.folder, self.schema = folder, TREE_SCHEMA if kind == "tree" else TOKENS_SCHEMA
        self._cells: list[tuple[Json, ...]] = []
        self._pending = self._written = self._parts = 0
        self._file: Json = None

    def write(self, rows: Rows) -> None:
        self._cells += rows.cells
        self._pending += rows.size
        if self._pending >= _BATCH_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush()
        if self._file is not None:
            self._file.close()

    def _flush(self) -> None:
        if not self._cells:
            return
        if self._file is None or (self.schema is TOKENS_SCHEMA and self._written >= _FILE_BYTES):
            self._open_next()
        columns = zip(zip(*self._cells, strict=True), self.schema.types, strict=True)
        self._file.write_batch(pa.record_batch([_column(*column) for column in columns], schema=self.schema))
        self._cells, self._pending, self._written = [], 0, self._written + self._pending

    def _open_next(self) -> None:
        if self.schema is TREE_SCHEMA:
            self._file = pa.ipc.new_stream(str(self.folder / TREE_FILE), self.schema)
            return
        from pyarrow.parquet import ParquetWriter

        if self._file is not None:
            self._file.close()
        path = self.folder / f"part-{self._parts:05}.parquet"
        self._file = ParquetWriter(path, self.schema, compression="zstd", use_dictionary=False, write_statistics=False)
        self._parts, self._written = self._parts + 1, 0


def _column(cells: tuple[Json, ...], kind: pa.DataType) -> pa.Array:
    if not pa.types.is_list(kind):
        return pa.array(cells, kind)
    data, width = pa.py_buffer(b"".join(cells)), kind.value_type.byte_width
    offsets = np.cumsum([0, *map(len, cells)]) // width
    values = pa.Array.from_buffers(kind.value_type, data.size // width, [None, data])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)


def write_manifest(folder: Path, content: dict[str, Json]) -> None:
    (folder / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n", "utf-8")


def read_manifest(folder: Path) -> dict[str, Json] | None:
    """The manifest, if `folder` holds converted data."""
    if not (folder / MANIFEST).is_file():
        return None
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format_version"] > FORMAT_VERSION:
        raise Gemma4Error(f"{folder} was written by a newer gemma4-ft. Upgrade, or convert the data again.")
    return manifest


def trees_of_tokens(folder: Path) -> Iterator[tuple[int, Tree]]:
    """The record number and tree of each conversation in a `tokens` folder."""
    from pyarrow.parquet import ParquetFile

    rows = (
        (record.as_py(), ids.values.to_numpy(), labels.values.to_numpy())
        for part in sorted(folder.glob("*.parquet"))
        for batch in ParquetFile(part).iter_batches(256, columns=TOKENS_SCHEMA.names)
        for record, ids, labels in zip(*batch.columns, strict=True)
    )
    for record, group in groupby(rows, itemgetter(0)):
        yield record, tree_of_rows(row[1:] for row in group)
