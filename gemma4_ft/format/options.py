"""The options that decide what the model sees and what it is trained on."""

from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Literal, get_args, get_origin

from gemma4_ft.errors import UsageError, nearest


class Author(IntEnum):
    """Who wrote a span. `HEADER` is the format's own scaffolding, never trained. The numbers are stored in trees."""

    HEADER = 0
    SYSTEM = 1
    USER = 2
    RESULT = 3
    THOUGHT = 4
    ANSWER = 5
    CALL = 6


TRAINABLE = {author.name.lower(): author for author in Author if author is not Author.HEADER}
IMAGE_BUDGETS = (70, 140, 280, 560, 1120)


@dataclass(frozen=True)
class FormatOptions:
    """See docs/format.md. `train_on` may be given as one comma-separated string."""

    thinking: Literal["auto", "on", "off"] = "auto"
    empty_thought: Literal["auto", "always", "never", "every-turn"] = "auto"
    preserve_thinking: bool = False
    train_on: tuple[str, ...] | str = ("thought", "answer", "call")
    last_turn_only: bool = False
    system: str | None = None
    tools: str | None = None
    results: Literal["keep", "objects", "strings"] = "keep"
    call_text: Literal["auto", "both", "keep", "drop"] = "auto"
    control_text: Literal["error", "literal"] = "error"
    max_length: int | None = None
    overlong: Literal["error", "drop"] = "error"
    template: Literal["checkpoint", "current"] = "checkpoint"
    image_tokens: int | None = None
    transcribe: str | None = None
    translate: str | None = None

    def __post_init__(self) -> None:
        names = self.train_on.split(",") if isinstance(self.train_on, str) else self.train_on
        object.__setattr__(self, "train_on", tuple(name.strip() for name in names))
        for name in self.train_on or [""]:
            if name not in TRAINABLE:
                raise UsageError(f"train_on has no role {name!r}. {nearest(name, TRAINABLE)}")
        for option in fields(self):
            value = getattr(self, option.name)
            if get_origin(option.type) is Literal and value not in get_args(option.type):
                raise UsageError(f"{option.name} cannot be {value!r}. {nearest(str(value), get_args(option.type))}")
        if self.max_length is not None and self.max_length < 1:
            raise UsageError("max_length must be at least 1. Leave it out to use the model's context.")
        if self.image_tokens not in (None, *IMAGE_BUDGETS):
            raise UsageError(f"image_tokens cannot be {self.image_tokens}. Choose from: {str(IMAGE_BUDGETS)[1:-1]}.")
        if self.translate and not self.transcribe:
            raise UsageError("translate needs the spoken language too. Name it with transcribe, such as German.")

    def settled(self, call_text: Literal["both", "keep"]) -> "FormatOptions":
        """With this in place of `call_text: auto`. Only trees can hold the half weights of `both`."""
        return replace(self, call_text=call_text) if self.call_text == "auto" else self

    def wants_empty_thought(self, template_has_it: bool) -> bool:
        """Whether a step opens with the empty channel when thinking is off."""
        return template_has_it if self.empty_thought == "auto" else self.empty_thought != "never"

    @property
    def trained_authors(self) -> frozenset[Author]:
        return frozenset(TRAINABLE[name] for name in self.train_on)
