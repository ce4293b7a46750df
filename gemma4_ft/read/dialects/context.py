"""The columns that belong to the question: an input, a context, a list of passages."""

import re

from gemma4_ft.conversation import Json
from gemma4_ft.read.columns import NAMES, folded, is_filled
from gemma4_ft.read.draft import Draft
from gemma4_ft.read.fields import Columns
from gemma4_ft.read.prose import texts_in
from gemma4_ft.read.values import as_text, embedded

SPEAKER_NAMES = ("user", "human")  # As often as the question, these hold who asked it.
CONTEXT_NAMES = frozenset({*NAMES["prompt"], *NAMES["context"], "text"}).difference(SPEAKER_NAMES)
_IDENTIFIER = re.compile(r"[\w/:-]*[\d_/][\w/:.-]*|[\w-]+\.\w{2,4}", re.ASCII)


def read_context(record: Columns, draft: Draft) -> None:
    """Alpaca's input and Dolly's context follow the question, and then any other such column in the data's order."""
    names = [name for name in record if name in CONTEXT_NAMES and is_filled(record[name])]
    names.sort(key=lambda name: (name != "input", name != "context"))
    turn = draft.turn("user")
    for name in names:
        value = record[name]
        if record.is_request and not isinstance(value, str):
            continue  # a setting, such as the `text` of OpenAI's Responses
        if name not in ("input", "context", "question", "query") and _is_tag(value):
            continue  # such as the number or the file name of a document
        if name == "text" and isinstance(value, str) and turn.text.strip() in value:
            continue  # The whole example once more, formatted. The ledger makes sure.
        more = [passage for passage in _passages(value, name) if passage.strip()]
        if more and (name == "input" or not all(passage in turn.text for passage in more)):
            record.use(name, "context")
            turn.parts += more
        else:
            record.use(name, "repeats" if more else "context")


def _is_tag(value: Json) -> bool:
    if not isinstance(value, str):
        return not isinstance(value, list | dict)
    return _IDENTIFIER.fullmatch(value) is not None


def _passages(value: Json, name: str) -> list[str]:
    """A list of passages gives a line each, with its title before it. Any other structure is written as JSON."""
    if name in ("input", "inputs"):
        return [as_text(value)]
    items = embedded(value) if name.endswith("s") else value
    if not isinstance(items, list):
        return [as_text(value)]
    is_passage = [isinstance(item, str) or folded(item).keys() & {"text", "content", "page_content"} for item in items]
    return list(texts_in([_text_fields(item) for item in items])) if all(is_passage) else [as_text(value)]


def _text_fields(passage: Json) -> Json:
    if not isinstance(passage, dict):
        return passage
    fields = folded(passage)
    return {"title": fields.pop("title", None)} | {key: item for key, item in fields.items() if isinstance(item, str)}
