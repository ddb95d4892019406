"""Pickle a task or a reward without its secrets, and refuse one that only works here."""

from __future__ import annotations

import dis
import io
import ipaddress
import os
import pickle
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from kit.hub.jobs.dependencies import Dependencies, place_here
from kit.secrets import API_KEY, SHORTEST
from kit.types import KitError, Task

_URL = re.compile(r"(?:openenv:)?(?:https?|wss?)://(?:[^/@\s]*@)?(\[[^]]+\]|[^/:\s]+)\S*")
_AS_SECRET = 'Pass it as secrets={"NAME": value}, and it will be sent only as a secret of the job.'


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`persistent_id` is the one hook that sees every object, strings included.

    It returns None to pickle the object as usual, or a reference for `_Unpickler` to fill in.
    """

    def __init__(
        self, file: io.BytesIO, needed: Dependencies, secrets: Mapping[str, str], task: Task | None
    ) -> None:
        super().__init__(file)
        self._needed, self._secrets, self._task = needed, secrets, task

    def persistent_id(self, value: Any) -> tuple[str, ...] | None:
        if type(value) is str:
            return self._text(value)
        if isinstance(value, Path):
            return self._path(value, "path")
        if value is os.environ:
            return ("environ",)
        if value is self._task and value is not None:
            return ("task",)
        if isinstance(value, dict):
            self._check_keys(value)
        elif isinstance(value, CodeType):
            self._check_code(value)
        elif isinstance(value, ModuleType):
            self._needed.add_module(value.__name__)
        elif hasattr(type(value), "state_dict"):
            raise KitError("it holds a loaded model. Load the model inside it, by its Hub name.")
        elif callable(value) and "<" not in getattr(value, "__qualname__", "<"):
            self._needed.add_module(getattr(value, "__module__", None) or "")
        return None

    def _text(self, text: str) -> tuple[str, ...] | None:
        for name, secret in self._secrets.items():
            if secret in text:
                return ("secret", name, *text.split(secret))
        if API_KEY.search(text):
            raise KitError(f"it holds what looks like an API key. {_AS_SECRET}")
        if (url := _URL.fullmatch(text)) and _is_local(url[1]):
            raise KitError(
                f"it uses a server at {url[1]}, which a job can't reach. Give a public address."
            )
        is_path = re.match("~/|/.", text) and os.path.exists(os.path.expanduser(text))
        return self._path(Path(text), "text") if is_path else None

    def _path(self, path: Path, kind: str) -> tuple[str, ...] | None:
        """Point a path on this machine at the copy that is sent."""
        real = Path(os.path.expanduser(str(path))).resolve()
        if real.suffix == ".py" and real.is_file() and _is_users_file(real):
            self._needed.add_path(real)
        sent = self._needed.place_of(real)
        if sent is None and real.is_file() and real.suffix != ".py":
            raise KitError(f'it uses the file {path}. To send that too, pass files=["{path}"].')
        place = sent or place_here(real)
        return None if place is None else (kind, place)

    def _check_keys(self, entries: dict[Any, Any]) -> None:
        for name, value in entries.items():
            is_key = isinstance(name, str) and name.lower().endswith("api_key")
            is_set = is_key and isinstance(value, str) and len(value) >= SHORTEST
            if is_set and value not in self._secrets.values():
                raise KitError(f"it holds a key in `{name.strip('_')}`. {_AS_SECRET}")

    def _check_code(self, code: CodeType) -> None:
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME":
                self._needed.add_module(step.argval)
        for constant in code.co_consts:
            if isinstance(constant, str) and "." in constant and os.path.isfile(constant):
                self._path(Path(constant), "text")


def _loaded_files() -> list[ModuleType]:
    """The modules that FILE.py:NAME made. A job can't import them, so they are pickled whole."""
    return [module for name, module in list(sys.modules.items()) if name.startswith("kit_user_")]


def _is_users_file(path: Path) -> bool:
    return any(module.__file__ == str(path) for module in _loaded_files())


def _is_local(host: str) -> bool:
    host = host.strip("[]").lower()
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".localhost", ".local"))


def dumps(
    value: Any,
    what: str,
    needed: Dependencies,
    secrets: Mapping[str, str],
    task: Task | None = None,
) -> bytes:
    """Pickle a value and note what it needs. `task` is sent apart, so it is only referred to."""
    buffer, modules = io.BytesIO(), _loaded_files()
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(buffer, needed, secrets, task).dump(value)
    except KitError as error:
        raise KitError(f"{what} can't be sent to a job: {error}") from None
    except Exception as error:
        raise KitError(
            f"{what} can't be sent to a job: {error}. Open files, connections and locks stay on "
            "this machine, so make them inside the function that uses them."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue()


class _Unpickler(pickle.Unpickler):
    task: Task | None = None

    def persistent_load(self, reference: tuple[str, ...]) -> Any:
        match reference:
            case ("secret", name, *around):
                return os.environ[name].join(around)
            case ("path", place):
                return Path(place)
            case ("text", place):
                return place
            case ("environ",):
                return os.environ
        return self.task


def loads(data: bytes, task: Task | None = None) -> Any:
    """Only a job calls this, on an archive whose hash its own command has checked."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.task = task
    return unpickler.load()
