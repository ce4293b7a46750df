"""The `tokens` and `tree` folders on disk."""

__lazy_modules__ = ["pyarrow.parquet"]

import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from pyarrow.parquet import ParquetFile, ParquetWriter

from gemma4_ft.conversation import Json
from gemma4_ft.encode.keys import Keys, StepKey
from gemma4_ft.encode.masks import StepSize
from gemma4_ft.encode.media_column import RUNS, cell_of, runs_of, stored_bytes
from gemma4_ft.encode.tree import Row, Tree, steps_of_row, tree_of_rows
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.files import read_json

FORMAT_VERSION = 2
"""Version 2 added the weights and the keys of steps."""
# `datasets` and pyarrow pass over hidden files, and would take any other JSON file in the folder for data.
MANIFEST = ".manifest.json"
TREE_FILE = "tree.arrow"
KEYS_FILE = ".keys"  # of a `tokens` folder, whose tables hold only what other trainers expect
OUR_FILES = (MANIFEST, TREE_FILE, KEYS_FILE, "part-[0-9]*.parquet")

_IDS = pa.list_(pa.int32())
TOKENS_SCHEMA = pa.schema({"record": pa.int64(), "input_ids": _IDS, "labels": _IDS})
# Only data that has media gets these columns. Their names keep TRL from training on bare placeholders.
_MEDIA_COLUMNS = {"image": "images", "audio": "audios"}
MEDIA_TOKENS_SCHEMA = pa.schema([*TOKENS_SCHEMA, *((name, RUNS) for name in _MEDIA_COLUMNS.values())])
FIRST_TREE_SCHEMA = pa.schema(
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
_HASHES = pa.list_(pa.uint64())
KEY_FIELDS = pa.schema(  # see `Keys`
    {
        "tree_openings": _HASHES,
        "tree_keys": _HASHES,  # key and thought of each step in turn
        "tree_last_step": pa.uint64(),
        "tree_content": pa.uint64(),
    }
)
_KEYS_SCHEMA = pa.schema([("record", pa.int64()), *KEY_FIELDS])
TREE_SCHEMA = pa.schema([*FIRST_TREE_SCHEMA, ("tree_weights", pa.list_(pa.float32())), *KEY_FIELDS])
_BATCH_BYTES, _FILE_BYTES = 8 << 20, 2 << 30


class Rows(NamedTuple):
    """Table rows in a form that is cheap to send between processes: a list column's cell is its raw bytes."""

    cells: list[tuple[Json, ...]]
    size: int
    keys: tuple[Json, ...] | None = None
    """For `tokens`: the conversation's row of the keys file."""


def token_rows(record: int, tree: Tree, keys: Keys, kept: Sequence[str | None] = ()) -> Rows:
    """`kept` holds the values of the user's own columns."""
    cells, size = [], 0
    for ids, labels, runs in tree.rows():
        row: tuple[Json, ...] = (record, ids.tobytes(), labels.tobytes(), *kept)
        if runs:
            row += tuple(cell_of(run for run in runs if run.item.kind == kind) for kind in _MEDIA_COLUMNS)
            size += stored_bytes(runs)
        cells.append(row)
        size += 2 * ids.nbytes
    return Rows(cells, size, (record, *key_cells(keys)))


def tree_rows(record: int, tree: Tree, keys: Keys | None = None, group: str | None = None) -> Rows:
    ids = tree.ids.tobytes()
    steps = array("i", [size for step in tree.steps for size in step[:3]]).tobytes()
    weights = array("f", [step.weight for step in tree.steps]).tobytes()
    longest = max(step.length for step in tree.steps)
    content, media, size = ids, None, len(ids)
    if tree.media:
        content += repr([item.identity for _, item in tree.media]).encode()
        media, size = cell_of(tree.media), size + stored_bytes(tree.media)
    counts, digest = tree.trained_tokens().tobytes(), xxhash.xxh3_64_intdigest(content)
    row = (record, ids, tree.trained.tobytes(), steps, longest, counts, digest, group, media, weights)
    return Rows([(*row, *key_cells(keys or token_keys(tree)))], size)


def key_cells(keys: Keys) -> tuple[Json, ...]:
    steps = array("Q", chain.from_iterable(keys.steps))
    return array("Q", keys.openings).tobytes(), steps.tobytes(), keys.last_step, keys.content


def token_keys(tree: Tree) -> Keys:
    """Keys for data whose messages are not known. They hold only for one tokenizer and one format."""
    steps: list[StepKey] = []
    for (step, ids, _), runs in zip(tree.sequences(), tree.step_media(), strict=True):
        media = xxhash.xxh3_64_intdigest(repr([run.item.identity for run in runs]).encode())
        if not steps:
            opening = xxhash.xxh3_64_intdigest(ids[: step.prompt].tobytes(), seed=media)
        steps.append(StepKey(xxhash.xxh3_64_intdigest(ids.tobytes(), seed=media), 0))
    return Keys([opening, steps[0].key], steps, steps[-1].key, steps[-1].key)


def tree_of(row: pa.Table) -> Tree:
    """The tree in a table of one row. A step of weight 0 is context only."""
    ids, trained, steps = (row[name][0].values.to_numpy() for name in ("tree_ids", "tree_trained", "tree_steps"))
    sizes = steps.reshape(-1, 3).tolist()
    weights = row["tree_weights"][0].as_py() if "tree_weights" in row.column_names else [1.0] * len(sizes)
    weighted = [StepSize(*size, weight) for size, weight in zip(sizes, weights, strict=True)]  # type: ignore[call-arg]
    if not all(weights):
        trained = trained * np.repeat(np.array(weights) > 0, [step.length - step.shared for step in weighted])
    return Tree(ids, trained, weighted, runs_of(row["tree_media"][0].as_py()))


def batch_of(cells: Iterable[tuple[Json, ...]], schema: pa.Schema) -> pa.RecordBatch:
    columns = zip(zip(*cells, strict=True), schema.types, strict=True)
    return pa.record_batch([_column(*column) for column in columns], schema=schema)


class TableWriter:
    """Streams rows into a new folder: Parquet parts for `tokens`, one Arrow file to be memory-mapped for `tree`."""

    def __init__(self, folder: Path, kind: str, kept: Sequence[str] = ()) -> None:
        folder.mkdir()
        self.folder, self.schema = folder, TREE_SCHEMA
        self._cells: list[tuple[Json, ...]] = []
        self._keys: list[tuple[Json, ...]] = []
        self._pending = self._written = self._parts = 0
        self._file: Json = None
        self._keys_file: Json = None
        if kind == "tokens":
            self.schema = pa.schema([*TOKENS_SCHEMA, *((name, pa.string()) for name in kept)])
            self._keys_file = pa.ipc.new_stream(str(folder / KEYS_FILE), _KEYS_SCHEMA)

    def write(self, rows: Rows) -> None:
        self._cells += rows.cells
        if rows.keys:
            self._keys.append(rows.keys)
        self._pending += rows.size
        if self._pending >= _BATCH_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush()
        for file in (self._file, self._keys_file):
            if file is not None:
                file.close()
        self._file = self._keys_file = None

    def _flush(self) -> None:
        if not self._cells:
            return
        if max(map(len, self._cells)) > len(self.schema):
            self._add_media_columns()
        if self._file is None or (self.schema is not TREE_SCHEMA and self._written >= _FILE_BYTES):
            self._open_next()
        if self.schema.types[-1] == RUNS:
            self._cells = [(*row, [], [])[: len(self.schema)] for row in self._cells]
        self._file.write_batch(batch_of(self._cells, self.schema))
        if self._keys:
            self._keys_file.write_batch(batch_of(self._keys, _KEYS_SCHEMA))
        self._written += self._pending
        self._cells, self._keys, self._pending = [], [], 0

    def _add_media_columns(self) -> None:
        """All parts must have the same columns, so the text that came before the first media is written again."""

        if self._file is not None:
            self._file.close()
        self.schema = pa.schema([*self.schema, *((name, RUNS) for name in _MEDIA_COLUMNS.values())])
        self._file, self._parts = None, 0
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
    """`pa.array` imports pandas, which takes half a second, so columns of numbers are made from their bytes."""
    if pa.types.is_integer(kind):
        return _integers(cells, kind)
    if not pa.types.is_list(kind) or kind == RUNS:
        return pa.array(cells, kind)
    data, width = pa.py_buffer(b"".join(cells)), kind.value_type.byte_width
    offsets = np.cumsum([0, *map(len, cells)]) // width
    values = pa.Array.from_buffers(kind.value_type, data.size // width, [None, data])
    return pa.ListArray.from_arrays(_integers(offsets, pa.int32()), values)


def _integers(numbers: Json, kind: pa.DataType) -> pa.Array:
    return pa.Array.from_buffers(kind, len(numbers), [None, pa.py_buffer(np.asarray(numbers, str(kind)))])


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


def trees_of_tokens(folder: Path) -> Iterator[tuple[int, Tree, Keys, bool]]:
    """The record number, tree and keys of each conversation in a `tokens` folder, and if those are `token_keys`."""

    def rows() -> Iterator[tuple[int, Row]]:
        for part in sorted(folder.glob("*.parquet")):
            file = ParquetFile(part)
            names = [name for name in MEDIA_TOKENS_SCHEMA.names if name in file.schema_arrow.names]
            for batch in file.iter_batches(256, columns=names):
                for record, ids, labels, *media in zip(*batch.columns, strict=True):
                    runs = runs_of([run for cell in media for run in cell.as_py()])
                    yield record.as_py(), (ids.values.to_numpy(), labels.values.to_numpy(), runs)

    stored = _StoredKeys(folder)
    for record, group in groupby(rows(), itemgetter(0)):
        flat, keys = [row for _, row in group], stored.get(record)
        if keys is None:
            tree = tree_of_rows(flat)
            yield record, tree, token_keys(tree), True
            continue
        tree = tree_of_rows(step for row in flat for step in steps_of_row(row))
        if len(tree.steps) == len(keys.steps):
            yield record, tree, keys, False
        else:  # `train_on` has hidden where the steps end, so only the side is known
            yield record, tree, token_keys(tree)._replace(openings=keys.openings, content=keys.content), True


class _StoredKeys:
    """A folder of format 1 has none."""

    def __init__(self, folder: Path) -> None:
        path = folder / KEYS_FILE
        self._table = pa.ipc.open_stream(path).read_all() if path.exists() else _KEYS_SCHEMA.empty_table()
        self._table = self._table.combine_chunks()
        self._records = self._table["record"].to_numpy()

    def get(self, record: int) -> Keys | None:
        row = int(self._records.searchsorted(record))
        if row == len(self._records) or self._records[row] != record:
            return None
        _, openings, steps, last_step, content = (column[row].as_py() for column in self._table.columns)
        return Keys(openings, list(map(StepKey, steps[::2], steps[1::2])), last_step, content)
