import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.secrets import REMOVED, has_secret, is_secret_name, redact

KEYS = ["hf_" + "Ab" * 17, "sk-proj-" + "a1" * 10, "gsk_" + "x" * 40, "ghp_" + "Z9" * 18]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.sampled_from(KEYS), st.text("ab \n\"'=:{", max_size=9), st.text("ab \n\"'},", max_size=9))
def test_a_key_is_found_and_removed_wherever_it_stands(key, before, after):
    text = f"{before} {key} {after}"
    assert has_secret(text)
    assert redact({text: [text, 1]}) == {
        (clean := f"{before} {REMOVED} {after}"): [clean, 1],
    }


@pytest.mark.parametrize(
    "text", ["sk-learn-regression-example", "hf_hub_download", "Bearer bonds", "me@example.org"]
)
def test_ordinary_text_is_left_alone(text):
    assert not has_secret(text)
    assert redact(text) == text


def test_a_secret_of_any_shape_is_known_by_its_variable_or_its_place(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "open (sesame")
    assert is_secret_name("api_key") and not is_secret_name("monkey")
    assert redact("Say open (sesame.", "") == "Say ."
    assert redact("https://me:pw@host/v1?key=abc&n=1", "") == "https://@host/v1?&n=1"
    assert redact("Bearer a-1", "") == "Bearer "
