"""Which steps are kept, and which of their spans are trained."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gemma4_ft.conversation import Conversation
from gemma4_ft.format.control import spell
from gemma4_ft.format.options import Author
from gemma4_ft.format.render import Span, Step, reopening

ID_BYTES = 4
"""Ids travel as the bytes of an int32 array, which join and hash faster than lists."""

_INPUT = frozenset({Author.SYSTEM, Author.USER, Author.RESULT})


class StepSize(NamedTuple):
    """In tokens. A step begins with the first `shared` tokens of the step before, and the tree stores the rest."""

    shared: int
    prompt: int
    length: int
    weight: float = 1.0
    """What each of its trained tokens counts for in the loss."""


@dataclass(slots=True)
class MarkedStep:
    """A kept step. `spans` follow the first `shared` spans of the kept step before; `trained` has a flag for each."""

    shared: int
    spans: list[Span]
    trained: list[bool]
    completion_spans: int
    ids: list[bytes] = field(default_factory=list)
    size: StepSize = field(default=StepSize(0, 0, 0))
    number: int = 0
    """Its place among the conversation's model messages, from 0."""


def mark_steps(
    conversation: Conversation,
    steps: Iterable[Step],
    authors: frozenset[Author],
    encode: Callable[[Span], bytes] | None = None,
    keep: Callable[[int], bool] = lambda length: True,
) -> Iterator[MarkedStep]:
    """Decide which spans are trained, and tokenise them if `encode` is given.

    Steps that are switched off, or whose length `keep` refuses, are left out. A span of input is trained in the first
    kept step that holds it.
    """
    spans: list[Span] = []
    ids: list[bytes] = []
    ends = [0]
    shared, unseen = 0, -1
    inputs = authors & _INPUT
    for number, step in enumerate(steps):
        shared = min(shared, step.shared)
        spans[step.shared :] = new = step.context + step.completion
        if encode:
            ids[step.shared :] = encoded = [encode(span) for span in new]
            del ends[step.shared + 1 :]
            for piece in encoded:
                ends.append(ends[-1] + len(piece) // ID_BYTES)
        if not (conversation.messages[step.message].trained and keep(ends[-1])):
            continue
        prompt = len(spans) - len(step.completion)
        trained = [
            span.author in inputs
            and span.message >= unseen
            and (span.message < 0 or conversation.messages[span.message].trained or span.author is Author.RESULT)
            for span in spans[shared:prompt]
        ]
        trained += [span.author in authors for span in step.completion]
        marked = MarkedStep(shared, spans[shared:], trained, len(step.completion), number=number)
        if encode:
            marked.ids, marked.size = ids[shared:], StepSize(ends[shared], ends[prompt], ends[-1])
        yield marked
        shared, unseen = len(spans), step.message


def in_both_contexts(steps: list[MarkedStep], encode: Callable[[Span], bytes], max_length: int) -> list[MarkedStep]:
    """Each step that llama.cpp prompts otherwise than the template stands twice, at half weight, the template's last.

    Both have the same `shared`, so input that is trained also adds up to a weight of 1.
    """
    both = []
    for step in steps:
        at = len(step.spans) - step.completion_spans
        if opening := reopening(step.spans[:at]):
            ids = encode(opening)
            shared, prompt, length, _ = step.size
            added = len(ids) // ID_BYTES
            if length + added <= max_length:
                reopened = replace(
                    step,
                    spans=[*step.spans[:at], opening, *step.spans[at:]],
                    trained=[*step.trained[:at], False, *step.trained[at:]],
                    ids=[*step.ids[:at], ids, *step.ids[at:]],
                    size=StepSize(shared, prompt + added, length + added, weight=0.5),
                )
                both += [reopened, replace(step, size=StepSize(shared, prompt, length, weight=0.5))]
                continue
        both.append(step)
    return both


def step_texts(steps: Iterable[MarkedStep]) -> Iterator[tuple[str, str]]:
    """The whole prompt and the completion of each step, as a template would write them."""
    texts: list[str] = []
    for step in steps:
        texts[step.shared :] = [spell(span.text) for span in step.spans]
        yield "".join(texts[: -step.completion_spans]), "".join(texts[-step.completion_spans :])
