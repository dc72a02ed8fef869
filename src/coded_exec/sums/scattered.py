"""`Scattered`, which `Cluster.scatter` returns: it places the parts, sends functions, and adds up the replies."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import numpy as np
from cachetools import LRUCache

from ..buffers import Array
from ..codes.replicated import ReplicatedParts
from ..data.parts import Part
from ..engine.context import Context, Lease
from ..engine.resident import DriverOnly, PreparedJob, ResidentData, Result
from ..engine.submission import TaskReply
from ..errors import CodedExecError
from ..shipping import kinds, pickling, values
from ..shipping.identity import function_identity
from ..shipping.packing import serialize_function
from .fingerprints import Fingerprints
from .parts_kernel import FunctionRecipe, PartsRecipe
from .turns import Needs

if TYPE_CHECKING:
    from .gram import Gram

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
        tolerate: int,
        load: Callable[[Any], object] | None,
        name: str,
    ) -> None:
        if len(parts) > MAX_PARTS:
            raise ValueError(
                f"scatter takes at most {MAX_PARTS:,} parts, not {len(parts):,}. Join some of them."
            )
        nodes = [worker.node_id for worker in context.master.workers()]
        self._code = code = ReplicatedParts(
            len(nodes), len(nodes) - tolerate, parts=len(parts), hosts=tuple(nodes)
        )
        self._resident = resident = ResidentData(context, name, None, "data")
        self._layout = resident.layout(resident.lease(), code, kind="sum", shape=(len(parts),))
        self._functions: LRUCache[bytes, Lease] = LRUCache(MAX_FUNCTIONS)  # by digest
        self._secret = context.master.transport.signing_key
        self._packed = False  # whether any part is more than a plain array or number
        # The classes of the parts that were sent by value, such as the main script's.
        self._classes: dict[type, None] = {}
        serialized, size = serialize_function(load), _bytes_each(code, parts, nodes)
        context.check_fit(size, f"parts do not fit in memory: at tolerate={tolerate}", "Lower tolerate=")
        try:
            context.held[resident] = size
            stored = [
                parts[part].stored(node, self._pack)
                for share, node in zip(code.shares, context.homes(), strict=True)
                for part in share
            ]
            loader = (
                FunctionRecipe(serialized, Needs.of(serialized, self._classes))
                if load or self._packed
                else None
            )
            fingerprints: Fingerprints = {}
            recipes = [
                PartsRecipe(held, [stored[part] for part in held], loader, fingerprints) for held in code.held
            ]
            # Without `load`, functions get instances of these classes, so each function is sent with them.
            self._companions = () if load else tuple(self._classes)
            context.master.load(
                self._layout.lease.key, recipes, code.decodable_by, context.timeout, "Raise tolerate="
            )
        except BaseException as error:
            resident.close()
            if load and type(error) is CodedExecError and error.__cause__:
                raise error.__cause__ from None  # what the user's `load` raised
            raise

    def sum(self, function: Callable[..., object], /, *args: object) -> Any:
        """The sum of `function(part, *args)` over the parts, with the same bits whichever workers answer."""
        return self.run(function, *args).value

    def map(self, function: Callable[..., object], /, *args: object) -> list[Any]:
        """`[function(part, *args) for part in parts]`."""
        return self._resident.run(self._prepare(function, args, adding=False), None).value

    def run(self, function: Callable[..., object], /, *args: object, timeout: float | None = None) -> Result:
        """`sum` with its record, as `.value` and `.record`. A `timeout` counts time in the queue too."""
        return self._resident.run(self._prepare(function, args), timeout)

    def submit(
        self, function: Callable[..., object], /, *args: object, timeout: float | None = None
    ) -> Future[Result]:
        """Queues `run` and returns at once. The arguments and what the function captures are copied first."""
        return self._resident.submit(self._prepare(function, args), timeout)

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

    def _prepare(self, function: object, args: tuple[object, ...], adding: bool = True) -> PreparedJob:
        self._resident.require_open()
        if not callable(function):
            raise TypeError(f"the first argument must be a function of a part, not {function!r:.60}")
        writer = values.ValueWriter(self._secret, reply=False)
        try:
            payload = writer.pack((adding, *args)).joined()
        except (TypeError, ValueError) as error:
            raise type(error)(f"an argument cannot be sent: {error}.") from None
        similar, lease = (function_identity(function)[0], payload.size), self._send(function)
        # A map's reply is a list of packed results, whose own pickles do not show from outside.
        decode, runs_user_code = (self._added, _any_signed) if adding else (self._listed, bool)
        return PreparedJob(
            self._layout, payload, decode, similar, None, lease, runs_user_code, writer.classes
        )

    def _pack(self, part: object) -> object:
        """Ray's own pickling would lose a subclass's attributes, and give a class globals apart from the function's."""
        if type(part) in pickling.SCALAR_TYPES or (type(part) is np.ndarray and not part.dtype.hasobject):
            return part
        packed, classes = pickling.split(part, reply=False, smallest=0)
        self._packed = True
        self._classes.update(dict.fromkeys(classes))
        return packed

    def _send(self, function: object) -> Lease:
        """Gives the workers the function, unless they hold it already with all that it captures unchanged."""
        # The methods of the parts' classes then share the function's globals, with the driver's present values.
        if self._companions:
            function = pickling.Deferred(operator.getitem, (function, *self._companions), 0)
        serialized, context = serialize_function(function), self._resident.context
        with context.submitting:
            if (lease := self._functions.get(serialized.digest)) is None:
                if (lease := context.functions.get(serialized.digest)) is None:
                    lease = context.functions[serialized.digest] = Lease(context.master)
                    context.master.share(lease.key, FunctionRecipe(serialized, Needs.of(serialized)))
                self._functions[serialized.digest] = lease
        return lease

    def _unpack(self, packed: Array) -> Any:
        return values.unpack(packed, self._secret)

    def _added(self, replies: Sequence[TaskReply], pieces: Collection[int]) -> tuple[object, None]:
        """Adds within each share in the parts' order, and then across the shares.

        An owner replies with a running total of its share, and other workers with single parts. Going on from the
        owner's total makes the very additions that the owner would have made, so the bits are the same.
        """
        code = self._code
        spare: dict[int, Array] = {}  # by part
        # By owner: how many parts its longest total covers, and that total.
        begun: dict[int, tuple[int, Array]] = {}
        for task, first, count, packed in replies:
            worker = task.worker
            if task.first or not code.own[worker]:
                spare[code.held[worker][first]] = packed
            elif first + count > begun.get(worker, (0,))[0]:
                begun[worker] = first + count, packed
        total = None
        for worker, share in enumerate(code.shares[: code.parts]):
            done, subtotal = (
                (begun[worker][0], self._unpack(begun[worker][1])) if worker in begun else (0, None)
            )
            if done and done < len(share):  # more is to be added, so it must be writable
                subtotal = kinds.accumulate(None, subtotal, share[0], copy=False)
            for part in share[done:]:
                subtotal = kinds.accumulate(subtotal, self._unpack(spare[part]), part, copy=False)
            total = kinds.accumulate(total, subtotal, share[0], copy=False)
        return total, None

    def _listed(self, replies: Sequence[TaskReply], pieces: Collection[int]) -> tuple[list[object], None]:
        results: dict[int, Array] = {}
        for task, first, count, packed in replies:
            results.update(
                zip(self._code.held[task.worker][first : first + count], self._unpack(packed), strict=True)
            )
        return [self._unpack(results[part].copy()) for part in range(len(self))], None


def _any_signed(replies: Sequence[TaskReply]) -> bool:
    return any(values.is_signed(reply[3]) for reply in replies)


def _bytes_each(code: ReplicatedParts, parts: list[Part], nodes: list[str]) -> float:
    """The bytes for each worker on the fullest node. Its workers share one copy of a part, in its object store."""
    held: dict[str, set[int]] = defaultdict(set)
    for node, pieces in zip(nodes, code.held, strict=True):
        held[node].update(pieces)
    return max(
        sum(parts[part].nbytes for part in held[node]) / count for node, count in Counter(nodes).items()
    )
