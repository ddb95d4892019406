"""Load a reward or a task from a user's file."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from kit.types import KitError, Reward


def is_code(source: str) -> bool:
    """Whether a source names a Python file, with or without a name in it."""
    return source.endswith(".py") or source.rpartition(":")[0].endswith(".py")


def load_object(source: str) -> Any:
    """Run the file of "FILE.py:NAME" and return NAME."""
    file, _, name = source.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise KitError(f"Can't read {source!r}. Name a file and a name in it, as FILE.py:NAME.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise KitError(f"There is no file {file} in {Path.cwd()}. Check the path.")
    module = ModuleType(f"kit_user_{path.stem}")
    module.__file__ = str(path)
    # Dataclasses look their module up by name, and the file may import its neighbours.
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        # Cached bytecode would hide an edit of the same size made within a second.
        text = importlib.util.decode_source(path.read_bytes())
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f" at line {frames[-1].lineno}" if frames else ""
        raise KitError(f"Running {file} raised {type(error).__name__}{line}: {error}") from error
    if not hasattr(module, name):
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__]
        raise KitError(f"{file} has no `{name}`. It defines: {', '.join(own) or 'no functions'}.")
    return getattr(module, name)


def load_reward(source: str) -> Reward:
    """Load "FILE.py:FUNCTION". The name may also be that of a Reward, to give it a weight."""
    found = load_object(source)
    if isinstance(found, Reward):
        return replace(found, source=source)
    if not callable(found):
        raise KitError(f"{source} is a {type(found).__name__}. Name a function or a kit.Reward.")
    return Reward(found, name=source.rpartition(":")[2], source=source)
