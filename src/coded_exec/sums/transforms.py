"""`Scattered.transform`: it makes new parts on the workers, and has Ray keep them.

A job computes the new parts, with the hedging of a sum, and each stays on the worker that made it. The worker whose
result came first then returns it from a Ray call. Ray leaves a call's result in the store of the node that made it,
and counts it as the caller's. So the part does not pass through the driver, and yet it outlives that worker. Its other
holders copy it from there, and Ray cannot run the call again, so no two copies can differ.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter

from ..data.parts import Part
from ..engine.master import Master
from ..errors import JobTimeout
from .parts_kernel import kept_parts

# Seconds for a worker to hand over its parts: this, and the time that their bytes take at the rate below. A worker
# that is slower counts as lost, and its parts are computed elsewhere.
HANDOVER_SECONDS = 2.0
HANDOVER_BYTES_PER_SECOND = 50e6

# Runs the job for the given parts. It returns, for each, the worker that made it first and its size in bytes.
MakeParts = Callable[[list[int]], Mapping[int, tuple[int, int]]]


def new_parts(
    master: Master, key: int, holders: Sequence[Sequence[int]], make: MakeParts, timeout: float
) -> list[Part]:
    """`key` is that of the function, with which the workers keep what it has made."""
    parts: dict[int, Part] = {}
    deadline = None
    while missing := [number for number in range(len(holders)) if number not in parts]:
        if deadline and time.monotonic() > deadline:
            raise JobTimeout(
                f"part {missing[0]} of the new data could not be stored. Ray's object store may be full: close other "
                "data, or add nodes."
            )
        made = make(missing)
        deadline = deadline or time.monotonic() + timeout
        # Ray sends a result under 100 kB to the driver, so parts that go the same way are stored together.
        groups = defaultdict(list)
        for number in missing:
            groups[made[number][0], frozenset(holders[number])].append(number)
        calls = [(worker, partial(kept_parts, numbers)) for (worker, _), numbers in groups.items()]
        seconds = HANDOVER_SECONDS + sum(size for _, size in made.values()) / HANDOVER_BYTES_PER_SECOND
        for numbers, reference in zip(groups.values(), master.store_from(key, calls, seconds), strict=True):
            for place, number in enumerate(numbers if reference else ()):
                parts[number] = Part(reference, made[number][1], pick=itemgetter(place))
    return [parts[number] for number in range(len(holders))]
