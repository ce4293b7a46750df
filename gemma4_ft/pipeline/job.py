"""One record's way from raw row to marked steps. Every command runs this same code."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from gemma4_ft.conversation import Conversation, Json
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.keys import Keys, keys_of
from gemma4_ft.encode.masks import MarkedStep, in_both_contexts, mark_steps
from gemma4_ft.encode.media import Item
from gemma4_ft.errors import UsageError
from gemma4_ft.findings import Code, Notes, RecordStopped
from gemma4_ft.format.adjust import adjust
from gemma4_ft.format.options import Author, FormatOptions
from gemma4_ft.format.render import Span, Style, render_steps
from gemma4_ft.format.template import compare, has_empty_thought
from gemma4_ft.pipeline.media import Opener, has_media, map_media, media_of
from gemma4_ft.read import ReadOptions, load_tools, read_conversation
from gemma4_ft.read.dialects.speech import Speech
from gemma4_ft.validate.conversation import check_conversation

OVERLONG = Code("overlong-step", "error", "Raise --max-length, shorten the record, or pass --overlong drop.")
OVERLONG_DROPPED = Code("overlong-dropped", "warning", "Raise --max-length to keep such steps.")
NOTHING_TO_TRAIN = Code("nothing-to-train", "warning", "Check its weights and --train-on, or remove the record.")

THINKING = "conversations with thinking on"
"""The name of a count, by which a run remembers whether it thinks."""

_FIRST_COMPARED, _THEN_EVERY = 8, 2048
_IDS_SPANS, _IDS_CHARACTERS = 8, 200  # of one record


@dataclass(slots=True)
class Prepared:
    """A conversation with the options applied, and the steps that are kept of it."""

    conversation: Conversation
    style: Style
    steps: list[MarkedStep] = field(default_factory=list)
    unopened: Conversation | None = None
    """If `conversation` has media that was opened: the same with the media as the record gives it."""
    as_read: Conversation | None = None
    """Before any option was applied or media opened."""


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
        self._ids_compared = 0
        self.authors = self.options.trained_authors
        self.template, self.tokenizer, self.max_length, self.empty_thought = None, None, 0, False
        tokenize = tokenize or self.options.max_length is not None
        self._opener = Opener(self.checkpoint, self.reading, self.options.image_tokens)
        self._opens_media = tokenize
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

    def __getstate__(self) -> dict[str, Any]:
        """A worker process starts with an empty cache."""
        return {name: value for name, value in vars(self).items() if name != "_encode_repeated"}

    def check(self, data: Json, notes: Notes) -> Prepared:
        """Read a decoded record and check it. Errors that let checking go on are in `notes`; others are raised."""
        literal = self.options.control_text == "literal"
        as_read = read_conversation(data, notes, self.reading, self._speech, literal=literal, tools=self.tools)
        conversation = adjust(as_read, self.options, self.tools, notes)
        check_conversation(conversation, self.options, notes)
        style = Style.of(conversation, self.options, self.empty_thought)
        if self._opens_media and has_media(conversation):
            return Prepared(self._opener.open(conversation, notes), style, unopened=conversation, as_read=as_read)
        return Prepared(conversation, style, as_read=as_read)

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
        kept = len(prepared.steps)
        self._count(prepared, kept, notes)
        if self.options.call_text == "both" and self.tokenizer:
            prepared.steps = in_both_contexts(prepared.steps, self._encode, self.max_length)
            if twice := len(prepared.steps) - kept:
                notes.counts["steps after text beside a call, trained in both contexts"] += twice

    def keys(self, prepared: Prepared, notes: Notes) -> Keys:
        """The hashes of a rendered conversation. Media counts by its content, wherever that can be read."""
        conversation = prepared.as_read
        assert conversation is not None
        if has_media(conversation):
            opened = prepared.conversation
            if prepared.unopened is None:
                opened = self._opener.open(opened, Notes(notes.file))
            items = iter(media_of(opened))
            conversation = map_media(conversation, lambda _: next(items))
        return keys_of(conversation, [step.number for step in prepared.steps], only_media=self._speech is not None)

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
        """Compare the first records with `tokenizers` and with the template, and some later ones with the template."""
        if self.template is not None and (number < _FIRST_COMPARED or number % _THEN_EVERY == 0):
            compare(self.template, prepared.conversation, prepared.style)
        if self.tokenizer is not None and prepared.steps and self._ids_compared < _FIRST_COMPARED:
            self._ids_compared += 1
            spans = [span for step in prepared.steps for span in step.spans if span.author is not Author.HEADER]
            self.tokenizer.compare(span.text[:_IDS_CHARACTERS] for span in spans[-_IDS_SPANS:])

    @cached_property
    def _encode_repeated(self) -> Callable[[str], bytes]:
        assert self.tokenizer is not None
        return lru_cache(1024)(self.tokenizer.encode)

    def _encode(self, span: Span) -> bytes:
        assert self.tokenizer is not None
        if span.media is not None and isinstance(span.media, Item):
            return self._encode_repeated(span.media.marked)
        if span.author in (Author.HEADER, Author.SYSTEM) or len(span.text) == 1:
            return self._encode_repeated(span.text)
        return self.tokenizer.encode(span.text)
