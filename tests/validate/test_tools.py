import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from jsonschema import Draft202012Validator

from gemma4_ft import parse_completion, render
from gemma4_ft.findings import Notes
from gemma4_ft.format.structures import write_declaration
from gemma4_ft.validate.arguments import plainly_fits
from gemma4_ft.validate.declarations import check_declarations
from tests.validate.records import chat, codes, episode, findings, tool


def message(record, code):
    return next(finding.message for finding in findings(record) if finding.code == code)


def test_a_list_of_types_is_flagged_and_not_rewritten():
    record = chat(tools=[tool({"probe": {"type": ["string", "null"]}})])
    assert "parameters.properties.probe.type" in message(record, "schema-part-lost")
    assert "['STRING', 'NULL']" in render(record, "tiny")[0].prompt


def test_each_lost_keyword_is_given_with_its_path():
    properties = {"a": {"anyOf": [{"type": "string"}]}, "b": {"type": "array", "items": {"$ref": "#/$defs/p"}}}
    lost = message(chat(tools=[tool(properties, **{"$defs": {"p": {"type": "string"}}})]), "schema-part-lost")
    for path in ("parameters.properties.a.anyOf", "parameters.properties.b.items.$ref", "parameters.$defs"):
        assert path in lost


@pytest.mark.parametrize("kind", ["string", "integer", "array", "object"])
@pytest.mark.parametrize("place", ["property", "items", "field of items"])
@pytest.mark.parametrize(
    "keyword",
    [{"enum": ["clay"]}, {"default": "clay"}, {"description": "clay"}, {"required": ["clay"]}, {"format": "clay"}],
)
def test_a_keyword_is_reported_as_lost_exactly_when_the_renderer_loses_it(kind, place, keyword):
    schema = {"type": kind, **keyword, **({"properties": {}} if kind == "object" else {})}
    if place != "property":
        items = schema if place == "items" else {"type": "object", "properties": {"field": schema}}
        schema = {"type": "array", "items": items}
    declared, notes = tool({"probe": schema}), Notes()
    check_declarations([declared], notes)
    assert bool(notes.findings) == ("clay" not in write_declaration(declared))


def test_bookkeeping_keywords_are_not_worth_a_warning():
    assert codes(episode(declared=tool({"probe": {"type": "string", "title": "P"}}, additionalProperties=False))) == []


@pytest.mark.parametrize("name", ["description", "type", "properties", "required", "nullable"])
def test_a_parameter_named_like_a_keyword_renders_and_warns_of_ollama(name):
    record = episode({name: "top"}, tool({name: {"type": "string"}}))
    assert codes(record) == ["keyword-parameter"] and "Ollama" in message(record, "keyword-parameter")
    assert f'properties:{{{name}:{{type:<|"|>STRING' in render(record, "tiny")[0].prompt


def test_keys_that_are_not_identifiers_are_flagged_at_any_depth():
    assert codes(chat(tools=[tool({"top probe": {"type": "string"}})])) == ["unparsable-key"]
    assert "'a b'" in message(episode({"probe": [{"a b": 1}]}, tool({"probe": {}})), "unparsable-key")


def test_hyphenated_names_and_braces_in_strings_round_trip_quietly():
    record = episode({"probe": "}{ a:{b}"}, name="read-kiln.v2")
    assert codes(record) == []
    [parsed] = parse_completion(render(record, "tiny")[0].completion).calls
    assert (parsed.name, parsed.arguments) == ("read-kiln.v2", {"probe": "}{ a:{b}"})


@pytest.mark.parametrize(
    ("record", "code"),
    [
        (episode(name="read kiln"), "unparsable-name"),
        (chat(tools=[tool(), tool({})]), "duplicate-tool"),
        (episode({"probe": 3}), "argument-mismatch"),
        (episode({}, tool(required=["probe"])), "argument-mismatch"),
        (episode({"probe": "top", "unit": "C"}), "undeclared-argument"),
        (episode({"probe": 1.0}, tool({"probe": {"type": "number"}})), "ollama-differs"),
        (chat(tools=[tool({"aB": {"type": "string"}, "aa": {"type": "string"}})]), "ollama-differs"),
    ],
)
def test_tool_faults_get_their_warning(record, code):
    assert codes(record) == [code]


def test_unreadable_arguments_are_reported_once():
    assert codes(episode('{"probe": "t', tool(required=["probe"]))) == ["bad-arguments"]


def test_null_fits_a_nullable_parameter():
    assert codes(episode({"probe": None}, tool({"probe": {"type": "string", "nullable": True}}))) == []


def test_local_references_and_patterns_are_checked():
    declared = tool({"probe": {"$ref": "#/$defs/p"}}, **{"$defs": {"p": {"type": "string", "pattern": "^t"}}})
    assert "argument-mismatch" not in codes(episode({"probe": "top"}, declared))
    assert "arguments.probe" in message(episode({"probe": "low"}, declared), "argument-mismatch")


def test_a_remote_reference_is_never_fetched():
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        found = codes(episode(declared=tool({"probe": {"$ref": f"http://127.0.0.1:{server.server_port}/probe"}})))
        server.shutdown()
    assert "unusable-schema" in found and requests == []


def test_the_expansion_of_references_is_bounded():
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}
    doubling["d0"]["$schema"] = "https://json-schema.org/draft/2020-12/schema"
    for definitions in (doubling, {"d0": {"$ref": "#/$defs/d0"}}):
        declared = tool({"probe": {"$ref": "#/$defs/d0"}}, **{"$defs": definitions})
        assert "unusable-schema" in codes(episode(declared=declared))


def test_a_broken_schema_is_a_warning():
    assert "unusable-schema" in codes(episode(declared=tool(**{"$id": []})))


def test_a_pattern_that_backtracks_without_end_is_given_up():
    declared = tool({"probe": {"type": "string", "pattern": "^(a|aa)+$"}})
    assert "unusable-schema" in codes(episode({"probe": "a" * 80 + "b"}, declared))


def test_the_quick_check_never_accepts_what_jsonschema_refuses():
    rng = random.Random(0)

    def schema(depth):
        result = {"type": rng.choice(["string", "integer", "number", "boolean", "array", "object"])}
        extras = {"enum": ["a", 1], "required": ["a"], "additionalProperties": False, "minimum": 1}
        if depth:
            extras |= {"items": schema(depth - 1), "properties": {"a": schema(depth - 1)}}
        return result | {key: value for key, value in extras.items() if rng.random() < 0.3}

    def value(depth):
        nested = [[value(depth - 1)], {rng.choice("ab"): value(depth - 1)}] if depth else []
        return rng.choice(["a", "b", 0, 1, 1.5, True, None, [], {}, *nested, *nested])

    accepted = [pair for _ in range(20_000) if plainly_fits(*(pair := (value(2), schema(2))))]
    assert len(accepted) > 500
    assert all(Draft202012Validator(schema).is_valid(value) for value, schema in accepted)
