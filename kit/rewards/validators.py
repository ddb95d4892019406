"""Reads a JSON Schema as people give it, and refuses one that would let any reply through."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from kit.types import KitError

# The library checks other formats only where further packages are installed.
_FORMATS = ("date", "email", "ipv4", "ipv6", "uuid")
# Where the APIs of OpenAI and Anthropic put a schema, for a reply's format or for a tool.
_WRAPPERS = ("response_format", "json_schema", "function", "schema", "parameters", "input_schema")
_TYPES = {
    "string",
    "str",
    "integer",
    "int",
    "number",
    "float",
    "boolean",
    "bool",
    "array",
    "object",
}
_NOTES = {"title", "description", "default", "example", "examples", "definitions", "discriminator"}
_EXAMPLE = '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}'


@functools.lru_cache(maxsize=256)
def validator_of(text: str) -> tuple[Any, Any]:
    """Return a schema's validator, and what looks its `$ref`s up. Neither can fetch anything."""
    from jsonschema import Draft202012Validator, FormatChecker, SchemaError, validators
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    def check(resource: Any, resolver: Any) -> None:
        if isinstance(contents := resource.contents, dict):
            if "$ref" in contents:
                resolver.lookup(contents["$ref"])
            if strays := [
                key for key in contents if _is_field(key, contents[key], kind.VALIDATORS)
            ]:
                raise ValueError(
                    f"the field `{strays[0]}` belongs in `properties`, as in {_EXAMPLE}"
                )
        for part in resource.subresources():
            check(part, resolver.in_subresource(part))

    try:
        schema = _unwrapped(json.loads(text))
        kind = validators.validator_for(schema, Draft202012Validator)
        kind.check_schema(schema)
        registry: Registry[Any] = Registry()
        root = Resource.from_contents(schema, DRAFT202012)
        check(root, resolver := registry.resolver_with_root(root))
        if not schema.keys() & kind.VALIDATORS.keys():
            raise ValueError(f"it has no rule, so any JSON would fit it. Write it as in {_EXAMPLE}")
    except (SchemaError, ValueError) as error:
        reason = getattr(error, "message", error)
        raise KitError(f"{text[:80]} is not a JSON Schema: {reason}.") from None
    except Unresolvable as error:
        raise KitError(
            f"The schema refers to {error.ref}, which is not in it, and nothing is fetched. "
            "Copy that part into its `$defs`."
        ) from None
    rules = {"multipleOf": _multiple_of, "type": _or_null(kind.VALIDATORS["type"])}
    exact = validators.extend(kind, rules)
    return exact(schema, registry=registry, format_checker=FormatChecker(_FORMATS)), resolver


def _unwrapped(schema: object) -> dict[str, Any]:
    if not isinstance(schema, dict):
        raise ValueError("it must be a JSON object")
    inner = [schema[key] for key in _WRAPPERS if isinstance(schema.get(key), dict)]
    if inner and "properties" not in schema:
        return _unwrapped(inner[0])
    # Rules for fields say nothing of a value that has none, so a bare number would fit them.
    return {"type": "object", **schema} if schema.keys() & {"properties", "required"} else schema


def _is_field(key: str, value: object, keywords: Any) -> bool:
    """Say whether an entry sketches a field, as `"age": "integer"` does, and isn't a rule."""
    if key in keywords or key in _NOTES or key in ("then", "else") or key.startswith(("$", "x-")):
        return False
    kind = value.get("type") if isinstance(value, dict) else value
    return isinstance(kind, str) and kind.lower() in _TYPES and key != "contentSchema"


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Any]:
    """Divide the numbers as they were written. In binary, 19.99 is no multiple of 0.01."""
    from jsonschema import ValidationError

    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _or_null(check_type: Any) -> Any:
    """Honour OpenAPI's `nullable`."""

    def check(validator: Any, kind: Any, value: Any, schema: Any) -> Iterator[Any]:
        if value is not None or schema.get("nullable") is not True:
            yield from check_type(validator, kind, value, schema)

    return check
