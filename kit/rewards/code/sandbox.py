"""CPython compiled to WebAssembly, and run by Wasmtime with no access to the operating system.

An instance is given no system call at all, so it has no files, network, environment or clock. Its
work is counted in instructions, so a limit falls at the same place on any machine.
"""

from __future__ import annotations

import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

from kit.display import waiting
from kit.seeds import fingerprint_of
from kit.types import KitError

_INSTRUCTIONS_A_SECOND = 4e9
_LONGEST_MESSAGE = 2**23  # characters
# There are no files to import from, so a module must be loaded when the sandbox is built.
MODULES = (
    "abc array base64 binascii bisect calendar cmath collections collections.abc contextlib copy "
    "csv dataclasses datetime _strptime decimal difflib enum fractions functools graphlib hashlib "
    "heapq html io ipaddress itertools json keyword math numbers operator os pprint queue random "
    "re statistics string struct sys textwrap time typing unicodedata urllib.parse"
)
_WORLD = """package kit:sandbox;
world sandbox {
  import ask: func(message: string) -> string;
  export answer: func(message: string) -> string;
}
"""
_PROGRAM = f"""import {MODULES.replace(" ", ", ")}, encodings.ascii, encodings.latin_1
import guest, wit_world

random.seed(0)
os.urandom = random._urandom = random.Random(0).randbytes
time.time = time.monotonic = time.perf_counter = time.process_time = lambda: 0.0
solution, tests, dumps = guest.Solution(), guest.Tests(wit_world.ask), json.dumps

class WitWorld(wit_world.WitWorld):
    def answer(self, message):
        sys.path.clear()
        name, *arguments = json.loads(message)
        try:
            return dumps(getattr(tests if hasattr(tests, name) else solution, name)(*arguments))
        except BaseException:
            return "null"
"""
_BUILD = "import sys, componentize_py; sys.exit(componentize_py.script())"


class Stopped(Exception):
    """The code in an instance has failed, exited or passed a limit."""


@functools.cache
def _compiled() -> tuple[Any, Any]:
    """Return Wasmtime's engine and the program, which is built once for a machine."""
    try:
        import wasmtime
        from wasmtime.component import Component

        config = wasmtime.Config()
        config.consume_fuel = True
        engine, guest = wasmtime.Engine(config), Path(__file__).with_name("guest.py").read_text()
        sources = {"world.wit": _WORLD, "program.py": _PROGRAM, "guest.py": guest}
        versions = [metadata.version(name) for name in ("wasmtime", "componentize-py")]
        path = Path.home() / ".cache/grpo-kit" / f"sandbox-{fingerprint_of(sources, versions)}"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                with waiting("Building the sandbox", seconds=30):
                    data = Component(engine, _webassembly(sources)).serialize()
                path.with_suffix(".part").write_bytes(data)
                path.with_suffix(".part").replace(path)
        return engine, Component.deserialize_file(engine, str(path))
    except Exception as error:
        raise KitError(
            f"No code is run, because the sandbox can't start ({type(error).__name__}: {error}). "
            "Install requirements.txt, and check that ~/.cache/grpo-kit can be written."
        ) from error


def _webassembly(sources: dict[str, str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in sources.items():
            Path(folder, name).write_text(text)
        words = "--wit-path world.wit componentize --stub-wasi program --output sandbox.wasm"
        command = [sys.executable, "-I", "-c", _BUILD, *words.split()]
        done = subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr[-500:])
        return Path(folder, "sandbox.wasm").read_bytes()


class Instance:
    """A fresh interpreter. `ask` answers the messages that it sends."""

    def __init__(
        self, seconds: float, megabytes: int, ask: Callable[[str], str] = lambda message: ""
    ) -> None:
        engine, program = _compiled()
        from wasmtime import Store
        from wasmtime.component import Linker

        self._store, linker, self.is_stopped = Store(engine), Linker(engine), False
        self._store.set_limits(memory_size=megabytes << 20)
        self._store.set_fuel(int(seconds * _INSTRUCTIONS_A_SECOND))
        with linker.root() as root:
            root.add_func("ask", lambda store, message: ask(message))
        instance = linker.instantiate(self._store, program)
        self._answer: Any = instance.get_func(self._store, "answer")

    def pass_on(self, message: str) -> str:
        """Return the answer to a message, or "null" once the instance has stopped."""
        from wasmtime import WasmtimeError

        answer = "null"
        try:
            if not self.is_stopped:
                answer = self._answer(self._store, message)
                self._answer.post_return(self._store)
        except WasmtimeError:
            answer = "null"
        self.is_stopped = answer == "null" or len(answer) > _LONGEST_MESSAGE
        return "null" if self.is_stopped else answer

    def call(self, *message: Any) -> Any:
        try:
            answer = json.loads(self.pass_on(json.dumps(message)))
        except (ValueError, RecursionError):
            raise Stopped from None
        if self.is_stopped:
            raise Stopped
        return answer

    def close(self) -> None:
        self._store.close()
