"""What tells content from bookkeeping: the name of a key, or else its value."""

import re
from collections.abc import Iterator
from functools import lru_cache

from gemma4_ft.conversation import Json
from gemma4_ft.read.columns import ROLE_KEYS, fold
from gemma4_ft.read.values import embedded

_BOOKKEEPING = re.compile(
    r"""(.*_)?(
        id|ids|uuid|guid|idx|index|hash|slug|time|timestamp|date|datetime|at|url|urls|uri|link|path|file|filename
        |version|count|tokens|usage|score|scores|license|licence|meta|metadata|lang|language|locale|category|categories
        |tag|tags|keywords|dataset|split|subset|domain|model|provider|signature|logprobs|fingerprint|email|agent
    )|source|data_source|source_name|origin|author|annotator|created|updated|modified|type|topic|subject|difficulty
    |citation|citations|annotations|cache_control|provider_options|safety_ratings|cwd|git_branch""",
    re.VERBOSE,
)
_WORD = re.compile(r"[^\W\d_]{2,}")
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")  # Thai, Chinese and such
_CODE = re.compile(r"\A[^/]{0,200}?\w\(.{0,200}\)|\n")  # an expression, or several lines
_TIME_OF_DAY = re.compile(r"\d:\d\d:\d\d")
_ABBREVIATED = re.compile(r"\b([A-Z]|Inc|Ltd|Co|Corp|Jr|Sr|etc|al)\.$")
_SENTENCE_ENDS = tuple(".!?:\u3002\uff01\uff1f\u061f\u0964")
_MOST_TAG_WORDS, _MOST_TAG_SIGNS, _MOST_DEPTH = 3, 9, 6

CALL_NAME_KEYS = ("name", "tool_name", "function_name", "tool", "function", "action", "api_name", "recipient_name")
ARGUMENT_KEYS = (
    *("arguments", "args", "parameters", "params", "input", "inputs", "kwargs"),
    *("tool_input", "action_input", "tool_arguments", "tool_args", "function_arguments"),
)


@lru_cache(maxsize=4096)
def names_bookkeeping(name: str) -> bool:
    if name == "agent" or name.endswith("_subject"):  # `user_agent` is a browser, but `agent` may be who answers.
        return False
    return _BOOKKEEPING.fullmatch(name) is not None


def is_prose(text: str) -> bool:
    """A sentence or more, as opposed to an id, a time or a short tag."""
    text = text.strip()[:400]
    ends_sentence = text.endswith(_SENTENCE_ENDS)
    if not text.isascii() and (signs := len(_UNSPACED.findall(text))):
        return ends_sentence or signs > _MOST_TAG_SIGNS
    if not ends_sentence and text.count(" ") < _MOST_TAG_WORDS and "\n" not in text:
        return False
    if " " not in text and "\n" not in text:
        return ends_sentence and text[:-1].isalpha() and not _ABBREVIATED.search(text)
    words = [word for word in text.split() if _WORD.search(word)]
    if ends_sentence and words and not _ABBREVIATED.search(text):
        return True
    if _TIME_OF_DAY.search(text) and len(text) < 64 and not any(word.islower() for word in words):
        return False
    return len(words) > _MOST_TAG_WORDS or len(text.split()) > 2 * _MOST_TAG_WORDS


def could_be_content(value: Json, depth: int = 0) -> bool:
    """Whether a value holds prose or code, or something shaped like a call, a message, options or a table."""
    if isinstance(value, str):
        structure = embedded(value)
        if structure is value:
            return is_prose(value) or (("(" in value or "\n" in value) and _CODE.search(value.strip()) is not None)
        return could_be_content(structure, depth + 1)
    if depth > _MOST_DEPTH:
        return False
    if isinstance(value, list):
        return any(could_be_content(item, depth + 1) for item in value)
    if not isinstance(value, dict):
        return False
    names = {fold(key): item for key, item in value.items() if item is not None}
    if not names.keys().isdisjoint(CALL_NAME_KEYS) and not names.keys().isdisjoint(ARGUMENT_KEYS):
        return True
    if any(isinstance(names.get(key), list) and names[key] for key in ("choices", "options", "rows")):
        return True
    if not names.keys().isdisjoint(ROLE_KEYS) and "content" in names:
        return True
    return any(could_be_content(item, depth + 1) for name, item in names.items() if not names_bookkeeping(name))


def texts_in(value: Json) -> Iterator[str]:
    """The text of a value, without the roles, types and ids of the objects that it is wrapped in."""
    if isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if fold(key) not in ROLE_KEYS and not names_bookkeeping(fold(key)):
                yield from texts_in(item)
    elif value is not None and (text := str(value).strip()):
        yield text
