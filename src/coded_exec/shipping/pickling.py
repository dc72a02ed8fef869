"""cloudpickle, mended where a copy would not behave as its original does."""

import contextlib
import dis
import functools
import importlib
import io
import marshal
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..backend.primitives import (
    ActorHandle,
    ObjectRef,
    cloudpickle,
    fetch,
)
from . import namespaces

LARGE = 2**18  # bytes from which a buffer travels apart from its pickle
SHARED = 100_000_000  # bytes above which an array is not copied for each process
# They cannot change or fail, so need no pickle of their own.
ATOMS = frozenset({int, float, bool, type(None)})
CACHED = type(functools.cache(abs))
_CONSTANT = ATOMS | {str, bytes, types.CodeType, types.EllipsisType}
_NAMED = type, types.FunctionType, types.BuiltinFunctionType
_BASICS = "__name__", "__package__", "__path__", "__file__"
_ATTRIBUTES = "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"
_GENERATORS = {("random", "Random"), ("torch", "Generator")} | {
    ("numpy", name) for name in ("Generator", "RandomState", "BitGenerator")
}
_references: ContextVar[list[Any]] = ContextVar("references")
has_shared = False  # whether this process has been given a read-only array in place of a writable one


class Unpicklable(TypeError, pickle.PicklingError):
    """Programs written for a process pool catch the second."""


class SplitPickle(NamedTuple):
    """A pickle with parts that Ray must see, to count references to them."""

    data: Any  # bytes, or their reference
    buffers: list[Any]  # large ones, as arrays of bytes or their references
    references: list[Any]  # the user's own


class _Deferred:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


class Pickler(cloudpickle.Pickler):
    """Pickles one value. `shelve` takes each large buffer. A `reply` goes back to where its classes came from."""

    def __init__(self, shelve: Callable[[memoryview], Any] | None = None, reply: bool = False) -> None:
        buffers: list[Any] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if shelve is None or buffer.raw().nbytes < LARGE:
                return True
            buffers.append(shelve(buffer.raw()))
            return False

        self._file, self._reply, self._shelving = io.BytesIO(), reply, shelve is not None
        self.dispatch_table: Any = {}  # cloudpickle's chain of tables is searched in Python, for each object
        for table in reversed(cloudpickle.Pickler.dispatch_table.maps):
            self.dispatch_table.update(table)
        super().__init__(self._file, 5, in_band)
        self.buffers = buffers
        self.references: list[Any] = []
        self.classes: list[type] = []  # those sent by value, which must live until the replies are in
        self.generators: list[str] = []
        self.modules: set[Any] = set()  # those that unpickling will import
        self._stand_ins: dict[int, tuple[Any, _Deferred]] = {}

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        """This runs for nearly every object, so the usual cases come first."""
        kind: Any = type(value)
        if kind is types.FunctionType:
            if value.__globals__ is vars(namespaces):
                return NotImplemented
            self.modules.add(value.__module__)
            return NotImplemented if _importable(value) else self._function(value)
        if issubclass(kind, type):
            self.modules.add(value.__module__)
            return NotImplemented if _importable(value) else self._class(value)
        if kind is _Deferred:
            return value.__reduce__()
        return self.reduce_instance(kind, value)

    def reduce_instance(self, kind: Any, value: Any) -> Any:
        if kind is types.BuiltinFunctionType:
            self.modules.add(value.__module__)
        if kind is CACHED and not _importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is functools.cached_property:  # it holds a lock
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is ObjectRef or kind is ActorHandle:
            self.references.append(value)
            return _reference, (len(self.references) - 1,)
        if issubclass(kind, BaseException) and _inherits_pickling(kind):
            return reduce_exception(value)
        if kind.__name__ == "ndarray" and self._shelving and value.nbytes >= LARGE and not value.flags.forc:
            dense = value.copy()  # NumPy hands over only a contiguous buffer
            dense.flags.writeable = value.flags.writeable
            return dense.__reduce_ex__(5)
        if _is_generator(kind):
            for module in "random", "numpy.random":
                if module in sys.modules and value is _usual_generator(module):
                    return _usual_generator, (module,)
            self.generators.append(kind.__name__)
        return NotImplemented

    def _class(self, kind: type) -> Any:
        if self._reply and namespaces.is_foreign(kind):
            return namespaces.known_class, (namespaces.token_of(kind), kind.__qualname__)
        reduced = super().reducer_override(kind)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, state, _, _, fill = reduced
        state[0].pop("__slotnames__", None)  # a cache of pickle's own, which would change the digest
        self.classes.append(kind)
        made = namespaces.token_of(kind), make, arguments
        return namespaces.empty_class, made, (fill, state), None, None, namespaces.fill_class

    def _function(self, function: Any) -> Any:
        """Unlike cloudpickle's, this lets an initializer keep its globals, and does not search `sys.modules`."""
        code, used, mentioned = _inspected(function.__code__, function.__code__.co_filename)
        space, closure = function.__globals__, function.__closure__ or ()
        names = {name: space[name] for name in used if name in space}
        contents = [_content(cell) for cell in closure]
        submodules = [
            found
            for value in (*names.values(), *(content[0] for content in contents if content))
            if isinstance(value, types.ModuleType)
            for found in _submodules(value.__name__, mentioned)
        ]
        attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
        attributes |= {"__annotations__": function.__annotations__, **vars(function)}
        basics = {name: space[name] for name in _BASICS if name in space}
        made = (
            code,
            self._stand_in(space, namespaces.namespace, id(space), basics),
            tuple(self._stand_in(cell, namespaces.empty_cell) for cell in closure) or None,
        )
        state = attributes, names, contents, submodules
        return namespaces.empty_function, made, state, None, None, namespaces.fill_function

    def _stand_in(self, original: Any, make: Callable[..., Any], *arguments: Any) -> _Deferred:
        """The same for the same original, so that functions which share globals or a cell still do."""
        return self._stand_ins.setdefault(id(original), (original, _Deferred(make, *arguments)))[1]


def loads(packed: bytes | SplitPickle, share: bool = False) -> Any:
    """Arrays are the caller's own, and writable if their originals were. With `share`, the largest are not."""
    global has_shared
    if isinstance(packed, bytes):
        return pickle.loads(packed)
    data, stored, references = packed
    buffers = fetch(stored) if stored and isinstance(stored[0], ObjectRef) else list(stored)
    for place, buffer in enumerate(buffers):
        if share and buffer.nbytes > SHARED:
            has_shared = True
        else:
            buffers[place] = buffer.copy()
    before = _references.set(references)
    try:
        return pickle.loads(data if isinstance(data, bytes) else fetch(data), buffers=buffers)
    finally:
        _references.reset(before)


def constants(function: Any) -> list[Any] | None:
    """All that a function's pickle is made of, if none of it can change in place. Mostly that is just modules."""
    parts, seen = [function], set()
    for part in parts:
        kind = type(part)
        if kind is tuple:
            parts += part
        elif kind is types.FunctionType and not _importable(part):
            if vars(part) or part.__kwdefaults__:
                return None
            if part not in seen:
                seen.add(part)
                code, space = part.__code__, part.__globals__
                parts += [
                    code,
                    *(getattr(part, name) for name in _ATTRIBUTES),
                    *part.__annotations__.values(),
                ]
                parts += [space.get(name, ...) for name in _inspected(code, code.co_filename)[1]]
                parts += [next(iter(_content(cell)), ...) for cell in part.__closure__ or ()]
        elif kind is types.ModuleType:
            if sys.modules.get(part.__name__) is not part or cloudpickle.list_registry_pickle_by_value():
                return None
        elif not (kind in _CONSTANT or (kind in _NAMED and _importable(part))):
            return None
    return parts


def enclose(message: tuple[Any, ...], plain: bool) -> Any:
    """Ray sends bytes much faster than other objects. A message is `plain` if it has nothing for Ray to count."""
    return pickle.dumps(message, 5) if plain else message


def disclose(message: Any) -> Any:
    return pickle.loads(message) if type(message) is bytes else message


def reduce_exception(error: BaseException) -> tuple[Any, ...]:
    """Rebuilds an exception without its `__init__`, whose arguments need not be its `args`."""
    kind = type(error)
    base: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    reduced = base.__reduce__(error)
    given = (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else reduced[1]
    attributes = {"args": error.args, **vars(error)}
    for owner in kind.__mro__:
        for name, member in vars(owner).items():
            # An AttributeError's `obj` may be anything, and of any size.
            if isinstance(member, types.MemberDescriptorType) and (owner, name) != (AttributeError, "obj"):
                with contextlib.suppress(AttributeError):
                    if (value := member.__get__(error)) is not None or owner.__module__ != "builtins":
                        attributes[name] = value
    return _empty_exception, (kind, base, given), attributes, None, None, _fill_exception


def _empty_exception(kind: type, base: Any, given: tuple[Any, ...]) -> BaseException:
    error = base.__new__(kind, *given)
    with contextlib.suppress(TypeError):  # a subclass may have given its base nothing that it takes
        base.__init__(error, *given)
    return error


def _fill_exception(error: BaseException, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError):  # read-only, and so set by `__new__`
            object.__setattr__(error, name, value)


def _inherits_pickling(kind: type) -> bool:
    return not any(
        "__reduce__" in vars(base) or "__reduce_ex__" in vars(base)
        for base in kind.__mro__
        if base.__module__ != "builtins"
    )


def _importable(function: Any) -> bool:
    module = function.__module__
    if module == "__main__" or module not in sys.modules:
        return False
    for name in cloudpickle.list_registry_pickle_by_value():
        if f"{module}.".startswith(f"{name}."):
            return False
    found: Any = sys.modules[module]
    for name in getattr(function, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is function


@functools.lru_cache(1024)
def _inspected(code: types.CodeType, _file: str) -> tuple[bytes, tuple[str, ...], tuple[str, ...]]:
    """The code as bytes, the globals that it uses, and every name in it. Equal code may be of different files."""
    parts = list(nested_code(code))
    steps = [step for part in parts for step in dis.get_instructions(part)]
    used = {step.argval for step in steps if "GLOBAL" in step.opname or step.opname == "LOAD_NAME"}
    mentioned = {name for part in parts for name in part.co_names}
    return marshal.dumps(code), tuple(sorted(used)), tuple(sorted(mentioned))


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _submodules(package: str, names: tuple[str, ...]) -> Iterator[str]:
    """`xml.dom.Node` works only where `xml.dom` has been imported."""
    for name in names:
        if (module := f"{package}.{name}") in sys.modules:
            yield module
            yield from _submodules(module, names)


def _content(cell: types.CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


@functools.lru_cache(1024)
def _is_generator(kind: Any) -> bool:
    return not issubclass(kind, random.SystemRandom) and any(
        (str(base.__module__).partition(".")[0], base.__name__) in _GENERATORS for base in kind.__mro__
    )


def _usual_generator(module: str) -> Any:
    """The one behind a module's own functions. Each process has its own, so `from random import random` works."""
    return getattr(importlib.import_module(module).random, "__self__", None)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reference(place: int) -> Any:
    return _references.get()[place]
