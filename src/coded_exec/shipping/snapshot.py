"""Takes snapshots of the driver's environment: its modules' code, directory, import path, variables and logging.

A snapshot is asked for each time that a function is sent, so it takes microseconds unless something has changed.
"""

import contextlib
import hashlib
import importlib.util
import marshal
import multiprocessing
import os
import secrets
import sys
import threading
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path

import psutil

from ..backend.objects import store
from ..backend.primitives import runtime_context
from ..backend.session import require_ray
from .functions import DIGEST_BYTES, DriverEnvironment, DriverLocation, Folder, is_forwarded
from .log_settings import LogSettings, current_log_settings
from .modules import ModuleSnapshot, file_of, is_library, modified_at, spec_of
from .pickling import nested_code

# When this process started, in nanoseconds, less a second because the system reports that only roughly. A file that
# is older cannot have been edited since it was imported.
_STARTED_AT = (psutil.Process().create_time() - 1) * 1e9
_PYC_HEADER_BYTES = 16


class _EnvironmentTracker:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        # For each module that has been examined: the spec that it was loaded from, and its snapshot if it has one.
        self._examined: dict[str, tuple[object, ModuleSnapshot | None]] = {}
        self._modules: dict[str, ModuleSnapshot] = {}  # those that workers are to import from their snapshots
        self._module_count, self._last_spec = 0, object()  # of `sys.modules`, when it was last scanned
        self._latest: DriverEnvironment
        self._inputs: tuple[object, ...] = ()  # what `_latest` was made from

    def snapshot(self) -> DriverEnvironment:
        """Returns the driver's environment. It is the same object as last time, unless something has changed."""
        require_ray()
        with self._lock:
            # An import or a reload puts its module at the end of `sys.modules` with a new spec, so it is enough to
            # look at the length and the last entry.
            try:
                count, last_spec = len(sys.modules), spec_of(next(reversed(sys.modules.values())))
            except RuntimeError:  # Another thread is importing.
                count, last_spec = -1, None

            if count < 0 or count != self._module_count or last_spec is not self._last_spec:
                self._module_count, self._last_spec = count, last_spec
                self._scan_modules()
            try:
                folder = os.getcwd(), os.stat(".").st_ino
            except OSError:
                folder = None
            # Each Ray session gives the driver a new ID, and references from an earlier one are of no use.
            session = runtime_context().get_worker_id()
            variables = getattr(os.environ, "_data", os.environ)  # Decoding them would take 50 times as long.
            logs = current_log_settings()
            if (session, folder, sys.path, variables, self._modules, logs) != self._inputs:
                inputs = session, folder, [*sys.path], dict(variables), self._modules, logs
                self._latest, self._inputs = _store_environment(folder, self._modules, logs), inputs
            return self._latest

    def _scan_modules(self) -> None:
        modules = {}
        for name, module in sys.modules.copy().items():
            spec, entry = spec_of(module), self._examined.get(name)
            if entry is None or entry[0] is not spec:
                snapshot = _snapshot_module(name, module, reloaded=entry is not None)
                entry = self._examined[name] = spec, snapshot
            if entry[1]:
                modules[name] = entry[1]
        # A worker must also be able to import the packages above these, which may be mere folders.
        for name in list(modules):
            while (name := name.rpartition(".")[0]) and name not in modules:
                modules[name] = ModuleSnapshot(version="", file="", modified_at=0, code=None, folders=[])
        self._modules = modules


def _store_environment(
    folder: Folder, modules: dict[str, ModuleSnapshot], logs: LogSettings
) -> DriverEnvironment:
    context = runtime_context()
    path = [os.path.abspath(entry) for entry in sys.path if folder or os.path.isabs(entry)]
    working_dir = context.runtime_env.get("working_dir")
    location = DriverLocation(context.get_node_id(), sys.prefix, working_dir, folder, path, modules, logs)
    variables = {key: text for key, text in os.environ.copy().items() if is_forwarded(key)}
    private = variables, bytes(multiprocessing.current_process().authkey)
    code = _digest(sorted(module.version for module in modules.values()))
    digest = _digest((code, folder, path, sorted(variables.items()), logs))
    return DriverEnvironment(digest, code, store(location), store(private))


def _snapshot_module(name: str, module: object, reloaded: bool) -> ModuleSnapshot | None:
    """Takes the code of a module that is the user's own, or that is installed but has been edited and reloaded.

    Returns None for any other, which a worker imports in the usual way.
    """
    file, spec = file_of(module), spec_of(module)
    if spec is None or not file.endswith(".py") or spec.name != name or name == "__main__":
        return None
    installed = is_library(file)
    modified = 0 if installed and not reloaded else modified_at(file)
    if not modified or (installed and modified < _STARTED_AT):
        return None
    standard_loader = type(spec.loader) is SourceFileLoader
    if not standard_loader and not type(spec.loader).__module__.startswith("_pytest"):
        return None  # An import hook makes its code, and will do so on a worker too.
    # Python does not keep a module's code after running it. If the file may have been edited since then, the code
    # has to be found in the bytecode cache or the file, and checked against the functions that are in memory.
    maybe_edited, code = standard_loader and modified > _STARTED_AT, None
    with contextlib.suppress(OSError, SyntaxError, ValueError, EOFError, ImportError):
        code = _outdated_bytecode(file) if maybe_edited else None
        if code is None or not _matches(code, module, file):
            code = SourceFileLoader(name, file).get_code(name)
        else:
            # The file has other code, so a worker's own import of it must not pass for this snapshot.
            modified = 0
    if code and maybe_edited and not _matches(code, module, file):
        code = None
    folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
    marshalled = marshal.dumps(code) if code else None
    return ModuleSnapshot(secrets.token_hex(8), file, modified, marshalled, folders)


def _outdated_bytecode(file: str) -> types.CodeType | None:
    """Returns the file's cached bytecode if that is older than the file.

    An import updates the cache wherever it can write it. So an older cache has the code that was imported.
    """
    cache = Path(importlib.util.cache_from_source(file))
    updatable = not sys.dont_write_bytecode and os.access(cache, os.W_OK)
    if not updatable or modified_at(str(cache)) > modified_at(file):
        return None
    data = cache.read_bytes()
    return marshal.loads(data[_PYC_HEADER_BYTES:]) if data.startswith(importlib.util.MAGIC_NUMBER) else None


def _matches(code: types.CodeType, module: object, file: str) -> bool:
    """Whether each function and method that both `code` and the loaded module define has the same bytecode."""
    compiled = set(nested_code(code))
    defined = {each.co_qualname for each in compiled}
    members = list(object.__getattribute__(module, "__dict__").items())
    members += [pair for _, value in members if issubclass(type(value), type) for pair in vars(value).items()]
    loaded = [(name, value.__code__) for name, value in members if type(value) is types.FunctionType]
    return all(
        each in compiled
        for name, each in loaded
        if (each.co_filename, each.co_name) == (file, name) and each.co_qualname in defined
    )


def _digest(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()[:DIGEST_BYTES]


driver_environment = _EnvironmentTracker().snapshot
