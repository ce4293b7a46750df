"""The typed conversation that every stage speaks."""

from dataclasses import dataclass, field
from typing import Any, Literal

Json = Any
Tool = dict[str, Json]
"""A declaration: `name`, `description`, `parameters` (JSON Schema) and, rarely, `response`."""
MediaKind = Literal["image", "audio"]


@dataclass(frozen=True, slots=True)
class Media:
    """A picture or a sound: a path or URL, or the bytes of its file."""

    kind: MediaKind
    source: str | bytes


@dataclass(slots=True)
class Call:
    name: str
    arguments: dict[str, Json] = field(default_factory=dict)


@dataclass(slots=True)
class Result:
    """What the tool `name` returned: text, or any other JSON value."""

    name: str
    value: Json
    media: tuple[Media, ...] = ()


@dataclass(slots=True)
class System:
    """`thinking` says that the data opened it with `<|think|>`, which turns thinking on."""

    text: str
    trained: bool = True
    thinking: bool = False


@dataclass(slots=True)
class User:
    """`content` is a string unless it holds media. Two strings are never adjacent in it."""

    content: str | tuple[str | Media, ...]
    trained: bool = True

    @property
    def parts(self) -> tuple[str | Media, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content


@dataclass(slots=True)
class Model:
    """One step: all that the model writes up to a stop token, and the results that its calls then got.

    Another `Model` follows directly only after results. `summary` stands in for the turn's thoughts in later turns.
    """

    text: str = ""
    thought: str = ""
    calls: list[Call] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    summary: str = ""
    trained: bool = True


Message = System | User | Model


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)

    @property
    def steps(self) -> list[Model]:
        return [message for message in self.messages if isinstance(message, Model)]
