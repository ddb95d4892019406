import re
from dataclasses import fields
from pathlib import Path

import pytest

from kit.config import Config, configure
from kit.types import KitError


def test_a_setting_overrides_its_schedule():
    full = configure(schedule="full", groups=2)
    assert (full.levels, full.steps, full.eval_seeds, full.groups) == (0, 200, 3, 2)
    assert configure().demonstrations == "format"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_sise": 4}, "Did you mean `group_size`"),
        ({"group_size": 1}, "whole number of at least 2"),
        ({"steps": 2.5}, "whole number"),
        ({"learning_rate": "1e-4"}, "must be a number"),
        ({"learning_rate": float("nan")}, "must be a number"),
        ({"top_p": 1.5}, "at most 1"),
        ({"schedule": "quick"}, "one of smoke, full"),
        ({"guards": "no"}, "True or False"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(KitError, match=message):
        configure(**settings)


def test_the_manual_gives_every_setting_and_its_defaults():
    page = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    rows = {
        m[1]: (m[2], m[3]) for m in re.finditer(r"^\| `(\w+)` \| (.*?) \| (.*?) ?\|", page, re.M)
    }
    smoke, full = Config(), configure(schedule="full")
    for field in fields(Config):
        usual, other = getattr(smoke, field.name), getattr(full, field.name)
        assert rows[field.name] == (f"`{usual!r}`", f"`{other!r}`" if other != usual else "")
