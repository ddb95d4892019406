import json
import socket

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

import kit
from kit.hub.jobs import pickling
from kit.hub.jobs.dependencies import Dependencies
from kit.rewards import json_schema
from kit.rewards.hashes import hashes
from kit.rewards.origin import origin

PERSON = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0},
        "born": {"type": "string", "format": "date"},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
    },
    "required": ["name", "age"],
}


class Address(pydantic.BaseModel):
    city: str
    code: int


class Customer(pydantic.BaseModel, extra="forbid"):
    name: str
    address: Address


@pytest.mark.parametrize(
    ("reply", "credit"),
    [
        ('{"name": "Ann", "age": 3}', 1),
        ('<think>{}</think>Here:\n```json\n{"name": "Ann", "age": 3}\n```', 1),
        ('{"name": "Ann", "age": true}', 1 / 2),
        ('{"name": "Ann"}', 1 / 2),
        ('{"name": "Ann", "x": 1, "y": 2, "z": 3}', 1 / 2),
        ('{"name": "Ann", "age": 3, "born": "May"}', 2 / 3),
        ('{"name": "Ann", "age": 3, "tags": ["a", "c"]}', 2.5 / 3),
        ('{"name": "Ann", "age": 3, "tags": ["a", "a", "a"]}', 2 / 3),
        ("{}", 0),
        ('["name", "age"]', 0),
        ('{"name": "Ann", "age": NaN}', 0),
        ('{"name": "Ann", "age": 3', 0),
        pytest.param("[" * 100_000, 0, id="deep"),
    ],
)
def test_each_field_that_fits_earns_its_share(reply, credit):
    assert json_schema(PERSON)(reply) == pytest.approx(credit)


def test_a_pydantic_model_gives_credit_inside_its_parts():
    reward, right = json_schema(Customer), {"name": "Ann", "address": {"city": "Rome", "code": 1}}
    assert reward(json.dumps(right)) == 1
    assert reward(json.dumps(right | {"address": {"city": "Rome"}})) == 0.75
    assert reward(json.dumps(right | {"extra": 1})) == pytest.approx(2 / 3)


KEYS = st.sampled_from([*PERSON["properties"], "other"])
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 3, 2.5, "a", "2020-01-31"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=5,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.dictionaries(KEYS, VALUES), st.booleans())
def test_only_json_that_fits_earns_one(value, complete):
    value = {"name": "Ann", "age": 3} | value if complete else value
    checker = Draft202012Validator(PERSON, format_checker=Draft202012Validator.FORMAT_CHECKER)
    credit = json_schema(PERSON)(json.dumps(value))
    assert 0 <= credit <= 1 and (credit == 1) == checker.is_valid(value)


def test_values_can_be_held_to_the_answer():
    reward, answer = json_schema(PERSON, values=True), {"name": "Ann", "age": 3}
    for form in (answer, json.dumps(answer)):
        assert reward('{"age": 3, "name": "Ann"}', form) == 1
        assert reward('{"age": 4, "name": "Ann"}', form) == 0.5
    assert reward('{"age": 3, "name": "Ann", "tags": []}', answer) < 1
    assert reward("{}", None) is None
    with pytest.raises(kit.KitError, match="each answer must be JSON"):
        reward("{}", "Ann")


def test_each_row_may_hold_its_own_schema():
    reward = json_schema(column="shape")
    assert reward("[1]", shape={"type": "array"}) == 1
    assert reward("[1]", shape='{"type": "object"}') == 0
    assert reward("[1]", shape=None) is None


def test_a_bad_schema_is_refused_and_no_reference_is_fetched():
    for schema in ({"type": "text"}, [1], {"const": object()}):
        with pytest.raises(kit.KitError, match=r"not a JSON Schema|needs a dict"):
            json_schema(schema)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/age.json"
        with pytest.raises(kit.KitError, match=r"age\.json, which is not in it"):
            json_schema({"properties": {"age": {"$ref": address}}})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_it_passes_the_audit_on_a_table():
    rows = [{"prompt": f"P{n} is {n}.", "answer": {"name": f"P{n}", "age": n}} for n in range(20)]
    task = kit.load_task(rows)
    assert not kit.audit(task, [json_schema(PERSON, values=True)]).findings
    assert [f.code for f in kit.audit(task, [json_schema(PERSON)]).findings] == ["blind"]


def test_an_edit_is_noticed_and_a_recipe_and_a_job_make_it_again():
    assert hashes(json_schema(PERSON)) != hashes(json_schema(PERSON | {"maxProperties": 9}))
    reward = json_schema(Customer)
    sent = pickling.loads(pickling.dumps(reward, "It", Dependencies([]), {}))
    for again in (sent, eval(origin(kit.Reward(reward), kit.Task())[0])):
        assert again('{"name": "Ann"}') == 0.5 and hashes(again) == hashes(reward)


NAMED = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


@pytest.mark.parametrize(
    "schema",
    [
        {"name": "person", "strict": True, "schema": NAMED},
        {"type": "json_schema", "json_schema": {"name": "person", "schema": NAMED}},
        {"type": "function", "function": {"name": "add", "parameters": NAMED}},
        {"name": "add", "input_schema": NAMED},
        {"properties": NAMED["properties"], "required": ["name"]},
    ],
)
def test_a_wrapped_or_untyped_schema_is_understood(schema):
    assert [*map(json_schema(schema), ['{"name": "Ann"}', "42", '{"name": 3}'])] == [1, 0, 0]


@pytest.mark.parametrize(
    "sketch",
    [
        {},
        {"name": "string", "age": "integer"},
        {"name": "Ann", "age": 31},
        {"type": "object", "name": {"type": "string"}},
        {"type": "object", "properties": {"home": {"city": "string"}}},
    ],
)
def test_a_sketch_that_any_reply_would_fit_is_refused(sketch):
    with pytest.raises(kit.KitError, match=r"is not a JSON Schema: .* as in"):
        json_schema(sketch)


@pytest.mark.parametrize(
    ("rule", "fits", "misfit"),
    [
        ({"type": "string"}, '"Run ```ls``` <answer>now</answer> </think>"', "3"),
        ({"type": "number", "multipleOf": 0.01}, "19.99", "19.995"),
        ({"type": "string", "nullable": True}, "null", "3"),
    ],
)
def test_every_valid_reply_is_paid(rule, fits, misfit):
    reward = json_schema({"type": "object", "properties": {"x": rule}, "required": ["x"]})
    assert (reward(f'{{"x": {fits}}}'), reward(f'{{"x": {misfit}}}')) == (1, 0)
    assert reward(f'```json\n{{"x": {fits}}}\n```') == 1
