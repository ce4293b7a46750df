"""Calls between tags or special tokens: Hermes, Qwen, Mistral, Llama, DeepSeek, Kimi, GLM, LFM, Granite and their kin.

They differ in their tags, but agree on what stands between them: JSON, a name and then JSON, a Python call, or one tag
for each argument. So one scanner reads them all, and it skips any tag whose name speaks of tools or calls.
"""

import ast
import json
import re
from collections.abc import Mapping
from itertools import islice

from gemma4_ft.conversation import Json, Tool
from gemma4_ft.read.draft import BAD_CALL, Draft
from gemma4_ft.read.markup.mentions import FOREIGN_MARKUP, outside_code, runs_in
from gemma4_ft.read.values import embedded

_WORDS = r"(?:[a-z]+:)?(?:start_|begin_)?(?:tool|function|api)[_▁ -]?(?:calls?|use|code)[\w▁]*"
_OPENER = (
    rf"<[|\uff5c]?(?:{_WORDS}|python_tag|python_start|start_action|action_start|use_mcp_tool)[|\uff5c]?>"
    r"|<(?:function=|(?:function|invoke|tool|tool_call|tool_use) name=\")([\w.-]+)\"?>"
    r"|\[TOOL_(?:CALLS?|REQUEST)\]|✿FUNCTION✿:?|\bfunctools(?=\[\{)|<tool>(?=\s*\{)"
)
OPENER = re.compile(_OPENER, re.IGNORECASE)
HERMES_OPENER = re.compile(r"<tool_call>()")
_TAG = re.compile(
    rf"{_OPENER}|<[|\uff5c]?/?(?:end_)?(?:{_WORDS}|tool▁sep|function|invoke|tool|python_end|end_action|action_end"
    r"|plugin|eom_id)[|\uff5c]?>|\[ARGS\]|\[CALL_ID\]\w+|\[(?:/|END_)TOOL_\w+\]|✿ARGS✿:?",
    re.IGNORECASE,
)
_GAP = re.compile(r"(?:[\s,;]|\\n|```(?:json|python)?)*")
_NAME = re.compile(r"(?:functions\.)?([\w.-]+)(?::\d+)?(?=\s*(?:[<\[{✿]|```))")
_PYTHON = re.compile(r"\[?\s*[\w.]+\(")
_ARGUMENT = re.compile(
    r"<parameter(?:=| name=\")([^>\"]+)\"?>\n?(.*?)\n?</parameter>"
    r"|<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    re.DOTALL,
)
RESULT = re.compile(
    r"\s*(?:<\|?(?:tool|function)_(?:response|results?|output)(?:_start)?\|?>|\[TOOL_RESULTS\]|<observation>|✿RESULT✿:?)"
    r"(.*?)(?:<[|/]+(?:tool|function)_(?:response|results?|output)(?:_end)?\|?>|\[/TOOL_RESULTS\]|</observation>"
    r"|✿RETURN✿:?|\Z)",
    re.DOTALL,
)
_MAX_PYTHON, _MOST_MENTIONS = 100_000, 50


def read_calls(text: str, draft: Draft, tools: Mapping[str, Tool], opener: re.Pattern[str]) -> str | None:
    """Read the text up to the end of its calls and their results, and return the rest. None if it has no call."""
    for tag in islice(outside_code(opener, text), _MOST_MENTIONS):
        scanner = _Scanner(text, tag.start(), tools)
        is_read = scanner.scan()
        rest = text[scanner.at :]
        if runs_in(tag) and (not is_read or (rest.strip() and not RESULT.match(rest))):
            if is_read or not scanner.met_structure:
                continue  # A sentence that shows the markup.
        elif not (is_read or scanner.met_structure or _TAG.search(text, tag.end())):
            continue
        draft.say("model", text[: tag.start()].strip())
        if not is_read:
            code = BAD_CALL if tag[0] == "<tool_call>" else FOREIGN_MARKUP
            draft.fault(code, f"has a call in {tag[0]} that cannot be read, near {text[scanner.at :][:60]!r}")
            draft.call("?", None)
            return ""
        if tag[0] == "<tool_call>" and "</tool_call>" not in text[tag.end() : scanner.at]:
            draft.fault(BAD_CALL, "opens <tool_call> and does not close it")
        draft.uses.append((tag[0].replace(tag[1], "NAME") if tag[1] else tag[0], "calls"))
        draft.calls(scanner.calls)
        while result := RESULT.match(rest):
            draft.result(result[1].strip())
            rest = rest[result.end() :]
        return rest.lstrip()
    return None


class _Scanner:
    """`named` is a call whose name has been met, and that waits for its arguments."""

    def __init__(self, text: str, at: int, tools: Mapping[str, Tool]) -> None:
        self.text, self.at, self.tools = text, at, tools
        self.calls: list[Json] = []
        self.named: dict[str, Json] | None = None
        self.met_structure = False

    def scan(self) -> bool:
        """Go on to the first thing that belongs to no call. Returns whether all up to there is whole calls."""
        is_closed = False
        while True:
            end_of_last = self.at
            self._take(_GAP)
            if self.at == len(self.text) or RESULT.match(self.text, self.at):
                break
            if tag := self._take(_TAG):
                is_closed = "/" in tag[0] or "end" in tag[0].lower()
                if tag[1]:
                    self._begin(tag[1])
            elif is_closed:
                self.at = end_of_last
                break
            elif not self._content():
                # A format without closers ends where its JSON does.
                return bool(self.calls) and self.named is None and not _TAG.search(self.text, self.at)
        is_bare_word = self.named is not None and not self.met_structure and self.named["name"] not in self.tools
        return bool(self.calls) and not is_bare_word

    def _content(self) -> bool:
        if self.named is not None and (argument := self._take(_ARGUMENT)):
            key, written = argument.group(1, 2) if argument[1] else argument.group(3, 4)
            self.named["arguments"][key] = _typed(written, self.tools.get(self.named["name"], {}), key)
            self.met_structure = True
        elif self.text.startswith(("{", "["), self.at) or _PYTHON.match(self.text, self.at):
            self.met_structure = True
            return self._structure()
        elif name := self._take(_NAME):
            if name[1] != "function":  # DeepSeek writes the type of a call before its name.
                self._begin(name[1])
        else:
            return False
        return True

    def _structure(self) -> bool:
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(self.text, self.at)
        except ValueError:
            closer = _TAG.search(self.text, self.at)
            end = closer.start() if closer else len(self.text)
            written = self.text[self.at : end].strip().removesuffix("\\n").removesuffix("```")
            value = python_calls(written, self.tools) or embedded(written)
            if isinstance(value, str):
                return False
        if self.named is not None and not self.named["arguments"]:
            self.named["arguments"] = value
        else:
            self.calls += value if isinstance(value, list) else [value]
        self.named, self.at = None, end
        return True

    def _begin(self, name: str) -> None:
        self.named = {"name": name, "arguments": {}}
        self.calls.append(self.named)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found


def properties_of(tool: Tool) -> dict[str, Json]:
    properties = tool.get("parameters", {}).get("properties")
    return properties if isinstance(properties, dict) else {}


def _typed(written: str, tool: Tool, key: str) -> Json:
    """Between tags a value is bare, so only the declaration tells the string `7` from the number."""
    schema = properties_of(tool).get(key)
    is_string = isinstance(schema, dict) and schema.get("type") == "string"
    values = embedded(f"[{written}]")
    return values[0] if not is_string and isinstance(values, list) and len(values) == 1 else written


def python_calls(text: str, tools: Mapping[str, Tool]) -> list[Json] | None:
    """Calls such as `[weather(city="Oslo")]`, whose arguments are literals. The text is parsed, and never run."""
    if len(text) > _MAX_PYTHON or not _PYTHON.match(text):
        return None
    try:
        statements = [statement.value for statement in ast.parse(text).body]  # type: ignore[attr-defined]
        nodes: list[Json] = [
            node for each in statements for node in (each.elts if isinstance(each, ast.List) else [each])
        ]
        return [_python_call(node, tools) for node in nodes]
    except (SyntaxError, ValueError, AttributeError, TypeError, MemoryError, RecursionError):
        return None


def _python_call(node: ast.Call, tools: Mapping[str, Tool]) -> dict[str, Json]:
    name = ast.unparse(node.func).removeprefix("default_api.").removesuffix(".call")
    if name == "print" and len(node.args) == 1 and isinstance(node.args[0], ast.Call):  # as Gemini and Gemma 3 write it
        return _python_call(node.args[0], tools)
    properties = properties_of(tools.get(name, {}))
    keys = list(properties)[: len(node.args)]
    if len(node.args) == 1 and isinstance(node.args[0], ast.Dict) and not node.keywords:
        whole = _literal(node.args[0])
        if not properties or whole.keys() <= properties.keys():  # It is all the arguments, and not the first.
            return {"name": name, "arguments": whole}
    given = [*zip(keys, node.args, strict=True), *((keyword.arg, keyword.value) for keyword in node.keywords)]
    return {"name": name, "arguments": {key: _literal(value) for key, value in given}}


def _literal(node: ast.expr) -> Json:
    if isinstance(node, ast.Name) and node.id in ("true", "false", "null"):
        return json.loads(node.id)
    return json.loads(json.dumps(ast.literal_eval(node)))
