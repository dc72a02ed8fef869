"""The worker's half: the Ray actor that runs batches of calls. It holds no data, so it can simply be killed."""

import contextlib
import importlib
import signal
import zlib
from time import perf_counter
from typing import Any, NamedTuple

from ..backend.nodes import report_location
from ..backend.primitives import ObjectRef, fetch
from ..shipping import namespaces, pickling
from ..shipping.exceptions import pack_exception
from ..shipping.functions import SerializedFunction
from ..shipping.loaded import LoadedFunction
from ..shipping.modules import importer
from ..shipping.namespaces import Scope
from ..shipping.pickling import SCALAR_TYPES, Pickler, SplitPickle, Unpicklable, loads
from .history import OVERHEAD_FACTOR
from .partial_results import ResultFile, ResultWriter

# Functions that a process keeps unpickled. The driver chooses the slot, so it knows what is there.
CACHE_SLOTS = 4


class CallStyle(NamedTuple):
    """How a workload's items are to be called."""

    spread: bool = False  # An item is (args, kwargs), and not the only argument.
    submitted: bool = False  # Each item is a call by itself, and not one of a map's.
    # The function is an object that calls could change, such as a partial. So each call, or each batch of a map, gets
    # a copy of its own.
    copied: bool = False
    # An item is one of joblib's batches. It brings its own function and globals, and its largest arrays stay shared.
    joblib: bool = False


class FunctionRunner:
    def __init__(self) -> None:
        # Ray would answer SIGTERM with SystemExit, which must mean that the function itself called sys.exit.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._cache: dict[int, LoadedFunction] = {}
        self._initializer: SerializedFunction | None = None
        self._initialized = -1  # the generation of the user's modules in which the initializer last ran
        self._writer: ResultWriter | None = None

    def start(self) -> tuple[tuple[int, str, str], ResultFile | None]:
        """The first call. It says where this process is, and where it writes partial results."""
        with contextlib.suppress(OSError):
            self._writer = ResultWriter()
        return report_location(), self._writer.file if self._writer else None

    def ping(self) -> None:
        pass

    def initialize(self, serialized: SerializedFunction) -> bytes | None:
        """Returns the packed exception, if there is one."""
        try:
            if self._initialized < 0:
                LoadedFunction(serialized).follow_driver()
                self._initializer = serialized
                self._initialize()
        except BaseException as error:
            return pack_exception(error)
        return None

    def prepare(
        self, slot: int, serialized: SerializedFunction | None, style: CallStyle, modules: list[str]
    ) -> bytes | None:
        """Does the imports and builds that must not count as an item's time. Returns any packed exception."""
        try:
            self._function(self._cached(slot, serialized), style)
        except BaseException as error:
            return pack_exception(error)
        for module in modules:
            with contextlib.suppress(Exception):  # the item that needs it will say so
                importlib.import_module(module)
        return None

    def run(self, message: bytes | tuple[object, ...]) -> object:
        """Runs a batch. Answers with its `PackedResults`, and the seconds that copying the function took.

        It stops early once the batch has taken `seconds`, since the rest may as well go to other processes.
        """
        number, slot, serialized, style, seconds, items = pickling.decode_message(message)
        spread, submitted, copied, joblib = style = CallStyle(*style)
        results: list[object] = []
        loaded, function, failed, copying = self._cached(slot, serialized), None, [], 0.0
        plain = True  # No result so far has buffers or references outside its pickle.
        if writer := self._writer if submitted and len(items) > 1 else None:
            writer.begin(number)
        began = now = perf_counter()
        for item in items:
            try:
                if function is None or (submitted and copied):
                    function = self._function(loaded, style)
                    if not results:  # Getting the function is not the items' work.
                        began = perf_counter()
                        copying = 0.0 if serialized or submitted or not copied else began - now
                        seconds += 2 * OVERHEAD_FACTOR * copying
                        loaded.scope.begin_call()
                if type(item) not in SCALAR_TYPES:
                    if submitted:
                        loaded.scope.begin_call()
                    with Scope() if joblib else loaded.scope:
                        item = loads(item, share=joblib)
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
            if writer and not writer.add(result, failed[-1:] == [len(results) - 1], now - began):
                break
        return pickling.encode_message((results, failed, now - began, copying), plain)

    def _cached(self, slot: int, serialized: SerializedFunction | None) -> LoadedFunction:
        if serialized:
            self._cache[slot] = LoadedFunction(serialized)
        return self._cache[slot]

    def _function(self, loaded: LoadedFunction, style: CallStyle) -> Any:
        loaded.follow_driver()
        self._initialize()
        return loaded.copy(own_globals=style.submitted) if style.copied else loaded.get()

    def _initialize(self) -> None:
        """Runs the initializer, and again after a reload, since what it set in the user's modules went with them."""
        if (serialized := self._initializer) and self._initialized != importer().generation:
            namespaces.initialize(lambda: loads(serialized.content, share=True), _fingerprint)
            self._initialized = importer().generation


def _packed(result: object) -> bytes | SplitPickle:
    try:
        packed, _ = pickling.split(result, reply=True)
    except Exception as error:
        raise Unpicklable(f"the result cannot be pickled, so it cannot be sent back: {error}") from None
    return (
        packed.data
        if isinstance(packed.data, bytes) and not (packed.buffers or packed.references)
        else packed
    )


def _fingerprint(value: object) -> object:
    """Something that changes when the value does, to see which globals an initializer has changed in place."""
    pickler = Pickler(zlib.crc32, reply=True)
    try:
        return hash(pickler.dumps(value)), pickler.buffers
    except Exception:
        return None
