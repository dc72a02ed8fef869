"""Coded computation and backup tasks on Ray, so that slow or dead workers do not hold up a job."""

import sys
from importlib.machinery import ModuleSpec

import lazy_loader

__version__ = "0.1.0"

# Every worker imports this package, so names load on first use. They are listed in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


class _AliasFinder:
    """Finds the modules that old pickles name. It comes last, so it is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        from .aliases import find_spec

        return find_spec(name)


sys.meta_path.append(_AliasFinder())
