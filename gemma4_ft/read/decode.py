"""A record's raw form to plain values."""

import json
import math
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from io import BytesIO
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.records import Record
from gemma4_ft.read.values import (
    MAX_DEPTH,
    NOT_JSON_VALUE,
    lone_surrogate,
    refuse_repeats,
    spelled_float,
    too_deep,
    without_repeats,
)

INVALID_JSON = Code("invalid-json", "error", "Mend the record. In JSONL, each line is one whole JSON value.")
NOT_UTF8 = Code("not-utf8", "error", "Save the file as UTF-8.")
TOO_LARGE = Code("too-large", "error", "Write one conversation to a record, and keep large media in files.")

MAX_RECORD_BYTES = 64 * 2**20

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_decode = msgspec.json.Decoder().decode
_decode_spelled = msgspec.json.Decoder(float_hook=spelled_float).decode
_encode = msgspec.json.Encoder().encode


class SpelledRecord(dict[str, Json]):
    """A record of plain values. `as_written` is the same with `Spelled` numbers, for those that become text."""

    as_written: dict[str, Json]


def too_large() -> RecordStopped:
    return RecordStopped(TOO_LARGE, f"The record is larger than {MAX_RECORD_BYTES // 2**20} MiB.")


def decode_record(record: Record) -> Json:
    """The record as JSON values, and bytes where it holds media. Raises `RecordStopped`."""
    if record.fault:
        raise record.fault
    if not isinstance(record.raw, bytes):
        return _plain(record.raw)
    if len(record.raw) > MAX_RECORD_BYTES:
        raise too_large()
    try:
        return _decode_json(record.raw)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return _decode_as_python_does(record.raw)
    except RecursionError:
        raise too_deep() from None


def _decode_json(raw: bytes) -> Json:
    data = _decode_spelled(raw)
    try:
        written_again = _encode(data)
    except TypeError:  # It holds a `Spelled` number.
        as_written, data = data, _decode(raw)
        written_again = _encode(data)
        if isinstance(data, list):  # A bare list of messages means the same.
            data, as_written = {"messages": data}, {"messages": as_written}
        if isinstance(data, dict):
            data = SpelledRecord(data)
            data.as_written = as_written
    refuse_repeats(raw, written_again)
    return data


def _decode_as_python_does(raw: bytes) -> Json:
    """Python writes NaN into JSON, often in a column that nothing reads. Its parser also names faults better."""
    try:
        return _plain(json.loads(raw.decode("utf-8-sig"), object_pairs_hook=without_repeats))
    except UnicodeDecodeError as error:
        before = raw[max(error.start - 30, 0) : error.start].decode(errors="ignore")
        raise RecordStopped(NOT_UTF8, f"The byte {raw[error.start]:#x} after {before!r} is not UTF-8.") from None
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        problem = error.msg.removesuffix(" at")
        raise RecordStopped(INVALID_JSON, f"{problem} at character {error.pos + 1}, near {near!r}.") from None
    except ValueError:
        raise RecordStopped(INVALID_JSON, "A number has thousands of digits.") from None
    except RecursionError:
        raise too_deep() from None


def _plain(value: object, depth: int = 0) -> Json:
    if isinstance(value, str):
        try:
            return str.__str__(value) if value.isascii() else value.encode().decode()
        except UnicodeEncodeError as error:
            raise lone_surrogate(error) from None
    if value is None or isinstance(value, int | bytes):
        return value
    if isinstance(value, float):
        # In a column or a field of a message, NaN is how pandas leaves a gap. Deeper down it is refused when read.
        return None if depth <= 3 and math.isnan(value) else float(value)
    if depth > 2 * MAX_DEPTH:
        raise too_deep()
    if isinstance(value, Mapping):
        return {_plain(str(key)): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    return _plain(_convert(value), depth + 1)


def _convert(value: Any) -> object:
    if isinstance(value, datetime) and value.tzinfo is None and value.time() == time.min:
        return value.date().isoformat()  # Arrow's JSON reader makes a timestamp of "2026-05-20".
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    if isinstance(value, PurePath | UUID | timedelta):
        return str(value)
    if hasattr(value, "tolist"):  # numpy
        return value.tolist()
    if hasattr(value, "model_dump"):  # the messages of the vendors' SDKs
        return value.model_dump()
    if hasattr(value, "getexif"):  # Pillow
        image = value if value.mode in _PNG_MODES else value.convert("RGB")
        image.save(file := BytesIO(), "PNG", exif=value.getexif(), compress_level=1)
        return file.getvalue()
    raise RecordStopped(NOT_JSON_VALUE, f"The record holds a {type(value).__name__}, which JSON lacks.")
