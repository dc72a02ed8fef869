"""Watches the driver's code, folder, import path and environment. A look costs microseconds unless they changed."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import marshal
import multiprocessing
import os
import secrets
import sys
import threading
import types
from pathlib import Path
from typing import Any

import psutil

from ..backend.objects import store
from ..backend.primitives import (
    runtime_context,
)
from ..backend.session import require_ray
from .functions import OWN, DriverEnvironment, DriverLocation
from .modules import Module, changed_at, file_of, is_library, spec_of
from .pickling import nested_code

_STARTED = (psutil.Process().create_time() - 1) * 1e9


class _Watcher:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        # By name, with the spec that it was loaded from.
        self._seen: dict[str, tuple[Any, Module | None]] = {}
        self._modules: dict[str, Module] = {}
        self._imports: tuple[int, Any] = 0, None
        self._state: tuple[Any, ...] = ()
        self._latest: DriverEnvironment

    def look(self) -> DriverEnvironment:
        # Every import and reload moves its module to the end of `sys.modules`, with a new spec.
        try:
            count, last = len(sys.modules), spec_of(next(reversed(sys.modules.values())))
        except RuntimeError:  # another thread is importing
            count, last = -1, object()
        if count != self._imports[0] or last is not self._imports[1]:
            self._imports = count, last
            self._scan()
        try:
            folder = os.getcwd(), os.stat(".").st_ino
        except OSError:
            folder = None
        context = runtime_context()
        variables: Any = getattr(os.environ, "_data", os.environ)  # decoding them would take 50 times as long
        if (context.get_worker_id(), folder, sys.path, variables, self._modules) != self._state:
            state = context.get_worker_id(), folder, [*sys.path], dict(variables), self._modules
            path = [os.path.abspath(entry) for entry in sys.path if folder or os.path.isabs(entry)]
            working_dir = context.runtime_env.get("working_dir")
            place = DriverLocation(
                context.get_node_id(), sys.prefix, working_dir, folder, path, self._modules
            )
            environment = {
                name: value for name, value in os.environ.copy().items() if not OWN.fullmatch(name)
            }
            private = environment, bytes(multiprocessing.current_process().authkey)
            code = _digest(sorted(module.version for module in self._modules.values()))
            digest = _digest((code, folder, path, sorted(environment.items())))
            self._latest, self._state = DriverEnvironment(digest, code, store(place), store(private)), state
        return self._latest

    def _scan(self) -> None:
        modules = {}
        for name, module in sys.modules.copy().items():
            spec, seen = spec_of(module), self._seen.get(name)
            if seen is None or seen[0] is not spec:
                seen = self._seen[name] = spec, _taken(name, module, again=seen is not None)
            if seen[1]:
                modules[name] = seen[1]
        for name in list(modules):
            while (name := name.rpartition(".")[0]) and name not in modules:
                modules[name] = Module("", "", 0, None, [])
        self._modules = modules


def _taken(name: str, module: Any, again: bool) -> Module | None:
    """The code of a module that is the user's own, or that is installed but has been edited and reloaded."""
    file, spec = file_of(module), spec_of(module)
    if (
        not file.endswith(".py")
        or spec.name != name
        or name == "__main__"
        or (is_library(file) and not again)
    ):
        return None
    changed = changed_at(file)
    if not changed or (is_library(file) and changed < _STARTED):
        return None
    usual, code = type(spec.loader) is importlib.machinery.SourceFileLoader, None
    if not usual and not type(spec.loader).__module__.startswith("_pytest"):
        return None  # an import hook makes its code, as it will on a worker
    suspect = usual and changed > _STARTED  # it may have been edited since it was imported
    with contextlib.suppress(OSError, SyntaxError, ValueError, EOFError, ImportError):
        code = _outdated_bytecode(file) if suspect else None
        if code is None or not _matches(code, module, file):
            code = importlib.machinery.SourceFileLoader(name, file).get_code(name)
        else:
            changed = 0
    if code and suspect and not _matches(code, module, file):
        code = None
    folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
    return Module(secrets.token_hex(8), file, changed, marshal.dumps(code) if code else None, folders)


def _outdated_bytecode(file: str) -> types.CodeType | None:
    """An import brings the cache up to date. So if it is behind the file, it holds what was imported."""
    cache = Path(importlib.util.cache_from_source(file))
    if sys.dont_write_bytecode or not os.access(cache, os.W_OK) or changed_at(str(cache)) > changed_at(file):
        return None
    data = cache.read_bytes()
    return marshal.loads(data[16:]) if data.startswith(importlib.util.MAGIC_NUMBER) else None


def _matches(code: types.CodeType, module: Any, file: str) -> bool:
    """Whether the module's functions and methods are those that this code defines."""
    parts = set(nested_code(code))
    defined = {part.co_qualname for part in parts}
    members = list(object.__getattribute__(module, "__dict__").items())
    members += [pair for _, value in members if issubclass(type(value), type) for pair in vars(value).items()]
    live = [(name, value.__code__) for name, value in members if type(value) is types.FunctionType]
    return all(
        part in parts
        for name, part in live
        if (part.co_filename, part.co_name) == (file, name) and part.co_qualname in defined
    )


def _digest(value: Any) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()[:16]


_watcher = _Watcher()


def driver_environment() -> DriverEnvironment:
    require_ray()
    with _watcher.lock:
        return _watcher.look()
