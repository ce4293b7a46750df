"""Media runs as a column of a table. A file is named by its path, and anything else is stored whole."""

from collections.abc import Iterable

import pyarrow as pa

from gemma4_ft.conversation import Json
from gemma4_ft.encode.media import Item, MediaRun

RUNS = pa.list_(
    pa.struct(
        {
            "kind": pa.string(),
            "start": pa.int32(),
            "length": pa.int32(),
            "budget": pa.int32(),
            "digest": pa.string(),
            "path": pa.string(),
            "stamp": pa.int64(),
            "bytes": pa.binary(),
        }
    )
)


def cell_of(runs: Iterable[MediaRun]) -> list[dict[str, Json]]:
    return [
        {
            **{name: getattr(item, name) for name in ("kind", "length", "budget", "digest", "stamp")},
            "start": start,
            "path" if isinstance(item.source, str) else "bytes": item.source,
        }
        for start, item in runs
    ]


def runs_of(cell: list[dict[str, Json]] | None) -> list[MediaRun]:
    def item(run: dict[str, Json]) -> Item:
        return Item(run["kind"], run["path"] or run["bytes"], run["digest"], run["length"], run["budget"], run["stamp"])

    return sorted((MediaRun(run["start"], item(run)) for run in cell or ()), key=lambda run: run.start)


def stored_bytes(runs: Iterable[MediaRun]) -> int:
    return sum(len(item.source) for _, item in runs if isinstance(item.source, bytes))


def fields_of(column: pa.ChunkedArray, *names: str) -> Iterable[tuple[Json, ...]]:
    """These fields of every run, a batch at a time. The stored files are not touched."""
    for chunk in column.chunks:
        if chunk.null_count < len(chunk):
            runs = chunk.flatten()
            yield from zip(*(runs.field(name).to_pylist() for name in names), strict=True)
