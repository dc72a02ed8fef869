"""Ray's object store and plain tasks, for encoding."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..errors import CodedExecError, JobTimeout
from .failures import explain, root_cause
from .nodes import capacities
from .session import require_ray

RERUNS = 20  # Ray also reruns a task to rebuild an output that was lost with its node


def store(value: Any) -> Any:
    """Copies a value to the object store and returns its reference."""
    require_ray()
    try:
        return ray.put(value)
    except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
        raise CodedExecError(
            "Ray's object store is full. Close other matrices, raise k, or add nodes."
        ) from error


def run_each(
    function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]], timeout: float, kept: int = 0
) -> Iterator[tuple[int, Any, list[Any]]]:
    """Runs a task for each tuple, one for each CPU at a time, and yields (position, value, references).

    With `kept`, the function yields its value and then that many more, which stay in the object store.
    """
    cpus = {node: max(1, int(has.get("CPU", 0))) for node, has in capacities().items()}
    # One entry for each CPU, the nodes taking turns. Left to Ray, tasks would also go to a head with no CPUs.
    free = deque(node for turn in range(max(cpus.values())) for node in cpus if turn < cpus[node])
    # The tasks claim no CPU, since the workers may hold them all.
    remote = ray.remote(num_cpus=0, num_returns=1 + kept, max_retries=RERUNS)(function)
    waiting = deque(enumerate(arguments))
    running: dict[Future[Any], tuple[int, str, list[Any]]] = {}
    try:
        while waiting or running:
            while waiting and free:
                (position, given), node = waiting.popleft(), free.popleft()
                task = remote.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True))
                outputs = task.remote(*given) if kept else [task.remote(*given)]
                running[outputs[0].future()] = position, node, outputs
            done, _ = wait(running, min(timeout, 1e6), FIRST_COMPLETED)
            if not done:
                raise JobTimeout(
                    f"no part was finished in {timeout:g} s. Use smaller parts, or raise timeout=."
                )
            for future in done:
                position, node, outputs = running.pop(future)
                free.append(node)
                yield position, _value(future), outputs[1:]
    finally:
        for _, _, outputs in running.values():
            if ray.is_initialized():
                ray.cancel(outputs[0], force=True)


def _value(future: Future[Any]) -> Any:
    try:
        return future.result()
    except ray.exceptions.RayTaskError as error:
        raise root_cause(error) from None
    except ray.exceptions.RayError as error:
        raise CodedExecError(f"a part could not be encoded: {explain(error)}") from error
