"""What the containers yield, and the options that steer reading."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gemma4_ft.conversation import Json


class Record(NamedTuple):
    """One row of input. `raw` is a decoded value, or bytes of JSON, so that a worker process can decode them."""

    file: str
    line: int
    raw: bytes | Json


@dataclass(frozen=True)
class ReadOptions:
    """`where` holds conditions such as `reward>=1`; `map` names the column that holds each part of a conversation."""

    where: tuple[str, ...] = ()
    map: Mapping[str, str] = field(default_factory=dict)
