"""The worker's half of a sum: it holds some parts, and calls the user's function on each."""

import contextlib
import pickle
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from ..backend.actors import ObjectLostError
from ..backend.primitives import ObjectRef, fetch
from ..buffers import Array, BufferList
from ..channel.frames import RunFrame
from ..engine.kernel import Holdings, KeptReply, Recipe, StopCheck, Work
from ..errors import CodedExecError
from ..shipping import kinds, pickling, values
from ..shipping.exceptions import add_note
from ..shipping.functions import SerializedFunction
from ..shipping.loaded import LoadedFunction
from ..shipping.modules import is_library
from ..shipping.namespaces import Scope
from ..shipping.pickling import SCALAR_TYPES, SplitPickle, Unpicklable
from .current_part import PartInfo, running_part
from .fingerprints import Fingerprints, fingerprint, require_same
from .folds import Mode, combining
from .splitting import split
from .turns import Needs, end_turn, take_turn

_UNCHANGEABLE = SCALAR_TYPES | {str, np.ndarray}  # as arguments, whose arrays are read-only
_READ_ONLY = "A part and the arguments are read-only, so that the copies of a part cannot drift apart. Write to a copy."
# An enum's members are slow to look up, and these are compared for every part.
_MODES = _ADD, _COMBINE, _LIST, _KEEP = tuple(Mode)
_FOLDING = _ADD, _COMBINE


class HeldFunction(NamedTuple):
    loaded: LoadedFunction  # For `reduce` it gives a pair: the function and `combine`.
    needs: Needs
    kept: dict[int, SplitPickle]  # For `transform`: the new parts that this worker has made.


class StoredPart(NamedTuple):
    info: PartInfo
    reference: ObjectRef
    pick: Callable[[Any], object] | None  # It takes the part out of the stored value, if that holds several.


@dataclass(frozen=True)
class FunctionRecipe(Recipe):
    """A sum's function, which the workers hold under a key of its own."""

    serialized: SerializedFunction
    needs: Needs

    def build(self) -> HeldFunction:
        """It stays pickled until a task needs it, since loading it changes the process's folder and environment."""
        return HeldFunction(LoadedFunction(self.serialized), self.needs, {})


@dataclass(frozen=True)
class PartsRecipe(Recipe):
    token: str  # the same in every layout of one scattering
    parts: list[StoredPart]  # those that this worker holds
    opening: frozenset[int]  # those of them that begin a bundle
    # The user's `load`, or None, with the driver's environment. Parts that are plain arrays need neither.
    load: FunctionRecipe | None
    # On the driver, all the workers' recipes share these two, and they grow. So a restarted worker gets the latest.
    fingerprints: Fingerprints  # of the parts that some worker has loaded already
    imports: set[str]  # the modules that functions on this data have needed

    def build(self) -> "PartsKernel":
        # A worker gets no task until this returns. So no job waits while a restarted one imports PyTorch or the like.
        for module in sorted(self.imports):
            with contextlib.suppress(Exception):  # The function that needs it will say so.
                if (spec := find_spec(module.partition(".")[0])) and is_library(spec.origin or ""):
                    import_module(module)
        return PartsKernel(self)

    def receipt(self, built: "PartsKernel") -> Fingerprints:
        return built.fingerprints

    def accept(self, receipt: Fingerprints) -> None:
        for number, found in receipt.items():
            require_same(number, self.fingerprints.setdefault(number, found), found)


# The latest layout that this worker has of each scattering, by its token.
_kernels: "weakref.WeakValueDictionary[str, PartsKernel]" = weakref.WeakValueDictionary()


class PartsKernel:
    def __init__(self, recipe: PartsRecipe) -> None:
        self.stored, self._expected = recipe.parts, recipe.fingerprints
        self.fingerprints: Fingerprints = {}
        self.opening = recipe.opening
        # A new layout takes over the parts that this worker has already, so that none is fetched or loaded twice.
        before = _kernels.get(recipe.token)
        had = {part.info.index: place for place, part in enumerate(before.stored)} if before else {}
        self._load: HeldFunction | None = (
            before._load if before else recipe.load.build() if recipe.load else None
        )
        # The values stay in use, so Ray keeps them on this node even if the node that they came from is lost.
        self._values = _fetch(recipe.parts)
        self.parts: list[object] = [None] * len(self.stored)
        self.lenders: list[kinds.Lender] = [None] * len(self.stored)
        self.tensors: list[list[Any]] = [[]] * len(self.stored)  # those in each part
        opened: dict[ObjectRef, object] = {}
        for place in range(len(self.stored)):
            if before and (old := had.get(self.stored[place].info.index)) is not None:
                self.parts[place], self.lenders[place] = before.parts[old], before.lenders[old]
                self.tensors[place] = before.tensors[old]
            else:
                self.open(place, opened)
        # The scope of `load`, whose globals the methods of its results go on using, and the tokens of its classes.
        self.scope = self._load.loaded.scope if self._load else Scope()
        self.classes = self._load.needs.classes if self._load else frozenset()
        _kernels[recipe.token] = self

    def open(self, place: int, opened: dict[ObjectRef, Any]) -> None:
        """Makes a part from what is stored. `opened` has the stored values that are unpickled already."""
        info, reference, pick = self.stored[place]
        part, load = self._values[reference], None
        if self._load:
            loaded, needs, _ = self._load
            take_turn(needs)
            try:
                load = loaded.get()
                with loaded.scope:
                    if pick and reference not in opened:
                        opened[reference] = _unpickled(part)
                    part = _unpickled(pick(opened[reference]) if pick else part)
                if load:
                    found = fingerprint(part)
                    first = self._expected.get(info.index, self.fingerprints.setdefault(info.index, found))
                    require_same(info.index, first, found)
                    lend = kinds.lender(part)
                    part = _call(load, lend() if lend else part, (), info)
            finally:
                end_turn(needs)
        elif pick:
            part = pick(part)
        self.parts[place], self.lenders[place] = part, kinds.lender(part, opaque=bool(load))
        self.tensors[place] = list(kinds.tensors(part))

    def at_once(self, run: RunFrame, argument: Array) -> None:
        return None

    def start(self, run: RunFrame, argument: Array, stopped: StopCheck, held: Holdings) -> Work:
        # The function comes through Ray, which is slower than the channel, so its first task may have to wait for it.
        while (function := held.get(run.function)) is None and not stopped(0.0005):
            pass
        if run.slot >= 0:  # The shared memory will be written again, and the function may keep its argument.
            argument = argument.copy()
        argument.flags.writeable = False
        if function and self.classes:
            function = function._replace(
                needs=Needs(function.needs.environment, function.needs.classes | self.classes)
            )
        return _PartsWork(
            self,
            function,
            values.ValueReader(argument, held.signing_key),
            stopped,
            held.signing_key,
            run.keep_from,
        )


class _PartsWork:
    """A reply of a sum has the segments that have grown, as bundles.py says. One of a map has its new results."""

    def __init__(
        self,
        kernel: PartsKernel,
        function: HeldFunction | None,
        arguments: values.ValueReader,
        stopped: StopCheck,
        secret: bytes,
        keep_from: int,
    ) -> None:
        self._kernel, self._function, self._stopped, self._secret = kernel, function, stopped, secret
        self._reader, self._keep_from = arguments, keep_from
        # The arguments, their lender and their tensors, once a part has read them.
        self._arguments: tuple[Any, kinds.Lender, list[Any]] | None = None
        self._mode = _ADD
        self._total: object = kinds.NOTHING  # of the last segment
        self._is_running = False  # whether that segment began a bundle, and so takes the parts that follow
        self._results: list[object] = []  # those that have not been sent, or the totals of such segments
        self._ends: dict[int, int] = {}  # For a chain: the part after each such segment, by its first.
        self._start = 0  # the first part of the last segment

    def add(self, place: int) -> bool:
        if self._function is None or not take_turn(self._function.needs, self._stopped):
            return False
        watched = self._kernel.tensors[place]
        versions = watched and [tensor._version for tensor in watched]
        try:
            self._run(self._function, place, versions)
        finally:
            end_turn(self._function.needs)
            # After a write the job has failed, but the next one must get the part as it was.
            if watched and _written(watched, versions):
                self._kernel.open(place, {})
        return True

    def take(self) -> BufferList | KeptReply:
        results, self._results = self._results, []
        if self._keep_from:
            names, self._ends = self._ends.items(), {}
            splits = [each for result in results if (each := split(result, self._keep_from))]
            if len(splits) == len(results) and len({each.form for each in splits}) == 1:
                contents = {name: each.content for name, each in zip(names, splits, strict=True)}
                rest = self._packed([each.rest for each in splits])
                return KeptReply(rest, contents, splits[0].spans, splits[0].form)
        return self._packed(results)

    def _packed(self, results: list[object]) -> BufferList:
        reply = results[0] if self._mode in _FOLDING and len(results) == 1 else results
        return values.pack_result(reply, self._secret, self._last)

    def _run(self, held: HeldFunction, place: int, versions: list[int]) -> None:
        kernel = self._kernel
        info, lend = kernel.stored[place].info, kernel.lenders[place]
        number = self._last = info.index
        if kernel.classes:
            kernel.scope.enter()
        function, (arguments, tensors) = held.loaded.get(), self._read_arguments(held.loaded.scope)
        if (mode := self._mode) is _COMBINE:
            function, combine = function
        elif mode is _KEEP:
            wanted, *arguments = arguments
            if number not in wanted:
                self._results.append(0)
                return
        before = tensors and [tensor._version for tensor in tensors]
        value = _call(function, lend() if lend else kernel.parts[place], arguments, info)
        if (tensors and _written(tensors, before)) or (
            versions and _written(kernel.tensors[place], versions)
        ):
            raise ValueError(f"the function changed a tensor in place on part {number}. {_READ_ONLY}")
        # The function may return the same buffer each time, so each of these copies what it keeps.
        if mode in _FOLDING:
            if (opening := number in kernel.opening) or not self._is_running:
                self._total, self._is_running, self._start = kinds.NOTHING, opening, number
            elif self._results:
                self._results.pop()
            if mode is _ADD:
                self._total = kinds.accumulate(self._total, value, number, copy=True)
            else:
                self._total = combining(combine, self._secret)(self._total, value, number)
            self._results.append(self._total)
            if self._keep_from:
                self._ends[self._start] = number + 1
        elif mode is _LIST:
            self._results.append(values.pack_result(value, self._secret, number).joined())
        else:
            held.kept[number] = kept = _snapshot(value, number)
            self._results.append(len(kept.data) + sum(buffer.nbytes for buffer in kept.buffers))  # type: ignore[arg-type]

    def _read_arguments(self, scope: Scope) -> tuple[Any, list[Any]]:
        """Each part gets objects of its own, or its result could depend on which parts its worker ran before."""
        if self._arguments is None or self._reader.signed:
            mode, *arguments = self._reader.value(partial(_loads_in, scope))
            self._mode = _MODES[mode]
            if _UNCHANGEABLE.issuperset(map(type, arguments)):
                self._arguments = arguments, None, []
            else:
                lend = None if self._reader.signed else kinds.lender(arguments)
                self._arguments = arguments, lend, list(kinds.tensors(arguments))
        arguments, lend, tensors = self._arguments
        return lend() if lend else arguments, tensors


def kept_parts(numbers: list[int], function: HeldFunction) -> list[SplitPickle]:
    """Hands over new parts that `transform` has made on this worker."""
    return [function.kept.pop(number) for number in numbers]


def _snapshot(value: object, number: int) -> SplitPickle:
    try:
        packed, _ = pickling.split(value, reply=False, smallest=0)
    except Exception as error:
        raise Unpicklable(
            f"the new part {number} cannot be pickled: {error}. Make it with load= instead."
        ) from None
    return packed._replace(buffers=[buffer.copy() for buffer in packed.buffers])


def _fetch(parts: list[StoredPart]) -> dict[ObjectRef, object]:
    references = list({part.reference: None for part in parts})
    try:
        return dict(zip(references, fetch(references), strict=True))
    except ObjectLostError as error:
        lost = [part.info.index for part in parts if part.reference.hex() == error.object_ref_hex]
        raise CodedExecError(
            f"every copy of part {', '.join(map(str, lost[:16])) or '?'} was lost, and it cannot be made again. "
            "Scatter or transform the data again, with a higher tolerate=."
        ) from None


def _unpickled(stored: Any) -> object:
    return pickling.loads_with(stored, stored.buffers) if type(stored) is SplitPickle else stored


def _written(tensors: list[Any], versions: list[int]) -> bool:
    return versions != [tensor._version for tensor in tensors]


def _loads_in(scope: Scope, data: bytes, buffers: list[Array]) -> Any:
    scope.begin_call()
    with scope:
        return pickle.loads(data, buffers=buffers)


def _call(
    function: Callable[..., object], part: object, arguments: Sequence[object], info: PartInfo
) -> object:
    outside = running_part.set(info)
    try:
        return function(part, *arguments)
    except BaseException as error:
        if type(error) is ValueError and "read-only" in str(error):
            error.args = (f"{error}. {_READ_ONLY}",)
        add_note(error, f"This came from part {info.index}.")
        raise
    finally:
        running_part.reset(outside)
