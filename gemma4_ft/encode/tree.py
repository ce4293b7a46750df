"""One conversation's steps as ids and loss marks, in space linear in the conversation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from gemma4_ft.encode.masks import ID_BYTES, MarkedStep, StepSize
from gemma4_ft.encode.media import Item, MediaRun
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.format.options import Author

MASKED = -100
_MARK = [bytes([author]) for author in Author]

Row = tuple[NDArray[np.int32], NDArray[np.int32], list[MediaRun]]
"""Flat ids, their labels, and their media."""


@dataclass(slots=True)
class Tree:
    """`ids` holds each step's own tokens in turn. `trained` has, for each, its `Author` if trained and else 0."""

    ids: NDArray[np.int32]
    trained: NDArray[np.uint8]
    steps: list[StepSize]
    media: list[MediaRun] = field(default_factory=list)
    """Where in `ids` each picture and sound lies."""

    def branches(self) -> Iterator[tuple[StepSize, slice]]:
        """Each step, and where its own tokens lie."""
        start = 0
        for step in self.steps:
            yield step, slice(start, start := start + step.length - step.shared)

    def trained_tokens(self) -> NDArray[np.int32]:
        """By author, each token counted with its step's weight."""
        weights = None
        if any(step.weight != 1 for step in self.steps):
            weights = np.repeat(
                [step.weight for step in self.steps], [step.length - step.shared for step in self.steps]
            )
        return np.bincount(self.trained, weights).astype(np.int32)

    def sequences(self) -> Iterator[tuple[StepSize, NDArray[np.int32], NDArray[np.uint8]]]:
        """Each step's whole ids, with the marks of the tokens that this step trains."""
        ids = self.ids[:0]
        for step, own in self.branches():
            ids = np.concatenate([ids[: step.shared], self.ids[own]])
            yield step, ids, np.concatenate([np.zeros(step.shared, np.uint8), self.trained[own]])

    def step_media(self) -> Iterator[list[MediaRun]]:
        """Each step's media, placed in its whole ids."""
        runs: list[MediaRun] = []
        for step, own in self.branches():
            new = [(start - own.start, item) for start, item in self.media if own.start <= start < own.stop]
            runs = [run for run in runs if run.start < step.shared]
            runs += [MediaRun(step.shared + start, item) for start, item in new]
            yield runs

    def rows(self) -> Iterator[Row]:
        """Flat rows for other trainers. A step joins the latest row if that is its prefix."""
        ids, start = self.ids[:0], 0
        branches = list(self.branches())
        first, media = 0, list(self.step_media()) if self.media else None
        for number, (step, own) in enumerate(branches):
            if number + 1 < len(branches) and branches[number + 1][0].shared == step.length:
                continue
            shared, part = branches[first][0].shared, slice(start, own.stop)
            ids = np.concatenate([ids[:shared], self.ids[part]])
            if self.trained[part].any():
                labels = np.full(len(ids), MASKED, np.int32)
                np.copyto(labels[shared:], self.ids[part], where=self.trained[part] > 0)
                yield ids, labels, media[number] if media else []
            first, start = number + 1, own.stop


def build_tree(steps: list[MarkedStep]) -> Tree:
    marks = [
        _MARK[span.author if trained else 0] * (len(ids) // ID_BYTES)
        for step in steps
        for span, trained, ids in zip(step.spans, step.trained, step.ids, strict=True)
    ]
    ids = np.frombuffer(b"".join([ids for step in steps for ids in step.ids]), np.int32)
    return Tree(ids, np.frombuffer(b"".join(marks), np.uint8), [step.size for step in steps], _media_runs(steps))


def _media_runs(steps: list[MarkedStep]) -> list[MediaRun]:
    runs: list[MediaRun] = []
    if not [span for step in steps for span in step.spans if span.media]:
        return runs
    start = 0
    for step in steps:
        for span, ids in zip(step.spans, step.ids, strict=True):
            if isinstance(span.media, Item):
                runs.append(MediaRun(start + 1, span.media))
            elif span.media:
                raise Gemma4Error(f"An {span.media.kind} of the record could not be opened. `validate` says why.")
            start += len(ids) // ID_BYTES
    return runs


def steps_of_row(row: Row) -> Iterator[Row]:
    """A flat row cut back into one row for each run of labelled tokens."""
    ids, labels, runs = row
    start = 0
    ends = np.flatnonzero(np.diff((labels != MASKED).astype(np.int8), append=0) < 0) + 1
    for end in ends.tolist():
        own = labels[:end].copy()
        own[:start] = MASKED
        yield ids[:end], own, [run for run in runs if run.start < end]
        start = end


def tree_of_rows(rows: Iterable[Row]) -> Tree:
    """The tree of one conversation's flat rows. They do not say who wrote a token, so all count as answer."""
    previous, ids, trained, steps = np.zeros(0, np.int32), [], [], []
    previous_runs: list[MediaRun] = []
    media, stored = [], 0
    for row, labels, runs in rows:
        labelled = labels != MASKED
        prompt = int(labelled.argmax())
        other_media = (run.start - 1 for run, old in zip_longest(runs, previous_runs) if run and run != old)
        shared = common_length(previous, row[: min(prompt, next(other_media, prompt))])
        media += [MediaRun(stored + start - shared, item) for start, item in runs if start >= shared]
        ids.append(row[shared:])
        trained.append(labelled[shared:] * np.uint8(Author.ANSWER))
        steps.append(StepSize(shared, prompt, len(row)))
        previous, previous_runs, stored = row, runs, stored + len(row) - shared
    return Tree(np.concatenate(ids), np.concatenate(trained), steps, media)


def common_length(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
