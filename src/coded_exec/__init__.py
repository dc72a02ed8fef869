"""Coded computation and backup tasks on Ray, so that slow or dead workers do not hold up a job."""

import lazy_loader

__version__ = "0.1.0"

# Every worker imports this package, so names load on first use. They are listed in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
