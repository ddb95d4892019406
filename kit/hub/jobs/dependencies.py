"""The files, modules and packages that a job needs besides the kit."""

from __future__ import annotations

import ast
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kit.types import KitError

MOST_BYTES = 500 * 2**20
_FOUND_EVERYWHERE = {"kit", "__main__", *sys.stdlib_module_names}
_projects_by_module = cache(importlib.metadata.packages_distributions)


def project_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def check_size(size: int, last: object) -> None:
    if size > MOST_BYTES:
        raise KitError(
            f"With {last}, what the job sends comes to over {MOST_BYTES // 2**20} MB. "
            "Put large data in a Hub dataset, and name that."
        )


class Dependencies:
    """Collects `files`, by their place in the job's folder, and `packages`, by project name."""

    def __init__(self, packages: Iterable[str]) -> None:
        self.files: dict[str, Path] = {}
        self.packages = {project_of(package): package for package in packages}
        self._seen = set(_FOUND_EVERYWHERE)
        self._size = 0

    def add_path(self, path: Path) -> str:
        """Send a file or a folder. One under the working folder keeps its relative path."""
        path = path.expanduser().absolute()
        if not path.exists():
            raise KitError(f"There is no file {path} to send with the job. Check the path.")
        place = place_here(path) or path.resolve().name
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            within = file.relative_to(path)
            if file.is_file() and not any(p.startswith((".", "__pycache__")) for p in within.parts):
                self._add_file(Path(place, within).as_posix(), file)
        return place

    def place_of(self, path: Path) -> str | None:
        """Return where a file, or a folder that was sent, is in the job."""
        for place, file in self.files.items():
            if file == path:
                return place
            if path in file.parents and Path(place).is_relative_to(path.name):
                return path.name
        return None

    def _add_file(self, place: str, file: Path) -> None:
        file = file.resolve()
        if place in self.files:
            if self.files[place] != file:
                raise KitError(f"{file} and {self.files[place]} would both be {place}. Rename one.")
            return
        self.files[place] = file
        self._size += file.stat().st_size
        check_size(self._size, file)
        if file.suffix == ".py":
            for name in _imports(file):
                self.add_module(name)

    def add_module(self, name: str) -> None:
        """Pin an installed module at its version here, and send the source of the user's own."""
        top = name.partition(".")[0]
        if name in self._seen or top in _FOUND_EVERYWHERE or not top:
            return
        self._seen.add(name)
        if f"{name}.".startswith("google.colab."):
            raise KitError(
                "A reward or the task uses google.colab, which a job doesn't have. Take it out; "
                'keys can be sent as secrets={"NAME": value}.'
            )
        try:
            spec = importlib.util.find_spec(top)
        except ValueError:
            return  # made at run time, so it is pickled whole
        if spec is None:
            return  # optional, or the rehearsal will miss it too
        homes = [Path(home) for home in spec.submodule_search_locations or [spec.origin or ""]]
        if any(part.endswith("-packages") for home in homes for part in home.parts):
            self._pin(name)
            return
        for home in homes:
            if home.is_dir():
                for file in sorted(home.rglob("*.py")):
                    self._add_file(Path(top, file.relative_to(home)).as_posix(), file)
            else:
                self._add_file(home.name, home)

    def _pin(self, module: str) -> None:
        names = sorted(set(_projects_by_module().get(module.partition(".")[0], ())))
        prefix = module.replace(".", "/")
        for found in map(importlib.metadata.distribution, names):
            shared = len(names) > 1  # several projects can fill one package, as `google` is
            if shared and not any(str(file).startswith(prefix) for file in found.files or ()):
                continue
            project = project_of(found.name)
            if project in self.packages:
                continue
            if "vcs_info" in (found.read_text("direct_url.json") or ""):
                raise KitError(
                    f"{found.name} was installed from a repository, so the job can't find it by "
                    f'name. Pass packages=["{found.name} @ git+URL"].'
                )
            self.packages[project] = f"{project}=={found.version.partition('+')[0]}"


def place_here(path: Path) -> str | None:
    """Return a path relative to the working folder, if it is inside that."""
    path, here = path.resolve(), Path.cwd().resolve()
    inside = path.is_relative_to(here) and here != here.parent
    return path.relative_to(here).as_posix() if inside else None


def _imports(file: Path) -> list[str]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError) as error:
        raise KitError(f"{file} would be sent with the job, but isn't Python: {error}") from None
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    froms = [node for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return plain + [node.module or "" for node in froms]
