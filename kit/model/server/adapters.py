"""Keeps the model's present adapter on the server, and no older one."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from kit.model import adapter
from kit.model.server.client import Client, Trouble
from kit.types import KitError

_PREFIX = "grpo-kit-adapter-"


def _remove(client: Client, name: str, folder: Path) -> None:
    with suppress(Trouble, KitError):  # a server that has restarted or stopped has lost it anyway
        client.call("/v1/unload_lora_adapter", {"lora_name": name})
    shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(client: Client) -> None:
    """Unload the adapters of processes that were killed."""
    for card in client.models():
        folder = Path(str(card.get("root")))
        owner = re.match(rf"{_PREFIX}(\d+)-", folder.name)
        is_ours = owner and folder.parent == Path(tempfile.gettempdir())
        if owner and is_ours and not psutil.pid_exists(int(owner[1])):
            _remove(client, card["id"], folder)


class Adapters:
    """An adapter is named by its contents, so the server's cache of prompts is never stale.

    Processes with the same weights share one copy, which the first of them to need it loads.
    """

    def __init__(self, client: Client, model: Any) -> None:
        self.client, self._model, self._watch = client, model, adapter.Watch(model)
        self.base = client.models()[0]
        self._name, self._files = "", dict[str, bytes]()
        self.unload: Any = lambda: None  # the one that this process has loaded

    def name(self) -> str:
        """Return the name that asks the server for the model as it is now."""
        base, *others = self.client.models()
        if base.get("root") != self.base.get("root"):
            raise KitError(
                f"The server at {self.client.url} had {self.base.get('root')}, and now has "
                f"{base.get('root')}. Start it with the first, and run this again to go on."
            )
        if not adapter.is_active(self._model):
            return str(base["id"])
        if self._watch.changed() or not self._name:
            self._name = ""  # in case this is interrupted
            self.unload()
            self._files = adapter.files(self._model, base["id"])
            self._name = _PREFIX + hashlib.sha256(b"".join(self._files.values())).hexdigest()[:16]
        if self._name not in (card["id"] for card in others):
            self._load()
        return self._name

    def _load(self) -> None:
        self.unload()
        folder = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{os.getpid()}-"))
        try:
            for name, data in self._files.items():
                (folder / name).write_bytes(data)
            request = {"lora_name": self._name, "lora_path": str(folder)}
            self.client.call("/v1/load_lora_adapter", request)
        except BaseException as error:
            shutil.rmtree(folder)
            if not (isinstance(error, Trouble) and "already been loaded" in str(error)):
                raise
        else:
            self.unload = weakref.finalize(self, _remove, self.client, self._name, folder)
