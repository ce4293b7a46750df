"""Tools written into the text as Hermes and Qwen do, with `<tools>`, `<tool_call>` and `<tool_response>`."""

import json
import re
from collections.abc import Iterator

from gemma4_ft.conversation import Json
from gemma4_ft.read.draft import BAD_CALL, TEXT, Draft, Turn
from gemma4_ft.read.pairing import unwrap
from gemma4_ft.read.values import embedded

_TAG = r"</?tool(?:s|_call|_response)>"
_EXAMPLE = re.compile(r"<tool_(call|response)>\s*[{\[<](?!/tool_)(?:(?!<tool_).)*?</tool_\1>", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[.!?] )|(?<=\n)")
_BOILERPLATE = re.compile(
    rf"{_TAG}|function.calling AI|may call one or more functions|values to plug into functions|available tools:\s*$"
    r"|available tools are not relevant|pydantic model|FunctionCall|^\s*(# Tools|Example:)\s*$",
    re.IGNORECASE,
)
_XML_FUNCTION = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def read_tags(draft: Draft) -> None:
    """Rewrite the draft's turns, if the tags are markup and not merely something that the text talks about."""
    turns = draft.turns
    tagged = [turn for turn in turns if any(type(part) is str and "</tool" in part for part in turn.parts)]
    has_results = any(turn.role == "tool" for turn in turns)
    if not tagged or any(turn.calls for turn in turns):
        return
    declared = any(_read_declarations(turn, draft) for turn in tagged if turn.role == "system")
    if not (declared or has_results or any(_is_calling(turn, bool(draft.tools)) for turn in tagged)):
        return
    draft.turns = []
    for turn in turns:
        draft.number, draft.trained = turn.number, turn.trained
        text = _text(turn)
        if turn.role == "model" and "<tool_call>" in text:
            _calls(turn, text, draft)
        elif turn.role in ("tool", "user") and text.lstrip().startswith("<tool_response>"):
            _results(turn, text, draft)
        elif turn.parts != [""] or turn.role != "system":
            draft.turns.append(turn)


def _text(turn: Turn) -> str:
    return "\n".join(part for part in turn.parts if isinstance(part, str))


def _blocks(text: str, tag: str) -> tuple[str, list[str], bool]:
    """The text outside the tags, the text inside each pair, and whether every tag is closed."""
    outside, *pieces = text.split(f"<{tag}>")
    split = [piece.partition(f"</{tag}>") for piece in pieces]
    texts = [outside, *(after for _, _, after in split)]
    rest = "\n".join(text.strip() for text in texts if text.replace("\\n", "").strip())
    return rest, [inside.strip() for inside, _, _ in split], all(closer for _, closer, _ in split)


def _is_calling(turn: Turn, has_tools: bool) -> bool:
    text = _text(turn).rpartition("</think>")[2]
    if turn.role != "model" or not text.rstrip().endswith("</tool_call>"):
        return False
    calls = map(_call, _blocks(text, "tool_call")[1])
    return has_tools or any(isinstance(call, dict) and "name" in call for call in calls)


def _read_declarations(turn: Turn, draft: Draft) -> bool:
    text = _text(turn)
    for block in re.finditer(r"<tools>\s*([\[{](?:(?!<tools>).)*?)</tools>", text, re.DOTALL):
        draft.tools += [] if draft.tools else list(_values(block[1]))
        text = _EXAMPLE.sub("", f"{text[: block.start()]}\n{text[block.end() :]}")
        kept = "".join(sentence for sentence in _SENTENCE_END.split(text) if not _BOILERPLATE.search(sentence))
        turn.parts = [re.sub(r"\n{3,}", "\n\n", kept).strip()]
        draft.notes.counts["tool prompts replaced by declarations"] += 1
        return True
    return False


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


def _call(text: str) -> Json:
    """JSON, or the nested tags of the later Qwen models."""
    if function := _XML_FUNCTION.fullmatch(text):
        return {"name": function[1], "arguments": {key: _typed(v) for key, v in _XML_PARAMETER.findall(function[2])}}
    return embedded(text.removeprefix("\\n").removesuffix("\\n"))


def _typed(text: str) -> Json:
    value = embedded(f"[{text}]")
    return value[0] if isinstance(value, list) and len(value) == 1 else text


def _calls(turn: Turn, text: str, draft: Draft) -> None:
    thought, closer, text = text.partition("</think>") if "</think>" in text else ("", "", text)
    said, calls, closed = _blocks(text, "tool_call")
    turn.parts = [thought + closer + said]
    draft.turns.append(turn)
    if not closed:
        draft.fault(BAD_CALL, "opens <tool_call> and does not close it")
    for call in calls:
        draft.calls(_call(call))


def _results(turn: Turn, text: str, draft: Draft) -> None:
    said, results, _ = _blocks(text, "tool_response")
    for result in results:
        value, key, name = unwrap(embedded(result))
        draft.result(value if key or name else result, key, name)
    draft.turns[-1].parts += [part for part in turn.parts if not isinstance(part, str)]
    if said:
        draft.say("user" if turn.role == "user" or draft.turns[-1].value is not TEXT else "tool", said)
