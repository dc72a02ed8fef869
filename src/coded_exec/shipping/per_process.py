"""`per_process`: an object that each process builds once, and keeps."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .modules import importer
from .pickling import SplitPickle, loads

_built: dict[tuple[int, bytes], Any] = {}


class PerProcess:
    def __init__(self, recipe: partial[Any], built: tuple[Any, ...] = ()) -> None:
        self.recipe, self._built = recipe, built

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._built = self._built or (self.recipe(),)
        return self._built[0](*args, **kwargs)

    def __reduce__(self) -> Any:
        return PerProcess, (self.recipe,)

    def __repr__(self) -> str:
        return f"per_process({getattr(self.recipe.func, '__name__', self.recipe.func)})"


def per_process(
    factory: Callable[..., Callable[..., Any]], /, *args: Any, **kwargs: Any
) -> Callable[..., Any]:
    """A function that calls `factory(*args, **kwargs)`, which each process builds once and keeps across calls.

    >>> from operator import itemgetter
    >>> per_process(itemgetter, 1)("abc")
    'b'
    """
    if not callable(factory):
        raise TypeError(f"per_process needs a class or function, and then its arguments, not {factory!r}")
    return PerProcess(partial(factory, *args, **kwargs))


def settle(key: bytes, recipe: bytes | SplitPickle) -> Callable[..., Any]:
    """What a `PerProcess` unpickles as on a worker."""
    generation = importer().generation
    if (generation, key) not in _built:
        for old in [old for old in _built if old[0] != generation]:  # built from code since replaced
            del _built[old]
        opened = loads(recipe, share=True)
        try:
            _built[generation, key] = PerProcess(opened, (opened(),))
        except BaseException as error:
            vars(error)["_in_factory"] = True
            raise
    return _built[generation, key]


def raised_by_factory(error: BaseException) -> bool:
    return vars(error).pop("_in_factory", False)
