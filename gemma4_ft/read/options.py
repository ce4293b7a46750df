"""The options that steer reading."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gemma4_ft.errors import UsageError
from gemma4_ft.read.columns import fold
from gemma4_ft.read.conditions import parse_condition
from gemma4_ft.read.mapping import Names, parse_map


@dataclass(frozen=True)
class ReadOptions:
    """`where` holds conditions such as `reward>=1`, and `ignore` keys that are no part of the conversation.

    `map` gives a column or a template for each part of a conversation, and other names for roles.
    `kept` are columns that `convert` copies to its output, which settles those that nothing reads.
    Media paths may lead into the folder of the data file and into `media_root`. URLs need `fetch_media`.
    `first_format` trains failed episodes and the prompts of pairs, as a stored run of format 1 did.
    """

    where: tuple[str, ...] = ()
    map: Mapping[str, str] = field(default_factory=dict)
    media_root: str | Path | None = None
    fetch_media: bool = False
    ignore: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    first_format: bool = False

    def __post_init__(self) -> None:
        for name in ("where", "ignore"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        for condition in self.where:
            parse_condition(condition)
        parse_map(self.map)
        if self.media_root is not None and not Path(self.media_root).is_dir():
            raise UsageError(f"The media root {self.media_root} is not a folder. Name the one that holds the files.")

    @cached_property
    def names(self) -> Names:
        return parse_map(self.map)

    @cached_property
    def ignored(self) -> frozenset[str]:
        """Folded. The account writes a key of a message as `message.KEY`, so that names it too."""
        keys = {fold(key) for key in self.ignore}
        inner = {key.partition(".")[2] for key in keys if key.startswith(("message.", "part.", "call."))}
        return frozenset(keys | inner)

    @cached_property
    def tested(self) -> frozenset[str]:
        """The folded columns that a condition names."""
        return frozenset(fold(parse_condition(text).column) for text in self.where)
