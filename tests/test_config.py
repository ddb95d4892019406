from dataclasses import replace
from pathlib import Path

import pytest

from kit.config import Config, configure
from kit.types import KitError
from tests.scripts import settings_table


def test_a_setting_overrides_its_schedule():
    full = configure(schedule="full", groups=2)
    assert (full.levels, full.steps, full.eval_seeds, full.groups) == (0, 100, 3, 2)
    assert configure().demonstrations == "format"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_sise": 4}, "Did you mean `group_size`"),
        ({"num_generations": 4}, "Use `group_size`"),
        ({"max_completion_length": 64}, "Use `max_new_tokens`"),
        ({"group_size": 1}, "whole number of at least 2"),
        ({"steps": 2.5}, "whole number"),
        ({"learning_rate": "1e-4"}, "must be a number"),
        ({"learning_rate": float("nan")}, "must be a number"),
        ({"top_p": 1.5}, "at most 1"),
        ({"schedule": "quick"}, "one of auto, smoke, full"),
        ({"guards": "no"}, "True or False"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(KitError, match=message):
        configure(**settings)


def test_saved_settings_stay_unless_the_schedule_changes():
    saved = configure(groups=2, steps=5)
    assert configure(saved, steps=400) == replace(saved, steps=400)
    assert configure(saved, schedule="full") == configure(schedule="full")


def test_replacing_a_setting_checks_it_too():
    with pytest.raises(KitError, match="`groups` is 0"):
        replace(Config(), groups=0)


def test_the_manual_gives_every_setting_as_it_is_declared():
    page = (Path(__file__).parents[1] / "docs" / "settings.md").read_text("utf-8")
    assert settings_table.table() in page, "Run python -m tests.scripts.settings_table"
