"""From whatever names the data to its records."""

import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

from gemma4_ft.errors import Gemma4Error, UsageError, nearest
from gemma4_ft.read.containers.arrow import dataset_records
from gemma4_ft.read.containers.files import file_records, is_compressed, is_data_file, is_hidden, stream_records
from gemma4_ft.read.containers.hub import hub_records
from gemma4_ft.read.containers.message_rows import grouped
from gemma4_ft.read.records import Record

_STDIN = "-"
_HUB = re.compile(r"(?:hf:(?://datasets/)?)?(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?:([\w.+\[\]:%-]+)")


class _HubDataset(NamedTuple):
    name: str
    config: str | None
    split: str
    file: str


def read_records(sources: Any) -> Iterator[Record]:
    """Stream the records of one source, or of a list of them.

    A source is a file, a folder, a glob, `-`, `owner/name[:config]:split` on the Hub, a `datasets.Dataset` or any
    iterable of records. Every path is checked before the first record is read.
    """
    for source in _resolve(sources):
        if isinstance(source, Path):
            yield from _at_least_one(file_records(source), str(source))
        elif isinstance(source, _HubDataset):
            yield from hub_records(*source)
        elif isinstance(source, str):
            stream: Any = sys.stdin.buffer
            buffered = stream if hasattr(stream, "peek") else BufferedReader(stream)
            yield from _at_least_one(stream_records(buffered, "<stdin>"), "Standard input")
        elif _is_dataset(source):
            yield from grouped(dataset_records(source, "<dataset>"))
        else:
            rows = enumerate(source, 1)
            yield from grouped(row if isinstance(row, Record) else Record("<records>", line, row) for line, row in rows)


def source_files(sources: Any) -> list[Path] | None:
    """The files behind the sources, or None if any source is something else, such as a pipe."""
    resolved = _resolve(sources)
    return resolved if all(isinstance(source, Path) and source.is_file() for source in resolved) else None


def named_paths(sources: Any) -> list[Path]:
    """The files and folders that are named outright, before a folder is opened."""
    names = sources if isinstance(sources, list | tuple) else [sources]
    paths = [os.path.expanduser(name) for name in names if isinstance(name, str | os.PathLike)]  # noqa: PTH111
    return [Path(path) for path in paths if os.path.exists(path)]  # noqa: PTH110


def named_globs(sources: Any) -> list[str]:
    names = sources if isinstance(sources, list | tuple) else [sources]
    return [name for name in names if isinstance(name, str) and "*" in name and not named_paths(name)]


def source_size(sources: Any) -> int | None:
    """How many bytes the records will add up to, where the sizes of the files tell."""
    files = source_files(sources)
    if files is None or any(map(is_compressed, files)):
        return None
    return sum(file.stat().st_size for file in files)


def _at_least_one(records: Iterator[Record], name: str) -> Iterator[Record]:
    if (opening := next(records, None)) is None:
        raise Gemma4Error(f"{name} holds no records, and so no conversations.")
    yield opening
    yield from records


def _is_dataset(source: object) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(source).__mro__)


def _resolve(sources: Any) -> list[Any]:
    if isinstance(sources, str | os.PathLike):
        return _named(os.fspath(sources))
    if _is_dataset(sources):
        return [sources]
    if isinstance(sources, Mapping):
        return [[sources]]
    if hasattr(sources, "to_dict") and hasattr(sources, "columns"):  # pandas
        return [sources.to_dict("records")]
    if not isinstance(sources, Iterable):
        raise UsageError(f"Data is a path, a dataset or a list of records, not {type(sources).__name__}.")
    if isinstance(sources, list | tuple) and sources and all(map(_is_source, sources)):
        return [resolved for source in sources for resolved in _resolve(source)]
    return [sources]


def _is_source(item: object) -> bool:
    """Within a list, a list is a source if it holds records, and a record if it holds messages."""
    if isinstance(item, list | tuple):
        is_message = bool(item) and isinstance(item[0], Mapping) and bool(item[0].keys() & {"role", "from"})
        return not is_message and not isinstance(item, Record)
    if isinstance(item, Mapping | bytes):
        return _is_dataset(item)
    return isinstance(item, os.PathLike | Iterable)


def _named(name: str) -> list[Any]:
    if name == _STDIN:
        return [name]
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if name and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return [*folder_files(path)] if path.is_dir() else [path]
    if hub := _HUB.fullmatch(name):
        return [_HubDataset(hub[1], hub[2], hub[3], name)]
    if matches := sorted(map(Path, glob.glob(str(path), recursive=True))) if name else []:  # noqa: PTH207
        files = [match for match in matches if not match.is_dir()]
        data = [file for file in files if is_data_file(file)] or files
        return data or [file for folder in matches for file in folder_files(folder)]
    raise UsageError(f"There is no file or folder {name!r}. {_hint(name, path) or 'Check the path.'}")


def _hint(name: str, path: Path) -> str:
    if os.path.isdir(path.parent):  # noqa: PTH112
        siblings = [str(sibling) for sibling in path.parent.glob("*") if is_data_file(sibling)]
        hint = nearest(name, siblings)
        return hint if hint.startswith("Did") else ""
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not is_data_file(path):
        return f"For a dataset on the Hub, add its split: {name}:train"
    return ""


def folder_files(folder: Path) -> list[Path]:
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if is_data_file(path) and not path.is_dir() and not is_hidden(path.relative_to(folder))
    ]
    if not files:
        raise UsageError(f"The folder {folder} holds no JSONL, JSON, CSV, TSV, Excel, Parquet or Arrow file.")
    return files
