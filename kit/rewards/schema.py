"""JSON that fits a schema, with credit for each field that does."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from kit.rewards.answers import references
from kit.rewards.calling import column_of
from kit.rewards.extract import json_in
from kit.rewards.formats import made_by
from kit.rewards.validators import validator_of
from kit.seeds import fingerprint_of
from kit.types import KitError

# Where in a value a rule is broken, and the rule's keyword.
_Fault = tuple[tuple[str | int, ...], str]


def json_schema(
    schema: Mapping[str, Any] | type | None = None, *, column: str = "schema", values: bool = False
) -> Callable[..., float | None]:
    """Pay 1 for JSON that fits a JSON Schema or a pydantic model, or else the share of its fields.

    Without a `schema`, each row's `column` holds its own. With `values`, a field must also equal
    that of the row's `answer`.
    """
    make = getattr(schema, "model_json_schema", None)
    text = "" if schema is None else _as_json(make() if make else schema)

    def json_schema(completion: str, answer: object = None, **row: Any) -> float | None:
        own = text or column_of(row, column, "json_schema", "a schema")
        if not own:
            return None
        if not values:
            return _credit(completion, [_as_json(own)])
        exact = (json.dumps(_schema_of(_expected(one))) for one in references(answer))
        return max((_credit(completion, [_as_json(own), one]) for one in exact), default=None)

    if not text:
        return made_by(json_schema, column=column, values=values)
    validator_of(text)  # a bad schema should be refused now
    vars(json_schema)["digests"] = {"the schema": fingerprint_of(text)}
    return made_by(json_schema, json.loads(text), values=values)


def _as_json(schema: object) -> str:
    try:
        return schema if isinstance(schema, str) else json.dumps(schema)
    except (TypeError, ValueError) as error:
        raise KitError(f"json_schema needs a dict or a pydantic model: {error}.") from None


def _expected(answer: str) -> object:
    try:
        return json_in(answer)
    except ValueError:
        raise KitError(f"With values=True each answer must be JSON: {answer[:80]!r}.") from None


def _schema_of(value: object) -> dict[str, Any]:
    """Return the schema that only this value fits."""
    if not isinstance(value, dict):
        return {"const": value}
    properties = {name: _schema_of(item) for name, item in value.items()}
    fields = {"properties": properties, "required": [*value], "additionalProperties": False}
    return {"type": "object", **fields}


def _credit(reply: str, schemas: Sequence[str]) -> float:
    validators, resolvers = zip(*map(validator_of, schemas), strict=True)
    with suppress(ValueError, ArithmeticError, RecursionError):
        value = json_in(reply)
        errors = (error for validator in validators for error in validator.iter_errors(value))
        faults = [(tuple(error.path), error.validator) for error in errors]
        return _share(value, faults, [one.schema for one in validators], resolvers[0])
    return 0.0


def _share(value: Any, faults: Sequence[_Fault], schemas: Sequence[Any], resolver: Any) -> float:
    """Return the mean credit of an object's fields or a list's items."""
    own = {keyword for path, keyword in faults if not path}
    if not faults:
        return 1.0
    parts = [part for schema in schemas for part in _included(schema, resolver)]

    def share(key: str | int, inner: Sequence[Any]) -> float:
        below = [(path[1:], keyword) for path, keyword in faults if path[:1] == (key,)]
        return _share(value[key], below, inner, resolver)

    if isinstance(value, list) and not own:
        return fmean(share(i, [part.get("items") for part in parts]) for i in range(len(value)))
    if not isinstance(value, dict) or own & {"type", "const", "enum"}:
        return 0.0
    # Fields that the schema doesn't name earn nothing, or padding with them would pay.
    declared = [part.get("properties", {}) for part in parts]
    names = {name for part in parts for name in part.get("required", ())}
    names |= {name for properties in declared for name in properties if name in value}
    marks = [share(n, [one.get(n) for one in declared]) if n in value else 0.0 for n in names]
    other_fault = any(path[0] not in names if path else kind != "required" for path, kind in faults)
    return fmean([*marks, 0.0] if other_fault or all(mark == 1 for mark in marks) else marks)


def _included(schema: Any, resolver: Any) -> Iterator[dict[str, Any]]:
    """Yield a schema, and those that it takes in by `$ref` or `allOf`."""
    from referencing.exceptions import Unresolvable

    if isinstance(schema, dict):
        yield schema
        for part in schema.get("allOf", ()):
            yield from _included(part, resolver)
        if "$ref" in schema:
            with suppress(Unresolvable):  # it is relative to an inner `$id`
                yield from _included(resolver.lookup(schema["$ref"]).contents, resolver)
