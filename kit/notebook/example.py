"""The table that notebook 02 trains on until it is given another.

Its 250 messages to a bike shop are made up. A language model wrote and labelled them for the kit.
"""

from __future__ import annotations

import shutil
from pathlib import Path

_TABLE = Path(__file__).with_name("bike_shop.csv")


def example_table() -> str:
    """Copy the table to the working folder, unless it is there already, and return its name."""
    if not Path(_TABLE.name).exists():
        shutil.copyfile(_TABLE, _TABLE.name)
    return _TABLE.name
