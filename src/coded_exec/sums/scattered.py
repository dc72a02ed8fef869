"""`Scattered`, which `Cluster.scatter` returns: it places the parts, sends functions, and adds up the replies."""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from cachetools import LRUCache

from ..buffers import Array
from ..codes.replicated import ReplicatedParts
from ..codes.seating import seated
from ..data.parts import Part
from ..engine.context import Context, Lease
from ..engine.layouts import ResidentLayout
from ..engine.resident import DriverOnly, PreparedJob, ResidentData, Result
from ..engine.submission import TaskReply
from ..errors import CodedExecError
from ..shipping import kinds, pickling, values
from ..shipping.functions import SerializedFunction
from ..shipping.identity import function_identity
from ..shipping.packing import Packer, serialize_function
from .arranging import Arranger, bytes_each
from .bundles import folded
from .folds import Fold, Mode, combining
from .parts_kernel import FunctionRecipe
from .splitting import joined
from .storing import stored_parts
from .transforms import new_parts
from .turns import Needs, classes_of

if TYPE_CHECKING:
    from .gram import Gram

Combine = Callable[[Any, Any], Any]
PARTS_EACH = 4  # parts in a worker's share, so that up to four others can make up for it at once
MAX_PARTS = 100_000  # since the master does some work for each part in every job
MAX_FUNCTIONS = 8  # that stay on the workers, to be called again without being sent


class Scattered(DriverOnly):
    """Parts of some data that stay on a cluster's workers, each on several. Every call on them is one job.

    A function may run twice for a part, so it should have no effect but its result.
    """

    _called = "cluster's scattered data"

    def __init__(
        self,
        context: Context,
        parts: list[Part],
        bundles: int,
        tolerate: int,
        load: Callable[[Any], object] | None,
        name: str,
        classes: Iterable[type] = (),
    ) -> None:
        """`classes` are any that parts which are already stored may hold by value."""
        if len(parts) > MAX_PARTS:
            raise ValueError(
                f"scatter takes at most {MAX_PARTS:,} parts, not {len(parts):,}. Join some of them."
            )
        epoch, workers, hosts = placement = context.placement_for(given_k=False)
        k = max(1, len(workers) - tolerate)
        code = seated(
            ReplicatedParts(len(workers), k, parts=len(parts), hosts=hosts, bundles=bundles), workers
        )
        self._resident = resident = ResidentData(context, name, None, "data")
        self._tolerate = tolerate
        self._functions: LRUCache[bytes, Lease] = LRUCache(MAX_FUNCTIONS)  # by digest
        self._secret = context.master.transport.signing_key
        # Whether any part is more than a plain array or number.
        self._packed = any(part.pick for part in parts)
        # The classes of the parts that were sent by value, such as the main script's.
        self._classes = dict.fromkeys(classes)
        self._imports: set[str] = set()  # the modules that its functions have needed so far
        serialized, sizes = serialize_function(load), [part.nbytes for part in parts]
        what = f"parts do not fit in memory: at tolerate={code.n - k}"
        context.check_fit(bytes_each(code, sizes), what, "Lower tolerate=", placement)
        try:
            stored = stored_parts(
                parts, code, dict(zip(workers, context.homes(placement), strict=True)), self._pack
            )
            loader = (
                FunctionRecipe(serialized, Needs.of(serialized, self._classes))
                if load or self._packed
                else None
            )
            # Without `load`, functions get instances of these classes, so each function is sent with them.
            self._companions = () if load else tuple(self._classes)
            arranger = Arranger(stored, sizes, tolerate, loader, self._imports)
            self._data = resident.load(
                arranger.arranged(code), epoch, "Raise tolerate=", arranger, kind="sum", shape=(len(parts),)
            )
        except BaseException as error:
            resident.close()
            if load and type(error) is CodedExecError and error.__cause__:
                raise error.__cause__ from None  # what the user's `load` raised
            raise

    def sum(self, function: Callable[..., object], /, *args: object) -> Any:
        """The sum of `function(part, *args)` over the parts, with the same bits whichever workers answer."""
        return self.run(function, *args).value

    def reduce(
        self,
        function: Callable[..., object],
        combine: Combine,
        /,
        *args: object,
        timeout: float | None = None,
    ) -> Any:
        """Folds `function(part, *args)` with `combine(a, b)`, in the parts' order. It must be associative."""
        return self.run(function, *args, combine=_checked("combine", combine), timeout=timeout).value

    def map(
        self, function: Callable[..., object], /, *args: object, timeout: float | None = None
    ) -> list[Any]:
        """`[function(part, *args) for part in parts]`."""
        return self._resident.run(self._prepare(Mode.LIST, function, args), timeout).value

    def run(
        self,
        function: Callable[..., object],
        /,
        *args: object,
        timeout: float | None = None,
        combine: Combine | None = None,
    ) -> Result:
        """`sum`, or with `combine` `reduce`, as `.value` and with its `.record`. A `timeout` counts the queue too."""
        return self._resident.run(self._prepare(Mode.ADD, function, args, combine), timeout)

    def submit(
        self,
        function: Callable[..., object],
        /,
        *args: object,
        timeout: float | None = None,
        combine: Combine | None = None,
    ) -> Future[Result]:
        """Queues `run` and returns at once. The arguments and what the function captures are copied first."""
        return self._resident.submit(self._prepare(Mode.ADD, function, args, combine), timeout)

    def transform(self, function: Callable[..., object], /, *args: object) -> "Scattered":
        """New data whose parts are `function(part, *args)`. They do not pass through the driver.

        If the function runs twice for a part, the first result is the one that every holder gets. A part is never
        computed again, so the new data does not need this data to stay open.
        """
        context, code = self._resident.context, self._code
        with context.loading():
            # It gets a lease of its own, since the workers keep its results with it until that is released.
            serialized = self._serialize(_checked("the first argument", function), Packer())
            lease = self._share(serialized)

            def make(numbers: list[int]) -> dict[int, tuple[int, int]]:
                job = self._prepare(Mode.KEEP, function, (numbers, *args), lease=lease)
                return dict(enumerate(self._resident.run(job, None).value))

            parts = new_parts(context.master, lease.key, code.holders, make, context.timeout)
            classes = [*classes_of(serialized), *self._classes]
            return Scattered(
                context,
                parts,
                code.bundles,
                self._tolerate,
                None,
                f"{self._resident.name}, transformed",
                classes,
            )

    def gram(self) -> "Gram":
        """XᴴX as a SciPy `LinearOperator`, for the matrix X whose rows the parts are. A product is one job."""
        from .gram import Gram

        return Gram(self)

    def close(self) -> None:
        """Frees the parts. Unfinished jobs end with an error."""
        self._resident.close()
        self._functions = LRUCache(MAX_FUNCTIONS)

    def __len__(self) -> int:
        return self._code.parts

    def __repr__(self) -> str:
        code = self._code
        return f"<Scattered, {code.parts} parts, each on {code.n - code.k + 1} of {code.n} workers>"

    @property
    def _code(self) -> ReplicatedParts:
        return cast(ReplicatedParts, self._data.layout.code)

    def _sum_with(self, packer: Packer, function: Callable[..., object], *args: object) -> Any:
        """`sum`, for a caller in this package that has its own way of pickling the function."""
        return self._resident.run(
            self._prepare(Mode.ADD, function, args, lease=self._send(function, packer)), None
        ).value

    def _prepare(
        self,
        mode: Mode,
        function: object,
        args: tuple[object, ...],
        combine: Combine | None = None,
        lease: Lease | None = None,
    ) -> PreparedJob:
        self._resident.require_open()
        _checked("the first argument", function)
        # The master's thread may decode only a sum with no pickle. Those within a map's results do not show outside.
        runs_user_code: Callable[[Sequence[TaskReply]], bool] = bool
        decode: partial[tuple[Any, None]]
        if combine is not None:
            mode = Mode.COMBINE
            decode = partial(self._folded, combining(_checked("combine", combine), self._secret))
        elif mode is Mode.ADD:
            decode, runs_user_code = partial(self._folded, _add), _any_signed
        else:
            decode = partial(self._listed, mode)
        writer = values.ValueWriter(self._secret, reply=False)
        try:
            payload = writer.pack((int(mode), *args)).joined()
        except (TypeError, ValueError) as error:
            raise type(error)(f"an argument cannot be sent: {error}.") from None
        similar = function_identity(function)[0], payload.size
        lease = lease or self._send(function if combine is None else (function, combine))
        join = joined if mode is Mode.ADD else None
        return PreparedJob(
            self._data, payload, decode, similar, None, lease, runs_user_code, writer.classes, join
        )

    def _pack(self, part: object) -> object:
        """Ray's own pickling would lose a subclass's attributes, and give a class globals apart from the function's."""
        if type(part) in pickling.SCALAR_TYPES or (type(part) is np.ndarray and not part.dtype.hasobject):
            return part
        packed, classes = pickling.split(part, reply=False, smallest=0)
        self._packed = True
        self._classes.update(dict.fromkeys(classes))
        return packed

    def _serialize(self, function: object, packer: Packer | None) -> SerializedFunction:
        # The methods of the parts' classes then share the function's globals, with the driver's present values.
        if self._companions:
            function = pickling.Deferred(operator.getitem, (function, *self._companions), 0)
        serialized = serialize_function(function, packer)
        self._imports.update(serialized.imports)
        return serialized

    def _share(self, serialized: SerializedFunction) -> Lease:
        master = self._resident.context.master
        master.share((lease := Lease(master)).key, FunctionRecipe(serialized, Needs.of(serialized)))
        return lease

    def _send(self, function: object, packer: Packer | None = None) -> Lease:
        """Gives the workers the function, unless they hold it already with all that it captures unchanged."""
        serialized, context = self._serialize(function, packer), self._resident.context
        with context.submitting:
            if (lease := self._functions.get(serialized.digest)) is None:
                lease = context.functions.get(serialized.digest) or self._share(serialized)
                self._functions[serialized.digest] = context.functions[serialized.digest] = lease
        return lease

    def _unpack(self, packed: Array) -> Any:
        return values.unpack(packed, self._secret)

    def _folded(
        self, fold: Fold, layout: ResidentLayout, replies: Sequence[TaskReply], pieces: Collection[int]
    ) -> tuple[object, None]:
        return folded(cast(ReplicatedParts, layout.code), replies, fold, self._unpack), None

    def _listed(
        self, mode: Mode, layout: ResidentLayout, replies: Sequence[TaskReply], pieces: Collection[int]
    ) -> tuple[list[object], None]:
        """Each part's first result or, if the workers keep those, the worker that has it and its size."""
        results: dict[int, tuple[int, Any]] = {}
        for task, first, count, packed in replies:
            numbers = layout.code.held[task.worker][first : first + count]
            for number, result in zip(numbers, self._unpack(packed), strict=True):
                results.setdefault(number, (task.worker, result))
        ordered = [results[number] for number in range(len(self))]
        return [each if mode is Mode.KEEP else self._unpack(each[1].copy()) for each in ordered], None


def _checked(what: str, function: Any) -> Any:
    if not callable(function):
        raise TypeError(f"{what} must be a function, not {function!r:.60}")
    return function


def _add(total: object, value: object, part: int) -> object:
    return kinds.accumulate(total, value, part, copy=False)


def _any_signed(replies: Sequence[TaskReply]) -> bool:
    return any(values.is_signed(reply[3]) for reply in replies)
