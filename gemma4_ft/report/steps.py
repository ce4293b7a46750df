"""Steps as blocks of safe text, which the terminal and the page then only have to colour."""

import re
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from gemma4_ft.encode.masks import ID_BYTES
from gemma4_ft.encode.media import Item
from gemma4_ft.format.control import MARKS, SPELLED, SPELLINGS
from gemma4_ft.format.render import Span
from gemma4_ft.pipeline.inspection import RecordView
from gemma4_ft.report.text import plural, printable

STATUS_NOTES = {
    "rejected": "This record has errors, so it is not trained.",
    "dropped": "This record is dropped.",
    "filtered": "This record is left out by --where.",
}
_REPEATED = 80
_SPECIAL = re.compile(f"([{MARKS}]|{SPELLED.pattern})")


class Piece(NamedTuple):
    """`spelled` is text that looks like a token; `note` is ours, and no part of what the model sees.

    The text of an `image` or `audio` is a data URL.
    """

    kind: Literal["text", "token", "spelled", "note", "image", "audio"]
    text: str


class Block(NamedTuple):
    """A run of masked text, whose `role` is empty, or of one author's trained text."""

    trained: bool
    role: str
    pieces: list[Piece]


class ShownStep(NamedTuple):
    title: str
    blocks: list[Block]


def shown_steps(
    view: RecordView,
    full: bool = False,
    longest_span: int | None = None,
    preview: Callable[[Item], list[Piece]] = lambda item: [],
) -> Iterator[ShownStep]:
    """Unless `full`, what a step shares with the one before is a note, so that the view is linear in size."""
    spans: list[Span] = []
    for number, step in enumerate(view.steps, 1):
        spans[step.shared :] = step.spans
        start = 0 if full else step.shared
        if start and len(spans[start - 1].text) < _REPEATED:  # to show where the step branches off
            start -= 1
        flagged = zip(spans[start:], [False] * (step.shared - start) + step.trained, strict=True)
        blocks = [
            Block(
                bool(role),
                "" if view.tokenised else role,
                [p for span, _ in run for p in _pieces(span, longest_span, preview)],
            )
            for role, run in groupby(flagged, lambda pair: pair[0].author.name.lower() if pair[1] else "")
        ]
        if start:
            if blocks[0].trained:
                blocks.insert(0, Block(False, "", []))
            blocks[0].pieces.insert(0, Piece("note", f"[… as in step {number - 1} …]"))
        title = "Tokenised row" if view.tokenised else f"Step {number} of {len(view.steps)}"
        if step.size.length:
            trained = sum(len(ids) // ID_BYTES for ids, flag in zip(step.ids, step.trained, strict=True) if flag)
            title += f": {plural(step.size.length, 'token')}, {trained:,} trained"
        yield ShownStep(title, blocks)


def _pieces(span: Span, longest: int | None, preview: Callable[[Item], list[Piece]]) -> list[Piece]:
    if isinstance(item := span.media, Item):
        name = f" {Path(item.source).name}" if isinstance(item.source, str) else ""
        note = Piece("note", printable(f"[{item.kind}{name}: {plural(item.length, 'token')}]"))
        return [*_split(item.marked[0]), *preview(item), note, *_split(item.marked[-1])]
    if span.media is not None:
        return [Piece("note", f"[{span.media.kind}]")]
    if longest is not None and len(span.text) > longest:
        gap = Piece("note", f"[… {len(span.text) - longest // 2 * 2:,} characters not shown …]")
        return [*_split(span.text[: longest // 2]), gap, *_split(span.text[-(longest // 2) :])]
    return list(_split(span.text))


def _split(marked: str) -> Iterator[Piece]:
    for number, part in enumerate(_SPECIAL.split(marked)):
        if part in SPELLINGS:
            yield Piece("token", SPELLINGS[part])
        elif part:
            yield Piece("spelled", part) if number % 2 else Piece("text", printable(part))
