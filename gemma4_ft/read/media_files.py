"""From the path or URL in a record to the bytes of its file. Data never reaches outside the folders it is allowed."""

__lazy_modules__ = ["http.client", "urllib"]

import re
import time
from http.client import HTTPException
from pathlib import Path
from urllib import request

from gemma4_ft.findings import Code, RecordStopped

MISSING = Code("media-missing", "error", "Paths are relative to the data file. Name another folder with --media-root.")
OUTSIDE = Code("media-outside", "error", "If you trust the data, name a folder that holds the file with --media-root.")
REMOTE = Code("media-remote", "error", "Download the file and give its path, or pass --fetch-media.")
FETCH_FAILED = Code("media-fetch-failed", "error", "Check the URL, or download the file and give its path.")
TOO_LARGE = Code("media-too-large", "error", "Make it smaller. The model sees no more than 2.6 megapixels or 16 kHz.")

MOST_BYTES = 64 << 20
FETCH_SECONDS = 30.0

_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def is_remote(source: str) -> bool:
    return _URL.match(source) is not None


def folder_of(data_file: str) -> Path:
    """The folder that a record's paths start from. Records that come from no file have the working folder."""
    file = Path(re.sub(r"(?i)(?<=\.zip):.*", "", data_file))  # a member of an archive counts as the archive
    return file.parent.resolve() if file.is_file() else Path.cwd()


def locate(source: str, folders: list[Path]) -> Path:
    """The file in the first of the resolved `folders` that has it. Links are followed before the path is judged."""
    try:
        paths = [(folder / source.removeprefix("file://")).resolve() for folder in folders]
        allowed = [path for path in paths if any(map(path.is_relative_to, folders))]
        found = next((path for path in allowed if path.is_file()), None)
    except (OSError, ValueError, RuntimeError) as error:
        raise RecordStopped(MISSING, f"is not a usable path: {getattr(error, 'strerror', error)}.") from None
    if found is None:
        code, problem = (MISSING, "is not a file in") if allowed else (OUTSIDE, "leads outside")
        raise RecordStopped(code, f"{problem} {' or '.join(map(str, folders))}.")
    return found


def stamp_of(path: Path) -> int:
    """Changes whenever the file is written or replaced, which spares reading it to find out."""
    status = path.stat()
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def read_file(source: str | bytes) -> bytes:
    """`source` is a path that `locate` gave, or the content itself."""
    if isinstance(source, bytes):
        return source
    try:
        _check_size(Path(source).stat().st_size)
        return Path(source).read_bytes()
    except OSError as error:
        raise RecordStopped(MISSING, f"cannot be read: {error.strerror}.") from None


def fetch(url: str) -> bytes:

    # Without handlers for files and FTP, neither the URL nor a redirect can lead to them.
    opener = request.OpenerDirector()
    web = (request.ProxyHandler, request.HTTPHandler, request.HTTPSHandler, request.HTTPRedirectHandler)
    for handler in (*web, request.HTTPErrorProcessor, request.HTTPDefaultErrorHandler, request.UnknownHandler):
        opener.add_handler(handler())
    content, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
    try:
        with opener.open(request.Request(url, headers={"User-Agent": "gemma4-ft"}), timeout=FETCH_SECONDS) as response:
            while part := response.read1(1 << 16):
                content += part
                _check_size(len(content))
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it takes more than {FETCH_SECONDS:g} seconds")
    except (OSError, HTTPException, ValueError) as error:
        raise RecordStopped(FETCH_FAILED, f"cannot be fetched: {error}.") from None
    return bytes(content)


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise RecordStopped(TOO_LARGE, f"is larger than {MOST_BYTES >> 20} MiB.")
