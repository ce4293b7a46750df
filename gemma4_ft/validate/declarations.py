"""What the template and the servers make of a declaration. The walk follows `format.structures`."""

from functools import lru_cache
from operator import is_

from msgspec.json import decode, encode

from gemma4_ft.conversation import Json, Tool
from gemma4_ft.findings import Code, Notes
from gemma4_ft.format.structures import SCHEMA_KEYWORDS
from gemma4_ft.validate.places import Fault, child, listed, short, strings
from gemma4_ft.validate.text import input_faults, is_suspect

SCHEMA_PART_LOST = Code(
    "schema-part-lost", "warning", "Give each parameter one plain type and say the rest in its description, as served."
)
DUPLICATE_TOOL = Code("duplicate-tool", "warning", "Declare each tool once, under a name of its own.")
UNPARSABLE_NAME = Code("unparsable-name", "warning", "Use letters, digits, _, - and . in the names of tools.")
UNPARSABLE_KEY = Code("unparsable-key", "warning", "Use letters, digits and _ in keys.")
KEYWORD_PARAMETER = Code("keyword-parameter", "warning", "Rename it if the model is to run in Ollama.")
OLLAMA_DIFFERS = Code("ollama-differs", "warning", "For Ollama, use lower-case keys and 1 for 1.0; else ignore this.")

_BOOKKEEPING = frozenset({"title", "$schema", "$id", "$comment", "strict"})
_NAME_PUNCTUATION = str.maketrans("", "", "-.")


def check_declarations(tools: list[Tool], notes: Notes) -> None:
    for code, message in _faults_of_list(encode_tools(tools)):
        notes.add(code, message)


class _ToolEncoder:
    """The reader shares equal declarations between records, so those of the last record are often the very same."""

    def __init__(self) -> None:
        self.last: tuple[list[Tool], bytes] = [], b"[]"

    def __call__(self, tools: list[Tool]) -> bytes:
        earlier, encoded = self.last
        if len(tools) != len(earlier) or not all(map(is_, tools, earlier)):
            encoded = encode(tools)
            self.last = list(tools), encoded
        return encoded


encode_tools = _ToolEncoder()


def is_parsable_name(name: str) -> bool:
    return bool(name) and f"_{name.translate(_NAME_PUNCTUATION)}".isidentifier()


def sorts_differently_with_case(keys: dict[str, Json]) -> bool:
    return not "".join(keys).islower() and sorted(keys) != sorted(keys, key=str.lower)


@lru_cache(256)
def _faults_of_list(json: bytes) -> list[Fault]:
    faults, names = [], set()
    for tool in decode(json):
        faults += _faults_of_tool(encode(tool))
        if (name := tool["name"]) in names:
            faults.append((DUPLICATE_TOOL, f"{short(name)!r} is declared twice, so a call of it is ambiguous."))
        names.add(name)
    return faults


@lru_cache(1024)
def _faults_of_tool(json: bytes) -> list[Fault]:
    tool = decode(json)
    name, walk = repr(short(tool["name"])), _Walk(tool)
    faults = list(input_faults(f"The declaration of {name}", "\n".join(strings(tool)))) if is_suspect(json) else []
    if not is_parsable_name(tool["name"]):
        faults.append((UNPARSABLE_NAME, f"Names are not quoted, so servers may not recognise a call of {name}."))
    for code, paths, message in (
        (SCHEMA_PART_LOST, walk.lost, "The template loses {paths} of {name}, so the model never sees it."),
        (
            UNPARSABLE_KEY,
            walk.unparsable,
            "{name} declares {paths}. Keys are not quoted, so servers may drop its calls.",
        ),
        (KEYWORD_PARAMETER, walk.keywords, "{name} declares {paths}, which Ollama takes for a keyword and leaves out."),
        (OLLAMA_DIFFERS, walk.reordered, "Ollama sorts {paths} of {name} with case, so its prompt has another order."),
    ):
        if paths:
            faults.append((code, message.format(name=name, paths=listed(paths))))
    return faults


class _Walk:
    """Collects JSON paths. References are reported and never followed, so the walk is linear."""

    def __init__(self, tool: Tool) -> None:
        self.lost: list[str] = []
        self.unparsable: list[str] = []
        self.keywords: list[str] = []
        self.reordered: list[str] = []
        if isinstance(parameters := tool.get("parameters"), dict):
            self._keep(parameters, "parameters", {"type", "properties", "required", "description"})
            self._properties(parameters.get("properties"), "parameters.properties")
        if isinstance(response := tool.get("response"), dict):
            self._keep(
                response, "response", {"description", "type"} if _type(response) == "object" else {"description"}
            )

    def _keep(self, schema: dict[str, Json], path: str, kept: set[str]) -> None:
        for key, value in schema.items():
            if key in kept:
                if key == "type" and isinstance(value, list):
                    self.lost.append(f"{path}.type (a list of types)")
            elif not (
                key in _BOOKKEEPING or value is None or (key == "additionalProperties" and value in (True, False))
            ):
                self.lost.append(child(path, key))

    def _properties(self, properties: Json, path: str) -> None:
        if not isinstance(properties, dict):
            return
        if sorts_differently_with_case(properties):
            self.reordered.append(path)
        for name, schema in properties.items():
            here = child(path, name)
            if name in SCHEMA_KEYWORDS:
                self.keywords.append(here)
            elif not name.isidentifier():
                self.unparsable.append(here)
            if isinstance(schema, dict):
                self._property(schema, here)

    def _property(self, schema: dict[str, Json], path: str) -> None:
        kind, kept = _type(schema), {"type", "description", "nullable"}
        if kind == "string":
            kept.add("enum")
        elif kind == "array" and isinstance(items := schema.get("items"), dict):
            # The template prints all that `items` holds, but nothing that a reference points to.
            kept.add("items")
            if "$ref" in items:
                self.lost.append(f"{path}.items.$ref")
            self._properties(items.get("properties"), f"{path}.items.properties")
        elif kind == "object":
            kept |= {"properties", "required"}
            if not isinstance(schema.get("properties"), dict):
                self.lost += [f"{child(path, key)} (shown as a field)" for key in schema if key not in SCHEMA_KEYWORDS]
                return
            self._properties(schema["properties"], f"{path}.properties")
        self._keep(schema, path, kept)


def _type(schema: dict[str, Json]) -> str:
    return str(schema.get("type", "")).lower()
