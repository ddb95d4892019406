"""A function's JSON schema, in the form that TRL shows to a model.

Transformers makes these for TRL, but a task may be loaded before a model, and Transformers must
not be imported before Unsloth.
"""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.json_schema import GenerateJsonSchema

from kit.types import KitError

_SECTION = re.compile(r"(?m)^\s*(Args|Returns|Raises):")
_ARGUMENT = re.compile(r"(?ms)^\s*(\w+)(?: \(.*?\))?:(.*?)(?=^\s*\w+(?: \(.*?\))?:|\Z)")
_CHOICES = re.compile(r"\s*\(choices:\s*(\[.*\])\)$")


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return {**self.generate_inner(schema["schema"]), "nullable": True}

    def default_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])


def arguments_of(function: Callable[..., Any]) -> type[BaseModel]:
    """Return a class that checks a call's arguments against the function's type hints."""
    fields: dict[str, Any] = {}
    try:
        for name, given in inspect.signature(function, eval_str=True).parameters.items():
            if given.annotation is given.empty or given.kind not in (
                given.POSITIONAL_OR_KEYWORD,
                given.KEYWORD_ONLY,
            ):
                raise TypeError(f"`{given}` isn't a named argument with a type hint")
            default = ... if given.default is given.empty else given.default
            # By alias, because pydantic keeps some names for itself, such as `schema`.
            fields[f"argument_{name}"] = (given.annotation, Field(default, alias=name))
        rules = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        return create_model(function.__name__, __config__=rules, **fields)
    except (TypeError, ValueError, NameError, PydanticUserError) as error:
        raise KitError(
            f"The tool `{function.__name__}` can't be described to a model: "
            f"{str(error).splitlines()[0]}. Give each argument a type that JSON has, as in "
            "`city: str`."
        ) from None


def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Describe a function by its name, its type hints and its Google-style docstring."""
    summary, *parts = _SECTION.split(inspect.getdoc(function) or "")
    if not summary.strip():
        raise KitError(
            f"The tool `{function.__name__}` has no docstring, which is how the model learns what "
            "it does. Add one, with a line for each argument under `Args:`."
        )
    parameters = arguments_of(function).model_json_schema(schema_generator=_Untitled)
    del parameters["title"], parameters["additionalProperties"]
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    for name, text in _ARGUMENT.findall(sections.get("Args", "")):
        described, text = parameters["properties"].get(name, {}), " ".join(text.split())
        if choices := _CHOICES.search(text):
            described["enum"] = json.loads(choices[1])
        described["description"] = _CHOICES.sub("", text)
    about = {"name": function.__name__, "description": summary.strip(), "parameters": parameters}
    return {"type": "function", "function": about}
