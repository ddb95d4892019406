"""Built-in rewards. Pass the functions as they are; call the makers to get one.

Functions: accuracy, exact, numeric, mathematical, similarity, repetition.
Makers: tags(...), regex(...), json_object(...), json_schema(...), sql_result(...),
passes_tests(...), overlong(...), Judge(...).
"""

from kit.rewards.answers import accuracy, exact, mathematical, numeric
from kit.rewards.code.passing import passes_tests
from kit.rewards.formats import json_object, regex, tags
from kit.rewards.judge import Judge
from kit.rewards.schema import json_schema
from kit.rewards.sql import sql_result
from kit.rewards.text import overlong, repetition, similarity

__all__ = [
    "Judge",
    "accuracy",
    "exact",
    "json_object",
    "json_schema",
    "mathematical",
    "numeric",
    "overlong",
    "passes_tests",
    "regex",
    "repetition",
    "similarity",
    "sql_result",
    "tags",
]
