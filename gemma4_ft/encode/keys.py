"""Hashes that name a conversation and its steps by what the data says, whatever the model and the format options.

They decide what is held out, and tell a step that was trained. Runs and converted data store them, so what goes into
a hash, and how, must never change.
"""

from typing import NamedTuple

from msgspec.json import Encoder
from xxhash import xxh3_64_intdigest

from gemma4_ft.conversation import Conversation, Json, Media, Model, System
from gemma4_ft.encode.media import Item

DEFAULT_SEED = 42
"""Of a split or a sample. It is that of `TrainingArguments`, so `convert --split` holds out what a recipe would."""

_encode = Encoder(order="sorted").encode


class StepKey(NamedTuple):
    """`key` covers the history and what the model wrote. Logs drop thoughts from the history, so those stand apart."""

    key: int
    thought: int
    """0 if there is none."""


class Keys(NamedTuple):
    openings: list[int]
    """The first covers the input up to the first step. Each further one reaches over the next user turn, and the last
    over the step that answers all that input."""
    steps: list[StepKey]
    """Of the steps that are trained, in the order of the tree."""
    last_step: int
    """The key of the conversation's last step, trained or not. A record that holds this step continues this one."""
    content: int
    """Equal only for exact repeats."""


def keys_of(conversation: Conversation, trained: list[int], only_media: bool = False) -> Keys:
    """`trained` numbers the model messages whose keys are wanted, from 0.

    With `only_media`, the text of the input is left out of the openings: the speech prompts come from an option.
    """
    history, opening, answered = _hash(conversation.tools), 0, 0
    openings: list[int] = []
    steps: list[StepKey] = []
    rest: list[Json] = []
    for message in conversation.messages:
        rest.append(message.trained)
        if not isinstance(message, Model):
            parts = [_part(part) for part in ((message.text,) if isinstance(message, System) else message.parts)]
            history = _hash([isinstance(message, System), parts], history)
            opening = _hash([part for part in parts if not (only_media and isinstance(part, str))], opening)
            continue
        written = _encode([message.text.strip(), [(call.name, call.arguments) for call in message.calls]])
        history = xxh3_64_intdigest(written, seed=history)
        if opening not in openings[-1:]:
            openings.append(opening)
            answered = xxh3_64_intdigest(written, seed=opening)
        thought = message.thought.strip()
        steps.append(StepKey(history, _hash(thought) if thought else 0))
        rest += [steps[-1].thought, message.summary]
        for result in message.results:
            history = _hash([result.name, result.value, [_part(media) for media in result.media]], history)
    openings.append(answered)
    return Keys(openings, [steps[number] for number in trained], steps[-1].key, _hash(rest, history))


def _part(part: str | Media) -> Json:
    if isinstance(part, str):
        return part.strip()
    return [part.kind, part.digest if isinstance(part, Item) else part.source]


def _hash(value: Json, before: int = 0) -> int:
    return xxh3_64_intdigest(_encode(value), seed=before)
