"""Rebuilds functions and classes that were pickled by value, such as those of the main script.

pickling.py writes each as two calls to this file: one makes an empty function or class, and the other fills it in.
That way its contents can refer back to it.

A worker unpickles a function and the values passed to it in one `Scope`, so that they share one dict of globals, as
they do on the driver. Another function gets another dict. The exception is an Executor's initializer. Its globals last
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
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from types import CellType, FunctionType

from ..backend.primitives import cloudpickle

Namespace = dict[str, object]
Owner = Namespace | type  # what holds names: a dict of globals, or a class
# A function's attributes, the globals that it uses, the contents of its cells, and the submodules that it needs.
FunctionState = tuple[Namespace, Namespace, list[tuple[object, ...]], list[str]]

_class_by_token: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_token_by_class: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_LOCAL_PREFIX = secrets.token_hex(8)  # begins the token of each class that was defined in this process

_loading_initializer = False
_lasting_globals: dict[Hashable, Namespace] = {}  # the initializer's, by the id of the driver's original dict
# These two are keyed by the id of a dict of globals or of a class.
_watched: dict[int, Owner] = {}  # those that came with the initializer
_protected: defaultdict[int, set[str]] = defaultdict(set)  # the names that the initializer set or changed

_loading: ContextVar["Scope | None"] = ContextVar("scope", default=None)
# By the id of a class or of an initializer's globals: the scope whose values it has now.
_tenants: weakref.WeakValueDictionary[int, "Scope"] = weakref.WeakValueDictionary()


class Scope:
    """The globals and class members of one function, and of the values passed to it. Unpickle those in a `with`.

    Several pickles may bring a value for the same name. The function's own comes first and stays, along with whatever
    calls do to it, so that a cache in a global works. Any other name is set by the first argument of each call that
    brings it.

    A class, or an initializer's globals, exists only once in a process, yet two functions may have been sent with
    different values for it. So `enter` swaps the values of one scope out and those of the next in.
    """

    def __init__(self) -> None:
        self.globals: dict[Hashable, Namespace] = {}  # by the id of the driver's original dict
        self.functions: dict[Hashable, FunctionType] = {}  # those at the top level of a script
        self._shared: dict[int, tuple[Owner, Namespace]] = {}  # its values for each, as of its last swap
        # Each name that is not to be set again, with its owner's id: for good, and for the present call.
        self._settled: set[tuple[int, str]] = set()
        self._set: set[tuple[int, str]] = set()
        self._has_function = False

    def __enter__(self) -> None:
        self._outside = _loading.set(self)

    def __exit__(self, *_: object) -> None:
        _loading.reset(self._outside)

    def settle(self) -> None:
        """What has been unpickled so far is the function's own. Only the first call counts."""
        if not self._has_function:
            self._settled, self._has_function = set(self._set), True

    def begin_call(self) -> None:
        self._set = set()

    def enter(self) -> None:
        for owner, _ in self._shared.values():
            self._occupy(owner)

    def admit(self, owner: object, names: Iterable[str]) -> list[str]:
        """Those of the names that the pickle being loaded may set."""
        key = id(owner)
        new = [name for name in names if (key, name) not in self._settled and (key, name) not in self._set]
        self._set.update((key, name) for name in new)
        if isinstance(owner, type) or (isinstance(owner, dict) and key in _watched):
            self._shared.setdefault(key, (owner, {}))
            self._occupy(owner)
            self._shared[key][1].update(dict.fromkeys(new))
        return new

    def _occupy(self, owner: Owner) -> None:
        if (tenant := _tenants.get(id(owner))) is self:
            return
        members = owner if isinstance(owner, dict) else vars(owner)
        if tenant:
            saved = tenant._shared[id(owner)][1]
            tenant._shared[id(owner)] = owner, {name: members[name] for name in saved if name in members}
        _tenants[id(owner)] = self
        for name, value in self._shared[id(owner)][1].items():
            if isinstance(owner, dict):
                owner[name] = value
            elif members.get(name, members) is not value:
                setattr(owner, name, value)


def _admitted(owner: object, names: Iterable[str]) -> list[str]:
    """Those of the names that the pickle being loaded may set, in a function's globals, a class or a function."""
    protected, scope = _protected.get(id(owner), ()), _loading.get()
    names = [name for name in names if name not in protected]
    return scope.admit(owner, names) if scope else names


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
    scope = _loading.get()
    own = scope.globals if scope else {}
    names = _lasting_globals.get(key) or own.setdefault(key, {**module_attributes, "__builtins__": builtins})
    if _loading_initializer:
        _lasting_globals[key] = _watched[id(names)] = names
    return names


def empty_function(
    code: bytes, names: Namespace, cells: tuple[CellType, ...] | None, name: str
) -> FunctionType:
    """One with a `name` at the top level of its script is made once in a scope, so it `is` itself when passed."""
    function, scope = FunctionType(marshal.loads(code), names, None, None, cells), _loading.get()
    return (
        scope.functions.setdefault((id(names), name, function.__code__), function)
        if name and scope
        else function
    )


def empty_cell() -> CellType:
    return CellType()


def fill_function(function: FunctionType, state: FunctionState) -> None:
    attributes, used_globals, cell_contents, submodules = state
    for module in submodules:
        importlib.import_module(module)
    scope = _loading.get()
    if not (scope and function in scope.functions.values()) or scope.admit(function, ["attributes"]):
        for name, value in attributes.items():
            setattr(function, name, value)
        for cell, content in zip(function.__closure__ or (), cell_contents, strict=True):
            if content:  # It is a tuple of one value, or of none for an empty cell.
                cell.cell_contents = content[0]
    names = function.__globals__
    names.update({name: used_globals[name] for name in _admitted(names, used_globals)})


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
    if (cls := _class_by_token.get(token)) is None:
        # A class of the driver's may have reached a worker through Ray's own pickling, and so with no token. When
        # it comes back, cloudpickle knows it by an id among the arguments. It must not be taken for a copy.
        known = getattr(cloudpickle.cloudpickle, "_DYNAMIC_CLASS_TRACKER_BY_ID", ())
        if not (_loading.get() or _loading_initializer) and any(
            type(a) is str and a in known for a in arguments
        ):
            return make(*arguments)
        cls = _register(make(*arguments), token)
    if _loading_initializer:
        _watched[id(cls)] = cls
    return cls


def fill_class(
    cls: type, state: tuple[Callable[[type, object], object], tuple[Namespace, Namespace]]
) -> None:
    """Leaves an original class alone, since the methods of its copy would use a copy of the globals."""
    if is_foreign(cls):
        fill, (members, slots) = state
        fill(cls, ({name: members[name] for name in _admitted(cls, members)}, slots))


def _register(cls: type, token: str) -> type:
    _class_by_token[token], _token_by_class[cls] = cls, token
    return cls
