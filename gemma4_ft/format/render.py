"""A conversation as the steps that a server would run: each prompt, and what the model writes after it.

Text comes out in spans that carry their author, so masks never need a search. Two spans always meet at a control token
or at the edge of a run of newlines. No token crosses either, so spans can be tokenised one by one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gemma4_ft.conversation import Conversation, Media, Message, Model, System, User
from gemma4_ft.format.control import (
    BOS,
    CHANNEL_END,
    MARK,
    PLACEHOLDERS,
    RESULT,
    THINK,
    THOUGHT_OPEN,
    TURN,
    TURN_END,
    spell,
)
from gemma4_ft.format.options import Author, FormatOptions
from gemma4_ft.format.structures import write_call, write_declaration, write_result


class Span(NamedTuple):
    """Marked text by one author. `message` indexes the conversation's messages; it is -1 for what belongs to none."""

    author: Author
    text: str
    message: int = -1
    media: Media | None = None


class Step(NamedTuple):
    """One generation, stored as a change to the step before so that a conversation stays linear in size.

    The prompt is the first `shared` spans of the previous step (its prompt and completion), then `context`.
    """

    message: int
    shared: int
    context: list[Span]
    completion: list[Span]


@dataclass(frozen=True, slots=True)
class Style:
    """The template's switches, settled for one conversation."""

    thinking: bool = False
    preserve_thinking: bool = False
    empty_thought: bool = False
    every_turn: bool = False

    @classmethod
    def of(cls, conversation: Conversation, options: FormatOptions, template_has_empty_thought: bool) -> "Style":
        thinking = options.thinking == "on" or (options.thinking == "auto" and _thinks(conversation))
        empty = options.wants_empty_thought(template_has_empty_thought) and not thinking
        return cls(thinking, options.preserve_thinking, empty, empty and options.empty_thought == "every-turn")


def _thinks(conversation: Conversation) -> bool:
    for message in conversation.messages:
        if isinstance(message, Model):
            if message.thought.strip():
                return True
        elif isinstance(message, System) and message.thinking:
            return True
    return False


_NEWLINE = Span(Author.HEADER, "\n")
_MODEL_TURN = Span(Author.HEADER, f"{TURN}model\n")
_TURN_END = Span(Author.HEADER, TURN_END)
_THOUGHT_OPEN = Span(Author.HEADER, THOUGHT_OPEN)
_THOUGHT_CLOSE = Span(Author.HEADER, CHANNEL_END)


def render_steps(conversation: Conversation, style: Style) -> Iterator[Step]:
    """Yield a step for every model message, trained or not."""
    history = _History(conversation, style)
    previous: list[Span] = []
    for index, message in history.remaining():
        if isinstance(message, Model):
            prompt_end = history.generation_prompt(index)
            completion = _completion(message, index, style, thought_opened=_THOUGHT_OPEN in prompt_end)
            if style.thinking and not message.thought.strip():
                # Context only: training an empty channel would teach the model not to think.
                prompt_end += [_THOUGHT_CLOSE] if _THOUGHT_OPEN in prompt_end else [_THOUGHT_OPEN, _THOUGHT_CLOSE]
            shared, context = history.take_changes()
            context += prompt_end
            same = _common_length(previous[shared:], context)
            previous[shared:] = context + completion
            yield Step(index, shared + same, context[same:], completion)
        history.add(index)


def render_prompt(conversation: Conversation, style: Style) -> list[Span]:
    """What a server feeds the model to generate the message after the last one."""
    history = _History.whole(conversation, style)
    return history.spans + history.generation_prompt(len(conversation.messages))


def render_whole(conversation: Conversation, style: Style) -> list[Span]:
    """The finished conversation as one text, in which earlier turns have lost their thoughts."""
    history = _History.whole(conversation, style)
    return history.spans + history.closing(len(conversation.messages) - 1)


def reopening(prompt: list[Span]) -> Span | None:
    """What llama.cpp adds to a prompt that ends outside any turn, as the template's does after text beside a call."""
    return _MODEL_TURN if prompt[-1:] == [_NEWLINE] else None


def text_of(spans: Iterable[Span]) -> str:
    return spell("".join([span.text for span in spans]))


class _History:
    """The messages so far, as the template shows them. It rewrites a turn when the next user message arrives."""

    def __init__(self, conversation: Conversation, style: Style) -> None:
        self.messages, self.style = conversation.messages, style
        self.start = int(bool(self.messages) and isinstance(self.messages[0], System))
        self.spans = [Span(Author.HEADER, BOS), *self._system_turn(conversation)]
        self._turn_message, self._turn_span = self.start, len(self.spans)
        self._unchanged = 0

    @classmethod
    def whole(cls, conversation: Conversation, style: Style) -> "_History":
        history = cls(conversation, style)
        for index, _ in history.remaining():
            history.add(index)
        return history

    def remaining(self) -> Iterator[tuple[int, Message]]:
        """The messages after the opening system turn."""
        return enumerate(self.messages[self.start :], self.start)

    def add(self, index: int) -> None:
        if not isinstance(self.messages[index], User):
            self._extend(self._message(index, past=False))
            return
        self._cut(self._turn_span)
        for earlier in range(self._turn_message, index + 1):
            self._extend(self._message(earlier, past=True))
        self._turn_message, self._turn_span = index + 1, len(self.spans)

    def take_changes(self) -> tuple[int, list[Span]]:
        """How many spans are as they were at the last call, and the rest."""
        unchanged, self._unchanged = self._unchanged, len(self.spans)
        return unchanged, self.spans[unchanged:]

    def generation_prompt(self, index: int) -> list[Span]:
        """What follows the history when message `index` is to be generated."""
        spans = self.closing(index - 1)
        before = self._model_at(index - 1)
        if before and before.calls:
            return [*spans, _THOUGHT_OPEN] if self.style.thinking else spans
        return [*spans, _MODEL_TURN, *([_THOUGHT_OPEN, _THOUGHT_CLOSE] if self.style.empty_thought else [])]

    def closing(self, index: int) -> list[Span]:
        """The end of the turn if message `index` is the last. Text beside a call closes it, though a step follows."""
        last = self._model_at(index)
        if last is None or (last.calls and not (last.results and last.text.strip())):
            return []
        return [_TURN_END, _NEWLINE]

    def _cut(self, length: int) -> None:
        del self.spans[length:]
        self._unchanged = min(self._unchanged, length)

    def _extend(self, spans: list[Span]) -> None:
        if spans and self.spans[-1].author is Author.ANSWER and not MARK.match(spans[0].text):
            # Text beside a call runs straight into the next answer, and one token may cover the seam.
            spans[0] = Span(Author.ANSWER, self.spans[-1].text + spans[0].text, spans[0].message)
            self._cut(len(self.spans) - 1)
        self.spans += spans

    def _model_at(self, index: int) -> Model | None:
        message = self.messages[index] if index >= 0 else None
        return message if isinstance(message, Model) else None

    def _system_turn(self, conversation: Conversation) -> list[Span]:
        if not (self.start or conversation.tools or self.style.thinking):
            return []
        first = self.messages[0] if self.start else None
        text = first.text.strip() if isinstance(first, System) else ""
        index = 0 if self.start else -1
        return [
            Span(Author.HEADER, f"{TURN}system\n{THINK}\n" if self.style.thinking else f"{TURN}system\n"),
            Span(Author.SYSTEM, text, index),
            *[Span(Author.SYSTEM, write_declaration(tool), index) for tool in conversation.tools],
            Span(Author.SYSTEM, TURN_END, index),
            _NEWLINE,
        ]

    def _message(self, index: int, past: bool) -> list[Span]:
        message, before = self.messages[index], self._model_at(index - 1)
        if isinstance(message, Model):
            opening = [_MODEL_TURN, _THOUGHT_OPEN, _THOUGHT_CLOSE] if self.style.every_turn else [_MODEL_TURN]
            return ([] if before else opening) + self._model_body(message, index, past)
        spans = [_TURN_END, _NEWLINE] if before and (before.results or not before.calls) else []
        author, parts = (Author.USER, message.parts) if isinstance(message, User) else (Author.SYSTEM, (message.text,))
        spans.append(Span(Author.HEADER, f"{TURN}{author.name.lower()}\n"))
        spans += [Span(author, part.strip(), index) if isinstance(part, str) else _media(part) for part in parts]
        return [*spans, Span(author, TURN_END, index), _NEWLINE]

    def _model_body(self, message: Model, index: int, past: bool) -> list[Span]:
        spans = []
        if self.style.thinking and (not past or (self.style.preserve_thinking and message.calls)):
            spans += _thought(message, index)
        spans += [Span(Author.CALL, write_call(call), index) for call in message.calls]
        for number, result in enumerate(message.results):
            spans.append(Span(Author.RESULT if number else Author.CALL, RESULT, index))
            spans += [Span(Author.RESULT, write_result(result), index), *map(_media, result.media)]
        text = message.text.strip()
        if past and message.summary.strip():
            spans.append(Span(Author.HEADER, message.summary.strip() + ("\n\n" if text else "")))
        if text:
            spans.append(Span(Author.ANSWER, text, index))
        if message.calls and not message.results:
            spans.append(Span(Author.CALL, RESULT, index))
        return spans


def _completion(message: Model, index: int, style: Style, thought_opened: bool) -> list[Span]:
    """What the model writes: thought, text, calls, stop token. In the history the text comes last."""
    spans = _thought(message, index)[thought_opened:] if style.thinking else []
    if text := message.text.strip():
        spans.append(Span(Author.ANSWER, text, index))
    spans += [Span(Author.CALL, write_call(call), index) for call in message.calls]
    return [*spans, Span(Author.CALL, RESULT, index) if message.calls else Span(Author.ANSWER, TURN_END, index)]


def _thought(message: Model, index: int) -> list[Span]:
    if thought := message.thought.strip():
        return [Span(Author.THOUGHT, THOUGHT_OPEN, index), Span(Author.THOUGHT, f"{thought}\n{CHANNEL_END}", index)]
    return []


def _media(media: Media) -> Span:
    return Span(Author.HEADER, PLACEHOLDERS[media.kind], media=media)


def _common_length(first: list[Span], second: list[Span]) -> int:
    for length, (a, b) in enumerate(zip(first, second, strict=False)):
        if a.text != b.text or a.media != b.media:
            return length
    return min(len(first), len(second))
