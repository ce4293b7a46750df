"""One source of training data."""

import os
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any

from gemma4_ft.errors import UsageError
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.read import ReadOptions

_NO_OPTIONS, _NO_READING = FormatOptions(), ReadOptions()


@dataclass(frozen=True)
class Source:
    """`weight` is how often each of its conversations is seen in an epoch. Unset options are the trainer's."""

    data: Any
    weight: float = 1.0
    options: FormatOptions = _NO_OPTIONS
    reading: ReadOptions = _NO_READING

    def __post_init__(self) -> None:
        if not 0 < self.weight < inf:
            raise UsageError(f"A source cannot have the weight {self.weight}. Give a number above 0, or leave it out.")

    @property
    def path(self) -> Path | None:
        """None for data that is in memory."""
        return Path(os.path.expanduser(self.data)) if isinstance(self.data, str | os.PathLike) else None  # noqa: PTH111

    def with_defaults(self, options: FormatOptions, reading: ReadOptions) -> "Source":
        return replace(
            self,
            options=options if self.options is _NO_OPTIONS else self.options,
            reading=reading if self.reading is _NO_READING else self.reading,
        )
