"""What a dialect makes of a record: flat turns, in the order of the data and not yet checked."""

from typing import Literal, NamedTuple

from msgspec import Struct

from gemma4_ft.conversation import Call, Json, Media
from gemma4_ft.findings import Code, Notes
from gemma4_ft.read.fields import Fields, Place
from gemma4_ft.read.options import ReadOptions
from gemma4_ft.read.prose import ARGUMENT_KEYS, CALL_NAME_KEYS
from gemma4_ft.read.values import check_plain, describe, embedded, parse_strictly

BAD_ARGUMENTS = Code("bad-arguments", "error", 'Write the arguments as one JSON object, such as {"city": "Oslo"}.')
BAD_CALL = Code("bad-call", "error", 'Write a call as {"name": ..., "arguments": {...}}.')
BAD_MESSAGE = Code("bad-message", "error", 'Write a message as {"role": ..., "content": ...}.')
UNSUPPORTED_CONTENT = Code("unsupported-content", "error", "Rewrite it as text or a tool call, or drop the record.")
HIDDEN_THOUGHT = Code("hidden-thought", "warning", "The step is read without it. Export readable thoughts if you can.")

Role = Literal["system", "user", "model", "tool"]

TEXT = object()
"""The value of a result that has only its parts."""

CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id", "id")

_CALL_WRAPPERS = ("function", "custom", "function_call", "tool_call", "tool_use")
_WRAPPER_KEYS, _FUNCTION_KEYS = frozenset({"id", "type", "function"}), frozenset({"name", "arguments"})
# `--ignore text` is meant for a column, and must not empty every message that has a key of that name.
_NEVER_IGNORED = frozenset({"role", "from", "type", "content", "value", "text", "name", "arguments", "input", "output"})


class DraftCall(NamedTuple):
    """`padded` is whether a table could have added null arguments, which it cannot do inside a string."""

    call: Call
    id: Json
    padded: bool


class Turn(Struct):
    """`number` counts the record's messages from 1. `id`, `name` and `value` belong to results.

    `thinking` is set on a system turn that opened with `<|think|>`, and `must_call` on text that its role calls a call.
    """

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
    thinking: bool = False
    must_call: bool = False

    @property
    def text(self) -> str:
        if len(self.parts) == 1 and isinstance(self.parts[0], str):
            return self.parts[0]
        return "\n".join(part for part in self.parts if isinstance(part, str))


class Draft(Struct):
    """`tools` are declarations as written. `padded` is set on signs that a table has filled every gap with null.

    `opened` has the fields of each message, part and call, for the ledger. `dialect` and `uses` go into the account.
    `in_side_chain` and `step_ended` are what event logs and Vercel's parts remember from one item to the next.
    """

    notes: Notes
    options: ReadOptions
    dialect: str = "messages"
    opened: list[Fields] = []
    uses: list[tuple[str, str]] = []
    is_pair: bool = False
    has_markup: bool = False
    in_side_chain: bool = False
    step_ended: bool = False
    turns: list[Turn] = []
    tools: list[Json] = []
    number: int = 0
    trained: bool = True
    padded: bool = False

    @property
    def ignored(self) -> frozenset[str]:
        return self.options.ignored

    def open(self, given: dict[str, Json], place: Place) -> Fields:
        """The fields of a message, part or call. Whatever the dialect does not take from them is accounted for."""
        fields = Fields(given, place, self.number)
        if place == "message" and self.ignored:
            for name in self.ignored.intersection(fields) - _NEVER_IGNORED:
                del fields[name]
                self.uses.append((f"message.{name}", "ignored"))
        self.opened.append(fields)
        return fields

    def saw(self, dialect: str) -> None:
        if dialect not in self.dialect:
            self.dialect += f", {dialect}"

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
        """A call or a list of them, as objects or as JSON, bare or in a wrapper. A call may hold its result."""
        value = embedded(value)
        results: list[tuple[Json, Json, Json]] = []
        for item in value if isinstance(value, list) else [value]:
            if _is_usual_call(item):
                self.call(item["function"]["name"], item["function"]["arguments"], item.get("id"))
            elif isinstance(item := embedded(item), dict):
                self._call_object(self.open(item, "call"), results)
            else:
                self.fault(BAD_CALL, f"has a call that is {describe(item)}, not a JSON object")
                self.call("?", None)
        for result in results:
            self.result(*result)

    def _call_object(self, outer: Fields, results: list[tuple[Json, Json, Json]]) -> None:
        wrapper = next((key for key in _CALL_WRAPPERS if isinstance(embedded(outer.get(key)), dict)), None)
        inner = self.open(embedded(outer.pop(wrapper)), "call") if wrapper else outer
        name = inner.take(*CALL_NAME_KEYS) or outer.take(*CALL_NAME_KEYS)
        key = outer.take(*CALL_ID_KEYS) or inner.take(*CALL_ID_KEYS)
        has_arguments = not (inner.keys().isdisjoint(ARGUMENT_KEYS) and outer.keys().isdisjoint(ARGUMENT_KEYS))
        arguments = inner.take(*ARGUMENT_KEYS) or outer.take(*ARGUMENT_KEYS)
        if outer.pop("type", None) == "custom":
            arguments = {"input": arguments}
        if (result := outer.take("result", "output", "response")) is not None:
            results.append((result, key, name))
        if not has_arguments and name:
            inner.place = outer.place = "call without arguments"
        self.call(name, arguments, key)

    def forget_restated_calls(self, turn: Turn, count: int) -> None:
        """Logs state a call twice, in the content and in a list. The first `count` calls are the first statement."""
        calls = turn.calls or []
        unmatched = [drafted.call for drafted in calls[:count]]
        for drafted in calls[count:]:
            if drafted.call in unmatched:
                unmatched.remove(drafted.call)
                del calls[len(calls) - 1 - calls[::-1].index(drafted)]

    def join_prefill(self, start: int) -> None:
        """The turn at `start` goes on from a model text before it, in mid-sentence."""
        if not 0 < start < len(self.turns):
            return
        prefill, rest = self.turns[start - 1 : start + 1]
        if prefill.role == rest.role == "model" and not prefill.calls:
            whole = rest.text if rest.text.startswith(prefill.text) else prefill.text + rest.text
            rest.parts, rest.thought = [whole], rest.thought or prefill.thought
            del self.turns[start - 1]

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
                    arguments = parse_strictly(arguments) if arguments.strip() else None
        except ValueError as error:
            self.fault(BAD_ARGUMENTS, f"calls {name} with {arguments!r:.80}, which is not JSON ({error})")
            return {}
        if isinstance(arguments, dict):
            check_plain(arguments)
            return arguments
        if arguments is not None and arguments != []:
            self.fault(BAD_ARGUMENTS, f"calls {name} with {describe(arguments)}, not with an object")
        return {}


def _is_usual_call(item: Json) -> bool:
    """OpenAI's shape and nothing more, so that there is no key to account for."""
    if type(item) is not dict or type(function := item.get("function")) is not dict:
        return False
    return function.keys() == _FUNCTION_KEYS and _WRAPPER_KEYS.issuperset(item)
