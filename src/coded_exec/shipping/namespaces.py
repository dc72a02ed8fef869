"""Rebuilds functions and classes that were pickled by value, such as those of the main script.

pickling.py writes each as two calls to this file: one makes an empty function or class, and the other fills it in.
That way its contents can refer back to it.

The functions of each pickle get a fresh dict of globals. The exception is an Executor's initializer. Its globals last
as long as the process, and later functions from the same script use them, so that they see what it set.

A class carries a random token, which is the same in every process. So an instance that comes back from a worker
belongs to the driver's original class, and not to a copy of it.
"""

import builtins
import importlib
import marshal
import secrets
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from types import CellType, FunctionType

Namespace = dict[str, object]
# A function's attributes, the globals that it uses, the contents of its cells, and the submodules that it needs.
FunctionState = tuple[Namespace, Namespace, list[tuple[object, ...]], list[str]]

_class_by_token: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_token_by_class: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_LOCAL_PREFIX = secrets.token_hex(8)  # begins the token of each class that was defined in this process

_loading_initializer = False
_lasting_globals: dict[Hashable, Namespace] = {}  # the initializer's, by the id of the driver's original dict
# These two are keyed by the id of a dict of globals or of a class.
_watched: dict[int, Namespace | type] = {}  # those that came with the initializer
_protected: defaultdict[int, set[str]] = defaultdict(set)  # the names that the initializer set or changed


def initialize(load: Callable[[], Callable[[], object]], fingerprint: Callable[[object], object]) -> None:
    """Unpickles an initializer with `load`, and runs it. Later pickles will not overwrite what it sets or changes.

    `fingerprint` sums up a value's contents, so that a change made in place can be seen.
    """
    global _loading_initializer
    for table in _lasting_globals, _protected, _watched:
        table.clear()
    _loading_initializer = True
    try:
        initializer = load()
    finally:
        _loading_initializer = False

    def contents() -> dict[tuple[int, str], tuple[object, object]]:
        """Each watched value and its fingerprint, by its owner's id and its name."""
        return {
            (key, name): (value, None if isinstance(value, type | FunctionType) else fingerprint(value))
            for key, owner in _watched.items()
            for name, value in list((owner if isinstance(owner, dict) else vars(owner)).items())
            if not name.startswith("__")
        }

    before = contents()
    initializer()
    for (key, name), (value, content) in contents().items():
        old = before.get((key, name))
        if old is None or old[0] is not value or old[1] != content:
            _protected[key].add(name)


def globals_for(key: Hashable, module_attributes: Namespace) -> Namespace:
    """The dict that stands for the globals that `key` identifies in the sending process."""
    names = _lasting_globals.get(key) or {**module_attributes, "__builtins__": builtins}
    if _loading_initializer:
        _lasting_globals[key] = _watched[id(names)] = names
    return names


def empty_function(code: bytes, names: Namespace, cells: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(marshal.loads(code), names, None, None, cells)


def empty_cell() -> CellType:
    return CellType()


def fill_function(function: FunctionType, state: FunctionState) -> None:
    attributes, used_globals, cell_contents, submodules = state
    for module in submodules:
        importlib.import_module(module)
    for name, value in attributes.items():
        setattr(function, name, value)
    for cell, content in zip(function.__closure__ or (), cell_contents, strict=True):
        if content:  # It is a tuple of one value, or of none for an empty cell.
            cell.cell_contents = content[0]
    protected = _protected.get(id(function.__globals__), ())
    function.__globals__.update({name: used_globals[name] for name in used_globals if name not in protected})


def token_of(cls: type) -> str:
    if cls not in _token_by_class:
        _register(cls, _LOCAL_PREFIX + secrets.token_hex(8))
    return _token_by_class[cls]


def is_foreign(cls: type) -> bool:
    """Whether this is a copy of a class that another process defined."""
    return not _token_by_class.get(cls, _LOCAL_PREFIX).startswith(_LOCAL_PREFIX)


def known_class(token: str, name: str) -> type:
    """Finds a class that a reply names by its token alone, since the class was sent from here."""
    if (cls := _class_by_token.get(token)) is None:
        raise TypeError(f"the class {name} no longer exists in this process")
    return cls


def empty_class(token: str, make: Callable[..., type], arguments: tuple[object, ...]) -> type:
    """Makes the class with cloudpickle's `make`, unless this process has it already."""
    cls = _class_by_token.get(token) or _register(make(*arguments), token)
    if _loading_initializer:
        _watched[id(cls)] = cls
    return cls


def fill_class(cls: type, state: tuple[Callable[[type, object], object], object]) -> None:
    """Leaves an original class alone, since the methods of its copy would use a copy of the globals."""
    if is_foreign(cls):
        fill, members = state
        protected = {name: vars(cls)[name] for name in _protected.get(id(cls), ()) if name in vars(cls)}
        fill(cls, members)
        for name, value in protected.items():
            setattr(cls, name, value)


def _register(cls: type, token: str) -> type:
    _class_by_token[token], _token_by_class[cls] = cls, token
    return cls
