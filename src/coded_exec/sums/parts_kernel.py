"""The worker's half of a sum: it holds some parts, and calls the user's function on each."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ..backend.primitives import ObjectRef, fetch
from ..buffers import Array, BufferList
from ..channel.frames import RunFrame
from ..engine.kernel import Holdings, Recipe, StopCheck, Work
from ..shipping import kinds, pickling, values
from ..shipping.exceptions import add_note
from ..shipping.functions import SerializedFunction
from ..shipping.loaded import LoadedFunction
from ..shipping.namespaces import Scope
from ..shipping.pickling import SplitPickle
from .fingerprints import Fingerprints, fingerprint, require_same
from .turns import Needs, end_turn, take_turn

_READ_ONLY = "A part and the arguments are read-only, so that the copies of a part cannot drift apart. Write to a copy."


class HeldFunction(NamedTuple):
    loaded: LoadedFunction
    needs: Needs


@dataclass(frozen=True)
class FunctionRecipe(Recipe):
    """A sum's function, which the workers hold under a key of its own."""

    serialized: SerializedFunction
    needs: Needs

    def build(self) -> HeldFunction:
        """It stays pickled until a task needs it, since loading it changes the process's folder and environment."""
        return HeldFunction(LoadedFunction(self.serialized), self.needs)


@dataclass(frozen=True)
class PartsRecipe(Recipe):
    numbers: Sequence[int]  # of the parts that this worker holds
    references: list[ObjectRef]
    # The user's `load`, or None, with the driver's environment. Parts that are plain arrays need neither.
    load: FunctionRecipe | None
    # Those of the parts that some worker has loaded already. On the driver, all the workers' recipes share one dict.
    fingerprints: Fingerprints

    def build(self) -> "PartsKernel":
        if self.load is None:
            return PartsKernel(self.numbers, fetch(self.references), Scope(), frozenset(), {})
        loaded, needs = self.load.build()
        parts, found = [], {}
        for number, part in zip(self.numbers, fetch(self.references), strict=True):
            take_turn(needs)
            try:
                load = loaded.get()
                if type(part) is SplitPickle:
                    with loaded.scope:
                        part = pickling.loads_with(part, part.buffers)
                if load:
                    found[number] = fingerprint(part)
                    require_same(number, self.fingerprints.get(number, found[number]), found[number])
                    part = _call(load, kinds.lender(part), part, (), number)
            finally:
                end_turn(needs)
            parts.append(part)
        return PartsKernel(self.numbers, parts, loaded.scope, needs.classes, found)

    def receipt(self, built: "PartsKernel") -> Fingerprints:
        return built.fingerprints

    def accept(self, receipt: Fingerprints) -> None:
        for number, found in receipt.items():
            require_same(number, self.fingerprints.setdefault(number, found), found)


class PartsKernel:
    def __init__(
        self,
        numbers: Sequence[int],
        parts: list[object],
        scope: Scope,
        classes: frozenset[str],
        found: Fingerprints,
    ) -> None:
        self.numbers, self.parts = numbers, parts
        self.fingerprints = found  # It has an entry for each part if they came from `load`.
        # The scope of `load`, whose globals the methods of its results go on using, and the tokens of its classes.
        self.scope, self.classes = scope, classes
        self.lenders = [kinds.lender(part, opaque=bool(found)) for part in parts]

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
            self, function, values.ValueReader(argument, held.signing_key), stopped, held.signing_key
        )


class _PartsWork:
    """Each reply of a sum is its total from the task's first part on. Each reply of a map is its new results."""

    def __init__(
        self,
        kernel: PartsKernel,
        function: HeldFunction | None,
        arguments: values.ValueReader,
        stopped: StopCheck,
        secret: bytes,
    ) -> None:
        self._kernel, self._function, self._stopped, self._secret = kernel, function, stopped, secret
        self._reader = arguments
        self._arguments: Sequence[object] | None = None  # They are kept only if no call can change them.
        self._adding = True
        self._total: object = None
        self._results: list[Array] = []

    def add(self, place: int) -> bool:
        if self._function is None or not take_turn(self._function.needs, self._stopped):
            return False
        kernel, loaded, number = self._kernel, self._function.loaded, self._kernel.numbers[place]
        try:
            kernel.scope.enter()
            function = loaded.get()
            arguments = self._read_arguments(loaded.scope) if self._arguments is None else self._arguments
            value = _call(function, kernel.lenders[place], kernel.parts[place], arguments, number)
            if (
                self._adding
            ):  # The function may return the same buffer each time, so the first result is copied.
                self._total = kinds.accumulate(self._total, value, number, copy=True)
            else:
                self._results.append(self._packed(value, number).joined())
        finally:
            end_turn(self._function.needs)
        return True

    def take(self) -> BufferList:
        results, self._results = self._results, []
        return values.pack_reply(self._total if self._adding else results, self._secret)

    def _read_arguments(self, scope: Scope) -> Sequence[object]:
        """Each part gets objects of its own, or its result could depend on which parts its worker ran before."""
        self._adding, *arguments = self._reader.value(partial(_loads_in, scope))
        if not self._reader.signed and {tuple, list, dict}.isdisjoint(map(type, arguments)):
            self._arguments = arguments
        return arguments

    def _packed(self, value: object, number: int) -> BufferList:
        try:
            return values.pack_reply(value, self._secret)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the result of part {number} cannot return: {error}.") from None


def _loads_in(scope: Scope, data: bytes, buffers: list[Array]) -> Any:
    scope.begin_call()
    with scope:
        return pickle.loads(data, buffers=buffers)


def _call(
    function: Callable[..., object],
    lend: kinds.Lender,
    part: object,
    arguments: Sequence[object],
    number: int,
) -> object:
    try:
        return function(lend() if lend else part, *arguments)
    except BaseException as error:
        if type(error) is ValueError and "read-only" in str(error):
            error.args = (f"{error}. {_READ_ONLY}",)
        add_note(error, f"This came from part {number}.")
        raise
