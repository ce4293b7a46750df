"""Values, calls, results and declarations as marked text.

Declarations follow the template's every habit, including those that lose parts of a schema: a server will too.
"""

from collections.abc import Iterable

from gemma4_ft.conversation import Call, Json, Result, Tool
from gemma4_ft.format.control import CALL, CALL_END, QUOTE, RESULT_END, TOOL, TOOL_END

SCHEMA_KEYWORDS = frozenset({"description", "type", "properties", "required", "nullable"})


def write_value(value: Json, quote_keys: bool = False) -> str:
    if isinstance(value, str):
        return f"{QUOTE}{value}{QUOTE}"
    if isinstance(value, dict):
        quote = QUOTE if quote_keys else ""
        return _braced(f"{quote}{key}{quote}:{write_value(value[key], quote_keys)}" for key in _ordered(value))
    if isinstance(value, list | tuple):
        return f"[{','.join([write_value(item, quote_keys) for item in value])}]"
    if isinstance(value, bool):
        return "true" if value else "false"
    return "null" if value is None else str(value)


def write_call(call: Call) -> str:
    return f"{CALL}call:{call.name}{write_value(call.arguments)}{CALL_END}"


def write_result(result: Result) -> str:
    """A result without its opener, because the model writes the first opener itself, as a stop token."""
    fields = result.value if isinstance(result.value, dict) else {"value": result.value}
    return f"response:{result.name}{write_value(fields)}{RESULT_END}"


def write_declaration(tool: Tool) -> str:
    text = f"declaration:{tool['name']}{{description:{_quoted(tool.get('description', ''))}"
    if parameters := tool.get("parameters"):
        text += ",parameters:{"
        if parameters.get("properties"):
            text += f"properties:{_properties(parameters['properties'])},"
        if parameters.get("required"):
            text += f"required:{_names(parameters['required'])},"
        if parameters.get("type"):
            text += f"type:{_quoted(_type(parameters))}}}"
    if "response" in tool:
        response = _schema(tool["response"])
        text += ",response:{"
        if response.get("description"):
            text += f"description:{_quoted(response['description'])},"
        if _type(response) == "OBJECT":
            text += f"type:{_quoted('OBJECT')}}}"
    return f"{TOOL}{text}}}{TOOL_END}"


def _properties(properties: dict[str, Json]) -> str:
    return _braced(f"{name}:{_property(_schema(properties[name]))}" for name in _ordered(properties))


def _property(schema: dict[str, Json]) -> str:
    kind, fields = _type(schema), []
    if schema.get("description"):
        fields.append(f"description:{_quoted(schema['description'])}")
    if kind == "STRING" and schema.get("enum"):
        fields.append(f"enum:{write_value(schema['enum'], quote_keys=True)}")
    if kind == "ARRAY" and (items := _schema(schema.get("items"))):
        written = (f"{key}:{_item_field(key, items[key])}" for key in _ordered(items) if items[key] is not None)
        fields.append(f"items:{_braced(written)}")
    if schema.get("nullable"):
        fields.append("nullable:true")
    if kind == "OBJECT":
        properties = schema.get("properties")
        if not isinstance(properties, dict):
            properties = {key: value for key, value in schema.items() if key not in SCHEMA_KEYWORDS}
        fields.append(f"properties:{_properties(properties)}")
        if schema.get("required"):
            fields.append(f"required:{_names(schema['required'])}")
    return _braced([*fields, f"type:{_quoted(kind)}"])


def _item_field(key: str, value: Json) -> str:
    if key == "properties":
        return _properties(_schema(value))
    if key == "required":
        return _names(value)
    if key == "type":
        return write_value(value.upper() if isinstance(value, str) else [str(name).upper() for name in value])
    return write_value(value, quote_keys=True)


def _schema(value: Json) -> dict[str, Json]:
    return value if isinstance(value, dict) else {}


def _type(schema: dict[str, Json]) -> str:
    return str(schema.get("type", "")).upper()


def _names(names: Iterable[Json]) -> str:
    return f"[{','.join(map(_quoted, names))}]"


def _quoted(value: Json) -> str:
    return f"{QUOTE}{value}{QUOTE}"


def _braced(fields: Iterable[str]) -> str:
    return f"{{{','.join(fields)}}}"


def _ordered(mapping: dict[str, Json]) -> list[str]:
    return sorted(mapping, key=str.lower)
