"""Makes a worker import the user's own modules as the driver has them, whatever their files hold by now.

The driver sends the compiled code of each such module (snapshot.py). On a worker, an import hook serves that code,
and unloads the modules when the driver reloads one. Installed libraries are imported from disk as usual.
"""

import contextlib
import functools
import importlib
import marshal
import os
import site
import sys
import sysconfig
import time
import types
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from typing import Any, NamedTuple

# The folders of the standard library, of installed packages and of coded_exec itself, each ending in a separator.
_LIBRARY_FOLDERS = tuple(
    os.path.join(resolve(folder), "")
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        os.path.dirname(os.path.dirname(__file__)),
    )
    for resolve in (os.path.abspath, os.path.realpath)
)


class ModuleSnapshot(NamedTuple):
    """A module as one import or reload on the driver made it."""

    version: str  # random, and new for each import or reload
    file: str  # empty for a package that has no code to send, such as one that is only a folder
    modified_at: int  # the file's time in nanoseconds, or 0 if the file no longer holds this code
    code: bytes | None  # marshalled. It is None if the file was edited before the code could be taken.
    folders: list[str] | None  # a package's `__path__`


def is_library(path: str) -> bool:
    """Whether a file or folder belongs to Python or to an installed package, and so is not the user's own."""
    path = os.path.join(path, "")
    installed = any(f"{kind}-packages{os.sep}" in path for kind in ("site", "dist"))
    return installed or path.startswith(_LIBRARY_FOLDERS)


def spec_of(module: object) -> ModuleSpec | None:
    """Reads `__spec__` without the usual attribute lookup, which would make a lazy module load itself."""
    try:
        return object.__getattribute__(module, "__dict__").get("__spec__")
    except AttributeError:
        return None


def file_of(module: object) -> str:
    """The file that a module was loaded from, or an empty string."""
    spec = spec_of(module)
    return (spec.origin or "") if spec is not None and getattr(spec, "has_location", False) else ""


def modified_at(file: str) -> int:
    """The file's time in nanoseconds, or 0 if it is missing."""
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return 0


def _top_package(name: str) -> str:
    return name.partition(".")[0]


class _SnapshotLoader(SourceFileLoader):
    def __init__(self, name: str, file: str, snapshot: ModuleSnapshot) -> None:
        super().__init__(name, file)
        self._snapshot = snapshot

    def get_code(self, name: str) -> types.CodeType:
        if self._snapshot.code is None:
            raise RuntimeError(
                f"the module {name} was edited after this program imported it, so a worker would run other "
                f"code. Call importlib.reload({name}), or restart the program."
            )
        return marshal.loads(self._snapshot.code)


class SnapshotImporter:
    """A worker's import hook. Making one installs it at the front of `sys.meta_path`.

    It also tracks the user's modules that were imported from disk, as one is that only a function on the worker
    imports. Those are unloaded when their files change.
    """

    def __init__(self) -> None:
        # How often modules have been unloaded. Whatever was built from them in an earlier generation is stale.
        self.generation = 0
        # These four are keyed by the module's name.
        self._snapshots: dict[str, ModuleSnapshot] = {}  # the driver's latest
        self._versions: dict[str, str] = {}  # of the loaded modules that match a snapshot
        self._from_disk: dict[str, tuple[str, int]] = {}  # the file and time of import of the user's others
        self._new_imports = dict.fromkeys(sys.modules, time.time_ns())  # the time of each import since `sync`
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        self._new_imports[name] = time.time_ns()
        self._versions.pop(name, None)
        if (snapshot := self._snapshots.get(name)) is None:
            return None
        file, folders = snapshot.file, snapshot.folders
        if not os.path.exists(file):
            # This node may keep the package somewhere else. Give the module that path, so it finds its data files.
            others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
            if found := next(filter(None, others), None):
                if not (file and found.has_location and str(found.origin).endswith(".py")):
                    return found
                file, folders = str(found.origin), found.submodule_search_locations
        if not file:
            return ModuleSpec(name, None, is_package=True)
        self._versions[name] = snapshot.version
        loader, folders = _SnapshotLoader(name, file, snapshot), folders and [*folders]
        return spec_from_file_location(name, file, loader=loader, submodule_search_locations=folders)

    def sync(self, snapshots: dict[str, ModuleSnapshot]) -> None:
        """Takes the driver's latest snapshots, and unloads the user's modules if any of them is out of date."""
        while self._new_imports:
            name, imported_at = self._new_imports.popitem()
            file = file_of(sys.modules.get(name))
            self._from_disk.pop(name, None)
            from_source = name not in self._versions and name != "__main__" and file.endswith(".py")
            if from_source and (name in snapshots or not is_library(file)):
                self._from_disk[name] = file, imported_at
        stale = {name for name, (file, read_at) in self._from_disk.items() if modified_at(file) > read_at}
        if snapshots is not self._snapshots:
            self._snapshots = snapshots
            for name, snapshot in snapshots.items():
                if snapshot.file and name in sys.modules and not self._is_current(name, snapshot):
                    stale.add(name)
        if stale:
            self._unload(stale)

    def _is_current(self, name: str, snapshot: ModuleSnapshot) -> bool:
        if name not in self._versions:
            # It was imported from disk before the driver sent it. It can stay if its file is the one the driver read.
            file = file_of(sys.modules[name])
            if not file.endswith(".py"):
                return True
            if name not in self._from_disk or modified_at(file) != snapshot.modified_at:
                return False
            self._versions[name] = snapshot.version
            del self._from_disk[name]
        return self._versions[name] == snapshot.version

    def _unload(self, stale: set[str]) -> None:
        """Unloads the user's other modules along with the stale ones, since they may hold objects from those."""
        # A package with compiled extensions seldom survives a second import, so only its stale modules are unloaded.
        suffixes, loaded = tuple(EXTENSION_SUFFIXES), sys.modules.copy()
        compiled = {_top_package(name) for name in loaded if file_of(loaded[name]).endswith(suffixes)}
        others = {name for name in (*self._versions, *self._from_disk) if _top_package(name) not in compiled}
        for name in stale | others:
            self._versions.pop(name, None)
            self._from_disk.pop(name, None)
            module, (parent, _, child) = sys.modules.pop(name, None), name.rpartition(".")
            # Remove it from its package too, or `from parent import child` would still find it.
            with contextlib.suppress(KeyError, AttributeError):
                if getattr(sys.modules[parent], child) is module:
                    delattr(sys.modules[parent], child)
        importlib.invalidate_caches()
        self.generation += 1


# The hook is installed on first use, which never happens on a driver.
importer = functools.cache(SnapshotImporter)
