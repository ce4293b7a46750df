"""What the containers yield."""

from typing import NamedTuple

from gemma4_ft.conversation import Json
from gemma4_ft.findings import RecordStopped


class Record(NamedTuple):
    """One row of input. `raw` is a decoded value, or bytes of JSON, so that a worker process can decode them.

    `fault` is what the container found wrong with the row. `decode_record` raises it.
    """

    file: str
    line: int
    raw: bytes | Json
    fault: RecordStopped | None = None
