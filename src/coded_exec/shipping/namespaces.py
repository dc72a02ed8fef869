"""Functions and classes that no other process can import, such as the main script's, rebuilt from their parts.

Each opened pickle gets globals of its own. The exception is an initializer: its globals are the process's, so
that later functions of the same script see what it set.
"""

import builtins
import importlib
import marshal
import secrets
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_HERE = secrets.token_hex(8)  # begins the token of each class that was defined in this process

_shared: dict[Hashable, dict[str, Any]] = {}
_kept: defaultdict[int, set[str]] = defaultdict(set)  # the initializer's names, by id of globals or class
_watched: dict[int, Any] = {}
_initializing = False


def initialize(load: Callable[[], Callable[[], Any]], fingerprint: Callable[[Any], Any]) -> None:
    """Runs an initializer. What it assigns or changes is not overwritten by the driver's values afterwards."""
    global _initializing
    for table in _shared, _kept, _watched:
        table.clear()
    _initializing = True
    try:
        initializer = load()
    finally:
        _initializing = False

    def contents() -> dict[tuple[int, str], tuple[Any, Any]]:
        return {
            (key, name): (value, None if isinstance(value, type | types.FunctionType) else fingerprint(value))
            for key, owner in _watched.items()
            for name, value in list((owner if isinstance(owner, dict) else vars(owner)).items())
            if not name.startswith("__")
        }

    before = contents()
    initializer()
    for place, (value, content) in contents().items():
        if place not in before or before[place][0] is not value or before[place][1] != content:
            _kept[place[0]].add(place[1])


def namespace(key: Hashable, basics: dict[str, Any]) -> dict[str, Any]:
    names = _shared.get(key) or {**basics, "__builtins__": builtins}
    if _initializing:
        _shared[key] = _watched[id(names)] = names
    return names


def empty_function(code: bytes, names: dict[str, Any], cells: tuple[Any, ...] | None) -> Any:
    return types.FunctionType(marshal.loads(code), names, None, None, cells)


def empty_cell() -> types.CellType:
    return types.CellType()


def fill_function(function: Any, state: tuple[dict[str, Any], dict[str, Any], Any, list[str]]) -> None:
    attributes, names, cells, submodules = state
    for module in submodules:
        importlib.import_module(module)
    for name, value in attributes.items():
        setattr(function, name, value)
    for cell, content in zip(function.__closure__ or (), cells, strict=True):
        if content:
            cell.cell_contents = content[0]
    kept = _kept.get(id(function.__globals__), ())
    function.__globals__.update({name: value for name, value in names.items() if name not in kept})


def token_of(kind: type) -> str:
    if kind not in _tokens:
        _register(kind, _HERE + secrets.token_hex(8))
    return _tokens[kind]


def is_foreign(kind: type) -> bool:
    return not _tokens.get(kind, _HERE).startswith(_HERE)


def known_class(token: str, name: str) -> type:
    if (kind := _classes.get(token)) is None:
        raise TypeError(f"the class {name} no longer exists in this process")
    return kind


def empty_class(token: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    kind = _classes.get(token) or _register(make(*arguments), token)
    if _initializing:
        _watched[id(kind)] = kind
    return kind


def fill_class(kind: type, state: tuple[Callable[[type, Any], Any], Any]) -> None:
    """A class that comes home is left alone: a copy's methods would see a copy of the globals."""
    if is_foreign(kind):
        kept = {name: vars(kind)[name] for name in _kept.get(id(kind), ()) if name in vars(kind)}
        state[0](kind, state[1])
        for name, value in kept.items():
            setattr(kind, name, value)


def _register(kind: type, token: str) -> type:
    _classes[token], _tokens[kind] = kind, token
    return kind
