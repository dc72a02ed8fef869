"""The worker's half: the Ray actor that runs batches of calls. It holds no data, so it can simply be killed."""

import contextlib
import importlib
import signal
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Literal

from ..backend.primitives import ObjectRef, fetch
from ..errors import CodedExecError
from ..shipping import namespaces
from ..shipping.exceptions import pack_exception
from ..shipping.functions import SerializedFunction, apply_environment
from ..shipping.modules import importer
from ..shipping.per_process import raised_by_factory
from ..shipping.pickling import (
    SCALAR_TYPES,
    Pickler,
    SplitPickle,
    Unpicklable,
    decode_message,
    encode_message,
    loads,
)

CACHE_SLOTS = (
    4  # functions that a process keeps unpickled. The driver chooses the slot, so it knows what is there.
)

# "one": the item is the function's only argument.
# "spread": the item is (args, kwargs).
# "fresh": as "spread", and each call gets a fresh copy of the function.
# "shared": as "one", but the item's largest arrays are read-only views of the object store, and not copies.
CallStyle = Literal["one", "spread", "fresh", "shared"]


@dataclass
class _CachedFunction:
    serialized: SerializedFunction
    function: Callable[..., object] | None = None  # None until it is unpickled
    generation: int = 0  # of the user's modules at that time. After a reload it is unpickled again.


class FunctionRunner:
    def __init__(self) -> None:
        # Ray would answer SIGTERM with SystemExit, which must mean that the function itself called sys.exit.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._cache: dict[int, _CachedFunction] = {}
        self._current: _CachedFunction | None = None  # the function whose driver's environment is in force
        self._initializer: SerializedFunction | None = None
        self._initialized = -1  # the generation of the user's modules in which the initializer last ran

    def call(self, function: Callable[[], object]) -> object:
        return function()

    def initialize(self, serialized: SerializedFunction) -> bytes | None:
        """Returns the packed exception, if there is one."""
        try:
            if self._initialized < 0:
                apply_environment(serialized.driver)
                self._initializer = serialized
                self._initialize()
        except BaseException as error:
            return pack_exception(error)
        return None

    def prepare(self, slot: int, serialized: SerializedFunction | None, modules: list[str]) -> bytes | None:
        """Does the imports and builds that must not count as an item's time. Returns any packed exception."""
        try:
            self._function(self._cached(slot, serialized))
        except BaseException as error:
            return pack_exception(error)
        for module in modules:
            with contextlib.suppress(Exception):  # the item that needs it will say so
                importlib.import_module(module)
        return None

    def run(self, message: bytes | tuple[object, ...]) -> object:
        """Runs a batch. Answers with the packed results, the positions of the exceptions, and the seconds taken.

        It stops early once the batch has taken `seconds`, since the rest may as well go to other processes.
        """
        slot, serialized, style, seconds, items = decode_message(message)
        results: list[object] = []
        cached, failed = self._cached(slot, serialized), []
        plain = True  # no result so far has buffers or references outside its pickle
        function, share, spread = None, style == "shared", style in ("spread", "fresh")
        began = now = perf_counter()
        for item in items:
            try:
                if function is None or style == "fresh":
                    function = self._function(cached, keep=style != "fresh")
                    began = began if results else perf_counter()  # the first unpickling is not work
                if type(item) not in SCALAR_TYPES:
                    item = loads(item, share)
                    item = fetch(item) if type(item) is ObjectRef else item
                result = function(*item[0], **item[1]) if spread else function(item)
                if type(result) not in SCALAR_TYPES:
                    result = _packed(result)
                    plain = type(result) is bytes
            except BaseException as error:
                failed.append(len(results))
                result = pack_exception(error)
            results.append(result)
            # A result's large buffers are not copied, so it must leave before the next item can overwrite them.
            if (now := perf_counter()) > began + seconds or not plain:
                break
        return encode_message((results, failed, now - began), plain)

    def _cached(self, slot: int, serialized: SerializedFunction | None) -> _CachedFunction:
        if serialized:
            self._cache[slot] = _CachedFunction(serialized)
        return self._cache[slot]

    def _function(self, cached: _CachedFunction, keep: bool = True) -> Callable[..., object]:
        if cached is not self._current:
            self._current = None
            apply_environment(cached.serialized.driver)
            # With an initializer all functions share one set of globals, which the last one unpickled has set.
            if self._initializer:
                self._initialize()
                cached.function = None
            self._current = cached
        function, generation = cached.function, importer().generation
        if function is None or cached.generation != generation:
            try:
                function = loads(cached.serialized.content, share=True)
            except Exception as error:
                if raised_by_factory(error):
                    raise
                raise CodedExecError(
                    f"a worker cannot load the function: {type(error).__name__}: {str(error).rstrip('.')}. "
                    "Every node needs the packages that it imports."
                ) from error
        cached.function, cached.generation = function if keep else None, generation
        return function

    def _initialize(self) -> None:
        """Runs the initializer, and again after a reload, since what it set in the user's modules went with them."""
        if (serialized := self._initializer) and self._initialized != importer().generation:
            namespaces.initialize(lambda: loads(serialized.content, share=True), _fingerprint)
            self._initialized = importer().generation


def _as_array(buffer: memoryview) -> object:
    import numpy as np  # here, since it is a large part of a process's start and many functions do without it

    return np.frombuffer(buffer, np.uint8)


def _packed(result: object) -> bytes | SplitPickle:
    pickler = Pickler(_as_array, reply=True)
    try:
        data = pickler.dumps(result)
    except Exception as error:
        raise Unpicklable(f"the result cannot be pickled, so it cannot be sent back: {error}") from None
    return (
        SplitPickle(data, pickler.buffers, pickler.references)
        if pickler.buffers or pickler.references
        else data
    )


def _fingerprint(value: object) -> object:
    """Something that changes when the value does, to see which globals an initializer has changed in place."""
    pickler = Pickler(zlib.crc32, reply=True)
    try:
        return hash(pickler.dumps(value)), pickler.buffers
    except Exception:
        return None
