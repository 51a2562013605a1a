"""The entry point of a worker process, which imports minigpt as it was when the server started.

Otherwise a replacement would run an edited model.py, and one response would mix two models.
A worker imports this module and snapshot.py from disk, so neither may import others at the top.
"""

import gc
import os
import signal
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any, NamedTuple


class SourceFile(NamedTuple):
    path: str
    code: bytes
    mtime: float


def read_sources() -> dict[str, SourceFile]:
    """Return the package's source files, by module name."""
    package, sources = Path(__file__).parents[1], {}
    for path in package.rglob("*.py"):
        parts = path.relative_to(package.parent).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        with suppress(FileNotFoundError):  # an editor's lock file may be a dangling link
            sources[name] = SourceFile(str(path), path.read_bytes(), path.stat().st_mtime)
    return sources


class _SourceLoader(SourceFileLoader):
    """Loads `source` instead of the file. Cached bytecode is used if it matches `source`."""

    def __init__(self, name: str, source: SourceFile) -> None:
        super().__init__(name, source.path)
        self._source = source

    def get_data(self, path: str) -> bytes:
        return self._source.code if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> dict[str, Any]:
        return {"mtime": self._source.mtime, "size": len(self._source.code)}


class _SourceFinder:
    def __init__(self, sources: dict[str, SourceFile]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if (source := self._sources.get(name)) is None:
            return None
        return spec_from_file_location(name, source.path, loader=_SourceLoader(name, source))


def run_process(pipes: dict[str, Any], *arguments: Any) -> None:
    """Call `run_worker`. The first message on the quick queue is the result of `read_sources`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server handles Ctrl-C and closes the pipes
    gc.disable()  # until the models are loaded
    with suppress(EOFError, ConnectionError):  # the server exited while we were loading
        sys.meta_path.insert(0, _SourceFinder(pipes["quick"].recv()))
        from minigpt.engine.worker import run_worker

        run_worker(pipes, *arguments)
    os._exit(0)  # a normal exit crashes if the slow queue's thread is inside torch
