"""Arguments against the JSON Schema of their tool, with bounded work and no network."""

__lazy_modules__ = ["jsonschema", "referencing"]

from collections.abc import Callable, Iterator
from functools import cache, lru_cache, reduce
from itertools import islice
from typing import Any

from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from msgspec.json import decode, encode
from referencing import Registry

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code
from gemma4_ft.validate.patterns import matches
from gemma4_ft.validate.places import Fault, child, listed, short

ARGUMENT_MISMATCH = Code("argument-mismatch", "warning", "Mend the call or the declaration.")
UNDECLARED_ARGUMENT = Code("undeclared-argument", "warning", "Declare the parameter, or remove it from the call.")
UNUSABLE_SCHEMA = Code("unusable-schema", "warning", "Make the parameters valid JSON Schema that stands alone.")

_MOST_KEYWORDS, _MOST_ERRORS = 20_000, 3
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}
_ANNOTATIONS = {"description", "title", "default", "examples", "format", "nullable"}
_PLAIN = frozenset({"type", "properties", "required", "items", "enum", "additionalProperties", *_ANNOTATIONS})
_MAY_ADD_NAMES = frozenset({"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf", "if"})


def argument_faults(arguments: dict[str, Json], schema: dict[str, Json]) -> list[Fault]:
    """Each message completes a sentence that begins with the call."""
    faults: list[Fault] = []
    declared = schema.get("properties", {})
    if isinstance(declared, dict) and not arguments.keys() <= declared.keys() and _MAY_ADD_NAMES.isdisjoint(schema):
        names = listed([repr(short(name)) for name in arguments if name not in declared])
        faults.append((UNDECLARED_ARGUMENT, f"passes {names}. The model would learn to invent parameters."))
    if not plainly_fits(arguments, schema) and (fault := _library_fault(arguments, encode(schema))):
        faults.append(fault)
    return faults


def plainly_fits(value: Json, schema: Json) -> bool:
    """True only if `jsonschema` would agree. Most calls are this plain, and the library takes many times as long."""
    if not isinstance(schema, dict) or not _PLAIN.issuperset(schema):
        return False
    if not isinstance(kind := schema.get("type"), str) or type(value) not in _TYPES.get(kind, ()):
        return False
    if "enum" in schema and not (kind == "string" and isinstance(schema["enum"], list) and value in schema["enum"]):
        return False
    if kind == "array":
        return "items" not in schema or all(plainly_fits(item, schema["items"]) for item in value)
    if kind == "object":
        declared, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(declared, dict) and isinstance(required, list)):
            return False
        for name in required:
            if not (isinstance(name, str) and name in value):
                return False
        for name, item in value.items():
            if not (plainly_fits(item, declared[name]) if name in declared else "additionalProperties" not in schema):
                return False
    return True


def _library_fault(arguments: dict[str, Json], schema: bytes) -> Fault | None:
    _budget.left = _MOST_KEYWORDS
    try:
        errors = list(islice(_validator(schema).iter_errors(arguments), _MOST_ERRORS))
    except Exception as error:  # a schema that is not valid can make the library raise anything
        reason = "it refers to itself" if isinstance(error, RecursionError) else str(error).partition("\n")[0]
        return UNUSABLE_SCHEMA, f"cannot be checked against its schema: {short(reason.rstrip(':.'))}."
    if not errors:
        return None
    problems = "; ".join(f"{reduce(child, error.path, 'arguments')}: {short(error.message, 120)}" for error in errors)
    return ARGUMENT_MISMATCH, f"breaks its schema ({problems}). The model would learn to ignore declarations."


class _Budget:
    """References can make a small schema exponentially large, so every keyword that is applied is paid for."""

    left = 0

    def charging(self, keyword: str, apply: Callable[..., Any]) -> Callable[..., Any]:
        def charged(validator: Any, value: Json, instance: Json, schema: Json) -> Any:
            pairwise = keyword == "uniqueItems" and isinstance(instance, list)
            self.left -= 1 + len(instance) ** 2 // 100 if pairwise else 1
            if self.left < 0:
                raise TimeoutError("it takes too long")
            if instance is None and schema.get("nullable"):
                return None
            # These run the data's regular expressions with no time limit.
            if keyword == "unevaluatedProperties" or (
                keyword == "additionalProperties" and "patternProperties" in schema
            ):
                return None
            return apply(validator, value, instance, schema)

        return charged


_budget = _Budget()


@lru_cache(256)
def _validator(json: bytes) -> Any:

    # A registry without a way to retrieve leaves remote references unresolved.
    return _validator_class(tuple_items=b'"items":[' in json)(_without_dialect(decode(json)), registry=Registry())


@cache
def _validator_class(tuple_items: bool) -> Any:

    base: Any = Draft7Validator if tuple_items else Draft202012Validator
    keywords = {**base.VALIDATORS, "pattern": _pattern, "patternProperties": _pattern_properties}
    return validators.extend(base, {name: _budget.charging(name, apply) for name, apply in keywords.items()})


def _pattern(validator: Any, pattern: str, instance: Json, schema: Json) -> Iterator[Exception]:

    if isinstance(instance, str) and not matches(pattern, instance):
        yield ValidationError(f"{short(instance, 40)!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Json, instance: Json, schema: Json) -> Iterator[Exception]:
    for name, value in instance.items() if isinstance(instance, dict) else ():
        for pattern, part in patterns.items():
            if matches(pattern, name):
                yield from validator.descend(value, part, path=name)


def _without_dialect(schema: Json) -> Json:
    """`$schema` would make the library switch to a validator that has no budget."""
    if isinstance(schema, dict):
        return {key: _without_dialect(value) for key, value in schema.items() if key != "$schema"}
    return [_without_dialect(item) for item in schema] if isinstance(schema, list) else schema
