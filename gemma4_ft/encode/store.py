"""The `tokens` and `tree` folders on disk."""

__lazy_modules__ = ["pyarrow.parquet"]

import json
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from pyarrow.parquet import ParquetFile, ParquetWriter

from gemma4_ft.conversation import Json
from gemma4_ft.encode.masks import StepSize
from gemma4_ft.encode.media_column import RUNS, cell_of, runs_of, stored_bytes
from gemma4_ft.encode.tree import Row, Tree, tree_of_rows
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.files import read_json

FORMAT_VERSION = 1
# `datasets` and pyarrow pass over hidden files, and would take any other JSON file in the folder for data.
MANIFEST = ".manifest.json"
TREE_FILE = "tree.arrow"

_IDS = pa.list_(pa.int32())
TOKENS_SCHEMA = pa.schema({"record": pa.int64(), "input_ids": _IDS, "labels": _IDS})
# Only data that has media gets these columns. Their names keep TRL from training on bare placeholders.
_MEDIA_COLUMNS = {"image": "images", "audio": "audios"}
MEDIA_TOKENS_SCHEMA = pa.schema([*TOKENS_SCHEMA, *((name, RUNS) for name in _MEDIA_COLUMNS.values())])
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
        "tree_media": RUNS,
    }
)
_BATCH_BYTES, _FILE_BYTES = 8 << 20, 2 << 30


class Rows(NamedTuple):
    """Table rows in a form that is cheap to send between processes: a list column's cell is its raw bytes."""

    cells: list[tuple[Json, ...]]
    size: int


def token_rows(record: int, tree: Tree) -> Rows:
    cells, size = [], 0
    for ids, labels, runs in tree.rows():
        row: tuple[Json, ...] = (record, ids.tobytes(), labels.tobytes())
        if runs:
            row += tuple(cell_of(run for run in runs if run.item.kind == kind) for kind in _MEDIA_COLUMNS)
            size += stored_bytes(runs)
        cells.append(row)
        size += 2 * ids.nbytes
    return Rows(cells, size)


def tree_rows(record: int, tree: Tree, group: str | None = None) -> Rows:
    ids, steps = tree.ids.tobytes(), np.array(tree.steps, np.int32).tobytes()
    counts = np.bincount(tree.trained).astype(np.int32).tobytes()
    longest = max(step.length for step in tree.steps)
    content, media, size = ids, None, len(ids)
    if tree.media:
        content += repr([item.identity for _, item in tree.media]).encode()
        media, size = cell_of(tree.media), size + stored_bytes(tree.media)
    row = (record, ids, tree.trained.tobytes(), steps, longest, counts, xxhash.xxh3_64_intdigest(content), group, media)
    return Rows([row], size)


def tree_of(row: pa.Table) -> Tree:
    """The tree in a table of one row."""
    ids, trained, steps = (row[name][0].values.to_numpy() for name in ("tree_ids", "tree_trained", "tree_steps"))
    sizes = [StepSize(*step) for step in steps.reshape(-1, 3).tolist()]
    return Tree(ids, trained, sizes, runs_of(row["tree_media"][0].as_py()))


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
        if self.schema is TOKENS_SCHEMA and max(map(len, self._cells)) > len(self.schema):
            self._add_media_columns()
        if self._file is None or (self.schema is not TREE_SCHEMA and self._written >= _FILE_BYTES):
            self._open_next()
        if self.schema is MEDIA_TOKENS_SCHEMA:
            self._cells = [(*row, [], [])[: len(self.schema)] for row in self._cells]
        columns = zip(zip(*self._cells, strict=True), self.schema.types, strict=True)
        self._file.write_batch(pa.record_batch([_column(*column) for column in columns], schema=self.schema))
        self._cells, self._pending, self._written = [], 0, self._written + self._pending

    def _add_media_columns(self) -> None:
        """All parts must have the same columns, so the text that came before the first media is written again."""

        if self._file is not None:
            self._file.close()
        self.schema, self._file, self._parts = MEDIA_TOKENS_SCHEMA, None, 0
        for part in sorted(self.folder.glob("*.parquet")):
            old = part.rename(part.with_suffix(".old"))
            self._open_next()
            with ParquetFile(old) as file:
                for batch in file.iter_batches(1024):
                    empty = [pa.array([[]] * len(batch), RUNS)] * len(_MEDIA_COLUMNS)
                    self._file.write_batch(pa.record_batch([*batch.columns, *empty], schema=self.schema))
            old.unlink()

    def _open_next(self) -> None:
        if self.schema is TREE_SCHEMA:
            self._file = pa.ipc.new_stream(str(self.folder / TREE_FILE), self.schema)
            return

        if self._file is not None:
            self._file.close()
        path = self.folder / f"part-{self._parts:05}.parquet"
        self._file = ParquetWriter(path, self.schema, compression="zstd", use_dictionary=False, write_statistics=False)
        self._parts, self._written = self._parts + 1, 0


def _column(cells: tuple[Json, ...], kind: pa.DataType) -> pa.Array:
    if not pa.types.is_list(kind) or kind == RUNS:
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
    manifest = read_json(folder / MANIFEST, "Convert the data again, into a new folder.")
    if manifest["format_version"] > FORMAT_VERSION:
        raise Gemma4Error(f"{folder} was written by a newer gemma4-ft. Upgrade, or convert the data again.")
    return manifest


def trees_of_tokens(folder: Path) -> Iterator[tuple[int, Tree]]:
    """The record number and tree of each conversation in a `tokens` folder."""

    def rows() -> Iterator[tuple[int, Row]]:
        for part in sorted(folder.glob("*.parquet")):
            file = ParquetFile(part)
            names = [name for name in MEDIA_TOKENS_SCHEMA.names if name in file.schema_arrow.names]
            for batch in file.iter_batches(256, columns=names):
                for record, ids, labels, *media in zip(*batch.columns, strict=True):
                    runs = runs_of([run for cell in media for run in cell.as_py()])
                    yield record.as_py(), (ids.values.to_numpy(), labels.values.to_numpy(), runs)

    for record, group in groupby(rows(), itemgetter(0)):
        yield record, tree_of_rows(row for _, row in group)
