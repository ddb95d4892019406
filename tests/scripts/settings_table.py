"""Write the table in docs/settings.md from kit/config.py: python -m tests.scripts.settings_table"""

import re
from pathlib import Path

from kit.config import FREE_TO_CHANGE, SETTINGS, allowed, configure

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"


def table():
    rows = [["setting", "default", "`full`, if different", "meaning", "takes", "free to change"]]
    rows.append(["---"] * len(rows[0]))
    for name, field in SETTINGS.items():
        full = getattr(configure(schedule="full"), name)
        defaults = [f"`{field.default!r}`", f"`{full!r}`" if full != field.default else ""]
        free = "yes" if name in FREE_TO_CHANGE else ""
        rows.append([f"`{name}`", *defaults, field.description, allowed(name), free])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    page = re.sub(r"(?m)^\| setting \|.*\n(\|.*\n)*", table(), PAGE.read_text("utf-8"))
    PAGE.write_text(page, "utf-8")
