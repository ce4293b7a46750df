"""Parquet and Arrow files, and the datasets of the `datasets` library. Lines are numbers of rows, from 1."""

__lazy_modules__ = ["pyarrow", "pyarrow.parquet"]

import copy
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from gemma4_ft.conversation import Json
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.read.records import Record
from gemma4_ft.read.values import parse

_BATCH_ROWS = 256


def arrow_records(stream: IO[bytes], file: str, parquet: bool) -> Iterator[Record]:
    try:
        if parquet:
            batches = pq.ParquetFile(stream, buffer_size=2**20).iter_batches(_BATCH_ROWS, use_threads=False)
        else:
            is_file = stream.read(6) == b"ARROW1"
            stream.seek(0)
            reader = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield from _records(batches, file)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise Gemma4Error(f"{file} cannot be read as {'Parquet' if parquet else 'Arrow'}: {error}") from None


def dataset_records(dataset: Any, file: str) -> Iterator[Record]:
    """The rows as they are stored, so that pictures and sounds are not decoded."""
    if isinstance(dataset, dict):
        if len(dataset) != 1:
            raise UsageError(f"The dataset has the splits {', '.join(map(str, dataset))}. Give one of them.")
        (dataset,) = dataset.values()
    if getattr(dataset, "format", {}).get("type") == "custom" or not hasattr(dataset, "data"):
        rows = dataset.decode(False) if hasattr(dataset, "decode") and dataset.features else dataset
        return (Record(file, line, row) for line, row in enumerate(rows, 1))
    view = copy.copy(dataset)  # `with_format` would make a deep copy.
    view.set_format("arrow")
    return _records(view.iter(_BATCH_ROWS), file)


def _records(batches: Iterable[Any], file: str) -> Iterator[Record]:
    line = 0
    for batch in batches:
        if repeated := next((name for name in batch.schema.names if batch.schema.names.count(name) > 1), None):
            raise Gemma4Error(f"{file} has two columns that are called {repeated!r}. Rename one.")
        with_json = [column for column in batch.schema if "arrow.json" in str(column.type)]
        for row in batch.to_pylist(maps_as_pydicts="lossy"):
            line += 1
            for column in with_json:
                row[column.name] = _open_json(row[column.name], column.type)
            yield Record(file, line, row)


def _open_json(value: Json, kind: Any) -> Json:
    """Arrow's JSON type, in which `datasets` keeps values of mixed shape, comes out of a table as strings."""
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        try:
            return parse(value)
        except (ValueError, Gemma4Error):
            return value
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_open_json(item, kind.value_type) for item in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {field.name: _open_json(value[field.name], field.type) for field in kind.fields}
    return value
