"""The user's own modules, imported as the driver has them, whatever their files hold by now."""

import contextlib
import functools
import importlib.machinery as machinery
import importlib.util
import marshal
import os
import site
import sys
import sysconfig
import time
import types
from typing import Any, NamedTuple

_PATHS = sysconfig.get_paths()
_LIBRARIES = tuple(
    os.path.join(resolve(folder), "")
    for folder in (
        *(_PATHS[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        os.path.dirname(os.path.dirname(__file__)),
    )
    for resolve in (os.path.abspath, os.path.realpath)
)


class Module(NamedTuple):
    """One import or reload on the driver."""

    version: str
    file: str  # empty for a package that is only a folder
    changed: int  # the file's time, in nanoseconds
    code: bytes | None  # None if the file was edited before its code could be taken
    folders: list[str] | None  # a package's path


def is_library(path: str) -> bool:
    path = os.path.join(path, "")
    return path.startswith(_LIBRARIES) or any(f"{kind}-packages{os.sep}" in path for kind in ("site", "dist"))


def spec_of(module: Any) -> Any:
    """Asking a lazy module for an attribute would load it."""
    try:
        return object.__getattribute__(module, "__dict__").get("__spec__")
    except AttributeError:
        return None


def file_of(module: Any) -> str:
    spec = spec_of(module)
    return spec.origin if getattr(spec, "has_location", False) else ""


def changed_at(file: str) -> int:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return 0


class _Loader(machinery.SourceFileLoader):
    def __init__(self, name: str, file: str, module: Module) -> None:
        super().__init__(name, file)
        self._module = module

    def get_code(self, name: str) -> types.CodeType:
        if self._module.code is None:
            raise RuntimeError(
                f"the module {name} was edited after this program imported it, so a worker would run other "
                f"code. Call importlib.reload({name}), or restart the program."
            )
        return marshal.loads(self._module.code)


class Importer:
    """A finder on `sys.meta_path`. `generation` counts the times that it has had to forget the user's modules."""

    def __init__(self) -> None:
        self.generation = 0
        self._wanted: dict[str, Module] = {}
        self._versions: dict[str, str] = {}
        self._asked = dict.fromkeys(sys.modules, time.time_ns())
        self._from_disk: dict[str, tuple[str, int]] = {}  # the file, and when it was read
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> machinery.ModuleSpec | None:
        self._asked[name] = time.time_ns()
        self._versions.pop(name, None)
        if (module := self._wanted.get(name)) is None:
            return None
        file, folders = module.file, module.folders
        if not os.path.exists(file):  # another node may keep the package, and its data, somewhere else
            others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
            if found := next(filter(None, others), None):
                if not (file and found.has_location and str(found.origin).endswith(".py")):
                    return found
                file, folders = str(found.origin), found.submodule_search_locations
        if not file:
            return machinery.ModuleSpec(name, None, is_package=True)
        self._versions[name] = module.version
        return importlib.util.spec_from_file_location(
            name, file, loader=_Loader(name, file, module), submodule_search_locations=folders and [*folders]
        )

    def follow(self, wanted: dict[str, Module]) -> None:
        """If any of the user's modules is out of date, all are imported anew, since they hold parts of each other."""
        while self._asked:
            name, when = self._asked.popitem()
            file = file_of(sys.modules.get(name))
            self._from_disk.pop(name, None)
            if name not in self._versions and name != "__main__" and file.endswith(".py"):
                self._from_disk[name] = file, when
                if is_library(file) and name not in wanted:
                    del self._from_disk[name]
        stale = {name for name, (file, when) in self._from_disk.items() if changed_at(file) > when}
        if wanted is not self._wanted:
            self._wanted = wanted
            for name, module in wanted.items():
                if module.file and name in sys.modules and not self._is_current(name, module):
                    stale.add(name)
        if stale:
            self._forget(stale)

    def _is_current(self, name: str, module: Module) -> bool:
        if name not in self._versions:  # read from disk, before the driver named it
            file = file_of(sys.modules[name])
            if not file.endswith(".py"):
                return True
            if name not in self._from_disk or changed_at(file) != module.changed:
                return False
            self._versions[name] = module.version
            del self._from_disk[name]
        return self._versions[name] == module.version

    def _forget(self, stale: set[str]) -> None:
        def top(name: str) -> str:
            return name.partition(".")[0]

        # A package with compiled parts seldom survives a second import, so it is spared unless it changed.
        suffixes = tuple(machinery.EXTENSION_SUFFIXES)
        spared = {top(name) for name, held in list(sys.modules.items()) if file_of(held).endswith(suffixes)}
        for name in stale | {name for name in (*self._versions, *self._from_disk) if top(name) not in spared}:
            self._versions.pop(name, None)
            self._from_disk.pop(name, None)
            module, (parent, _, child) = sys.modules.pop(name, None), name.rpartition(".")
            with contextlib.suppress(KeyError, AttributeError):
                if getattr(sys.modules[parent], child) is module:
                    delattr(sys.modules[parent], child)
        importlib.invalidate_caches()
        self.generation += 1


importer = functools.cache(Importer)  # a driver never installs it
