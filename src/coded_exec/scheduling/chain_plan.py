"""Plans a sum along a chain: which worker adds what to what, so that the bits are those of sums/bundles.py.

A value is named by the run of parts that it adds up. The order of addition is fixed, so a name stands for the same
bytes whoever makes them. That is why a new plan can go on from the middle of a value.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from .broadcast import MASTER

ValueName = tuple[int, int]  # the first part, and the part after the last
ARGUMENT: ValueName = 0, 0  # the job's argument, which travels in the same way
# How a worker gets a value: it pulls it from the worker with this number, or adds up these values of its own in order.
Origin = int | list[ValueName]
# What the workers have kept. By a segment's first part, and then by worker, it gives the part after its last.
KeptSegments = Mapping[int, Mapping[int, int]]


class Located(NamedTuple):
    name: ValueName
    worker: int


class ChainPlan(NamedTuple):
    origins: dict[int, dict[ValueName, Origin]]  # by worker, and for `MASTER`, which pulls the total
    segments: list[Located]  # the kept ones that it adds


def plan_chain(
    bundle_starts: Sequence[int], kept: KeptSegments, exclusions: Sequence[Collection[int]]
) -> ChainPlan | None:
    """Each bundle does without the first of the `exclusions` that it can. None says that some part is not kept."""
    bundles = []
    for start, end in itertools.pairwise(bundle_starts):
        covers = (_cover(start, end, kept, excluded) for excluded in exclusions)
        if (cover := next(filter(None, covers), None)) is None:
            return None
        bundles.append(cover)
    origins: dict[int, dict[ValueName, Origin]] = {}

    def add(total: Located, value: Located, worker: int) -> Located:
        ours = origins.setdefault(worker, {})
        ours.update((each.name, each.worker) for each in (total, value) if each.worker != worker)
        # A running total that this worker makes itself is extended, and so needs no name of its own.
        terms = ours.pop(total.name) if isinstance(ours.get(total.name), list) else [total.name]
        assert isinstance(terms, list)
        ours[name := (total.name[0], value.name[1])] = [*terms, value.name]
        return Located(name, worker)

    total = None
    for cover, following in itertools.zip_longest(bundles, bundles[1:]):
        subtotal = cover[0]
        for segment in cover[1:]:
            subtotal = add(subtotal, segment, segment.worker)
        if total is None:
            total = subtotal
        elif subtotal.worker == cover[0].worker and len(cover) == 1:
            total = add(total, subtotal, subtotal.worker)
        else:
            # A bundle that is spread over several workers has a chain of its own. That joins the main one at a worker
            # which the total visits in any case, so that no link carries more than two values.
            total = add(total, subtotal, following[0].worker if following else total.worker)
    assert total
    origins[MASTER] = {total.name: total.worker}
    return ChainPlan(origins, [segment for cover in bundles for segment in cover])


def _cover(start: int, end: int, kept: KeptSegments, excluded: Collection[int]) -> list[Located] | None:
    """The fewest segments that make up a bundle. Among equals, it stays on the worker of the segment before."""
    cover: list[Located] = []
    while start < end:
        found = [Located((start, last), w) for w, last in kept.get(start, {}).items() if w not in excluded]
        if not found:
            return None
        before = cover[-1].worker if cover else None
        cover.append(max(found, key=lambda each: (each.name[1], each.worker == before)))
        start = cover[-1].name[1]
    return cover
