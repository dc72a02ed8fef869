"""Keeps the pickles that release 0.1.0 made loadable, although the classes that they name have moved.

A pickle names each class by its module and its name, and unpickling imports that module. When a module of this
package does not exist, the finder in `__init__.py` asks `find_spec` here, which makes it up from the table below.

So a row works only for a module that is gone. To rename a class that users' pickles hold, or one of its fields,
rename its file too and add a row. tests/test_released.py loads pickles that the release made.
"""

import pkgutil
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old "module:name" within the package, and where it is now. After that come any fields that were renamed, as
# "old=new". With no new name, the field is a cached value that is dropped, and so worked out again.
ALIASES = {
    "files.matrices:read_matrix": "data.formats.matrices:read_matrix",
    "files.parquet:MissingPackage": "data.formats.parquet:MissingPackage",
    "functions.executor:Executor": "executor.executor:Executor",
    "functions.registration:register_joblib": "executor.joblib_registration:register_joblib",
    "operations.operator:CodedMatrix": "products.coded_matrix:CodedMatrix",
    "operations.resident:Result": "engine.resident:Result",
    "planning.comparison:Comparison": "planning.comparisons:Comparison families=strategies measured=",
    "planning.crews:Crew": "planning.worker_times:WorkerTimes",
    "planning.crews:Sample": "planning.worker_times:Sample",
    "planning.laws:TaskTimes": "planning.task_times:TaskTimes",
    "planning.strategies:Goal": "planning.candidates:Goal",
    "planning.strategies:Option": "planning.candidates:Candidate crew=worker_times family=strategy",
    "planning.strategies:Setting": "planning.strategy:Setting",  # only the dropped `measured` holds these
    "runtime.function_loop:BrokenPool": "executor.loop:BrokenPool",
    "runtime.master:WorkerInfo": "engine.master:WorkerInfo",
    "simulation.simulator:simulate": "scheduling.simulator:simulate",
    "theory.decoding:AnyK": "theory.rules:AnyK",
    "theory.decoding:Enumerated": "theory.rules:Enumerated",
    "theory.decoding:Groups": "theory.rules:Groups",
    "theory.decoding:Pieces": "theory.rules:AnyChunks",
    "theory.laws:Gamma": "theory.derived:Gamma",
    "theory.laws:Steps": "theory.derived:Steps",
    "theory.laws:Stretched": "theory.derived:Stretched law=distribution",
    "theory.sums:_Tabulated": "theory.convolution:_Tabulated",
    "worker.pickling:Unpicklable": "shipping.pickling:Unpicklable",
    "worker.residents:Resident": "shipping.per_process:PerProcess",
    "worker.residents:per_process": "shipping.per_process:per_process",
}


def find_spec(module: str) -> ModuleSpec | None:
    """The spec of a module that is gone, or of a package that held one. None for any other name."""
    known = any(f"{__package__}.{old}".startswith((f"{module}:", f"{module}.")) for old in ALIASES)
    return ModuleSpec(module, _AliasLoader(), is_package=True) if known else None


class _AliasLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        for old, row in ALIASES.items():
            old_module, name = old.split(":")
            if f"{__package__}.{old_module}" == module.__name__:
                new, *fields = row.split()
                target = pkgutil.resolve_name(f"{__package__}.{new}")
                renamed = dict(field.split("=") for field in fields)
                setattr(module, name, _renaming_fields(target, renamed) if renamed else target)


def _renaming_fields(current: type, renamed: dict[str, str]) -> type:
    """A stand-in for a class. An instance takes its pickled state under the new names, and becomes a `current`."""

    def set_state(self: object, state: dict[str, object]) -> None:
        object.__setattr__(self, "__class__", current)
        for old, value in state.items():
            if name := renamed.get(old, old):
                vars(self)[name] = _as_strategies(value) if name in ("strategy", "strategies") else value

    return type(current.__name__, (current,), {"__setstate__": set_state})


def _as_strategies(names: object) -> object:
    """The release's plans hold a strategy, or a tuple of them, by name."""
    from .planning.strategy import STRATEGIES

    return [STRATEGIES[name] for name in names] if isinstance(names, tuple) else STRATEGIES[str(names)]
