"""The declarations in `<tools>` and the results in `<tool_response>` that Hermes and Qwen write into the text."""

import json
import re
from collections.abc import Iterator

from gemma4_ft.conversation import Json
from gemma4_ft.read.draft import TEXT, Draft, Turn
from gemma4_ft.read.pairing import unwrap
from gemma4_ft.read.values import embedded

_TAG = r"</?tool(?:s|_call|_response)>"
_DECLARATIONS = re.compile(r"""<tools>\s*((?=\[\s*[{\]]|\{\s*["'])(?:(?!<tools>).)*?)</tools>""", re.DOTALL)
_EXAMPLE = re.compile(r"<tool_(call|response)>\s*[{\[<](?!/tool_)(?:(?!<tool_).)*?</tool_\1>", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[.!?] )|(?<=\n)")
_BOILERPLATE = re.compile(
    rf"{_TAG}|function.calling AI|may call one or more functions|values to plug into functions|available tools:\s*$"
    r"|available tools are not relevant|pydantic model|FunctionCall|^\s*(# Tools|Example:)\s*$",
    re.IGNORECASE,
)


def _blocks(text: str, tag: str) -> tuple[str, list[str]]:
    """The text outside the tags, and the text inside each pair."""
    outside, *pieces = text.split(f"<{tag}>")
    split = [piece.partition(f"</{tag}>") for piece in pieces]
    texts = [outside, *(after for _, _, after in split)]
    rest = "\n".join(text.strip() for text in texts if text.replace("\\n", "").strip())
    return rest, [inside.strip() for inside, _, _ in split]


def read_declarations(turn: Turn, draft: Draft) -> bool:
    """A column of tools, where there is one, holds the same declarations with fewer faults."""
    if (block := _DECLARATIONS.search(text := turn.text)) is None:
        return False
    draft.tools = draft.tools or list(_values(block[1]))
    text = _EXAMPLE.sub("", f"{text[: block.start()]}\n{text[block.end() :]}")
    kept = "".join(sentence for sentence in _SENTENCE_END.split(text) if not _BOILERPLATE.search(sentence))
    turn.parts = [re.sub(r"\n{3,}", "\n\n", kept).strip()]
    draft.notes.counts["tool prompts replaced by declarations"] += 1
    return True


def _values(text: str) -> Iterator[Json]:
    """One list, or one declaration after another. What does not parse is passed on, to be reported."""
    if not isinstance(whole := embedded(text), str):
        yield whole
        return
    while text := text.lstrip(", \r\n\t"):
        try:
            value, end = json.JSONDecoder().raw_decode(text)
        except ValueError:
            value = text.partition("\n")[0]
            end = len(value)
        yield value
        text = text[end:]


def read_results(turn: Turn, caller: Turn, draft: Draft) -> None:
    said, results = _blocks(turn.text, "tool_response")
    names = [drafted.call.name for drafted in caller.calls or ()]
    for result in results:
        value, key, name = unwrap(embedded(result), names)
        draft.result(value if key or name else result, key, name)
    draft.turns[-1].parts += [part for part in turn.parts if not isinstance(part, str)]
    if said:
        draft.say("user" if turn.role == "user" or draft.turns[-1].value is not TEXT else "tool", said)
