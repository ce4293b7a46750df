"""Declarations of every dialect, as `name`, `description` and `parameters`."""

from collections.abc import Iterator
from functools import lru_cache

import msgspec

from gemma4_ft.conversation import Json, Tool
from gemma4_ft.findings import Code, Notes, RecordStopped
from gemma4_ft.read.columns import first
from gemma4_ft.read.schema import Repair
from gemma4_ft.read.values import (
    NOT_JSON_VALUE,
    as_text,
    check_plain,
    describe,
    embedded,
    lone_surrogate,
    parse,
    plain_float,
    too_deep,
)

BAD_DECLARATION = Code("bad-declaration", "error", "Give each tool a name, and its parameters as JSON Schema.")
REPAIRED_SCHEMA = Code(
    "repaired-schema", "warning", "Serve the model with the repaired declaration: see --to messages."
)
HOSTED_TOOL = Code("hosted-tool", "warning", "Declare it as a function if the model should know of it.")

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_GROUP_KEYS = ("functionDeclarations", "function_declarations", "tools", "functions")
_GEMINI_HOSTED = ("google", "codeexecution", "urlcontext", "filesearch", "retrieval", "computeruse", "enterprise")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_MAX_CACHED_BYTES = 2**18

_encode = msgspec.json.Encoder(enc_hook=plain_float).encode


def read_tools(value: Json, notes: Notes) -> list[Tool]:
    """Equal declarations are repaired once and then shared between records, so do not change them in place."""
    return read_padded_tools(value, notes)[0]


def read_padded_tools(value: Json, notes: Notes) -> tuple[list[Tool], bool]:
    """The tools, and whether a table had padded them with nulls."""
    try:
        encoded = _encode(value)
        tools, faults, padded = (_read if len(encoded) < _MAX_CACHED_BYTES else _read.__wrapped__)(encoded)
    except UnicodeEncodeError as error:
        raise lone_surrogate(error) from None
    except RecursionError:
        raise too_deep() from None
    except TypeError as error:
        raise RecordStopped(NOT_JSON_VALUE, f"The declarations are not JSON: {error}.") from None
    for code, message in faults:
        notes.add(code, message)
    return list(tools), padded


@lru_cache(maxsize=256)
def _read(encoded: bytes) -> tuple[list[Tool], list[tuple[Code, str]], bool]:
    tools: list[Tool] = []
    faults: list[tuple[Code, str]] = []
    padded = False
    for declaration in _declarations(msgspec.json.decode(encoded), faults):
        repair = Repair()
        tools.append(tool := _tool(declaration, repair, faults))
        padded |= repair.padded
        if repair.changes:
            changes = "; ".join(list(dict.fromkeys(repair.changes))[:4])
            faults.append((REPAIRED_SCHEMA, f"The parameters of {tool['name']} are not JSON Schema: {changes}."))
    check_plain(tools)
    _encode(tools)  # A string that held JSON may have spelled a lone surrogate.
    return tools, faults, padded


def _declarations(value: Json, faults: list[tuple[Code, str]]) -> Iterator[dict[str, Json]]:
    """The functions inside whatever wraps them."""
    if isinstance(value, str):
        try:
            value = parse(value) if value.strip() else None
        except ValueError as error:
            faults.append((BAD_DECLARATION, f"The tools are {value!r:.60}, which is not JSON ({error})."))
            return
    if isinstance(value, list):
        for item in value:
            yield from _declarations(item, faults)
    elif isinstance(value, dict):
        if len(value) == 2 and value.get("type") == "function" and value.get("function"):
            yield from _declarations(value["function"], faults)
        elif inner := first(value, ("function", "custom", "toolSpec", "result")):
            yield from _declarations({**value, **inner, "function": None} if _is_beside(value) else inner, faults)
        elif "cachePoint" in value:  # Bedrock lists these among the tools.
            return
        elif _is_keyed_by_name(value):
            yield from ({"name": name, **tool} for name, tool in value.items())
        elif groups := [value[key] for key in _GROUP_KEYS if key in value and isinstance(value[key], list)]:
            yield from _declarations(groups, faults)
        elif isinstance(value.get("name"), str) and value["name"].strip() and _is_function(value):
            yield value
        elif hosted := _hosted(value):
            faults.append((HOSTED_TOOL, f"The vendor's own tool {hosted} has no schema here, so it is not declared."))
        elif value:
            faults.append((BAD_DECLARATION, f"A declaration has no name: it is {describe(value)}."))
    elif value is not None:
        faults.append((BAD_DECLARATION, f"A declaration is {describe(value)}, not an object."))


def _is_keyed_by_name(value: dict[str, Json]) -> bool:
    """Vercel's SDK keeps tools in an object, each under its name."""
    return bool(value) and all(
        isinstance(tool, dict) and "name" not in tool and not tool.keys().isdisjoint(_SCHEMA_KEYS)
        for tool in value.values()
    )


def _is_beside(wrapper: dict[str, Json]) -> bool:
    """Whether fields of the function have slipped out into its wrapper."""
    return isinstance(wrapper.get("function"), dict) and bool(first(wrapper, ("required", "parameters", "description")))


def _is_function(value: dict[str, Json]) -> bool:
    return value.get("type") in (None, "function", "custom") or any(value.get(key) for key in _SCHEMA_KEYS)


def _hosted(value: dict[str, Json]) -> str | None:
    if isinstance(kind := value.get("type"), str):
        return None if kind in ("function", "object") else kind
    keys = (key for key, setting in value.items() if setting is not None)
    return next((key for key in keys if key.lower().replace("_", "").startswith(_GEMINI_HOSTED)), None)


def _tool(declaration: dict[str, Json], repair: Repair, faults: list[tuple[Code, str]]) -> Tool:
    tool: Tool = {"name": declaration["name"]}
    if (description := declaration.get("description")) is not None:
        tool["description"] = as_text(description)
    given = embedded(first(declaration, (*_SCHEMA_KEYS, "parameter_definitions", "arguments")))
    if given is None and (declaration.get("type") == "custom" or declaration.get("format")):
        given = _FREE_TEXT
    if isinstance(given, dict) and list(given) == ["json"] and "inputSchema" in declaration:  # Bedrock
        given = given["json"]
    if isinstance(given, dict) or (isinstance(given, list) and all(isinstance(p, dict) and "name" in p for p in given)):
        tool["parameters"] = repair.parameters(given, declaration.get("required"))
    elif given is not None:
        faults.append((BAD_DECLARATION, f"The parameters of {tool['name']} are {describe(given)}, not a schema."))
    if isinstance(response := declaration.get("response"), dict):
        tool["response"] = repair.schema(response)
    return tool
