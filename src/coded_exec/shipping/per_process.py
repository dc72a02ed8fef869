"""`per_process`: a callable that each process builds once and keeps, such as a model that is slow to load."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .modules import importer
from .namespaces import Scope
from .pickling import SplitPickle, loads

# What this worker has built, by the importer's generation and the recipe's key.
_cache: dict[tuple[int, bytes], "PerProcess"] = {}


class PerProcess:
    """Calls what `recipe()` returns, which it builds on first use. `Packer` sends one as a call of `get_or_build`."""

    def __init__(self, recipe: partial[Any], built: tuple[Callable[..., object], ...] = ()) -> None:
        """`built` is a tuple of the recipe's result, or is empty if the recipe has not been run."""
        self.recipe, self._built = recipe, built

    def __call__(self, *args: object, **kwargs: object) -> object:
        self._built = self._built or (self.recipe(),)
        return self._built[0](*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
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


def get_or_build(key: bytes, recipe: bytes | SplitPickle) -> PerProcess:
    """Unpickles a `PerProcess` on a worker. Its recipe is loaded and run only if this process has not done so."""
    generation = importer().generation
    if (generation, key) not in _cache:
        for old in [old for old in _cache if old[0] != generation]:  # Their modules have been reloaded.
            del _cache[old]
        with Scope():  # The object outlives the function that brought it, so it has globals of its own.
            factory = loads(recipe, share=True)
        try:
            _cache[generation, key] = PerProcess(factory, (factory(),))
        except BaseException as error:
            vars(error)["_in_factory"] = True
            raise
    return _cache[generation, key]


def raised_by_factory(error: BaseException) -> bool:
    """Whether an error in unpickling came from the user's factory. It removes the mark that says so."""
    return vars(error).pop("_in_factory", False)
