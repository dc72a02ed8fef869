"""Digests of functions and values that are equal for equal objects, in any process.

A pickle will not do: it varies with the order of a set, with which equal objects happen to be the same object, and with
line numbers. So this walks an object as pickle would, and leaves those out.

A digest has two halves. The first covers values: arguments, what a function captures, and the *names* of functions and
classes. The second covers the *code* of the user's own functions and classes, and is empty if there is none. Only the
first goes into a call's key. So a stored result can be found after an edit, and be seen to be stale.
"""

import enum
import functools
import hashlib
import marshal
import os
import pickle
import sys
import types
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..backend.primitives import ActorHandle, ObjectRef
from ..shipping.memory_maps import mapped_file
from ..shipping.packing import StoredBuffer, store_once
from ..shipping.pickling import (
    CACHED_FUNCTION_TYPE,
    OUT_OF_BAND_BYTES,
    PROTOCOL,
    Pickler,
    analyze_code,
    cell_content,
    is_importable,
)
from ..shipping.tensors import RawTensor
from .code_digests import DIGEST_SIZE, code_digest, hashed, imported_names, is_users_module, modules_digest

Digest = bytes  # the values' half, and then the code's half if there is one
PLAIN_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_MARSHAL_VERSION = 2  # the last that does not record which objects are shared or interned
# A class's members that say where or how it was defined, or that Python fills in by itself.
_INCIDENTAL = frozenset(
    {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__static_attributes__"}
    | {"__slotnames__", "_abc_impl", "__annotations__", "__annotate_func__", "__annotations_cache__"}
    | {"__dataclass_fields__", "_value2member_map_", "_hashable_values_"}
)
_DEFINITIONS = types.FunctionType, type, CACHED_FUNCTION_TYPE


class NotStorable(Exception):
    """A call depends on, or changes, something that no digest can cover."""


def plain_bytes(value: Any) -> bytes:
    """The bytes of a plain value, or of a tuple or list of them."""
    return marshal.dumps(value, _MARSHAL_VERSION)


def combined(tag: bytes, parts: Iterable[Digest]) -> Digest:
    parts = list(parts)
    values = hashed(b"\0".join([tag, *[part[:DIGEST_SIZE] for part in parts]]))
    codes = b"".join([part[DIGEST_SIZE:] for part in parts])
    return values + hashed(codes) if codes else values


class Digester:
    """For objects that do not change while it lives."""

    def __init__(self) -> None:
        # The copies of its large buffers in Ray's store, where they are bound anyway. Each knows its digest, so for as
        # long as one is kept, the same contents need only be compared with it.
        self.stored: list[StoredBuffer] = []
        self._reducer: Pickler[memoryview] | None = None
        # By id: the object, so that the id is not reused, and its digest or, while it is being walked, its place.
        self._known: dict[int, tuple[object, Digest]] = {}
        self._path: list[str] = []  # for each object that is being walked, its name if it has one

    def digest(self, value: Any) -> Digest:
        kind = type(value)
        if kind in PLAIN_TYPES or (kind in (tuple, list) and PLAIN_TYPES.issuperset(map(type, value))):
            return hashed(plain_bytes(value))
        if isinstance(value, enum.Enum):
            # Its class holds it, and that cycle must look the same from each member.
            return self._all(b"member", kind, value._name_, value._value_)
        if id(value) not in self._known:
            # A class often refers to itself. Its name, unlike its place, does not vary with the order of a set.
            name = _name(value) if isinstance(value, _DEFINITIONS) else ""
            place = self._path.count(name) if name else (len(self._path), len(self._known))
            self._known[id(value)] = value, hashed(f"cycle {name} {place}".encode())
            self._path.append(name)
            try:
                self._known[id(value)] = value, self._walk(kind, value)
            except BaseException:
                del self._known[id(value)]
                raise
            finally:
                self._path.pop()
        return self._known[id(value)][1]

    def _all(self, tag: bytes, *values: object) -> Digest:
        return combined(tag, map(self.digest, values))

    def _walk(self, kind: type, value: Any) -> Digest:
        if kind in (tuple, list):
            return self._all(kind.__name__.encode(), *value)
        if kind is dict:  # Its order counts, since a function can see it.
            return self._all(b"dict", list(value), list(value.values()))
        if isinstance(value, set | frozenset):
            members = combined(b"members", sorted(map(self.digest, value)))
            return combined(
                b"set", [members, self.digest(kind), self.digest(getattr(value, "__dict__", None))]
            )
        if isinstance(value, _DEFINITIONS):
            return self._definition(value)
        if isinstance(value, types.ModuleType):
            return hashed(f"module {value.__name__}".encode()) + modules_digest((value.__name__,))
        if kind is types.CodeType:
            return code_digest(value)
        if isinstance(value, ObjectRef | ActorHandle):
            raise NotStorable("it is given one of Ray's references, which means nothing to another run")
        if kind in (pickle.PickleBuffer, bytearray):
            return combined(kind.__name__.encode(), [self._buffer(pickle.PickleBuffer(value).raw())])
        if isinstance(value, np.ndarray) and (digest := self._array(kind, value)):
            return digest
        return self._all(b"object", *self._parts(kind, value))

    def _parts(self, kind: type, value: Any) -> tuple[object, ...]:
        """What an object is made of. That is its pickle's recipe, except where equal objects have different ones."""
        if kind is getattr(sys.modules.get("pandas"), "DataFrame", None):
            # Its columns may be stored in any blocks.
            return (
                kind,
                value.index,
                value.columns,
                value.attrs,
                *(column.array for _, column in value.items()),
            )
        if isinstance(value, getattr(sys.modules.get("pandas.api.extensions"), "ExtensionArray", ())):
            if type(value).__name__ == "NumpyExtensionArray":
                return kind, np.asarray(value)
            if hasattr(value, "_pa_array"):
                # Arrow's buffers may have any padding, and be cut into any chunks.
                return kind, str(vars(value).get("_dtype")), value._pa_array.to_pylist()
        is_tensor = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
        if is_tensor and str(value.layout) == "torch.strided" and not value.is_quantized:
            # Its pickle holds its address.
            return kind, *RawTensor.of(value), str(value.device), value.requires_grad, value.grad, vars(value)
        self._reducer = reducer = self._reducer or Pickler(lambda buffer: buffer)
        recipe: Any = reducer.reduce_instance(kind, value)
        if recipe is NotImplemented:
            reduce = reducer.dispatch_table.get(kind)
            recipe = reduce(value) if reduce else value.__reduce_ex__(PROTOCOL)
        if isinstance(recipe, str):  # It is a global, such as a built-in function.
            return getattr(value, "__module__", None), recipe
        return tuple(list(each) if isinstance(each, Iterator) else each for each in recipe)

    def _array(self, kind: type, array: np.ndarray) -> Digest | None:
        whole = mapped_file(array)
        if whole is not None and array.flags.writeable:
            raise NotStorable("it is given a writable memory map, and skipping it would skip its writes")
        if kind not in (np.ndarray, np.memmap):
            return None
        described = self.digest([kind.__name__, str(array.dtype), *array.shape])
        if whole is not None and array.size:
            status = os.stat(str(whole.filename))
            version = status.st_ino, status.st_mtime_ns, status.st_ctime_ns
            content = _file_digest(str(whole.filename), whole.offset, whole.nbytes, version)
            view = self.digest([array.ctypes.data - whole.ctypes.data, *array.strides])
            return combined(b"map", [described, content, view])
        if array.dtype.hasobject:
            return combined(b"objects", [described, self.digest(array.ravel().tolist())])
        # One in Fortran's order is taken as it lies, since a copy would cost more than a digest that is known.
        transposed = array.flags.f_contiguous and not array.flags.c_contiguous
        flat = np.ascontiguousarray(array.T if transposed else array).reshape(-1)
        content = self._buffer(flat.view(np.uint8).data if flat.nbytes else memoryview(b""))
        return combined(b"array %d" % transposed, [described, content])

    def _buffer(self, buffer: memoryview) -> Digest:
        if buffer.nbytes < OUT_OF_BAND_BYTES:
            return hashlib.sha256(buffer).digest()[:DIGEST_SIZE]
        self.stored.append(stored := store_once(buffer))
        return stored.digest[:DIGEST_SIZE]

    # Functions and classes

    def _definition(self, root: Any) -> Digest:
        """A function or a class, with all the user's own that it refers to, and the data that any of them captures.

        Which helpers there are belongs to the code's half. So an edit that calls a new one leaves the key as it was.
        """
        root = root.__wrapped__ if isinstance(root, CACHED_FUNCTION_TYPE) and not _is_library(root) else root
        if _is_library(root):
            return hashed(_name(root).encode())
        # A lambda has no name to go by, so its code stands for one.
        anonymous = root.__name__ == "<lambda>" and not isinstance(root, type)
        name = code_digest(root.__code__) if anonymous else hashed(_name(root).encode())
        captured: dict[str, list[Digest]] = {}
        code, reached, namesakes = [], [root], Counter[str]()
        for definition in reached:  # The list grows as it is read.
            # Closures and classes from one factory share a name, and each has data of its own.
            owner = "" if anonymous and definition is root else _name(definition)
            owner, namesakes[owner] = f"{owner}#{namesakes[owner]}", namesakes[owner] + 1
            if isinstance(definition, type):
                members = _members_of_class(definition, owner)
            else:
                own, package = definition.__code__, definition.__globals__.get("__package__")
                code += [code_digest(own), modules_digest(imported_names(own, package))]
                members = _members_of_function(definition, owner)
            for label, value, is_code in members:
                if not is_code:
                    captured.setdefault(label, []).append(self._captured(definition, value))
                    continue
                code.append(f"{label.rpartition(' ')[2]} is {_name(value)};".encode())
                inner = value.__wrapped__ if isinstance(value, CACHED_FUNCTION_TYPE) else value
                followed = isinstance(inner, types.FunctionType | type) and not _is_library(value)
                if followed and not any(inner is other for other in reached):
                    reached.append(inner)
        data = [combined(label.encode(), dict.fromkeys(captured[label])) for label in sorted(captured)]
        return combined(b"definition", [name + hashed(b"".join(code)), *data])

    def _captured(self, definition: Any, value: object) -> Digest:
        try:
            return self.digest(value)
        except (TypeError, pickle.PicklingError):
            # A worker imports this module for itself, so it may hold a lock or a connection, which no pickle can.
            if definition.__module__ == "__main__":
                raise
            return hashed(_name(type(value)).encode())


# What a definition refers to: a label, the object, and whether that counts as code and not as captured data.
_Members = Iterator[tuple[str, Any, bool]]


def _members_of_function(function: types.FunctionType, name: str) -> _Members:
    code = function.__code__
    _, global_names, all_names = analyze_code(code, code.co_filename)
    scope = function.__globals__
    if is_users_module(module := scope.get("__name__")) or module not in sys.modules:
        for used in global_names:
            if used in scope:
                yield from _binding(str(module), used, scope[used], all_names)
    for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        for value in cell_content(cell):
            yield from _binding(name, variable, value, all_names)
    if function.__defaults__ or function.__kwdefaults__:
        yield f"{name} defaults", (function.__defaults__, function.__kwdefaults__), False
    for attribute, value in vars(function).items():
        yield f"{name} {attribute}", value, attribute == "__wrapped__" and isinstance(value, _DEFINITIONS)


def _binding(
    owner: str, name: str, value: Any, used: tuple[str, ...], within: tuple[str, ...] = ()
) -> _Members:
    """A function under its own name is a helper. One under another, such as `activation`, was chosen like a value."""
    is_module = isinstance(value, types.ModuleType)
    is_helper = (
        isinstance(value, (*_DEFINITIONS, types.BuiltinFunctionType, np.ufunc)) and value.__name__ == name
    )
    yield f"{owner} {name}", value, is_module or is_helper
    if is_module and value.__name__ not in within and _holds_users_code(value):
        for attribute in used:
            if attribute in vars(value) and not attribute.startswith("__"):
                inner = vars(value)[attribute]
                yield from _binding(value.__name__, attribute, inner, used, (*within, value.__name__))


def _holds_users_code(module: types.ModuleType) -> bool:
    """A package that is only a folder has no file to tell by."""
    is_folder = vars(module).get("__file__") is None and "__path__" in vars(module)
    return is_folder or is_users_module(module.__name__)


def _members_of_class(cls: type, owner: str) -> _Members:
    for base in (type(cls), *cls.__bases__):
        yield "base", base, True
    for name, member in sorted(vars(cls).items(), key=lambda pair: str(pair[0])):
        functions: list[Any]
        if isinstance(member, property):
            functions = [member.fget, member.fset, member.fdel]
        elif isinstance(member, staticmethod | classmethod):
            functions = [member.__func__]
        else:
            functions = [member.func if isinstance(member, functools.cached_property) else member]
        for each in functions:
            if (
                isinstance(each, types.MemberDescriptorType | types.GetSetDescriptorType)
                or name in _INCIDENTAL
            ):
                continue
            is_method = isinstance(each, _DEFINITIONS) and each.__name__ == name
            # Python's own generated methods, such as a dataclass's `__repr__`, keep working state in their closures.
            if is_method and name == "__repr__" and hasattr(each, "__wrapped__"):
                each = each.__wrapped__
            yield f"{owner} {type(member).__name__}:{name}", each, is_method


def _name(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', value.__name__)}"


def _is_library(value: Any) -> bool:
    """Whether its name is enough. A library's closure is not covered by its name, unless it is a class."""
    if is_users_module(value.__module__):
        return False
    return is_importable(value) or (isinstance(value, type) and value.__module__ == "builtins")


@functools.lru_cache(64)
def _file_digest(path: str, offset: int, size: int, _version: object) -> Digest:
    return hashlib.sha256(np.memmap(path, np.uint8, "r", offset, size).data).digest()[:DIGEST_SIZE]
