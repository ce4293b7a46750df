"""One record's way from raw row to marked steps. Every command runs this same code."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from gemma4_ft.conversation import Conversation, Json
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.masks import MarkedStep, mark_steps
from gemma4_ft.encode.media import Item
from gemma4_ft.errors import UsageError
from gemma4_ft.findings import Code, Notes, RecordStopped
from gemma4_ft.format.adjust import adjust
from gemma4_ft.format.options import Author, FormatOptions
from gemma4_ft.format.render import Span, Style, render_steps
from gemma4_ft.format.template import compare, has_empty_thought
from gemma4_ft.pipeline.media import Opener, has_media
from gemma4_ft.read import ReadOptions, load_tools, read_conversation
from gemma4_ft.read.dialects.speech import Speech
from gemma4_ft.validate.conversation import check_conversation

OVERLONG = Code("overlong-step", "error", "Raise --max-length, shorten the record, or pass --overlong drop.")
OVERLONG_DROPPED = Code("overlong-dropped", "warning", "Raise --max-length to keep such steps.")
NOTHING_TO_TRAIN = Code("nothing-to-train", "warning", "Check its weights and --train-on, or remove the record.")

THINKING = "conversations with thinking on"
"""The name of a count, by which a run remembers whether it thinks."""

_FIRST_COMPARED, _THEN_EVERY = 8, 2048


@dataclass(slots=True)
class Prepared:
    """A conversation with the options applied, and the steps that are kept of it."""

    conversation: Conversation
    style: Style
    steps: list[MarkedStep] = field(default_factory=list)
    unopened: Conversation | None = None
    """If `conversation` has media that was opened: the same with the media as the record gives it."""


class Job:
    """The options and the model of one command. Without `tokenize`, steps have no ids, and media is not opened."""

    def __init__(
        self,
        model: str | Path | Checkpoint | None = None,
        options: FormatOptions | None = None,
        reading: ReadOptions | None = None,
        tokenize: bool = True,
    ) -> None:
        self.options, self.reading = options or FormatOptions(), reading or ReadOptions()
        if self.options.system and re.search("[\ud800-\udfff]", self.options.system):
            raise UsageError("--system is not valid Unicode. Give it as UTF-8 text.")
        self.checkpoint = model if model is None or isinstance(model, Checkpoint) else Checkpoint(model)
        self.tools = load_tools(Path(self.options.tools)) if self.options.tools else []
        self.authors = self.options.trained_authors
        self.template, self.tokenizer, self.max_length, self.empty_thought = None, None, 0, False
        tokenize = tokenize or self.options.max_length is not None
        self._opener = Opener(self.checkpoint, self.reading, self.options.image_tokens) if tokenize else None
        self._speech = Speech(self.options.transcribe, self.options.translate) if self.options.transcribe else None
        if self.checkpoint is None:
            if self.options.max_length is not None:
                raise UsageError("--max-length counts tokens, so it needs --model.")
        elif not tokenize and (size := self.checkpoint.published_size):
            self.empty_thought = not size.startswith("E")
        else:
            self.template = self.checkpoint.template(self.options)
            self.empty_thought = has_empty_thought(self.template)
            if tokenize:
                self.tokenizer = self.checkpoint.tokenizer
                self.max_length = self.options.max_length or self.checkpoint.context
                self._encode_repeated = lru_cache(1024)(self.tokenizer.encode)

    def check(self, data: Json, notes: Notes) -> Prepared:
        """Read a decoded record and check it. Errors that let checking go on are in `notes`; others are raised."""
        conversation = read_conversation(data, notes, self.reading, self._speech)
        conversation = adjust(conversation, self.options, self.tools, notes)
        check_conversation(conversation, self.options, notes)
        style = Style.of(conversation, self.options, self.empty_thought)
        if self._opener and has_media(conversation):
            return Prepared(self._opener.open(conversation, notes), style, unopened=conversation)
        return Prepared(conversation, style)

    def render(self, prepared: Prepared, notes: Notes) -> None:
        """Fill in the steps."""
        conversation, overlong = prepared.conversation, []

        def fits(length: int) -> bool:
            if length > self.max_length:
                overlong.append(length)
            return length <= self.max_length

        steps = render_steps(conversation, prepared.style)
        encode = self._encode if self.tokenizer else None
        prepared.steps = list(mark_steps(conversation, steps, self.authors, encode, fits))
        if overlong:
            problem = (
                f"{len(overlong)} of its steps exceed {self.max_length:,} tokens; the longest needs {max(overlong):,}."
            )
            if self.options.overlong == "error":
                raise RecordStopped(OVERLONG, problem)
            notes.counts["over-long steps dropped"] += len(overlong)
            if not prepared.steps:
                raise RecordStopped(OVERLONG_DROPPED, problem)
            notes.add(OVERLONG_DROPPED, problem)
        if not any(any(step.trained) for step in prepared.steps):
            raise RecordStopped(NOTHING_TO_TRAIN, "No token of this record would be trained, so it is dropped.")
        self._count(prepared, len(prepared.steps), notes)

    def judge(self, prepared: Prepared, notes: Notes) -> None:
        """Give the findings and counts of `render`, without rendering if they are certain."""
        trained = [step for step in prepared.conversation.steps if step.trained]
        if self.tokenizer is None:
            for step in trained:
                if (Author.CALL if step.calls else Author.ANSWER) in self.authors:  # its stop token is trained
                    self._count(prepared, len(trained), notes)
                    return
        self.render(prepared, notes)

    def _count(self, prepared: Prepared, steps: int, notes: Notes) -> None:
        notes.counts["steps"] += steps
        if prepared.style.thinking:
            notes.counts[THINKING] += 1
            if bare := sum(step.trained and not step.thought for step in prepared.conversation.steps):
                notes.counts["empty channels added to thinking steps"] += bare

    def compare_sample(self, number: int, prepared: Prepared) -> None:
        """Compare the first records with the template, and later ones now and then."""
        if self.template is not None and (number < _FIRST_COMPARED or number % _THEN_EVERY == 0):
            compare(self.template, prepared.conversation, prepared.style)

    def _encode(self, span: Span) -> bytes:
        assert self.tokenizer is not None
        if span.media is not None and isinstance(span.media, Item):
            return self._encode_repeated(span.media.marked)
        if span.author in (Author.HEADER, Author.SYSTEM) or len(span.text) == 1:
            return self._encode_repeated(span.text)
        return self.tokenizer.encode(span.text)
