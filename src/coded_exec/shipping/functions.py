"""A serialized function, and how a worker takes on the driver's environment before it unpickles one."""

import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..backend.primitives import ObjectRef, fetch, runtime_context
from ..backend.private_ray import device_variables
from ..backend.process_state import set_variables
from .log_settings import LogSettings, apply_log_settings
from .modules import ModuleSnapshot, importer, is_library
from .pickling import SplitPickle

DIGEST_BYTES = 16  # Digests are SHA-256, cut to this length.
# Environment variables that each process keeps to itself: Ray's settings and ours, the hash seed, thread counts,
# and devices. Ray is asked for the names of further devices.
_NOT_FORWARDED = re.compile(
    r"_*RAY_.*|CODED_EXEC_.*|SPT_NOENV|PYTHONHASHSEED|.*_(NUM|MAX|MAXIMUM)_THREADS|OMP_THREAD_LIMIT|"
    r".*_VISIBLE_(DEVICES|CORES|CHIPS|MODULES)|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL|ONEAPI_DEVICE_SELECTOR|"
    r"ZE_AFFINITY_MASK|RBLN_DEVICES|TPU_.*_BOUNDS"
)
# A worker on another Python installation keeps these too.
_PYTHON_VARIABLES = "PATH", "VIRTUAL_ENV", "PYTHONPATH"

# A current directory, or None if it is gone. The inode that follows the path shows if it was removed and made again.
Folder = tuple[str, int] | None


def is_forwarded(variable: str) -> bool:
    """Whether workers take this environment variable from the driver."""
    return not _NOT_FORWARDED.fullmatch(variable) and variable not in device_variables()


class DriverLocation(NamedTuple):
    """Where the driver runs and finds its code, and what it logs. Workers on every node fetch this."""

    node_id: str
    prefix: str  # its `sys.prefix`, which identifies the Python installation
    working_dir: str | None  # of its Ray runtime environment
    folder: Folder
    path: list[str]  # its `sys.path`, made absolute
    modules: dict[str, ModuleSnapshot]  # the user's own, by name
    logging: LogSettings


class DriverEnvironment(NamedTuple):
    """The state of the driver's process. It holds references, so a worker fetches it only when it has changed."""

    digest: bytes  # of the modules, the current directory, the import path, the variables and logging
    code: bytes  # a digest of the modules alone
    location: ObjectRef  # to a `DriverLocation`
    # To the environment variables and multiprocessing's key. These are secrets, so only workers on the driver's own
    # node fetch them.
    private: ObjectRef


@dataclass(frozen=True, eq=False)
class SerializedFunction:
    """A function as it travels to workers, with what it captures and the environment that it is to run in."""

    digest: bytes  # It changes when the function, what it captures or the driver's environment does.
    content: bytes | SplitPickle
    driver: DriverEnvironment
    per_process_keys: tuple[bytes, ...] = ()  # the keys of the `per_process` objects in it
    imports: frozenset[str] = frozenset()  # the modules that unpickling it imports. It does not travel.
    # What the driver must keep alive. It does not travel.
    held: Sequence[object] = field(default=(), repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        return SerializedFunction, (self.digest, self.content, self.driver, self.per_process_keys)


class _EnvironmentMirror:
    """Applies only what the driver has changed since last time, so that what an initializer has set is kept."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # These three are as they were last applied.
        self._digest = b""
        self._location = DriverLocation("", "", None, None, [], {}, LogSettings({}, None))
        self._variables: dict[str, str] | None = None
        # The user's folders that were put on `sys.path`. They are taken off again when the driver drops them.
        self._added_paths: set[str] = set()

    def apply_environment(self, driver: DriverEnvironment) -> None:
        """Makes this process's environment and modules match the driver's."""
        with self._lock:
            if driver.digest != self._digest:
                self._apply(driver)
            importer().sync(self._location.modules)

    def _apply(self, driver: DriverEnvironment) -> None:
        location, context = fetch(driver.location), runtime_context()
        same_node = location.node_id == context.get_node_id()
        same_python = same_node and location.prefix == sys.prefix
        # What the user has set in this actor's own runtime environment wins over the driver's.
        own_env = context.runtime_env
        if same_node:
            variables, authkey = fetch(driver.private)
            kept = {*own_env.get("env_vars", ()), *(() if same_python else _PYTHON_VARIABLES)}
            self._apply_variables(variables, kept)
            multiprocessing.current_process().authkey = authkey  # A Manager's proxies need the driver's.
        has_own_folder = own_env.get("working_dir") not in (None, location.working_dir)
        if location.folder != self._location.folder and not has_own_folder:
            _change_directory(location.folder[0] if location.folder else "", same_node)
        if location.path != self._location.path:
            path = [entry for entry in location.path if same_python or not is_library(entry)]
            own = [entry for entry in sys.path if entry not in self._added_paths and entry not in path]
            sys.path[:] = path + own
            self._added_paths = {entry for entry in path if not is_library(entry)}
        apply_log_settings(location.logging, self._location.logging)
        importlib.invalidate_caches()
        self._digest, self._location = driver.digest, location

    def _apply_variables(self, wanted: dict[str, str], kept: set[str]) -> None:
        before = dict(os.environ) if self._variables is None else self._variables
        changed = {name for name in {*before, *wanted} - kept if before.get(name) != wanted.get(name)}
        set_variables({name: wanted.get(name) for name in changed if is_forwarded(name)})
        if "TZ" in changed:
            time.tzset()
        self._variables = wanted


def _change_directory(folder: str, same_node: bool) -> None:
    """A worker on another node stays where it is if it has no such folder."""
    try:
        os.chdir(folder)
    except OSError:
        if same_node:
            # The driver's folder has been removed, so its relative paths find nothing. To behave the same, move
            # into a folder that is then removed too.
            with tempfile.TemporaryDirectory() as empty:
                os.chdir(empty)


apply_environment = _EnvironmentMirror().apply_environment
