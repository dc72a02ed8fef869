"""Puts data in the object store of the node that needs it, in such a way that it outlives that node.

`ray.put` stores a value on the driver's node, and Ray cannot rebuild it. So a value for another node is made there as
the output of a task. No other node's store then has to keep it, and if the node is lost, Ray runs the task again
(lineage reconstruction). A lineage starts from a file or an object of the user's. For a value that was in the driver's
memory, it starts from a temporary file on the driver.

`store` does this for one value, and `run_each` for the outputs of a function that is run on many inputs.
"""

import contextlib
import functools
import operator
import os
import pickle
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

import ray
from ray import ObjectRef
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..errors import CodedExecError, JobTimeout
from .nodes import capacities, current_node, live_nodes
from .ray_errors import root_cause, summarize_error
from .session import require_ray
from .worker_setup import prepared_task

MAX_RETRIES = 20  # for each task. Rebuilding an output that was lost with its node also uses one up.
# Ray passes a smaller argument or result than this in its messages, and not through an object store.
INLINE_BYTES = 100_000
MOVE_TIMEOUT = 60.0  # seconds for the nodes to take their outputs of one task of `run_each`
# `store` gives a node this many seconds to take a value, plus the time that it needs at this many bytes a second.
MIN_SEND_TIMEOUT, MIN_SEND_RATE = 10.0, 10e6
MAX_WAIT = 1e6  # seconds. It stands in for an infinite timeout, which Python's locks do not accept.

NodeIds = Sequence[str | None]  # a node's ID for each of several things, or None where any node will do
ValueT = TypeVar("ValueT")


class _RebuildableRef(ObjectRef):
    """A reference that keeps alive the sources from which its value would be rebuilt. Ray keeps only the tasks."""

    def __init__(self, plain: ObjectRef, sources: Sequence[object]) -> None:
        super().__init__(plain.binary(), plain.owner_address())
        self.plain, self.sources = plain, sources

    def __reduce__(self) -> Any:
        return operator.getitem, ([self.plain], 0)  # It unpickles as the plain reference.


class _SpillFile:
    """A temporary file with a pickled value. It is removed when this object is garbage collected."""

    def __init__(self, value: object) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="coded-exec-", suffix=".shard")
        weakref.finalize(self, _remove, self.path, os.getpid())
        with open(descriptor, "wb") as file:
            ray.cloudpickle.dump(value, file, protocol=5)
            self.size = file.tell()


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not remove its parent's file.
        with contextlib.suppress(OSError):
            os.unlink(path)


def _read_spill_file(path: str) -> tuple[None, object]:
    """A task with two outputs. The first lets the driver see how it ended without fetching the second."""
    with open(path, "rb") as file:
        return None, pickle.load(file)


def _copy(value: ValueT) -> ValueT:
    """A task that leaves a copy of its argument on the node where it runs."""
    return value


def is_reference(value: object) -> bool:
    return isinstance(value, ObjectRef)


_as_remote = functools.cache(lambda function: ray.remote(num_cpus=0)(prepared_task(function)))


def _start_task(
    function: Callable[..., object], given: Sequence[object], node: str, returns: int, retries: int
) -> list[ObjectRef]:
    """The task claims no CPU, since the workers may hold them all. If the node is gone, it runs on another."""
    require_ray()
    prefer = NodeAffinitySchedulingStrategy(node, soft=True)
    task = _as_remote(function).options(num_returns=returns, max_retries=retries, scheduling_strategy=prefer)
    arguments = [each.plain if isinstance(each, _RebuildableRef) else each for each in given]
    outputs: Any = task.remote(*arguments)
    return outputs if returns > 1 else [outputs]


def store(value: object, node: str | None = None) -> ObjectRef:
    """Copies a value to the object store of that node, by default the driver's, and returns its reference.

    The value survives the loss of the node for as long as the returned object itself is kept.
    """
    here = current_node()
    if node and node != here:
        # If the disk is full, or Ray's processes cannot read the file, fall back on the driver's own store.
        with contextlib.suppress(OSError):
            if (spilled := _SpillFile(value)).size >= INLINE_BYTES:
                return _send(spilled, here, node)
    try:
        return ray.put(value)
    except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
        raise CodedExecError(
            "Ray's object store is full. Close other matrices, raise k, or add nodes."
        ) from error


def _send(spilled: _SpillFile, here: str, node: str) -> ObjectRef:
    """Reads the file in a task on this node, and moves the result to the other.

    It waits for both steps, so that only one value at a time passes through the driver's store.
    """
    timeout = MIN_SEND_TIMEOUT + spilled.size / MIN_SEND_RATE
    status, value = _start_task(_read_spill_file, [spilled.path], here, 2, MAX_RETRIES)
    if wait([read := status.future()], timeout).done:
        _result(read)
    return _RebuildableRef(_move([value], [node], timeout, set())[0], [spilled])


def _move(references: Sequence[ObjectRef], nodes: NodeIds, timeout: float, slow: set[str]) -> list[ObjectRef]:
    """Copies each value to its node, and returns references to the copies.

    A node that has not taken its value within `timeout` is added to `slow`. Values for slow nodes stay where they
    are, and their references are returned unchanged.
    """
    copies = {
        index: _start_task(_copy, [references[index]], node, 1, MAX_RETRIES)[0]
        for index, node in enumerate(nodes)
        if node and node not in slow
    }
    if copies:
        _, late = ray.wait([*copies.values()], num_returns=len(copies), timeout=timeout, fetch_local=False)
        # Cancel the late ones, since Ray never reschedules a task that was waiting on a host that lost power.
        for index in [index for index, copy in copies.items() if copy in late]:
            ray.cancel(copies.pop(index))
            slow.add(nodes[index] or "")
    return [copies.get(index, reference) for index, reference in enumerate(references)]


def _sources(arguments: Sequence[object]) -> list[object]:
    """What the outputs of a task with these arguments must keep alive, so that it can run again."""
    refs = filter(is_reference, arguments)
    return [each for ref in refs for each in (ref.sources if isinstance(ref, _RebuildableRef) else [ref])]


def run_each(
    function: Callable[..., object],
    arguments: Sequence[Sequence[object]],
    timeout: float,
    kept: int | Sequence[int] = 0,
    *,
    on: NodeIds | None = None,
    to: NodeIds | None = None,
) -> Iterator[tuple[int, Any, list[ObjectRef]]]:
    """Runs `function` as a Ray task for each list of arguments, with at most one task for each CPU at a time.

    As each task ends, yields its position, its value and the references to its kept outputs. If several tasks fail,
    the error is that of the first in the list, whichever ends first.

    Args:
        timeout: The most seconds to wait for the next task to end.
        kept: How many outputs stay in the object store, for all tasks or for each. Unless it is 0, the function is
            a generator that yields its value and then those outputs.
        on: The node on which to run each task.
        to: The node to which each of a task's kept outputs is moved.
    """
    cpus = {node: max(1, int(resources.get("CPU", 0))) for node, resources in capacities().items()}
    # Each idle CPU's node, with the nodes taking turns. Left to Ray, tasks would also go to a head with no CPUs.
    idle = deque(node for turn in range(max(cpus.values())) for node in cpus if turn < cpus[node])
    waiting = deque(range(len(arguments)))
    # An output on the driver's node is lost only along with the driver. So it need not be rebuildable, which would
    # keep its sources in the store.
    single_node, here = len(live_nodes()) == 1, current_node()
    with_driver = [single_node or (on is not None and on[position] == here) for position in waiting]
    slow: set[str] = set()  # nodes to which nothing more is moved
    # The position, node and outputs of each running task.
    running: dict[Future[object], tuple[int, str, list[ObjectRef]]] = {}
    failure: Exception | None = None
    while waiting or running:
        # Start what can be started. A task whose node is busy goes to the back of the queue.
        for _ in range(len(waiting)):
            if not idle:
                break
            position = waiting.popleft()
            wanted = on[position] if on else None
            if (node := wanted if wanted and wanted in cpus else idle[0]) not in idle:
                waiting.append(position)
                continue
            idle.remove(node)
            returns = 1 + (kept if isinstance(kept, int) else kept[position])
            # Ray holds on to the arguments of a task that it may retry, for as long as the outputs live.
            no_lineage = with_driver[position] and returns > 1 and any(map(is_reference, arguments[position]))
            retries = 0 if no_lineage else MAX_RETRIES
            outputs = _start_task(function, arguments[position], wanted or node, returns, retries)
            running[outputs[0].future()] = position, node, outputs
        done, _ = wait(running, min(timeout, MAX_WAIT), FIRST_COMPLETED)
        if not done:
            # Tasks are cancelled only after a timeout. Ray can abort the driver if a task is cancelled just as it
            # ends, as the neighbours of a bad part often do. So after any other error they are left to finish.
            for _, _, outputs in running.values():
                ray.cancel(outputs[0], force=True)
            raise JobTimeout(f"no part was finished in {timeout:g} s. Use smaller parts, or raise timeout=.")
        position, node, (_, *outputs) = running.pop(future := done.pop())
        idle.append(node)
        try:
            value = _result(future)
        except Exception as error:
            # Abandon the later tasks, but go on with the earlier ones, since one of them may fail too.
            failure, waiting = error, deque(other for other in waiting if other < position)
            for later in [task for task, (other, _, _) in running.items() if other > position]:
                idle.append(running.pop(later)[1])
            continue
        targets = [None if target == node else target for target in to or ()]
        outputs = _move(outputs, targets, MOVE_TIMEOUT, slow)
        sources = [] if with_driver[position] else _sources(arguments[position])
        yield position, value, [_RebuildableRef(output, sources) for output in outputs]
    if failure is not None:
        raise failure


def _result(future: Future[ValueT]) -> ValueT:
    """A task's value. If the task raised, this raises the same exception, without Ray's wrapping."""
    try:
        return future.result()
    except ray.exceptions.RayTaskError as error:
        raise root_cause(error) from None
    except ray.exceptions.RayError as error:
        raise CodedExecError(f"a part could not be read or encoded: {summarize_error(error)}") from error


def is_dataset(value: object) -> bool:
    """Whether this is a Ray Dataset. It does not import `ray.data`, without which there can be none."""
    return isinstance(value, getattr(sys.modules.get("ray.data"), "Dataset", ()))


def dataset_blocks(data: "ray.data.Dataset", timeout: float) -> list[ObjectRef]:
    """Computes a Ray Dataset, and returns references to its rows, as Arrow tables in order."""
    require_ray()
    options, blocks = data.context.execution_options, Future[list[ObjectRef]]()

    def execute() -> None:
        before, options.preserve_order = options.preserve_order, True  # Otherwise blocks come as they finish.
        try:
            blocks.set_result(data.to_arrow_refs())
        except BaseException as error:
            blocks.set_exception(error)
        finally:
            options.preserve_order = before

    # Ray Data has no timeout of its own, so it runs on a thread that can be abandoned.
    (thread := threading.Thread(target=execute, name="coded-exec dataset", daemon=True)).start()
    thread.join(min(timeout, threading.TIMEOUT_MAX))
    if not blocks.done():
        raise JobTimeout(
            f"the Dataset was not computed in {timeout:g} s. Raise timeout=. If the workers hold all of Ray's "
            "CPUs, call its materialize() before making the Cluster."
        )
    return blocks.result()


def pickled_size(value: object) -> int:
    """The bytes that a value would take in the object store. Its arrays are not copied to find out."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = ray.cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return len(pickled) + sum(memoryview(buffer).nbytes for buffer in buffers)
