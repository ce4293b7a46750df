import json

import pytest

from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.findings import Notes
from gemma4_ft.read import load_tools, read_tools

TEXT = {"type": "string"}


def parameters_of(given):
    notes = Notes()
    (tool,) = read_tools([{"name": "f", "parameters": given}], notes)
    return tool["parameters"], [finding.code for finding in notes.findings]


def of(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"properties": {"type": TEXT}},
        {"$ref": "#/$defs/a", "$defs": {"a": of(b=TEXT)}},
        of(a={"anyOf": [TEXT, {"type": "null"}], "default": None}, b={"type": ["string", "null"]}, c=True),
        of(type=TEXT, required=TEXT, properties=TEXT, items={"type": "array", "items": [TEXT]}),
        of(a={"enum": [1, None], "const": None}),
    ],
)
def test_valid_json_schema_is_left_untouched(schema):
    assert parameters_of(schema) == (schema, [])


@pytest.mark.parametrize(
    ("given", "repaired"),
    [
        ({"type": "dict", "properties": {"a": {"type": "float"}}}, of(a={"type": "number"})),
        ({"a": {"type": "str, optional"}}, of(a=TEXT)),
        ({"type": {"type": "str"}, "description": {"type": "str"}}, of(type=TEXT, description=TEXT)),
        ({"a": "int"}, of(a={"type": "integer"})),
        (of(a={"type": "List[Union[int, float]]"}), of(a={"type": "array", "items": {"type": "integer"}})),
        (of(a={"type": "Optional[bool]"}), of(a={"type": "boolean", "nullable": True})),
        (of(a={"type": "any"}), of(a=TEXT)),
        (of(a={**TEXT, "required": True}), of(a=TEXT) | {"required": ["a"]}),
        ([{"name": "a", "type": "string", "required": False}], of(a=TEXT)),
    ],
)
def test_what_is_not_json_schema_is_repaired_with_a_warning(given, repaired):
    assert parameters_of(given) == (repaired, ["repaired-schema"])


def test_a_repair_is_reported_for_every_record_that_needs_it():
    assert [parameters_of({"again": "str"})[1] for _ in range(2)] == [["repaired-schema"]] * 2


@pytest.mark.parametrize("tools", ["[{", [7], [{"description": "No name."}], [{"name": "f", "parameters": 3}]])
def test_a_broken_declaration_is_an_error(tools):
    read_tools(tools, notes := Notes())
    assert [finding.code for finding in notes.findings] == ["bad-declaration"]


@pytest.mark.parametrize(
    "write",
    [
        lambda tools: json.dumps([{"type": "function", "function": tool} for tool in tools], indent=1),
        lambda tools: "\n".join(map(json.dumps, tools)),
        lambda tools: json.dumps({"id": 1, "result": {"tools": tools}}).replace("parameters", "inputSchema"),
    ],
)
def test_a_tools_file_is_an_openai_or_mcp_list(tmp_path, write):
    tools = [{"name": name, "parameters": of(a=TEXT)} for name in "fg"]
    (path := tmp_path / "tools.json").write_text(write(tools))
    assert load_tools(path) == tools


def test_a_missing_or_broken_tools_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"tools\.json"):
        load_tools(path := tmp_path / "tools.json")
    path.write_text('{"name": "f"}\n{"name": }')
    with pytest.raises(Gemma4Error, match=r"tools\.json:2"):
        load_tools(path)
