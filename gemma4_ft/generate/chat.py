"""A conversation with a model. Its prompts come from the renderer that training used."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gemma4_ft.conversation import Call, Conversation, Json, Model, Result, System, User
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.findings import Notes
from gemma4_ft.format import control as c
from gemma4_ft.format.adjust import adjust
from gemma4_ft.format.render import render_prompt
from gemma4_ft.generate.decoding import Generator
from gemma4_ft.generate.replies import Reply, read_reply
from gemma4_ft.model.served import Served, open_model
from gemma4_ft.model.tuned import load_tuned
from gemma4_ft.read import load_tools
from gemma4_ft.recipe.run import Run

Listener = Callable[[str, str], object]
"""Takes the kind of some new text (`thought`, `answer` or `call`), and the text."""


class Chat:
    """`say` something, then `step` and `give` results until a step calls nothing. No tool is ever executed."""

    def __init__(
        self,
        run: Served | Run | str | Path,
        *,
        thinking: bool | None = None,
        tools: str | Path | None = None,
        system: str | None = None,
        temperature: float | None = None,
        max_new_tokens: int = 4096,
        model: str | Path | None = None,
        quantize: bool | None = None,
    ) -> None:
        self.served = open_model(run, model, thinking)
        self.served.check_weights()
        self.options, self.thinking, self.max_new_tokens = self.served.options, self.served.thinking, max_new_tokens
        declared = tools or self.options.tools
        self._opening = [System(_text(system))] if system else []
        self.conversation = Conversation([*self._opening], load_tools(declared) if declared else [])
        self.tokenizer, tuned = self.served.checkpoint.tokenizer, load_tuned(self.served, quantize)
        if temperature is None:
            temperature = (tuned.generation_config.temperature or 1.0) if tuned.generation_config.do_sample else 0.0
        self._generator = Generator(tuned, self.tokenizer, temperature)

    @property
    def pending(self) -> list[Call]:
        """The calls that wait for a result."""
        last = self.conversation.messages[-1] if self.conversation.messages else None
        return last.calls[len(last.results) :] if isinstance(last, Model) else []

    def say(self, text: str) -> None:
        self.conversation.messages.append(User(_text(text)))

    def give(self, result: Json) -> None:
        """Answer the first pending call."""
        value = _text(result) if isinstance(result, str) else result
        self.conversation.steps[-1].results.append(Result(self.pending[0].name, value))

    def undo(self) -> None:
        """Forget the last user message and all that followed."""
        messages = self.conversation.messages
        while len(messages) > len(self._opening) and not isinstance(messages.pop(), User):
            pass

    def reset(self) -> None:
        self.conversation.messages[:] = self._opening

    def prompt(self) -> list[int]:
        options = replace(self.options, thinking="on" if self.thinking else "off")
        spans = render_prompt(adjust(self.conversation, options, [], Notes()), self.served.style(self.thinking))
        return [token for span in spans for token in self.tokenizer.ids(span.text)]

    def step(self, listener: Listener = lambda kind, text: None) -> Reply:
        """Generate one step. It joins the history only if it ends and parses."""
        prompt, ids = self.prompt(), []
        room = self.served.checkpoint.context - len(prompt)
        if room < 1:
            raise Gemma4Error("The conversation has outgrown the model's context. Start a new one.")
        opening = self.tokenizer.ids(c.THOUGHT_OPEN)
        opened = prompt[-len(opening) :] == opening
        stream = _Stream(self.tokenizer.decode, listener, "thought" if opened else "answer")

        def take(_: int, token: int) -> None:
            ids.append(token)
            stream.add(token)

        self._generator.stream([prompt], [min(self.max_new_tokens, room)], take)
        reply = read_reply(self.tokenizer.decode(ids), self.thinking, opened)
        if reply.step and reply.stopped:
            self.conversation.messages.append(reply.step)
        return reply


class _Stream:
    """Turns tokens into pieces of text, whole characters only, without the channel's own marks."""

    def __init__(self, decode: Callable[[list[int]], str], listener: Listener, kind: str) -> None:
        self.decode, self.listener, self.kind = decode, listener, kind
        self.held: list[int] = []

    def add(self, token: int) -> None:
        text = self.decode([*self.held, token])
        if text.endswith("\ufffd") or (text != c.THOUGHT_OPEN and c.THOUGHT_OPEN.startswith(text)):
            self.held.append(token)
            return
        self.held.clear()
        if text == c.THOUGHT_OPEN:
            self.kind = "thought"
        elif text == c.CHANNEL_END:
            self.kind = "answer"
        elif text not in c.STOPS:
            self.kind = "call" if text == c.CALL else self.kind
            self.listener(self.kind, c.spell(text))


def _text(text: str) -> str:
    """Bytes that a terminal could not decode arrive as surrogates, which the renderer keeps for control tokens."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError("That text is not valid Unicode. Set the terminal to UTF-8.") from error
    return text
