"""A function on its way to a worker, and how that worker comes to stand where the driver stands."""

import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..backend.primitives import (
    fetch,
    runtime_context,
)
from .modules import Module, importer, is_library
from .pickling import SplitPickle, loads

# Ray's settings, thread counts and devices are each process's own.
OWN = re.compile(
    r"_*RAY_.*|CODED_EXEC_.*|SPT_NOENV|.*_(NUM|MAX|MAXIMUM)_THREADS|OMP_THREAD_LIMIT|.*_VISIBLE_(DEVICES|CORES|"
    r"CHIPS|MODULES)|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL|ONEAPI_DEVICE_SELECTOR|RBLN_DEVICES|TPU_.*_BOUNDS"
)


class DriverLocation(NamedTuple):
    """What every node may know of the driver."""

    node_id: str
    prefix: str
    working_dir: str | None  # of its Ray runtime environment
    folder: tuple[str, int] | None  # with its inode, since a folder may be removed and made again
    path: list[str]
    modules: dict[str, Module]


class DriverEnvironment(NamedTuple):
    """The driver's state. Both parts are references, and only the driver's own node fetches the environment."""

    digest: bytes
    code: bytes  # a digest of the modules alone
    place: Any
    environment: Any


@dataclass(frozen=True, eq=False)
class SerializedFunction:
    """`digest` changes when the function, what it captures or the driver's state does."""

    digest: bytes
    content: bytes | SplitPickle
    driver: DriverEnvironment
    residents: tuple[bytes, ...] = ()  # the keys of the `per_process` objects in it
    held: Any = field(default=None, repr=False)  # what must stay alive on the driver

    def open(self) -> Any:
        """Makes this process follow the driver, and returns a fresh copy of the function."""
        follow(self.driver)
        return loads(self.content, share=True)

    def __reduce__(self) -> Any:
        return SerializedFunction, (self.digest, self.content, self.driver, self.residents)


class _Follower:
    """Applies only what the driver has changed, so that what an initializer has set stays."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._digest = b""
        self._place = DriverLocation("", "", None, None, [], {})
        self._environment: dict[str, str] | None = None
        self._added: set[str] = set()

    def follow(self, driver: DriverEnvironment) -> None:
        if driver.digest != self._digest:
            place, context = fetch(driver.place), runtime_context()
            here, asked = place.node_id == context.get_node_id(), context.runtime_env
            alike = here and place.prefix == sys.prefix
            if here:
                own = {*asked.get("env_vars", ()), *(() if alike else ("PATH", "VIRTUAL_ENV", "PYTHONPATH"))}
                variables, key = fetch(driver.environment)
                self._set_environment(variables, own)
                multiprocessing.current_process().authkey = key  # a Manager's proxies need the driver's
            if place.folder != self._place.folder and asked.get("working_dir") in (None, place.working_dir):
                _enter(place.folder[0] if place.folder else "", here)
            if place.path != self._place.path:
                path = [entry for entry in place.path if alike or not is_library(entry)]
                sys.path[:] = path + [e for e in sys.path if e not in self._added and e not in path]
                self._added = {entry for entry in path if not is_library(entry)}
            importlib.invalidate_caches()
            self._digest, self._place = driver.digest, place
        importer().follow(self._place.modules)

    def _set_environment(self, wanted: dict[str, str], own: set[str]) -> None:
        before = dict(os.environ) if self._environment is None else self._environment
        for name in {*before, *wanted} - own:
            if before.get(name) != wanted.get(name) and not OWN.fullmatch(name):
                if name in wanted:
                    os.environ[name] = wanted[name]
                else:
                    os.environ.pop(name, None)
                if name == "TZ":
                    time.tzset()
        self._environment = wanted


def _enter(folder: str, here: bool) -> None:
    try:
        os.chdir(folder)
    except OSError:
        if here:  # it has been removed, so a relative path must find nothing, as it does on the driver
            with tempfile.TemporaryDirectory() as empty:
                os.chdir(empty)


_follower = _Follower()


def follow(driver: DriverEnvironment) -> None:
    with _follower.lock:
        _follower.follow(driver)
