"""Parameter lists as people write them, repaired to JSON Schema. A valid schema comes back unchanged."""

import re
from dataclasses import dataclass, field

from gemma4_ft.conversation import Json

_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_ALIASES = {
    alias: kind
    for kind, aliases in {
        "string": "str text char",
        "integer": "int long short byte bigint int32 int64",
        "number": "float double decimal",
        "boolean": "bool",
        "array": "list tuple set sequence arraylist",
        "object": "dict dictionary map mapping hashmap json",
        "null": "none nonetype",
    }.items()
    for alias in (kind, *aliases.split())
}
_ANNOTATION = re.compile(r"\s*(?:typing\.)?(\w*)\s*(?:[\[<](.*)[\]>])?", re.DOTALL)
_SEPARATOR = re.compile(r"[,|](?![^\[]*\])")
_MAPS = ("properties", "$defs", "definitions", "patternProperties")
_CHILDREN = ("items", "additionalProperties", "not", "anyOf", "oneOf", "allOf", "prefixItems")
_NESTING = frozenset(_MAPS + _CHILDREN)
_LEAF_KEYS = frozenset({"type", "description"})
_NAME_LIKE = ("type", "title", "description", "properties", "items", "required")
_KEYWORDS = frozenset(
    {*_MAPS, *_CHILDREN, "type", "required", "title", "description", "$ref", "$schema", "$id", "$comment", "default"}
)


@dataclass(slots=True)
class Repair:
    """`changes` says what was not JSON Schema. `padded` is whether a table had added other tools' parameters."""

    changes: list[str] = field(default_factory=list)
    padded: bool = False

    def parameters(self, given: dict[str, Json] | list[Json], required: Json) -> dict[str, Json]:
        """`required` is what the declaration has beside its parameters, where it does not belong."""
        if isinstance(given, list):
            self.changes.append("a list of parameters became an object")
            named = {str(item["name"]): {k: v for k, v in item.items() if k != "name"} for item in given}
            given = {"type": "object", "properties": named}
        elif _is_flat(given):
            self.changes.append("a flat map of parameters became an object")
            inside = isinstance(given.get("required"), list)
            properties = {name: value for name, value in given.items() if not (inside and name == "required")}
            given = {"type": "object", "properties": properties, "required": given["required"] if inside else None}
        if required and isinstance(required, list) and not given.get("required"):
            self.changes.append("required moved into the parameters")
            given = {**given, "required": required}
        return self.schema(given)

    def schema(self, given: Json) -> Json:
        if isinstance(given, str):
            self.changes.append(f"{given!r:.40} became a schema")
            given = {"type" if _kind(given)[0] else "description": given}
            given.setdefault("type", "string")
        if isinstance(given, list):
            return [self.schema(item) for item in given]
        if not isinstance(given, dict):
            return given
        if given.keys() <= _LEAF_KEYS and given.get("type") in _TYPES and None not in given.values():
            return given
        may_be_null = () if self.padded else ("default", "const")
        schema = {key: value for key, value in given.items() if value is not None or key in may_be_null}
        if schema.get("type", "object") not in _TYPES:
            self._type(schema)
        if "required" in schema:
            self._required(schema)
        if "enum" in schema and not isinstance(schema["enum"], list):
            self.changes.append("an enum became a list")
            schema["enum"] = list(schema["enum"]) if isinstance(schema["enum"], dict) else [schema["enum"]]
        for key in [key for key in schema if key in _NESTING]:
            if key in _CHILDREN:
                schema[key] = self.schema(schema[key])
            elif isinstance(schema[key], dict):
                self._members(schema, key)
            else:
                self.changes.append(f"{key} that is not an object was removed")
                del schema[key]
        return schema

    def _members(self, schema: dict[str, Json], key: str) -> None:
        members = {name: value for name, value in schema[key].items() if value is not None}
        self.padded |= len(members) < len(schema[key])
        if isinstance(members.get("required"), list):
            self.changes.append("required moved out of the properties")
            schema["required"] = [str(name) for name in members.pop("required")]
        for name, value in members.items():
            if isinstance(value, dict) and value.get("required") is True and name not in schema.get("required", ()):
                schema["required"] = [*schema.get("required", ()), name]
        schema[key] = {name: self.schema(value) for name, value in members.items()}

    def _required(self, schema: dict[str, Json]) -> None:
        required = schema["required"]
        if not isinstance(required, list):
            self.changes.append("required became a list of names")
            required = [required] if isinstance(required, str) else []
            if not required:
                del schema["required"]
                return
        schema["required"] = [str(name) for name in required]

    def _type(self, schema: dict[str, Json]) -> None:
        given = schema["type"]
        if isinstance(given, list) and given:
            schema["type"] = [_kind(str(name))[0] or "string" for name in given]
        else:
            kind, inner, nullable = _kind(str(given))
            schema["type"] = kind or "string"
            if kind == "array" and _kind(inner)[0] and "items" not in schema:
                schema["items"] = {"type": inner}
            if nullable:
                schema["nullable"] = True
        # Gemini's own dialect has types in capitals, which is how the template writes them anyway.
        if str(given).lower() != str(schema["type"]):
            self.changes.append(f"type {given!r:.40} became {schema['type']!r}")


def _kind(annotation: str) -> tuple[str | None, str, bool]:
    """The JSON type that a name such as `Optional[List[int]]` means, the name of its items, and whether null fits."""
    head, *others = _SEPARATOR.split(annotation[:200])
    match = _ANNOTATION.match(head)
    assert match is not None
    name, inner = match[1].lower(), match[2] or ""
    if name in ("optional", "union") and inner:
        kind, items, nullable = _kind(inner)
        return kind, items, nullable or name == "optional"
    if head.strip().endswith("[]"):
        return "array", head.strip()[:-2], False
    return _ALIASES.get(name), inner, any(other.strip() in ("None", "null") for other in others)


def _is_flat(given: dict[str, Json]) -> bool:
    """Whether the keys are names of parameters, which may well be `type` or `description`."""
    kind, properties = given.get("type"), given.get("properties")
    if isinstance(kind, list) or (isinstance(kind, str) and _kind(kind)[0] == "object"):
        return False
    if isinstance(properties, dict) and not isinstance(properties.get("type"), str):
        return False
    return any(
        isinstance(value, dict | str) if key not in _KEYWORDS else isinstance(value, dict) and key in _NAME_LIKE
        for key, value in given.items()
    )
