"""Gemma 4 text back to a conversation: the inverse of the renderer."""

import re
from collections.abc import Sequence

from gemma4_ft.conversation import Call, Conversation, Json, Media, Message, Model, Result, System, Tool, User
from gemma4_ft.findings import Code, Notes, RecordStopped
from gemma4_ft.format import control as c
from gemma4_ft.format.cursor import MALFORMED_TEXT, Cursor
from gemma4_ft.format.gemma3 import GEMMA3_TOKEN, UNBALANCED_TURN, WRONG_BOS, strip_bos

MIXED_FORMATS = Code("gemma3-token", "error", "Use <|turn> and <turn|> throughout, or only the older tokens.")
UNCLOSED_CHANNEL = Code("unclosed-channel", "error", "Close the thought with <channel|> before the answer.")
IDLE_THINK = Code("think-without-thought", "warning", "Pass --thinking on to keep <|think|> in such records.")

_NAME = re.compile(rf"[^{{{c.MARKS}]+")
_ROLE = re.compile(r"(system|developer|user|model)\n")


def parse_text(text: str, notes: Notes | None = None, media: Sequence[Media] = ()) -> Conversation:
    """Read a whole conversation. `media` fills its placeholders in order. Raises `RecordStopped` on a fault."""
    notes = notes or Notes()
    if older := GEMMA3_TOKEN.search(text):
        raise RecordStopped(MIXED_FORMATS, f"The text has {older[0]}, which Gemma 4 reads as ordinary characters.")
    parser = _Parser(c.mark(strip_bos(text, "<|turn>", notes)), media)
    conversation = parser.conversation()
    if parser.thinking and not any(step.thought for step in conversation.steps):
        notes.add(IDLE_THINK, "The text switches thinking on but holds no thought, so it is read as non-thinking data.")
    return conversation


def parse_completion(text: str, prompt: str = "") -> Model:
    """Read what a model wrote in one step. The `prompt` tells whether its thought was already opened."""
    return parse_marked_completion(c.mark(text), thought_opened=prompt.endswith(c.spell(c.THOUGHT_OPEN)))


def parse_steps(text: str) -> list[Model]:
    """Read the text of one model turn from its first call on: calls, their results, and what follows them."""
    parser = _Parser(c.mark(text))
    steps = parser.steps()
    if not steps[-1].results:
        steps[-1].text = f"{steps[-1].text}\n{parser.plain()}".strip()
    parser.take(c.TURN_END)
    parser.skip_space()
    if not parser.ended:
        raise parser.fault("Expected the turn to end")
    return steps


def parse_marked_completion(marked: str, thought_opened: bool) -> Model:
    parser = _Parser(c.THOUGHT_OPEN + marked if thought_opened else marked)
    step = Model(thought=parser.thought(), text=parser.plain().strip(), calls=parser.calls())
    if parser.sees(*c.STOPS):
        parser.at += 1
    if not parser.ended:
        raise parser.fault("Expected the step to end")
    return step


class _Parser(Cursor):
    def __init__(self, marked: str, media: Sequence[Media] = ()) -> None:
        super().__init__(marked)
        self.media = list(reversed(media))
        self.thinking = False

    def conversation(self) -> Conversation:
        conversation = Conversation([])
        while not self.ended:
            if self.sees(c.BOS):
                raise self.fault("Expected <bos> only at the start, and a turn", WRONG_BOS)
            self.expect(c.TURN, UNBALANCED_TURN)
            role = self.match(_ROLE, "system, user or model and a newline")[1]
            conversation.messages += self._turn(role, conversation)
            if not (role == "model" and self.ended and self.text.endswith((c.RESULT, c.RESULT_END))):
                self.expect(c.TURN_END, UNBALANCED_TURN if self.ended or self.sees(c.TURN) else MALFORMED_TEXT)
            self.skip_space()
            self.take(c.EOS)
            self.skip_space()
        if self.media:
            raise self.fault(f"Expected placeholders for {len(self.media)} more media items")
        return conversation

    def thought(self) -> str:
        if not self.take(c.CHANNEL):
            return ""
        self.expect("thought\n")
        thought = self.plain().strip()
        self.expect(c.CHANNEL_END, UNCLOSED_CHANNEL)
        return thought

    def calls(self) -> list[Call]:
        calls = []
        while self.take(c.CALL):
            self.skip_space()
            calls.append(Call(*self._named("call:")))
            self.skip_space()
            self.expect(c.CALL_END)
            self.skip_space()
        return calls

    def _turn(self, role: str, conversation: Conversation) -> Sequence[Message]:
        if role == "model":
            return self.steps()
        if role == "user":
            return [self._user()]
        thinking = self.take(c.THINK)
        self.thinking |= thinking
        text = self.plain().strip()
        while self.take(c.TOOL):
            conversation.tools.append(self._declaration())
            self.skip_space()
        return [System(text)] if text or not (thinking or conversation.tools) else []

    def _user(self) -> User:
        parts: list[str | Media] = [self.plain().strip()]
        while self.sees(c.IMAGE, c.AUDIO):
            parts += [self._media(), self.plain().strip()]
        return User(parts[0] if isinstance(parts[0], str) and len(parts) == 1 else tuple(filter(None, parts)))

    def steps(self) -> list[Model]:
        """The steps of one model turn. Text after results is the answer, unless another step follows it."""
        steps: list[Model] = []
        while True:
            step = Model(thought=self.thought(), text=self.plain())
            if steps and not step.thought and self.sees(c.CHANNEL, c.CALL) and not steps[-1].text:
                steps[-1].text, step.text = step.text, ""
                step.thought = self.thought()
                step.text = self.plain()
            step.calls = self.calls()
            step.results = self._results() if step.calls else []
            if not steps or step.thought or step.text.strip() or step.calls:
                steps.append(step)
            if not step.results:
                for each in steps:
                    each.text = each.text.strip()
                return steps

    def _results(self) -> list[Result]:
        results = []
        while self.take(c.RESULT) and self.sees("response:"):
            name, fields = self._named("response:")
            self.expect(c.RESULT_END)
            media = []
            while self.sees(c.IMAGE, c.AUDIO):
                media.append(self._media())
            wrapped = list(fields) == ["value"] and not isinstance(fields["value"], dict)
            results.append(Result(name, fields["value"] if wrapped else fields, tuple(media)))
        return results

    def _media(self) -> Media:
        if not self.media:
            raise self.fault("Expected a picture or sound in the record for each placeholder")
        self.expect(c.PLACEHOLDERS[self.media[-1].kind])
        return self.media.pop()

    def _named(self, prefix: str) -> tuple[str, dict[str, Json]]:
        self.expect(prefix)
        return self.match(_NAME, "the name of a tool")[0], self.fields()

    def _declaration(self) -> Tool:
        """The template leaves braces open when a type is missing, so this reads fields and not a balanced object."""
        self.expect("declaration:")
        tool: Tool = {"name": self.match(_NAME, "the name of a tool")[0]}
        self.expect("{")
        tool["description"] = self.string() if self.take("description:") else ""
        for part in ("parameters", "response"):
            if self.take(f",{part}:{{"):
                schema = tool[part] = {}
                while not self.sees("}", ",response:{"):
                    key = self.key()
                    schema[key] = self.value()
                    if not self.sees(",response:{"):
                        self.take(",")
                if "type" in schema:
                    self.expect("}")
                _lower_types(schema)
        self.take("}")
        self.expect(c.TOOL_END)
        return tool


def _lower_types(schema: Json) -> None:
    """Turn the template's upper-case type names back into JSON Schema."""
    if not isinstance(schema, dict):
        return
    kind = schema.get("type")
    if isinstance(kind, str):
        schema["type"] = re.findall(r"'(\w+)'", kind.lower()) if kind.startswith("['") else kind.lower()
        if not kind:
            del schema["type"]
    elif isinstance(kind, list):
        schema["type"] = [str(name).lower() for name in kind]
    properties = schema.get("properties")
    for child in [schema.get("items"), *(properties.values() if isinstance(properties, dict) else ())]:
        _lower_types(child)
