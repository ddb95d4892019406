import sys
from types import SimpleNamespace

import pytest

from kit import display


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"STEPS": 1, "SETTINGS": {}}, "STEPS"),
        ({"SETTINGS": {}}, '"steps" in SETTINGS'),
        ({}, "`steps`"),
    ],
)
def test_a_setting_is_named_as_the_notebook_has_it(monkeypatch, fields, named):
    shell = SimpleNamespace(get_ipython=lambda: SimpleNamespace(user_ns=fields))
    monkeypatch.setitem(sys.modules, "IPython", shell)
    monkeypatch.setattr(display, "in_notebook", lambda: True)
    assert display.setting_here("steps") == named
