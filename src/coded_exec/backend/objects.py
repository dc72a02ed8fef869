"""Ray's object store and plain tasks, for putting data where the workers are.

A value bound for a node is made there by a task, so that no other node's store has to keep it, and so that Ray can
run the task again if the node is lost. The chain of tasks starts from a user's file or object or, for a value from
the driver's memory, from a temporary file on the driver.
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
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..errors import CodedExecError, JobTimeout
from .nodes import capacities
from .ray_errors import explain, root_cause
from .session import require_ray
from .worker_setup import settled

RERUNS = 20  # Ray also reruns a task to rebuild an output that was lost with its node
INLINE = 100_000  # bytes. Ray hands a smaller result back to the driver, wherever it was made.
MOVE_PATIENCE = 60.0  # seconds for a node to take its shard of one task's parts
SLOWEST = 10e6  # bytes a second. A node that takes a value more slowly is not waited for.

Nodes = Sequence[str | None]


class _Backed(ray.ObjectRef):
    """A reference that keeps alive what its value would be rebuilt from. Ray keeps only the chain of tasks."""

    def __init__(self, plain: Any, needs: Sequence[Any]) -> None:
        super().__init__(plain.binary(), plain.owner_address())
        self.plain, self.needs = plain, needs

    def __reduce__(self) -> Any:
        return operator.getitem, ([self.plain], 0)  # other processes get the plain reference


class _Spare:
    """A value in a temporary file, for as long as this object lives."""

    def __init__(self, value: Any) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="coded-exec-", suffix=".shard")
        weakref.finalize(self, _remove, self.path, os.getpid())
        with open(descriptor, "wb") as file:
            ray.cloudpickle.dump(value, file, protocol=5)
            self.size = file.tell()


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        with contextlib.suppress(OSError):
            os.unlink(path)


def _read_spare(path: str) -> tuple[None, Any]:
    with open(path, "rb") as file:
        return None, pickle.load(file)


def _same(value: Any) -> Any:
    return value


def is_reference(value: Any) -> bool:
    return isinstance(value, ray.ObjectRef)


def _here() -> str:
    require_ray()
    return ray.get_runtime_context().get_node_id()


def _start(
    function: Callable[..., Any], given: Sequence[Any], node: str, returns: int = 1, reruns: int = RERUNS
) -> list[Any]:
    """The task claims no CPU, since the workers may hold them all. If the node is gone, it runs on another."""
    require_ray()
    place = NodeAffinitySchedulingStrategy(node, soft=True)
    task = _remote(function).options(num_returns=returns, max_retries=reruns, scheduling_strategy=place)
    outputs: Any = task.remote(*(value.plain if isinstance(value, _Backed) else value for value in given))
    return outputs if returns > 1 else [outputs]


_remote = functools.cache(lambda function: ray.remote(num_cpus=0)(settled(function)))


def store(value: Any, node: str | None = None) -> Any:
    """Copies a value to the object store of that node, by default the driver's, and returns its reference.

    The value survives the loss of the node for as long as the returned object itself is kept.
    """
    here = _here()
    if node and node != here:
        # Where the disk is full, or Ray's processes cannot read it, the driver's own store has to do.
        with contextlib.suppress(OSError):
            if (spare := _Spare(value)).size >= INLINE:
                return _send(spare, here, node)
    try:
        return ray.put(value)
    except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
        raise CodedExecError(
            "Ray's object store is full. Close other matrices, raise k, or add nodes."
        ) from error


def _send(spare: _Spare, here: str, node: str) -> _Backed:
    """One value at a time passes through the driver's store."""
    patience = 10 + spare.size / SLOWEST
    read, passing = _start(_read_spare, [spare.path], here, 2)
    if wait([done := read.future()], patience).done:
        _value(done)
    return _Backed(_moved([passing], [node], patience, set())[0], [spare])


def _moved(references: Sequence[Any], nodes: Nodes, patience: float, slow: set[str]) -> list[Any]:
    """Each value on its node or, if that node is slow or turns out to be, where it is now.

    Ray never reschedules a task that was waiting on a host when that lost power, so none is left pending.
    """
    moves = {
        index: _start(_same, [references[index]], node)[0]
        for index, node in enumerate(nodes)
        if node and node not in slow
    }
    late = (
        ray.wait([*moves.values()], num_returns=len(moves), timeout=patience, fetch_local=False)[1]
        if moves
        else []
    )
    for index in [index for index, move in moves.items() if move in late]:
        ray.cancel(moves.pop(index))
        slow.add(nodes[index] or "")
    return [moves.get(index, reference) for index, reference in enumerate(references)]


def _needs(given: Sequence[Any]) -> list[Any]:
    """What a task's outputs must keep alive, so that it can run again."""
    references = filter(is_reference, given)
    return [need for each in references for need in (each.needs if isinstance(each, _Backed) else [each])]


def run_each(
    function: Callable[..., Any],
    arguments: Sequence[Sequence[Any]],
    timeout: float,
    kept: int | Sequence[int] = 0,
    *,
    on: Nodes | None = None,
    to: Nodes | None = None,
) -> Iterator[tuple[int, Any, list[Any]]]:
    """Runs a task for each list of arguments, one for each CPU at a time, and yields (position, value, references).

    With `kept`, the function yields its value and then that many more, which stay in the object store.
    `on` gives the node for each task, and `to` the node for each of a task's kept values.
    If several tasks fail, the error is that of the first in the list, whichever ends first.
    """
    cpus = {node: max(1, int(has.get("CPU", 0))) for node, has in capacities().items()}
    # One entry for each CPU, the nodes taking turns. Left to Ray, tasks would also go to a head with no CPUs.
    free = deque(node for turn in range(max(cpus.values())) for node in cpus if turn < cpus[node])
    waiting = deque(range(len(arguments)))
    # Outputs that can be lost only along with the driver need no way back, which would keep their sources stored.
    alone, here = sum(node["Alive"] for node in ray.nodes()) == 1, _here()
    safe = [alone or (on is not None and on[position] == here) for position in waiting]
    slow: set[str] = set()
    running: dict[Future[Any], tuple[int, str, list[Any]]] = {}
    failure: Exception | None = None
    while waiting or running:
        for _ in range(len(waiting)):
            if not free:
                break
            position = waiting.popleft()
            wanted = on[position] if on else None
            if (slot := wanted if wanted and wanted in cpus else free[0]) not in free:
                waiting.append(position)
                continue
            free.remove(slot)
            returns = 1 + (kept if isinstance(kept, int) else kept[position])
            reruns = (
                0
                if safe[position] and returns > 1 and any(map(is_reference, arguments[position]))
                else RERUNS
            )
            outputs = _start(function, arguments[position], wanted or slot, returns, reruns)
            running[outputs[0].future()] = position, slot, outputs
        done, _ = wait(running, min(timeout, 1e6), FIRST_COMPLETED)
        if not done:
            # Only here: Ray can abort the driver if a task is cancelled just as it ends, as the neighbours of a
            # bad part often do. After any other error the running tasks are left to end by themselves.
            for _, _, outputs in running.values():
                ray.cancel(outputs[0], force=True)
            raise JobTimeout(f"no part was finished in {timeout:g} s. Use smaller parts, or raise timeout=.")
        position, slot, (_, *outputs) = running.pop(future := done.pop())
        free.append(slot)
        try:
            value = _value(future)
        except Exception as error:
            failure, waiting = error, deque(other for other in waiting if other < position)
            for later in [task for task, (other, _, _) in running.items() if other > position]:
                free.append(running.pop(later)[1])
            continue
        outputs = _moved(outputs, [None if node == slot else node for node in to or ()], MOVE_PATIENCE, slow)
        needs = [] if safe[position] else _needs(arguments[position])
        yield position, value, [_Backed(output, needs) for output in outputs]
    if failure is not None:
        raise failure


def _value(future: Future[Any]) -> Any:
    try:
        return future.result()
    except ray.exceptions.RayTaskError as error:
        raise root_cause(error) from None
    except ray.exceptions.RayError as error:
        raise CodedExecError(f"a part could not be read or encoded: {explain(error)}") from error


def is_dataset(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("ray.data"), "Dataset", ()))


def dataset_blocks(data: Any, timeout: float) -> list[Any]:
    """References to a Ray Dataset's rows, as Arrow tables in order."""
    require_ray()
    options, blocks = data.context.execution_options, Future[list[Any]]()

    def execute() -> None:
        before, options.preserve_order = options.preserve_order, True  # or blocks come as they finish
        try:
            blocks.set_result(data.to_arrow_refs())
        except BaseException as error:
            blocks.set_exception(error)
        finally:
            options.preserve_order = before

    (thread := threading.Thread(target=execute, name="coded-exec dataset", daemon=True)).start()
    thread.join(min(timeout, threading.TIMEOUT_MAX))
    if not blocks.done():
        raise JobTimeout(
            f"the Dataset was not computed in {timeout:g} s. Raise timeout=. If the workers hold all of Ray's "
            "CPUs, call its materialize() before making the Cluster."
        )
    return blocks.result()


def pickled_size(value: Any) -> int:
    """The bytes that a value would take in the object store. Its arrays are not copied to find out."""
    buffers: list[pickle.PickleBuffer] = []
    frame = ray.cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return len(frame) + sum(memoryview(buffer).nbytes for buffer in buffers)
