"""Tools written into the text as Hermes and Qwen do, with `<tools>`, `<tool_call>` and `<tool_response>`."""

import json
import re
from collections.abc import Iterator

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Notes
from gemma4_ft.read.draft import BAD_CALL, TEXT, Draft, Turn
from gemma4_ft.read.pairing import unwrap
from gemma4_ft.read.tools import read_tools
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
_XML_FUNCTION = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"([^>]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)


def read_markup(draft: Draft) -> None:
    """Rewrite the draft's turns, if the tags are markup and not merely something that the text talks about."""
    turns = draft.turns
    if any(turn.calls for turn in turns):
        return
    declared = any(_read_declarations(turn, draft) for turn in turns if turn.role == "system")
    if not (declared or any(turn.role == "tool" or _is_calling(turn, bool(draft.tools)) for turn in turns)):
        return
    draft.turns = []
    for turn in turns:
        draft.number, draft.trained = turn.number, turn.trained
        if turn.role == "model" and "<tool_call>" in turn.text:
            _calls(turn, draft)
        elif turn.role in ("tool", "user") and turn.text.lstrip().startswith("<tool_response>"):
            _results(turn, draft)
        elif turn.role != "system" or turn.text:
            draft.turns.append(turn)


def _blocks(text: str, tag: str) -> tuple[str, list[str], bool]:
    """The text outside the tags, the text inside each pair, and whether every tag is closed."""
    outside, *pieces = text.split(f"<{tag}>")
    split = [piece.partition(f"</{tag}>") for piece in pieces]
    texts = [outside, *(after for _, _, after in split)]
    rest = "\n".join(text.strip() for text in texts if text.replace("\\n", "").strip())
    return rest, [inside.strip() for inside, _, _ in split], all(closer for _, closer, _ in split)


def _is_calling(turn: Turn, has_tools: bool) -> bool:
    text = turn.text.rpartition("</think>")[2]
    if turn.role != "model" or not text.rstrip().endswith("</tool_call>"):
        return False
    calls = (_XML_FUNCTION.fullmatch(block) or embedded(block) for block in _blocks(text, "tool_call")[1])
    return has_tools or any(not isinstance(call, str) for call in calls)


def _read_declarations(turn: Turn, draft: Draft) -> bool:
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


def _calls(turn: Turn, draft: Draft) -> None:
    thought, closer, text = turn.text.partition("</think>") if "</think>" in turn.text else ("", "", turn.text)
    said, calls, closed = _blocks(text, "tool_call")
    turn.parts = [thought + closer + said, *(part for part in turn.parts if not isinstance(part, str))]
    draft.turns.append(turn)
    if not closed:
        draft.fault(BAD_CALL, "opens <tool_call> and does not close it")
    for call in calls:
        if function := _XML_FUNCTION.fullmatch(call):
            draft.call(function[1], _xml_arguments(function[1], function[2], draft))
        else:
            draft.calls(call.removeprefix("\\n").removesuffix("\\n"))


def _xml_arguments(name: str, text: str, draft: Draft) -> dict[str, Json]:
    """The later Qwen models write values bare, so only the declaration tells the string `7` from the number."""
    tool = next((tool for tool in read_tools(draft.tools, Notes()) if tool["name"] == name), {})
    properties, arguments = tool.get("parameters", {}).get("properties", {}), {}
    for piece in text.split("<parameter=")[1:]:
        if (parameter := _XML_PARAMETER.fullmatch(piece)) is None:
            draft.fault(BAD_CALL, f"has a parameter that </parameter> does not close: {piece!r:.60}")
            break
        key, written = parameter.groups()
        is_string = isinstance(schema := properties.get(key), dict) and schema.get("type") == "string"
        values = embedded(f"[{written}]")
        arguments[key] = values[0] if not is_string and isinstance(values, list) and len(values) == 1 else written
    return arguments


def _results(turn: Turn, draft: Draft) -> None:
    said, results, _ = _blocks(turn.text, "tool_response")
    caller = next((earlier for earlier in reversed(draft.turns) if earlier.role != "tool"), turn)
    names = [drafted.call.name for drafted in caller.calls or ()]
    for result in results:
        value, key, name = unwrap(embedded(result), names)
        draft.result(value if key or name else result, key, name)
    draft.turns[-1].parts += [part for part in turn.parts if not isinstance(part, str)]
    if said:
        draft.say("user" if turn.role == "user" or draft.turns[-1].value is not TEXT else "tool", said)
