"""wllama, which is llama.cpp built for browsers. A Space serves its own copy, taken from npm."""

from __future__ import annotations

import base64
import hashlib
import io
import tarfile
from pathlib import Path

import httpx

from kit.publishing.targets import write
from kit.types import KitError

VERSION = "3.13.0"
REGISTRY = "https://registry.npmjs.org"
CACHE = Path("~/.cache/grpo-kit/npm").expanduser()
# Each package's integrity hash as npm lists it, and its files by their names in a Space.
# `wllama-compat` is a slower build for browsers that lack newer WebAssembly, such as Safari.
_PACKAGES = {
    "wllama": (
        "ZvoRdQAn+E+18EvQ9qS036gudiI9rbZRBJgG/qNICPPwrA0Y6SMMdbziz/j7K/0WxcbJlhaRraVIYsnEy732NA==",
        {"index.js": "esm/index.min.js", "main.wasm": "esm/wasm/wllama.wasm", "LICENCE": "LICENCE"},
    ),
    "wllama-compat": (
        "MSWwyzVXpwkstvIGzOsQ9jlRm8kY5S5J0Gdw4E6M9mXqhgO/5tj+YNfxSoqN1GvsAOwui95JPtwX3hO6VZkbzg==",
        {"compat.js": "wasm/wllama.js", "compat.wasm": "wasm/wllama.wasm"},
    ),
}


def wllama_files() -> dict[str, bytes]:
    files = {}
    for package, (integrity, members) in _PACKAGES.items():
        with tarfile.open(fileobj=io.BytesIO(_archive(package, integrity))) as archive:
            for name, member in members.items():
                if content := archive.extractfile(f"package/{member}"):
                    files[f"wllama/{name}"] = content.read()
    return files


def _archive(package: str, integrity: str) -> bytes:
    def is_pinned(data: bytes) -> bool:
        return hashlib.sha512(data).digest() == base64.b64decode(integrity)

    cached = CACHE / f"{package}-{VERSION}.tgz"
    if cached.is_file() and is_pinned(data := cached.read_bytes()):
        return data
    address = f"{REGISTRY}/@wllama/{package}/-/{cached.name}"
    try:
        data = httpx.get(address, follow_redirects=True, timeout=30).raise_for_status().content
    except httpx.HTTPError as error:
        raise KitError(
            f"Can't download {address}, which runs the model in a browser: {error}\n"
            "Check the connection, or publish without browser=True (--browser)."
        ) from None
    if not is_pinned(data):
        raise KitError(f"{address} isn't the file that the kit pins, so nothing was published.")
    write({cached.name: data}, CACHE)
    return data
