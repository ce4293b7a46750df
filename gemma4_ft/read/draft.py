"""What a dialect makes of a record: flat turns, in the order of the data and not yet checked."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gemma4_ft.conversation import Call, Json, Media
from gemma4_ft.findings import Code, Notes
from gemma4_ft.read.values import check_plain, describe, embedded, parse

BAD_ARGUMENTS = Code("bad-arguments", "error", 'Write the arguments as one JSON object, such as {"city": "Oslo"}.')
BAD_CALL = Code("bad-call", "error", 'Write a call as {"name": ..., "arguments": {...}}.')
BAD_MESSAGE = Code("bad-message", "error", 'Write a message as {"role": ..., "content": ...}.')
UNSUPPORTED_CONTENT = Code("unsupported-content", "error", "Rewrite it as text or a tool call, or drop the record.")
HIDDEN_THOUGHT = Code("hidden-thought", "warning", "The step is read without it. Export readable thoughts if you can.")

Role = Literal["system", "user", "model", "tool"]

TEXT = object()
"""The value of a result that has only its parts."""


class DraftCall(NamedTuple):
    """`padded` is whether a table could have added null arguments, which it cannot do inside a string."""

    call: Call
    id: Json
    padded: bool


@dataclass(slots=True)
class Turn:
    """`number` counts the record's messages from 1. `id`, `name` and `value` belong to results."""

    role: Role
    number: int
    parts: list[str | Media]
    trained: bool = True
    thought: str = ""
    summary: str = ""
    calls: list[DraftCall] | None = None
    id: Json = None
    name: Json = None
    value: Json = TEXT

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))


@dataclass(slots=True)
class Draft:
    """`tools` are declarations as written. `padded` is set on signs that a table has filled every gap with null."""

    notes: Notes
    turns: list[Turn] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    number: int = 0
    trained: bool = True
    padded: bool = False

    def next_message(self, trained: bool = True) -> None:
        self.number += 1
        self.trained = trained

    def turn(self, role: Role) -> Turn:
        """The turn that the current message is adding to. One message can hold several: a result, then a question."""
        if not (self.turns and (last := self.turns[-1]).number == self.number and last.role == role):
            self.turns.append(last := Turn(role, self.number, [], self.trained))
        return last

    def say(self, role: Role, part: str | Media) -> None:
        self.turn(role).parts.append(part)

    def think(self, thought: Json) -> None:
        if not isinstance(thought, str):
            self.fault(BAD_MESSAGE, f"has a thought that is {describe(thought)}, not text")
        elif thought := thought.strip():
            turn = self.turn("model")
            turn.thought = f"{turn.thought}\n{thought}" if turn.thought else thought

    def call(self, name: Json, arguments: Json, key: Json = None) -> None:
        if not isinstance(name, str) or not name.strip():
            self.fault(BAD_CALL, f"has a call whose name is {describe(name)}")
            name = "?"
        turn = self.turn("model")
        call = DraftCall(Call(name, self._arguments(name, arguments)), key, isinstance(arguments, dict))
        if turn.calls is None:
            turn.calls = []
        turn.calls.append(call)

    def calls(self, value: Json) -> None:
        """A call or a list of them, as objects or as JSON, bare or in OpenAI's wrapper."""
        value = embedded(value)
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item := embedded(item), dict):
                self.fault(BAD_CALL, f"has a call that is {describe(item)}, not a JSON object")
                self.call("?", None)
                continue
            inner = embedded(item.get("function") or item.get("custom"))
            if not isinstance(inner, dict):
                inner = item
            arguments = inner.get("arguments")
            if arguments is None:
                arguments = next((inner[key] for key in ("args", "parameters", "input") if inner.get(key)), None)
            if item.get("type") == "custom":
                arguments = {"input": arguments}
            self.call(inner.get("name") or item.get("function"), arguments, item.get("id") or item.get("call_id"))

    def result(self, value: Json = TEXT, key: Json = None, name: Json = None) -> None:
        """Begin a result. Without a `value`, it is made of what `say` then adds."""
        if value is not TEXT:
            check_plain(value)
        parts: list[str | Media] = [value] if isinstance(value, str) else []
        self.turns.append(Turn("tool", self.number, parts, id=key, name=name, value=TEXT if parts else value))

    def fault(self, code: Code, predicate: str) -> None:
        self.notes.add(code, f"Message {self.number} {predicate}.")

    def _arguments(self, name: str, arguments: Json) -> dict[str, Json]:
        try:
            for _ in range(2):  # Logs often encode them twice.
                if isinstance(arguments, str):
                    arguments = parse(arguments) if arguments.strip() else None
        except ValueError as error:
            self.fault(BAD_ARGUMENTS, f"calls {name} with {arguments!r:.80}, which is not JSON ({error})")
            return {}
        if isinstance(arguments, dict):
            check_plain(arguments)
            return arguments
        if arguments is not None and arguments != []:
            self.fault(BAD_ARGUMENTS, f"calls {name} with {describe(arguments)}, not with an object")
        return {}
