"""One file: its compression, its archive and its container, all told by its name."""

__lazy_modules__ = ["gemma4_ft.read.containers.spreadsheet", "pyarrow", "tarfile"]

import bz2
import gzip
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedReader, BytesIO
from pathlib import Path, PurePath
from tempfile import SpooledTemporaryFile
from typing import IO, Any, cast

import pyarrow as pa

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.read.containers.arrow import arrow_records
from gemma4_ft.read.containers.delimited import delimited_records
from gemma4_ft.read.containers.json_text import json_records
from gemma4_ft.read.containers.message_rows import grouped
from gemma4_ft.read.containers.spreadsheet import sheet_names, spreadsheet_records
from gemma4_ft.read.records import Record


def _open_zstd(stream: IO[bytes]) -> IO[bytes]:
    return BufferedReader(pa.input_stream(stream, compression="zstd"))


_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
_JSON, _DELIMITED, _ARROW = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow", ".feather")
_WORKBOOKS, _OTHER_SPREADSHEETS, _ARCHIVES = (".xlsx", ".xlsm"), (".xls", ".ods", ".numbers"), (".zip", ".tar")
_DATA = (*_JSON, *_DELIMITED, *_ARROW, *_WORKBOOKS)
_METADATA = frozenset({"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "manifest.json"})
_MOST_IN_MEMORY = 2**24
_ROTATION = re.compile(r"[.-]\d[\d_-]*$")  # as in feb.jsonl.1 or log.jsonl-20260301


def is_data_file(path: PurePath) -> bool:
    return _container(path) in _DATA and path.name not in _METADATA and not is_hidden(PurePath(path.name))


def is_hidden(path: PurePath) -> bool:
    """Or the lock that Excel keeps beside an open workbook, or what macOS adds to an archive."""
    return any(part.startswith((".", "~$", "__MACOSX")) for part in path.parts)


def is_metadata(path: PurePath) -> bool:
    return path.name in _METADATA


def is_compressed(path: PurePath) -> bool:
    return path.suffix.lower() in (*_OPENERS, *_ARCHIVES, *_WORKBOOKS)


def stem(path: PurePath) -> str:
    """The name without its compression, its rotation and its container."""
    return _unpacked(path).stem


def file_records(path: Path, name: str | None = None) -> Iterator[Record]:
    """Findings call the file `name`, if that is given."""
    file, container = name or str(path), _container(path)
    if container in _OTHER_SPREADSHEETS:
        raise Gemma4Error(f'{file} is a kind of spreadsheet that cannot be read. Save it as .xlsx or "CSV UTF-8".')
    with _opened(path) as stream:
        if container not in _ARCHIVES:
            yield from stream_records(stream, file, container)
            return
        for member, inner in _members(stream, container):
            if is_data_file(member) and not is_hidden(member):
                yield from stream_records(_decompressed(inner(), member), f"{file}:{member}", _container(member))


def contents(path: Path) -> dict[PurePath, bool]:
    """The files of an archive or the sheets of a workbook, and whether each is read."""
    container = _container(path)
    if container not in (*_ARCHIVES, *_WORKBOOKS) or not path.is_file():
        return {}
    with _opened(path) as stream:
        if container in _WORKBOOKS:
            return {PurePath(f"{name}{container}"): is_read for name, is_read in sheet_names(stream).items()}
        return {member: is_data_file(member) for member, _ in _members(stream, container) if not is_hidden(member)}


def stream_records(stream: Any, file: str, container: str = "") -> Iterator[Record]:
    """Where the name says nothing, as with standard input, the first bytes do."""
    if container not in _DATA:
        head = stream.peek(64).removeprefix(b"\xef\xbb\xbf").lstrip()
        if head.startswith((b"\x1f\x8b", b"PK\x03\x04")):
            raise Gemma4Error(f"{file} is compressed. Unpack it, or give a file whose name ends in .gz, .zip or .xlsx.")
        container = ".parquet" if head.startswith(b"PAR1") else ".json" if head[:1] in b"[{" else ".csv"
    if container in (*_ARROW, *_WORKBOOKS) and not stream.seekable():
        stream = BytesIO(stream.read())
    if container in _ARROW:
        records = arrow_records(stream, file, parquet=container == ".parquet")
    elif container in _WORKBOOKS:
        records = spreadsheet_records(stream, file)
    elif container in _DELIMITED:
        records = delimited_records(stream, file, tabs=container == ".tsv")
    else:
        records = json_records(stream, file)
    return grouped(records)


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as packed, _decompressed(packed, path) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError) as error:
        raise Gemma4Error(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _decompressed(stream: IO[bytes], path: PurePath) -> Any:
    return _OPENERS[path.suffix.lower()](stream) if path.suffix.lower() in _OPENERS else stream


def _unpacked(path: PurePath) -> PurePath:
    if path.suffix.lower() == ".tgz":
        return path.with_suffix(".tar")
    name = path.stem if path.suffix.lower() in _OPENERS else path.name
    return PurePath(_ROTATION.sub("", name))


def _container(path: PurePath) -> str:
    return _unpacked(path).suffix.lower()


def _members(stream: IO[bytes], container: str) -> Iterator[tuple[PurePath, Callable[[], Any]]]:
    """The name of each file, and a way to open it. No name is ever used as a path."""
    if container == ".zip":
        with zipfile.ZipFile(stream) as archive:
            for name in sorted(name for name in archive.namelist() if not name.endswith("/")):
                yield PurePath(name), partial(_open_zip_member, archive, name)
        return
    with tarfile.open(fileobj=stream, mode="r|") as tar:  # in its own order, since it cannot be searched
        for member in tar:
            if member.isfile():
                yield PurePath(member.name), partial(_open_tar_member, tar, member)


def _open_zip_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    try:
        return archive.open(name)
    except RuntimeError as error:  # A password, or a method of compression that Python lacks.
        raise zipfile.BadZipFile(error) from None


def _open_tar_member(tar: "tarfile.TarFile", member: "tarfile.TarInfo") -> IO[bytes]:
    """A copy, since the readers of tables need a file that they can search."""
    copy = SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115 (it goes when its reader does)
    shutil.copyfileobj(cast(IO[bytes], tar.extractfile(member)), copy)
    copy.seek(0)
    return copy
