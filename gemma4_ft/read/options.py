"""The options that steer reading."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gemma4_ft.errors import UsageError
from gemma4_ft.read.columns import part_named
from gemma4_ft.read.conditions import parse_condition


@dataclass(frozen=True)
class ReadOptions:
    """`where` holds conditions such as `reward>=1`; `map` names the column that holds each part of a conversation.

    Media paths may lead into the folder of the data file and into `media_root`. URLs need `fetch_media`.
    """

    where: tuple[str, ...] = ()
    map: Mapping[str, str] = field(default_factory=dict)
    media_root: str | Path | None = None
    fetch_media: bool = False
    ignore: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.where, str):
            object.__setattr__(self, "where", (self.where,))
        for condition in self.where:
            parse_condition(condition)
        for name in self.map:
            part_named(name)
        if self.media_root is not None and not Path(self.media_root).is_dir():
            raise UsageError(f"The media root {self.media_root} is not a folder. Name the one that holds the files.")
