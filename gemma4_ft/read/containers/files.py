"""One file: its compression and its container, both told by its name."""

__lazy_modules__ = ["pyarrow"]

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from io import BufferedReader, BytesIO
from pathlib import Path, PurePath
from typing import IO, Any

import pyarrow as pa

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.read.containers.arrow import arrow_records
from gemma4_ft.read.containers.delimited import delimited_records
from gemma4_ft.read.containers.json_text import json_records
from gemma4_ft.read.records import Record


def _open_zstd(path: Path) -> IO[bytes]:

    return BufferedReader(pa.input_stream(str(path), compression="zstd"))


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
_JSON, _DELIMITED, _ARROW = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow", ".feather")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def is_data_file(path: PurePath) -> bool:
    return _container(path) in (*_JSON, *_DELIMITED, *_ARROW)


def is_compressed(path: PurePath) -> bool:
    return path.suffix.lower() in (*_OPENERS, ".zip")


def file_records(path: Path) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEETS:
        raise Gemma4Error(f'{path} is a spreadsheet. Save it as "CSV UTF-8".')
    try:
        if suffix == ".zip":
            yield from _zip_records(path)
            return
        with _OPENERS[suffix](path) if suffix in _OPENERS else path.open("rb") as stream:
            yield from stream_records(stream, str(path), _container(path))
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise Gemma4Error(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def stream_records(stream: Any, file: str, container: str = "") -> Iterator[Record]:
    """Where the name says nothing, as with standard input, the first bytes do."""
    if container not in (*_JSON, *_DELIMITED, *_ARROW):
        head = stream.peek(64).removeprefix(b"\xef\xbb\xbf").lstrip()
        if head.startswith(b"PAR1"):
            stream, container = BytesIO(stream.read()), ".parquet"
        elif head.startswith((b"\x1f\x8b", b"PK\x03\x04")):
            raise Gemma4Error(f"{file} is compressed. Unpack it, or give a file whose name ends in .gz or .zip.")
        else:
            container = ".json" if head[:1] in b"[{" else ".csv"
    if container in _ARROW:
        return arrow_records(stream, file, parquet=container == ".parquet")
    if container in _DELIMITED:
        return delimited_records(stream, file, tabs=container == ".tsv")
    return json_records(stream, file)


def _container(path: PurePath) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def zip_members(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        members = [(name, PurePath(name)) for name in sorted(archive.namelist())]
    return [name for name, member in members if is_data_file(member) and not member.name.startswith(".")]


def _zip_records(path: Path) -> Iterator[Record]:
    with zipfile.ZipFile(path) as archive:
        for name in zip_members(path):
            try:
                stream = archive.open(name)
            except RuntimeError as error:  # A password, or a method of compression that Python lacks.
                raise Gemma4Error(f"{path} cannot be read: {error}.") from None
            with stream:
                yield from stream_records(stream, f"{path}:{name}", PurePath(name).suffix.lower())
