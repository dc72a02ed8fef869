"""Pickling, by cloudpickle with changes where a copy would not behave as its original does.

- Functions and classes that cannot be imported are rebuilt by namespaces.py.
- An exception is rebuilt without calling its `__init__`.
- A subclass of NumPy's array keeps its attributes, and a masked array the hardness of its mask.
- `functools.cache` and `functools.cached_property` can be sent by value. A cached function arrives with no entries.
- The global generators of `random` and `numpy.random` stand for the receiving process's own.
- Large buffers, and Ray's references, are kept outside the pickle: see `SplitPickle`.
"""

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
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar

from ..backend.primitives import ActorHandle, ObjectRef, cloudpickle, fetch
from . import namespaces

PROTOCOL = 5  # the first in which buffers can be kept out of band
OUT_OF_BAND_BYTES = 2**18  # A buffer of this size or more travels apart from its pickle.
SHARED_ARRAY_BYTES = 100_000_000  # A larger array may stay in the object store, with no copy in each process.
# Values of these types are immutable and always picklable, so they can go in a message without a pickle of their own.
SCALAR_TYPES = frozenset({int, float, bool, type(None)})
# The type of a function wrapped by `functools.cache` or `lru_cache`.
CACHED_FUNCTION_TYPE = type(functools.cache(abs))
_IMMUTABLE_TYPES = SCALAR_TYPES | {str, bytes, types.CodeType, types.EllipsisType}
_IMPORTABLE_TYPES = type, types.FunctionType, types.BuiltinFunctionType
_MODULE_ATTRIBUTES = "__name__", "__package__", "__path__", "__file__"  # Every function takes these along.
_FUNCTION_ATTRIBUTES = "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"
# The classes of random generators, by package. They are given by name, so that the packages need not be imported.
_NUMPY_GENERATORS = {"Generator", "RandomState", "BitGenerator"}
_GENERATORS = {"random": {"Random"}, "torch": {"Generator"}, "numpy": _NUMPY_GENERATORS}

Reference = ObjectRef | ActorHandle
StoredT = TypeVar("StoredT")

_loading_references: ContextVar[Sequence[Reference]] = ContextVar("references")  # of the pickle being loaded
has_shared_arrays = False  # whether this process has been given a read-only array in place of a writable one


class Unpicklable(TypeError, pickle.PicklingError):
    """A value cannot be sent. It is also a PicklingError, which programs written for a process pool catch."""


class SplitPickle(NamedTuple):
    """A pickle with its large buffers and its references kept outside it, where Ray can see them.

    Ray keeps an object alive by counting the references to it, and cannot count one that is hidden in bytes.
    """

    data: bytes | ObjectRef  # the pickle itself, which is in the object store if it is large
    buffers: list[Any]  # NumPy arrays of bytes from a worker, or references to such arrays from the driver
    references: list[Reference]  # those that were in the user's value


class Deferred:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


class Pickler(cloudpickle.Pickler, Generic[StoredT]):
    """Pickles one value, and notes what it met on the way.

    Args:
        store: Takes each large buffer, which is then left out of the pickle. Without it, all stay in.
        reply: Whether the value is going back to the driver, which has the classes that came from there.
        references: Whether Ray's references are set aside, for a `SplitPickle`. Otherwise Ray pickles them itself,
            and keeps their objects for as long as this process lives.
        smallest: The bytes from which a buffer counts as large.
    """

    def __init__(
        self,
        store: Callable[[memoryview], StoredT] | None = None,
        reply: bool = False,
        references: bool = True,
        smallest: int = OUT_OF_BAND_BYTES,
    ) -> None:
        buffers: list[StoredT] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if store is None or buffer.raw().nbytes < smallest:
                return True
            buffers.append(store(buffer.raw()))
            return False

        self._file, self._reply, self._out_of_band = io.BytesIO(), reply, store is not None
        self._sets_references_aside = references
        # cloudpickle's table is a ChainMap, which would be searched by Python code for every object. Flatten it.
        self.dispatch_table: Any = {}
        for table in reversed(cloudpickle.Pickler.dispatch_table.maps):
            self.dispatch_table.update(table)
        super().__init__(self._file, PROTOCOL, in_band)
        self.buffers = buffers  # what `store` returned, in order
        self.references: list[Reference] = []  # The pickle has only their positions in this list.
        self.classes: list[type] = []  # those sent by value, which must live until the replies are in
        self.generators: list[str] = []  # the class names of the random generators that were copied
        self.modules: set[str | None] = set()  # those that unpickling will import
        # By the id of a dict of globals or a cell: that object, so that its id is not reused, and its stand-in.
        self._stand_ins: dict[int, tuple[object, Deferred]] = {}

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        """pickle's hook, which returns NotImplemented for the default treatment.

        It runs for nearly every object, so the usual cases come first.
        """
        kind = type(value)
        if kind is types.FunctionType:
            if value.__globals__ is vars(namespaces):  # The functions that rebuild others always go by name.
                return NotImplemented
            self.modules.add(value.__module__)
            return NotImplemented if is_importable(value) else self._reduce_function(value)
        if issubclass(kind, type):
            self.modules.add(value.__module__)
            return NotImplemented if is_importable(value) else self._reduce_class(value)
        if kind is Deferred:
            return value.__reduce__()
        return self.reduce_instance(kind, value)

    def reduce_instance(self, kind: type, value: Any) -> object:
        """`reducer_override` for all but functions and classes. Subclasses add their own cases here."""
        if kind is types.BuiltinFunctionType:
            self.modules.add(value.__module__)
        if kind is types.ModuleType:
            self.modules.add(value.__name__)
        if kind is CACHED_FUNCTION_TYPE and not is_importable(value):
            return _with_cache, (value.__wrapped__, value.cache_parameters())
        if kind is functools.cached_property:  # It holds a lock, which cannot be pickled.
            return kind, (value.func,), {"attrname": value.attrname}
        if (kind is ObjectRef or kind is ActorHandle) and self._sets_references_aside:
            self.references.append(value)
            return _reference_at, (len(self.references) - 1,)
        if issubclass(kind, BaseException) and _has_default_pickling(kind):
            return reduce_exception(value)
        large_array = kind.__name__ == "ndarray" and self._out_of_band and value.nbytes >= OUT_OF_BAND_BYTES
        if large_array and not value.flags.forc:
            # NumPy puts an array out of band only if it is contiguous, in Fortran's order or C's.
            contiguous = value.copy()
            contiguous.flags.writeable = value.flags.writeable
            return contiguous.__reduce_ex__(PROTOCOL)
        if _is_array_subclass(kind):
            return _reduce_array_subclass(value)
        if _is_generator(kind):
            for module in "random", "numpy.random":
                if module in sys.modules and value is _global_generator(module):
                    return _global_generator, (module,)
            self.generators.append(kind.__name__)
        return NotImplemented

    def _reduce_class(self, cls: type) -> object:
        """Wraps cloudpickle's way of sending a class by value, to give the class its token."""
        if self._reply and namespaces.is_foreign(cls):
            return namespaces.known_class, (namespaces.token_of(cls), cls.__qualname__)
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) < 6:  # cloudpickle sends it by name, as with NoneType.
            return reduced
        make, arguments, state, _, _, fill = reduced
        state[0].pop("__slotnames__", None)  # pickle caches this on the class, which would change the digest.
        self.classes.append(cls)
        skeleton = namespaces.token_of(cls), make, arguments
        return namespaces.empty_class, skeleton, (fill, state), None, None, namespaces.fill_class

    def _reduce_function(self, function: types.FunctionType) -> object:
        """Unlike cloudpickle's way, this lets an initializer keep its globals, and does not scan `sys.modules`."""
        code, global_names, all_names = analyze_code(function.__code__, function.__code__.co_filename)
        scope, closure = function.__globals__, function.__closure__ or ()
        used_globals = {name: scope[name] for name in global_names if name in scope}
        cell_contents = [cell_content(cell) for cell in closure]
        submodules = [
            submodule
            for value in (*used_globals.values(), *(content[0] for content in cell_contents if content))
            if isinstance(value, types.ModuleType)
            for submodule in _used_submodules(value.__name__, all_names)
        ]
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        attributes |= {"__annotations__": _annotations(function), **vars(function)}
        module_attributes = {name: scope[name] for name in _MODULE_ATTRIBUTES if name in scope}
        new_globals = self._stand_in(scope, namespaces.globals_for, id(scope), module_attributes)
        new_cells = tuple(self._stand_in(cell, namespaces.empty_cell) for cell in closure) or None
        top_level_name = function.__name__ if scope.get(function.__name__) is function else ""
        skeleton = code, new_globals, new_cells, top_level_name
        state = attributes, used_globals, cell_contents, submodules
        return namespaces.empty_function, skeleton, state, None, None, namespaces.fill_function

    def _stand_in(self, original: object, make: Callable[..., object], *arguments: object) -> Deferred:
        """Each original has one stand-in, so that functions which share their globals or a cell still do."""
        return self._stand_ins.setdefault(id(original), (original, Deferred(make, *arguments)))[1]


def loads(packed: bytes | SplitPickle, share: bool = False) -> Any:
    """Unpickles a value. Its arrays are private copies, which are writable if their originals were.

    With `share`, an array above `SHARED_ARRAY_BYTES` is a read-only view of the object store instead.
    """
    if isinstance(packed, bytes):
        return pickle.loads(packed)
    stored = packed.buffers
    buffers = fetch(stored) if stored and isinstance(stored[0], ObjectRef) else stored
    return loads_with(
        packed, [buffer if share and is_shared(buffer) else buffer.copy() for buffer in buffers]
    )


def loads_with(packed: SplitPickle, buffers: Sequence[object]) -> Any:
    """Unpickles a value whose arrays are to be views of these buffers."""
    token = _loading_references.set(packed.references)
    try:
        return pickle.loads(
            packed.data if isinstance(packed.data, bytes) else fetch(packed.data), buffers=buffers
        )
    finally:
        _loading_references.reset(token)


def is_shared(buffer: Any) -> bool:
    """Whether a buffer from the object store is too large to copy. A later error can then say why it is read-only."""
    global has_shared_arrays
    has_shared_arrays |= (shared := buffer.nbytes > SHARED_ARRAY_BYTES)
    return shared


def split(value: object, reply: bool, smallest: int = OUT_OF_BAND_BYTES) -> tuple[SplitPickle, list[type]]:
    """Pickles a value for Ray to carry, without copying its large buffers. Also returns the classes sent by value."""

    def as_array(buffer: memoryview) -> object:
        import numpy as np  # here, since it is a large part of a process's start and many functions do without it

        return np.frombuffer(buffer, np.uint8)

    pickler = Pickler(as_array, reply, smallest=smallest)
    return SplitPickle(pickler.dumps(value), pickler.buffers, pickler.references), pickler.classes


def constant_parts(function: object) -> list[object] | None:
    """Lists every object that a function's pickle would be made of, or returns None if any of them is mutable.

    So if two such lists hold the very same objects, the pickles would be the same. Importable functions, classes and
    modules count as constants, since only their names are pickled. Many functions use nothing else.
    """
    parts: list[Any] = [function]
    expanded = set()
    for part in parts:  # The list grows as it is read.
        kind = type(part)
        if kind is tuple:
            parts += part
        elif kind is types.FunctionType and not is_importable(part):
            if vars(part) or part.__kwdefaults__:
                return None
            if part not in expanded:
                expanded.add(part)
                code, scope = part.__code__, part.__globals__
                parts += [code, *(getattr(part, name) for name in _FUNCTION_ATTRIBUTES)]
                parts += _annotations(part).values()
                # An Ellipsis stands for a global or a cell that has no value.
                parts += [scope.get(name, ...) for name in analyze_code(code, code.co_filename)[1]]
                parts += [next(iter(cell_content(cell)), ...) for cell in part.__closure__ or ()]
        elif kind is types.ModuleType:
            if sys.modules.get(part.__name__) is not part or cloudpickle.list_registry_pickle_by_value():
                return None
        elif not (kind in _IMMUTABLE_TYPES or (kind in _IMPORTABLE_TYPES and is_importable(part))):
            return None
    # A lambda in a loop is a new object each time. If it shares no cell with another function, and is not known by a
    # name of its script, then all that its pickle takes from that object is which globals it has.
    root = parts[0]
    if (
        type(root) is types.FunctionType
        and expanded == {root}
        and root.__globals__.get(root.__name__) is not root
    ):
        parts[0] = root.__globals__
    return parts


def encode_message(message: tuple[object, ...], plain: bool) -> bytes | tuple[object, ...]:
    """Prepares a message for an actor call or its reply. Ray sends bytes much faster than other objects.

    Only a `plain` message is turned into bytes. One with references or large buffers must be left for Ray to see.
    """
    return pickle.dumps(message, PROTOCOL) if plain else message


def decode_message(message: bytes | tuple[object, ...]) -> Any:
    """The inverse of `encode_message`."""
    return pickle.loads(message) if type(message) is bytes else message


def reduce_exception(error: BaseException) -> tuple[Any, ...]:
    """Pickles an exception so that it is rebuilt without its own `__init__`.

    By default pickle calls the class with the exception's `args`, which need not be what its `__init__` takes.
    """
    kind = type(error)
    base: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    reduced = base.__reduce__(error)
    arguments = (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else reduced[1]
    attributes = {"args": error.args, **vars(error)}
    # Add what `vars` does not show: `__slots__`, and those fields of built-in exceptions that are set.
    for owner in kind.__mro__:
        for name, member in vars(owner).items():
            # An AttributeError's `obj` is left out, since it may be anything, and of any size.
            if isinstance(member, types.MemberDescriptorType) and (owner, name) != (AttributeError, "obj"):
                with contextlib.suppress(AttributeError):
                    if (value := member.__get__(error)) is not None or owner.__module__ != "builtins":
                        attributes[name] = value
    return _empty_exception, (kind, base, arguments), attributes, None, None, _fill_exception


def _empty_exception(kind: type, base: Any, arguments: tuple[object, ...]) -> BaseException:
    error = base.__new__(kind, *arguments)
    with contextlib.suppress(TypeError):  # A subclass's `args` may not suit its built-in base.
        base.__init__(error, *arguments)
    return error


def _fill_exception(error: BaseException, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError):  # The attribute is read-only, so `__new__` has set it.
            object.__setattr__(error, name, value)


@functools.lru_cache(1024)
def _is_array_subclass(kind: type) -> bool:
    """Whether it is a subclass of NumPy's array that leaves its pickling to NumPy, which would lose something."""
    bases = [(str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__]
    own = kind.__mro__[: bases.index(("numpy", "ndarray"))] if ("numpy", "ndarray") in bases else ()
    methods = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}
    return bool(own) and all(base.__name__ == "MaskedArray" or methods.isdisjoint(vars(base)) for base in own)


def _reduce_array_subclass(value: Any) -> tuple[object, ...]:
    """The plain array, and the attributes, which hold a mask too. A memory map arrives without its file."""
    ndarray = sys.modules["numpy"].ndarray
    attributes = _without_maps(getattr(value, "__dict__", {}))
    return _view_as, (ndarray.view(value, ndarray), type(value)), attributes, None, None, _set_attributes


def _without_maps(attributes: dict[str, Any]) -> dict[str, object]:
    """A masked array keeps the attributes of the array that it masks, in two dicts."""
    return {
        name: None
        if name == "_mmap"
        else _without_maps(value)
        if name in ("_optinfo", "_basedict")
        else value
        for name, value in attributes.items()
    }


def _view_as(array: Any, kind: type) -> object:
    return array.view(kind)


def _set_attributes(value: object, attributes: dict[str, object]) -> None:
    getattr(value, "__dict__", {}).update(attributes)


def _annotations(function: types.FunctionType) -> dict[str, object]:
    """From Python 3.14 they are evaluated when asked for, and may name what was imported only for type checkers."""
    try:
        return function.__annotations__
    except Exception:
        annotationlib = importlib.import_module("annotationlib")
        return annotationlib.get_annotations(function, format=annotationlib.Format.STRING)


def _has_default_pickling(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if base.__module__ != "builtins")
    return not any("__reduce__" in vars(base) or "__reduce_ex__" in vars(base) for base in bases)


def is_importable(value: object) -> bool:
    """Whether a function or class can go by name: its name leads to it, and the user has not asked otherwise."""
    module = value.__module__
    if module == "__main__" or module not in sys.modules:
        return False
    for name in cloudpickle.list_registry_pickle_by_value():
        if f"{module}.".startswith(f"{name}."):
            return False
    found: object = sys.modules[module]
    for name in getattr(value, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is value


@functools.lru_cache(1024)
def analyze_code(code: types.CodeType, _file: str) -> tuple[bytes, tuple[str, ...], tuple[str, ...]]:
    """Returns the code as bytes, the names of the globals that it uses, and all its names, attributes included.

    The file is part of the cache's key, since code objects from different files can compare equal.
    """
    blocks = list(nested_code(code))
    instructions = [instruction for block in blocks for instruction in dis.get_instructions(block)]
    global_names = {op.argval for op in instructions if "GLOBAL" in op.opname or op.opname == "LOAD_NAME"}
    all_names = {name for block in blocks for name in block.co_names}
    return marshal.dumps(code), tuple(sorted(global_names)), tuple(sorted(all_names))


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields a code object, and those of the functions and classes that are defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _used_submodules(package: str, names: tuple[str, ...]) -> Iterator[str]:
    """Yields the loaded submodules that code with these names may reach through the package.

    A worker must import them too: `xml.dom.Node` works only where `xml.dom` has been imported, and not just `xml`.
    """
    for name in names:
        if (module := f"{package}.{name}") in sys.modules:
            yield module
            yield from _used_submodules(module, names)


def cell_content(cell: types.CellType) -> tuple[object, ...]:
    """A tuple of the cell's value, or an empty tuple if its variable has not been assigned."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


@functools.lru_cache(1024)
def _is_generator(kind: type) -> bool:
    """Whether instances are random generators with a state, so that all their copies draw the same numbers."""
    return not issubclass(kind, random.SystemRandom) and any(
        base.__name__ in _GENERATORS.get(str(base.__module__).partition(".")[0], ()) for base in kind.__mro__
    )


def _global_generator(module: str) -> object:
    """The generator behind a module's own functions, to which `from random import random` binds a method."""
    return getattr(importlib.import_module(module).random, "__self__", None)


def _with_cache(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _reference_at(index: int) -> Reference:
    return _loading_references.get()[index]
