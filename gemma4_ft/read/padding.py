"""Undoing what Arrow does to objects: each gains, as nulls, the keys of all the others in its column."""

from gemma4_ft.conversation import Json, Tool
from gemma4_ft.read.draft import TEXT, Draft


def remove_padding(draft: Draft, tools: list[Tool]) -> None:
    """A null argument is real if the declaration requires it, allows null, or leaves the object's keys open."""
    schemas = {tool["name"]: tool.get("parameters") or {} for tool in tools}
    for turn in draft.turns:
        for call, _, padded in turn.calls or ():
            if padded:
                schema = {"properties": {}, **schemas[call.name]} if call.name in schemas else None
                call.arguments = _unpadded(call.arguments, schema, draft)
        if turn.value is not TEXT:
            turn.value = _unpadded(turn.value, None, draft)


def _unpadded(value: Json, schema: Json, draft: Draft) -> Json:
    """Where `schema` is None nothing is declared, and every null field goes."""
    known = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [_unpadded(item, None if schema is None else known.get("items", {}), draft) for item in value]
    if isinstance(value, float) and value.is_integer() and known.get("type") == "integer":
        return int(value)
    if not isinstance(value, dict) or (schema is not None and "properties" not in known):
        return value
    properties, kept = known.get("properties", {}), {}
    for key, item in value.items():
        if item is not None or key in known.get("required", ()) or _allows_null(properties.get(key)):
            kept[key] = _unpadded(item, properties.get(key), draft)
        else:
            draft.notes.counts["padding nulls removed"] += 1
    return kept


def _allows_null(schema: Json) -> bool:
    if not isinstance(schema, dict):
        return False
    options = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(options, list):
        return any(map(_allows_null, options))
    return bool(schema.get("nullable")) or "null" in schema.get("type", "null")
